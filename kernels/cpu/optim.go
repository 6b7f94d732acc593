package cpu

/*
#include <stdlib.h>
#include "optim.h"
#include "../internal/arith/arith.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/internal/check"
)

// Go writes these and C reads them. Each line compiles only if the sizes agree.
var (
	_ [C.sizeof_drover_policy]byte = [unsafe.Sizeof(kernels.Policy{})]byte{}
	_ [C.sizeof_drover_group]byte  = [unsafe.Sizeof(kernels.Group{})]byte{}
	_ [C.sizeof_drover_state]byte  = [unsafe.Sizeof(kernels.State{})]byte{}
)

const (
	// waveElements, for each thread, is where a wave of small tensors is closed:
	// enough work to pay for the threads' meeting twice.
	waveElements = 128 << 10
	// keepElements is the longest tensor whose direction LAMB keeps between its
	// passes. Beyond the cache, writing and reading it costs more than reading
	// the moments again.
	keepElements = 4 << 20
)

var errPreparedClosed = errors.New("an optimizer's kernel was used after Close")

// arena is C memory that is freed together. The tables of a prepared kernel
// live in it, because cgo would search Go memory for pointers at every call.
type arena struct {
	blocks []unsafe.Pointer
	// operands keeps the Go slices among them from the garbage collector, which
	// does not look in the tables.
	operands any
	closed   bool
}

// allocate returns n zeroed elements on a cache line's boundary. Like make, it
// crashes the program if memory has run out.
func allocate[T any](a *arena, n int) []T {
	const line = 64
	var one T
	bytes := n * int(unsafe.Sizeof(one))
	block := C.malloc(C.size_t(bytes + line))
	a.blocks = append(a.blocks, block)
	start := unsafe.Add(block, -uintptr(block)%line)
	clear(unsafe.Slice((*byte)(start), bytes))
	return unsafe.Slice((*T)(start), n)
}

func (a *arena) Close() error {
	for _, block := range a.blocks {
		C.free(block)
	}
	*a = arena{closed: true}
	return nil
}

// unless returns err, or else the error of using a closed kernel.
func (a *arena) unless(err error) error {
	if err == nil && a.closed {
		return errPreparedClosed
	}
	return err
}

// chunked cuts segments, which are in the arena, into tasks.
func (a *arena) chunked(segments []C.drover_segment) C.drover_work {
	count := C.int64_t(0)
	for i := range segments {
		s := &segments[i]
		s.first_chunk = count
		count += (s.len + C.DROVER_CHUNK - 1) / C.DROVER_CHUNK
		s.end_chunk = count
	}
	chunks := allocate[C.drover_chunk](a, int(count))
	for i := range segments {
		s := &segments[i]
		for c := s.first_chunk; c < s.end_chunk; c++ {
			first := (c - s.first_chunk) * C.DROVER_CHUNK
			chunks[c] = C.drover_chunk{segment: s, first: first, end: min(first+C.DROVER_CHUNK, s.len)}
		}
	}
	return C.drover_work{
		segments: unsafe.SliceData(segments), segment_count: C.int64_t(len(segments)),
		chunks: unsafe.SliceData(chunks), chunk_count: count,
	}
}

// address returns where a buffer starts, or nil if it is absent.
func address[T any](b device.Buffer) *T {
	if b.Len() == 0 {
		return nil
	}
	return (*T)(b.Ptr())
}

type norm struct {
	arena
	set  *Set
	work *C.drover_work
}

// NewNorm implements kernels.Optimizer.
func (s *Set) NewNorm(grads []device.Buffer) (kernels.Norm, error) {
	if err := errors.Join(check.Norm(grads), check.OptimizerSpace(device.Host, kernels.UpdateSpec{}, grads...)); err != nil {
		return nil, err
	}
	n := &norm{arena: arena{operands: slices.Clone(grads)}, set: s}
	segments := allocate[C.drover_segment](&n.arena, len(grads))
	for i, g := range grads {
		segments[i] = C.drover_segment{grad: buf(g), len: C.int64_t(g.Len())}
	}
	n.work = &allocate[C.drover_work](&n.arena, 1)[0]
	*n.work = n.chunked(segments)
	return n, nil
}

func (n *norm) SumSquares(out device.Buffer) {
	if n.set.ready(out, n.unless(check.SumSquares(out))) {
		device.Elements[float64](out)[0] = float64(C.drover_sum_squares(n.set.team, n.work))
	}
}

func (n *norm) Clip(sumSquares, lossScale device.Buffer, scale, limit float64) {
	if n.set.ready(sumSquares, n.unless(check.Clip(sumSquares, lossScale, scale, limit))) && n.set.ready(lossScale, nil) {
		length := math.Sqrt(device.Elements[float64](sumSquares)[0]) * scale / float64(device.Elements[float32](lossScale)[0])
		C.drover_clip_by_norm(n.set.team, n.work, C.double(length), C.double(limit))
	}
}

type update struct {
	arena
	set  *Set
	spec *C.drover_update
}

// NewUpdate implements kernels.Optimizer.
func (s *Set) NewUpdate(spec kernels.UpdateSpec) (kernels.Update, error) {
	if err := errors.Join(check.Update(spec), check.OptimizerSpace(device.Host, spec)); err != nil {
		return nil, err
	}
	if s.team == nil {
		return nil, fmt.Errorf("update: %w", errPreparedClosed)
	}
	spec.Segments = slices.Clone(spec.Segments)
	u := &update{arena: arena{operands: spec}, set: s}
	segments := allocate[C.drover_segment](&u.arena, len(spec.Segments))
	for i, from := range spec.Segments {
		segments[i] = segment(spec.Rule, from)
	}
	waveEnds := u.waves(segments, waveElements*int(C.drover_threads(s.team)))
	policy := allocate[kernels.Policy](&u.arena, 1)
	policy[0] = spec.Policy
	groups := check.Groups(spec)

	u.spec = &allocate[C.drover_update](&u.arena, 1)[0]
	*u.spec = C.drover_update{
		work:         u.chunked(segments),
		rule:         C.int(spec.Rule),
		policy:       unsafe.Pointer(&policy[0]),
		groups:       spec.Groups.Ptr(),
		group_count:  C.int(groups),
		coefs:        unsafe.Pointer(unsafe.SliceData(allocate[C.drover_coef](&u.arena, groups))),
		state:        spec.State.Ptr(),
		sum_squares:  address[C.double](spec.SumSquares),
		shared_norms: address[C.double](spec.SharedNorms),
		shared_len:   C.int64_t(spec.SharedNorms.Len()),
		ratios:       address[C.float](spec.Ratios),
		wave_ends:    unsafe.SliceData(waveEnds),
		wave_count:   C.int64_t(len(waveEnds)),
	}
	return u, nil
}

func segment(rule kernels.Rule, from kernels.Segment) C.drover_segment {
	s := C.drover_segment{
		grad: buf(from.Grad), weight: buf(from.Weight),
		m: address[C.float](from.M), v: address[C.float](from.V),
		len: C.int64_t(from.Weight.Len()), group: C.int(from.Group), slot: -1,
	}
	if from.Master.Len() > 0 {
		s.weight, s.copy = buf(from.Master), buf(from.Weight)
	}
	if rule == kernels.LAMB && from.Adapt {
		s.adapt = 1
	}
	if from.Shared {
		s.slot = C.int(from.Slot)
	}
	return s
}

// waves groups the segments into waves and returns where each ends. It gives
// those that keep their direction a place in scratch memory that every wave
// uses afresh. Whether one does depends on its length alone, so that the number
// of threads, which sets the size of a wave, changes no result.
func (u *update) waves(segments []C.drover_segment, size int) []C.int64_t {
	ends := allocate[C.int64_t](&u.arena, len(segments))[:0]
	offsets := map[int]int{}
	adapted, kept, mostKept := 0, 0, 0
	for i := range segments {
		s := &segments[i]
		if n := int(s.len); s.adapt == 1 && s.slot < 0 && n > 0 {
			adapted += n
			if n <= keepElements {
				offsets[i] = kept
				kept += (n + 15) &^ 15
				mostKept = max(mostKept, kept)
			}
		}
		if adapted >= size || i == len(segments)-1 {
			ends, adapted, kept = append(ends, C.int64_t(i+1)), 0, 0
		}
	}
	scratch := allocate[C.float](&u.arena, mostKept)
	for i, offset := range offsets {
		segments[i].u = &scratch[offset]
	}
	return ends
}

func (u *update) Apply() {
	if u.set.ready(device.Buffer{}, u.unless(nil)) {
		C.drover_apply(u.set.team, u.spec)
	}
}

func (u *update) Finish() {
	if u.set.ready(device.Buffer{}, u.unless(nil)) {
		C.drover_finish(u.set.team, u.spec)
	}
}
