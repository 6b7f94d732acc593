package harness

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"syscall"
	"testing"
)

// A Network is some hosts on one switch, with no way out. Each has an interface
// named eth0.
type Network struct {
	Hosts []*Host

	t   testing.TB
	hub *Host // holds the switch's two bridges
}

// The switch's bridges. All hosts are on the first until a partition.
const mainSide, farSide = "main", "far"

// NewNetwork makes n hosts, at most 250: in namespaces where it may, and otherwise
// as loopback addresses.
func NewNetwork(t testing.TB, n int) *Network {
	t.Helper()
	network := &Network{t: t}
	if IsRank() { // The test that started this rank has made the real one.
		network.Hosts = make([]*Host, n)
		return network
	}
	if !network.Isolated() {
		for i := range n {
			addr := fmt.Sprintf("127.0.0.%d", i+2)
			network.Hosts = append(network.Hosts, &Host{Name: addr, Addr: addr, t: t, network: network})
		}
		return network
	}
	network.hub = newHost(t, nil, "switch", "")
	network.hub.Run("sh", "-ec", `for side; do ip link add name $side up type bridge; done`, "sh", mainSide, farSide)
	for i := range n {
		h := newHost(t, network.hub, fmt.Sprintf("host%d", i), fmt.Sprintf("10.77.0.%d", i+1))
		h.network, h.port = network, fmt.Sprintf("port%d", i)
		network.hub.Run("ip", "link", "add", "name", h.port, "up", "master", mainSide,
			"type", "veth", "peer", "name", "eth0", "netns", strconv.Itoa(h.keeper))
		h.Run("sh", "-ec", "ip address add "+h.Addr+"/24 dev eth0; ip link set eth0 up")
		network.Hosts = append(network.Hosts, h)
	}
	return network
}

// Isolated reports whether the hosts have namespaces.
func (n *Network) Isolated() bool { return namespaceTrouble() == nil }

// Partition lets the given hosts reach each other and none of the rest. Packets
// between the sides vanish with no error. It needs namespaces.
func (n *Network) Partition(side ...*Host) {
	n.t.Helper()
	for _, h := range n.Hosts {
		if slices.Contains(side, h) {
			h.plug("master", farSide)
		} else {
			h.plug("master", mainSide)
		}
	}
}

// Heal undoes every Partition and Cut.
func (n *Network) Heal() {
	n.t.Helper()
	n.Partition()
}

// Cut makes all packets to and from the host vanish. It needs namespaces.
func (h *Host) Cut() {
	h.t.Helper()
	h.plug("nomaster")
}

// Mend undoes Cut.
func (h *Host) Mend() {
	h.t.Helper()
	h.plug("master", mainSide)
}

func (h *Host) plug(where ...string) {
	h.t.Helper()
	NeedNamespaces(h.t)
	h.network.hub.Run("ip", append([]string{"link", "set", h.port}, where...)...)
}

// Limit holds what the host sends to a rate. It needs namespaces.
func (h *Host) Limit(bitsPerSecond int64) {
	h.t.Helper()
	// The burst must cover a timer tick and a whole offloaded segment.
	burstBytes := max(bitsPerSecond/8/250, 96<<10)
	h.Run("tc", "qdisc", "replace", "dev", "eth0", "root", "tbf",
		"rate", fmt.Sprintf("%dbit", bitsPerSecond), "burst", fmt.Sprint(burstBytes), "latency", "200ms")
}

// JoinAddr returns HOST:PORT with a port that is free on the host.
func (h *Host) JoinAddr() string {
	h.t.Helper()
	if h.keeper != 0 {
		return net.JoinHostPort(h.Addr, "29400") // Nothing else is there, and it is below the ephemeral range.
	}
	return FreeAddr(h.t, h.Addr)
}

// FreeAddr returns ip:PORT, where ip is a loopback address, with a port that was free
// just now for both TCP and UDP. It is below the ephemeral range, from which any rank
// of a parallel test could take it meanwhile.
func FreeAddr(t testing.TB, ip string) (addr string) {
	t.Helper()
	Eventually(t, "a free port", func() bool {
		addr = net.JoinHostPort(ip, strconv.Itoa(12000+rand.IntN(17000)))
		stream, err := net.Listen("tcp", addr)
		if errors.Is(err, syscall.EADDRINUSE) {
			return false
		} else if err != nil {
			t.Fatal(err)
		}
		defer stream.Close()
		packets, err := net.ListenPacket("udp", addr)
		return err == nil && packets.Close() == nil
	})
	return addr
}
