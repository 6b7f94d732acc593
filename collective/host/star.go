package host

import (
	"fmt"

	"github.com/drover-ml/drover/collective"
)

// hub is the rank of a star that all the others are connected to.
const hub = 0

// linked reports whether this rank has connections with another.
func (cfg *Config) linked(peer int) bool {
	return peer != cfg.Rank && (!cfg.Star || cfg.Rank == hub || peer == hub)
}

// checkStar refuses the operations that a star has no route for.
func (t *Transport) checkStar(ops []collective.Op) error {
	for i := range ops {
		op := &ops[i]
		routed := op.Peer == hub
		switch op.Kind {
		case collective.KindAllReduce, collective.KindAllGather, collective.KindBarrier:
			routed = true
		case collective.KindReduceScatter, collective.KindAllToAll:
			routed = false
		case collective.KindSend, collective.KindRecv:
			routed = op.Peer == t.cfg.Rank || t.cfg.linked(op.Peer)
		}
		if !routed {
			return fmt.Errorf("rank %d: %w call: %v needs connections that a Star does not have", t.name, collective.ErrInvalid, op.Call())
		}
	}
	return nil
}

// throughHub runs an all-reduce, an all-gather or a barrier on a star: inwards,
// and only once the hub has heard from every rank, outwards.
func (t *Transport) throughHub(dst, src []byte, call collective.Call) (err error) {
	switch {
	case call.Len == 0:
		dst, err = t.release[:], t.engine.run()
	case call.Kind == collective.KindAllReduce:
		err = t.collectAll(dst, src, cut{total: len(src), piece: len(src), first: hub}, call)
	default:
		t.gather(dst, src, hub)
		err = t.engine.run()
	}
	if err != nil {
		return err
	}
	return t.spreadAll(dst, cut{total: len(dst), piece: len(dst), first: hub})
}
