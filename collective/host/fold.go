package host

/*
#cgo CFLAGS: -O3
#cgo noescape drover_fold
#cgo nocallback drover_fold
#include <stddef.h>
#include <stdint.h>
void drover_fold(int type, int reduction, void *dst, const uintptr_t *inputs, int count, size_t n, int divisor);
*/
import "C"

import (
	"unsafe"

	"github.com/drover-ml/drover/collective"
)

// fold reduces one block of each of some ranks into dst, straight from the pipes.
type fold struct {
	dst, own []byte // what remains of the result, and of this rank's contribution
	from     []int  // in the order in which they are combined; this rank is among them
	call     collective.Call
	divisor  int // applies to an average
	// trailsSends says that own is also being sent, and may be dst. No byte is
	// then overwritten before every peer has been sent it.
	trailsSends bool
}

// advance folds as much as has arrived from all of f's ranks.
func (e *engine) advance(f *fold) (moved bool, err error) {
	n := len(f.dst)
	e.inputs = e.inputs[:0]
	for _, peer := range f.from {
		data := f.own
		if l := e.links[peer]; l != nil {
			if l.received < len(l.in) { // its header comes first
				n = 0
				continue
			}
			if data, err = l.pipe.peek(len(f.dst)); err != nil {
				return false, l.explain(err, e.dead)
			}
			if len(data) == 0 {
				e.block(l, &l.reading)
			}
			if f.trailsSends && l.sent < len(l.out) {
				n = min(n, (len(f.dst)-len(l.out[len(l.out)-1].rest()))&^(lineBytes-1))
			}
		}
		n = min(n, len(data))
		e.inputs = append(e.inputs, uintptr(unsafe.Pointer(unsafe.SliceData(data))))
	}
	if n == 0 {
		return false, nil
	}
	if divides := f.call.Reduction == collective.Average && f.divisor > 1; len(f.from) > 1 || divides {
		combine(f.dst[:n], e.inputs, f.call, f.divisor)
	} else {
		move(f.dst, f.own[:n])
	}
	for _, peer := range f.from {
		if l := e.links[peer]; l != nil {
			l.pipe.skip(n)
		}
	}
	if f.dst, f.own = f.dst[n:], f.own[n:]; len(f.dst) == 0 {
		e.folded++
	}
	return true, nil
}

// combine reduces the inputs into dst, which may be one of them. They are plain
// addresses since cgo refuses a list of Go pointers; the fold and the pipes keep
// them alive, and the heap does not move.
func combine(dst []byte, inputs []uintptr, call collective.Call, divisor int) {
	C.drover_fold(C.int(call.Type), C.int(call.Reduction), unsafe.Pointer(&dst[0]), (*C.uintptr_t)(unsafe.Pointer(&inputs[0])),
		C.int(len(inputs)), C.size_t(len(dst)/call.Type.Size()), C.int(divisor))
}
