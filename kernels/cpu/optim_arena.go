package cpu

/*
#include <stdlib.h>
#include "optim.h"
*/
import "C"

import (
	"errors"
	"unsafe"

	"github.com/drover-ml/drover/device"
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
