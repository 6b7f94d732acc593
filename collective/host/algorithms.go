package host

import (
	"fmt"
	"slices"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// Five collectives are made of two moves on a buffer that is cut into one piece
// for each rank, its owner. In a collect, all ranks send each piece to its owner,
// which reduces it. In a spread, each owner sends its piece to all. An all-reduce
// is one and then the other, a block of each piece at a time so that the block is
// still in cache. A reduce or a broadcast has one piece, the root's.
//
// That moves as many bytes as a ring, in one step instead of world−1. And the
// owner sees all contributions at once, so it adds them in the order of the ranks
// and rounds half-precision sums only at the end.

const (
	// eagerBytes is the most that a rank sends in all for an all-reduce in which
	// everyone sends everything to everyone: more bytes, but one step.
	eagerBytes = 64 << 10
	// cacheBlockBytes is a block inside a host.
	cacheBlockBytes = 256 << 10
	// networkBlocksBytes is the blocks of all pieces together between hosts, where
	// each step costs a trip over the network. It bounds Transport.partial.
	networkBlocksBytes = 16 << 20
)

// cut divides a buffer among its owners, and selects a block of each piece.
type cut struct {
	total, piece int // in bytes; the last pieces may be short or empty
	first        int // the owner of the first piece
	at, block    int
}

// span returns where an owner's block lies in the buffer.
func (c cut) span(owner int) (lo, hi int) {
	if owner < c.first {
		return 0, 0
	}
	start := (owner - c.first) * c.piece
	return min(start+c.at, c.total), min(start+min(c.at+c.block, c.piece), c.total)
}

func (c cut) of(buf []byte, owner int) []byte {
	lo, hi := c.span(owner)
	return buf[lo:hi]
}

// within returns an owner's block of a buffer that holds only its piece.
func (c cut) within(piece []byte, owner int) []byte {
	if lo, hi := c.span(owner); lo < hi {
		return piece[c.at : c.at+hi-lo]
	}
	return nil
}

// execute runs a call's operations in order, but neighbouring sends and receives together.
func (t *Transport) execute(c *call) error {
	e := &t.engine
	if err := e.begin(c.ctx, c.stream == nil); err != nil {
		return err
	}
	for ops := c.ops; len(ops) > 0; {
		n := 1
		var err error
		if ops[0].Kind.PointToPoint() {
			for n < len(ops) && ops[n].Kind.PointToPoint() {
				n++
			}
			err = t.pointToPoint(ops[:n])
		} else {
			err = t.collective(&ops[0])
		}
		if err != nil {
			return fmt.Errorf("%v: %w", ops[0].Call(), err)
		}
		ops = ops[n:]
	}
	return nil
}

func (t *Transport) pointToPoint(ops []collective.Op) error {
	e, me := &t.engine, t.cfg.Rank
	matched := 0 // the receives from this rank itself before here have their data
	for i := range ops {
		switch op := &ops[i]; {
		case op.Peer == me && op.Kind == collective.KindSend:
			matched += slices.IndexFunc(ops[matched:], func(o collective.Op) bool { return o.Kind == collective.KindRecv && o.Peer == me })
			copy(raw(ops[matched].Dst), raw(op.Src))
			matched++
		case op.Peer == me:
		case op.Kind == collective.KindSend:
			e.announce(op.Peer, op.Call())
			e.send(op.Peer, raw(op.Src))
		default:
			e.expect(op.Peer, op.Call())
			e.receive(op.Peer, raw(op.Dst))
		}
	}
	return e.run()
}

func raw(b device.Buffer) []byte { return device.Elements[byte](b) }

func (t *Transport) collective(op *collective.Op) error {
	e, me, world := &t.engine, t.cfg.Rank, t.cfg.World
	// The calls travel ahead of the data, so comparing them costs no extra step.
	call := op.Call()
	for peer := range world {
		if t.cfg.linked(peer) {
			e.announce(peer, call)
			e.expect(peer, call)
		}
	}
	if t.cfg.Star && (call.Len == 0 || op.Kind == collective.KindAllReduce || op.Kind == collective.KindAllGather) {
		return t.throughHub(raw(op.Dst), raw(op.Src), call)
	}
	if call.Len == 0 { // which a barrier is
		return e.run()
	}
	var dst, src []byte
	if op.Peer == me || op.Kind != collective.KindReduce && op.Kind != collective.KindGather {
		dst = raw(op.Dst)
	}
	if op.Peer == me || op.Kind != collective.KindScatter {
		src = raw(op.Src)
	}
	switch op.Kind {
	case collective.KindAllReduce:
		return t.allReduce(dst, src, call)
	case collective.KindReduce:
		return t.collectAll(dst, src, cut{total: len(src), piece: len(src), first: op.Peer}, call)
	case collective.KindReduceScatter:
		return t.collectAll(dst, src, cut{total: len(src), piece: len(dst)}, call)
	case collective.KindAllGather:
		move(dst[me*len(src):], src)
		return t.spreadAll(dst, cut{total: len(dst), piece: len(src)})
	case collective.KindBroadcast:
		return t.spreadAll(dst, cut{total: len(dst), piece: len(dst), first: op.Peer})
	case collective.KindGather:
		t.gather(dst, src, op.Peer)
	case collective.KindScatter:
		t.scatter(dst, src, op.Peer)
	case collective.KindAllToAll:
		for root := range world {
			n := len(src) / world
			t.gather(dst, src[root*n:][:n], root)
		}
	}
	return e.run()
}

// move is copy, but free in place.
func move(dst, src []byte) {
	if &dst[0] != &src[0] {
		copy(dst, src)
	}
}

func (t *Transport) gather(dst, src []byte, root int) {
	if root != t.cfg.Rank {
		t.engine.send(root, src)
		return
	}
	for peer := range t.cfg.World {
		if part := dst[peer*len(src):][:len(src)]; peer == root {
			move(part, src)
		} else {
			t.engine.receive(peer, part)
		}
	}
}

func (t *Transport) scatter(dst, src []byte, root int) {
	if root != t.cfg.Rank {
		t.engine.receive(root, dst)
		return
	}
	for peer := range t.cfg.World {
		if part := src[peer*len(dst):][:len(dst)]; peer == root {
			move(dst, part)
		} else {
			t.engine.send(peer, part)
		}
	}
}

func (t *Transport) allReduce(dst, src []byte, call collective.Call) error {
	e, world := &t.engine, t.cfg.World
	// Between two ranks the single step moves no more bytes, at any size.
	if world <= 2 || !t.hosts.layered && len(src)*(world-1) <= eagerBytes {
		e.sendAll(t.hosts.all, src)
		e.reduce(fold{dst: dst, own: src, from: t.hosts.all, call: call, divisor: world, trailsSends: true})
		return e.run()
	}
	c := cut{total: len(src), piece: wholeLines((len(src) + world - 1) / world), block: t.blockBytes()}
	for ; c.at < c.piece; c.at += c.block {
		if err := t.collect(c.of(dst, t.cfg.Rank), src, c, call); err != nil {
			return err
		}
		if err := t.spread(dst, c); err != nil {
			return err
		}
	}
	return nil
}

func (t *Transport) blockBytes() int {
	if len(t.hosts.deputies) == 1 {
		return cacheBlockBytes
	}
	return wholeLines(networkBlocksBytes / t.cfg.World)
}

// collectAll leaves the reduction of this rank's piece in dst.
func (t *Transport) collectAll(dst, src []byte, c cut, call collective.Call) error {
	if c.block = c.piece; t.hosts.layered {
		c.block = t.blockBytes()
	}
	for ; c.at < c.piece; c.at += c.block {
		if err := t.collect(c.within(dst, t.cfg.Rank), src, c, call); err != nil {
			return err
		}
	}
	return nil
}

func (t *Transport) spreadAll(buf []byte, c cut) error {
	if c.block = c.piece; t.hosts.layered {
		c.block = t.blockBytes()
	}
	for ; c.at < c.piece; c.at += c.block {
		if err := t.spread(buf, c); err != nil {
			return err
		}
	}
	return nil
}

// collect leaves the reduction of this rank's block in dst.
func (t *Transport) collect(dst, src []byte, c cut, call collective.Call) error {
	e, hosts, me, world := &t.engine, &t.hosts, t.cfg.Rank, t.cfg.World
	if !hosts.layered {
		for owner := range world {
			if owner != me {
				e.send(owner, c.of(src, owner))
			}
		}
		e.reduce(fold{dst: dst, own: c.of(src, me), from: hosts.all, call: call, divisor: world})
		return e.run()
	}

	// A half-precision average divides early, or a host's sum could overflow.
	early, late := 1, world
	if call.Type.Half() {
		early, late = world, 1
	}
	need := 0
	for owner, deputy := range hosts.deputy {
		if deputy == me {
			need += len(c.of(src, owner))
		}
	}
	if need > len(t.partial) {
		t.partial = make([]byte, wholeLines(need))
	}
	partial := t.partial
	for owner, deputy := range hosts.deputy {
		if block := c.of(src, owner); deputy == me {
			e.reduce(fold{dst: partial[:len(block)], own: block, from: hosts.local, call: call, divisor: early})
			partial = partial[len(block):]
		} else {
			e.send(deputy, block)
		}
	}
	if err := e.run(); err != nil {
		return err
	}
	partial = t.partial
	for owner, deputy := range hosts.deputy {
		if deputy != me {
			continue
		}
		n := len(c.of(src, owner))
		if owner == me {
			e.reduce(fold{dst: dst, own: partial[:n], from: hosts.deputies, call: call, divisor: late})
		} else {
			e.send(owner, partial[:n])
		}
		partial = partial[n:]
	}
	return e.run()
}

// spread fills in the other ranks' blocks of buf.
func (t *Transport) spread(buf []byte, c cut) error {
	e, hosts, me := &t.engine, &t.hosts, t.cfg.Rank
	if !hosts.layered {
		e.sendAll(hosts.all, c.of(buf, me))
		for owner := range t.cfg.World {
			if owner != me {
				e.receive(owner, c.of(buf, owner))
			}
		}
		return e.run()
	}
	e.sendAll(hosts.deputies, c.of(buf, me))
	for owner, deputy := range hosts.deputy {
		if deputy == me && owner != me {
			e.receive(owner, c.of(buf, owner))
		}
	}
	if err := e.run(); err != nil {
		return err
	}
	for owner, deputy := range hosts.deputy {
		if deputy == me {
			e.sendAll(hosts.local, c.of(buf, owner))
		} else {
			e.receive(deputy, c.of(buf, owner))
		}
	}
	return e.run()
}
