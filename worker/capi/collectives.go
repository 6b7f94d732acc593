package main

// #include "host.h"
import "C"

import (
	"cmp"
	"unsafe"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// maxElements keeps a buffer's size in bytes far from overflow.
const maxElements = 1 << 48

//export goRun
func goRun(id C.uintptr_t, first *C.drover_op, n C.size_t) status {
	return with(id, func(g *group) error {
		given, err := array("operations", first, n)
		if err = cmp.Or(err, g.quiet()); err != nil {
			return err
		}
		ops := make([]collective.Op, len(given))
		for i := range given {
			if ops[i], err = g.opOf(&given[i]); err != nil {
				return err
			}
		}
		if g.Device().Space() == device.GPU {
			return g.Comm().Enqueue(g.Context(), g.Device().Stream(), ops...)
		}
		return g.Comm().Do(g.Context(), ops...)
	})
}

//export goBarrier
func goBarrier(id C.uintptr_t) status {
	return with(id, func(g *group) error {
		if err := g.quiet(); err != nil {
			return err
		}
		return g.Comm().Do(g.Context(), collective.Barrier())
	})
}

func typeOf(t C.drover_type) (device.DType, error) {
	if t > C.DROVER_BYTE {
		return 0, refusef("there is no drover_type %d", t)
	}
	return device.DType(t), nil
}

func (g *group) opOf(op *C.drover_op) (collective.Op, error) {
	t, err := typeOf(op._type)
	switch {
	case err != nil:
		return collective.Op{}, err
	case op.reduction > C.DROVER_AVERAGE:
		return collective.Op{}, refusef("there is no drover_reduction %d", op.reduction)
	case op.count > C.size_t(maxElements/g.World()):
		return collective.Op{}, refusef("a count of %d is beyond the limit of 2^48 elements over all ranks", op.count)
	}
	buffer := func(name string, p unsafe.Pointer, parts int) device.Buffer {
		n := parts * int(op.count)
		if n > 0 && (p == nil || uintptr(p)%uintptr(t.Size()) != 0) {
			err = refusef("%s is %p, which cannot be the address of %d %v", name, p, n, t)
			return device.Buffer{}
		}
		return device.At(p, t, n, g.Device().Space())
	}
	dst := func(parts int) device.Buffer { return buffer("dst", op.dst, parts) }
	src := func(parts int) device.Buffer { return buffer("src", op.src, parts) }
	r, peer, world := collective.Reduction(op.reduction), int(op.peer), g.World()
	root := int(flag(peer == g.Rank()))

	var made collective.Op
	switch op.kind {
	case C.DROVER_ALL_REDUCE:
		made = collective.AllReduce(dst(1), src(1), r)
	case C.DROVER_REDUCE:
		made = collective.Reduce(dst(root), src(1), r, peer)
	case C.DROVER_REDUCE_SCATTER:
		made = collective.ReduceScatter(dst(1), src(world), r)
	case C.DROVER_ALL_GATHER:
		made = collective.AllGather(dst(world), src(1))
	case C.DROVER_BROADCAST:
		made = collective.Broadcast(dst(1), peer)
	case C.DROVER_GATHER:
		made = collective.Gather(dst(root*world), src(1), peer)
	case C.DROVER_SCATTER:
		made = collective.Scatter(dst(1), src(root*world), peer)
	case C.DROVER_ALL_TO_ALL:
		made = collective.AllToAll(dst(world), src(world))
	case C.DROVER_SEND:
		made = collective.Send(src(1), peer)
	case C.DROVER_RECV:
		made = collective.Recv(dst(1), peer)
	default:
		err = refusef("there is no drover_kind %d", op.kind)
	}
	return made, err
}
