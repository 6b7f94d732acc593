package host

// topology is the ranks' division into hosts, as one rank needs it.
//
// Each rank has a deputy on every host: itself on its own, and elsewhere the rank
// with the same place in its host (counting round, if that host is smaller). What
// a host has for a rank, or gets from it, crosses the network once, through the
// deputy.
type topology struct {
	all      []int // every rank
	local    []int // the ranks of this host
	deputy   []int // each rank's deputy on this host
	deputies []int // this rank's deputy on each host, in the order of their lowest ranks
	// layered is unset if there is one host, or one rank on each: then every rank
	// deals with every other directly.
	layered bool
}

func newTopology(me int, cards []card) topology {
	var hosts [][]int
	index := map[string]int{}
	place := make([]int, len(cards))
	t := topology{}
	for rank, c := range cards {
		h, known := index[c.Host]
		if !known {
			h, index[c.Host] = len(hosts), len(hosts)
			hosts = append(hosts, nil)
		}
		place[rank] = len(hosts[h])
		hosts[h] = append(hosts[h], rank)
		t.all = append(t.all, rank)
	}
	t.local = hosts[index[cards[me].Host]]
	t.layered = len(hosts) > 1 && len(hosts) < len(cards)
	for rank := range cards {
		t.deputy = append(t.deputy, t.local[place[rank]%len(t.local)])
	}
	for _, ranks := range hosts {
		t.deputies = append(t.deputies, ranks[place[me]%len(ranks)])
	}
	return t
}
