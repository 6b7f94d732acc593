package collective

import (
	"errors"
	"fmt"

	"github.com/drover-ml/drover/device"
)

// validate checks all that one rank can know about a call.
func (c *Comm) validate(ops []Op) error {
	toSelf := false
	for i := range ops {
		op := &ops[i]
		if err := c.validateOp(op); err != nil {
			return fmt.Errorf("rank %d: %w %v: %w", c.rank, ErrInvalid, op.Kind, err)
		}
		toSelf = toSelf || op.Kind.PointToPoint() && op.Peer == c.rank
	}
	if toSelf && !pairsWithItself(ops, c.rank) {
		return fmt.Errorf("rank %d: %w call: a send to oneself needs a recv of the same type and length in the same call, "+
			"with no collective between them", c.rank, ErrInvalid)
	}
	return nil
}

func (c *Comm) validateOp(op *Op) error {
	switch {
	case !op.Kind.valid():
		return errors.New("make an Op with one of the constructors")
	case op.Kind.reduces() && op.Reduction > Average:
		return fmt.Errorf("%v is not a reduction", op.Reduction)
	case (op.Kind.rooted() || op.Kind.PointToPoint()) && (op.Peer < 0 || op.Peer >= c.world):
		return fmt.Errorf("there is no rank %d in a group of %d", op.Peer, c.world)
	}
	root := op.Peer == c.rank
	switch op.Kind {
	case KindBarrier:
		return nil
	case KindSend:
		return c.reachable("src", op.Src)
	case KindRecv:
		return c.reachable("dst", op.Dst)
	case KindReduce, KindGather:
		if !root {
			return c.reachable("src", op.Src)
		}
	case KindScatter:
		if !root {
			return c.reachable("dst", op.Dst)
		}
	}
	if err := c.reachable("dst", op.Dst); err != nil {
		return err
	}
	if err := c.reachable("src", op.Src); err != nil {
		return err
	}
	if op.Dst.Len() > 0 && op.Src.Len() > 0 && op.Dst.Type() != op.Src.Type() {
		return fmt.Errorf("dst is %v but src is %v", op.Dst.Type(), op.Src.Type())
	}
	switch op.Kind {
	case KindReduceScatter, KindScatter:
		return c.partOf("src", op.Src, "dst", op.Dst)
	case KindAllGather, KindGather:
		return c.partOf("dst", op.Dst, "src", op.Src)
	}
	switch {
	case op.Dst.Len() != op.Src.Len():
		return fmt.Errorf("dst has %d elements but src has %d", op.Dst.Len(), op.Src.Len())
	case op.Kind == KindAllToAll && op.Src.Len()%c.world != 0:
		return fmt.Errorf("%d elements do not divide among %d ranks", op.Src.Len(), c.world)
	case op.Kind == KindAllToAll && overlap(op.Dst, op.Src):
		return errors.New("dst overlaps src, and there is no form in place")
	case op.Kind == KindBroadcast && op.Dst != op.Src:
		return errors.New("dst must be src")
	case overlap(op.Dst, op.Src) && op.Dst.Ptr() != op.Src.Ptr():
		return errors.New("dst overlaps src without being the same buffer")
	}
	return nil
}

// reachable checks that the transport can use a buffer.
func (c *Comm) reachable(name string, b device.Buffer) error {
	switch {
	case !b.Type().Valid():
		return fmt.Errorf("%s has the unknown type %v", name, b.Type())
	case b.Len() == 0:
		return nil
	case b.Len() < 0 || b.Ptr() == nil:
		return fmt.Errorf("%s is %v at address %p", name, b, b.Ptr())
	case (b.Space() == device.GPU) != c.onGPU:
		return fmt.Errorf("%s is %v, but the %s transport works on %v memory; copy it there first", name, b, c.Name(), c.dev.Space())
	case uintptr(b.Ptr())&uintptr(b.Type().Size()-1) != 0:
		return fmt.Errorf("%s is at %p, which is not aligned for %v", name, b.Ptr(), b.Type())
	}
	return nil
}

// partOf checks that part is one rank's share of whole, and lies either outside
// it or in this rank's place.
func (c *Comm) partOf(wholeName string, whole device.Buffer, partName string, part device.Buffer) error {
	if whole.Len() != part.Len()*c.world {
		return fmt.Errorf("%s has %d elements, but %d ranks with a %s of %d need %d",
			wholeName, whole.Len(), c.world, partName, part.Len(), part.Len()*c.world)
	}
	if overlap(whole, part) && uintptr(part.Ptr()) != uintptr(whole.Ptr())+uintptr(c.rank*part.Bytes()) {
		return fmt.Errorf("%s overlaps %s without being its part %d", partName, wholeName, c.rank)
	}
	return nil
}

func overlap(a, b device.Buffer) bool {
	x, y := uintptr(a.Ptr()), uintptr(b.Ptr())
	return a.Len() > 0 && b.Len() > 0 && x < y+uintptr(b.Bytes()) && y < x+uintptr(a.Bytes())
}

// pairsWithItself reports whether, in each run of point-to-point operations,
// the n-th send of a rank to itself matches its n-th recv from itself.
func pairsWithItself(ops []Op, rank int) bool {
	var open []Call // all sends or all recvs
	for _, op := range ops {
		call := op.Call()
		switch {
		case !op.Kind.PointToPoint():
			if len(open) > 0 {
				return false
			}
		case op.Peer != rank:
		case len(open) == 0 || open[0].Kind == op.Kind:
			open = append(open, call)
		case open[0].Type != call.Type || open[0].Len != call.Len:
			return false
		default:
			open = open[1:]
		}
	}
	return len(open) == 0
}
