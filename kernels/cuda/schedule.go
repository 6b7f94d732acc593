package cuda

// #include "args.h"
import "C"

import (
	"cmp"
	"slices"
)

// The schedule of lamb.cu.
//
// The tensors' chunks are dealt to the blocks in turn; one chunk for each block
// is a round. A block takes its chunks as far as u in order. When the round
// after a tensor's last is over (the lag), the other blocks' parts of its norms
// have most likely arrived, and the block writes its chunks of that tensor,
// newest first, while L2 still has their weights.
//
// A chunk's u is held on the chip if it will be written within as many rounds
// as there are places, so the places never run out. A block waits only for
// chunks of rounds that it has itself finished, so the slowest never waits.

// The names of args.h, for tests, which cannot import C.
const (
	chunkLen  = C.CHUNK
	opEnd     = C.LAMB_END
	opMoments = C.LAMB_MOMENTS
	opPublish = C.LAMB_PUBLISH
	opResolve = C.LAMB_RESOLVE
	opWrite   = C.LAMB_WRITE
	nowhere   = C.LAMB_NOWHERE
)

type op = C.lamb_op

// tensor is a segment that is not empty.
type tensor struct {
	segment, n int
	// first and chunks place it in the deal, and firstPart in the published parts.
	first, chunks, firstPart int
}

type lambSchedule struct {
	ops    []op
	starts []int32 // of each block's operations
	parts  int     // published by all blocks together
}

func schedule(tensors []tensor, blocks, places int) lambSchedule {
	// Small tensors go first and together, so that their waits overlap and the
	// large ones find the blocks in step.
	slices.SortStableFunc(tensors, func(a, b tensor) int { return cmp.Compare(min(a.n, blocks*chunkLen), min(b.n, blocks*chunkLen)) })
	var plan lambSchedule
	var owners []int32 // the tensor of each chunk
	for i := range tensors {
		t := &tensors[i]
		t.first, t.chunks, t.firstPart = len(owners), ceilDiv(t.n, chunkLen), plan.parts
		plan.parts += min(t.chunks, blocks)
		for range t.chunks {
			owners = append(owners, int32(i))
		}
	}
	for block := range min(blocks, len(owners)) {
		plan.starts = append(plan.starts, int32(len(plan.ops)))
		plan.ops = appendBlock(plan.ops, tensors, owners, block, blocks, places)
	}
	plan.ops = append(plan.ops, make([]op, 31)...) // a warp reads 32 at a time
	return plan
}

// appendBlock appends one block's operations.
func appendBlock(ops []op, tensors []tensor, owners []int32, block, blocks, places int) []op {
	lag, holdW, pace := knob("lag", 1), knob("holdw", 1), knob("pace", 1000)
	pol := func(name string, def int) (a, b, c C.uchar) {
		v := knob(name, def)
		return C.uchar(v / 100), C.uchar(v / 10 % 10), C.uchar(v % 10)
	}
	type waiting struct {
		tensor *tensor
		writes []op
	}
	var queue []waiting
	var writes []op
	free := make([]C.uchar, places)
	for i := range free {
		free[i] = C.uchar(i)
	}
	write := func(n int) {
		for ; n > 0 && len(writes) > 0; n, writes = n-1, writes[1:] {
			w := writes[0]
			if w.u_place != nowhere {
				free = append(free, w.u_place)
			}
			if w.w_place != nowhere {
				free = append(free, w.w_place)
			}
			ops = append(ops, w)
		}
	}
	take := func() (place C.uchar) {
		place, free = free[len(free)-1], free[:len(free)-1]
		return place
	}
	due := func(t *tensor) int { return (t.first+t.chunks-1)/blocks + lag }
	flush := func(round int) {
		for ; len(queue) > 0 && due(queue[0].tensor) <= round; queue = queue[1:] {
			write(len(writes))
			t := queue[0].tensor
			ops = append(ops, op{kind: opResolve, segment: C.int(t.segment), index: C.int(t.firstPart), count: C.ushort(min(t.chunks, blocks))})
			writes = queue[0].writes
			slices.Reverse(writes)
		}
		write(pace)
	}
	round := 0
	for k := block; k < len(owners); k, round = k+blocks, round+1 {
		t := &tensors[owners[k]]
		o := op{kind: opMoments, segment: C.int(t.segment), index: C.int(k - t.first), u_place: nowhere, w_place: nowhere}
		class, def, wdef := "o", 0, 0
		if life := due(t) - round + 1; life <= places {
			for len(free) == 0 {
				write(1)
			}
			o.u_place = take()
			class, def, wdef = "r", 11, 11
			if holdW == 1 && len(free) >= life {
				o.w_place = take()
				class, def, wdef = "h", 111, 11
			}
		}
		if k-blocks < t.first {
			queue = append(queue, waiting{tensor: t})
		}
		w := o
		w.kind = opWrite
		o.w_cache, o.cache, o.out_cache = pol(class+"m", def)
		w.w_cache, w.cache, w.out_cache = pol(class+"w", wdef)
		queue[len(queue)-1].writes = append(queue[len(queue)-1].writes, w)
		ops = append(ops, o)
		if k+blocks >= t.first+t.chunks {
			ops = append(ops, op{kind: opPublish, segment: C.int(t.segment), index: C.int(t.firstPart + (k-t.first)%blocks)})
		}
		flush(round)
	}
	flush(round + 1 + lag)
	write(len(writes))
	return append(ops, op{kind: opEnd})
}
