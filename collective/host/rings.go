package host

import (
	"errors"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	ringsHeaderBytes = 4096
	minRingBytes     = 32 << 10
	maxRingBytes     = 512 << 10
	// rankRingBytes is the shared memory that a rank aims to send through in all.
	rankRingBytes = 4 << 20
	// pieces is how many parts of a ring can be on their way at once: the
	// reader empties one while the writer fills the next.
	pieces = 8
)

// ringBytes sizes the rings of a host with this many ranks.
func ringBytes(ranks int) int {
	size := maxRingBytes
	for size > minRingBytes && size*(ranks-1) > rankRingBytes {
		size /= 2
	}
	return size
}

// counter has two cache lines to itself, since processors fetch them in pairs.
type counter struct {
	atomic.Uint64
	_ [2*lineBytes - 8]byte
}

// side is what one rank of a pair publishes.
type side struct {
	written, consumed counter // bytes so far, in whole lines
	asleep            counter // 1 asks the other to ring after it has moved either
	core              counter // where it last waited, counted from 1
}

// rings is a pipe through shared memory: a ring of bytes in each direction. The
// socket between the ranks is a doorbell, and hangs up when one of them dies.
type rings struct {
	bell         int
	mem          []byte
	mine, theirs *side
	out, in      []byte

	written, consumed uint64 // mine
	arrived, freed    uint64 // theirs, when last seen; looking costs a cache miss
	hungUp            bool
	chimes            [64]byte
}

func newRings(bell int, mem []byte, first bool) *rings {
	sides := (*[2]side)(unsafe.Pointer(&mem[0]))
	data := mem[ringsHeaderBytes:]
	r := &rings{bell: bell, mem: mem, mine: &sides[0], theirs: &sides[1], out: data[:len(data)/2], in: data[len(data)/2:]}
	if !first {
		r.mine, r.theirs, r.out, r.in = r.theirs, r.mine, r.in, r.out
	}
	return r
}

func wholeLines(n int) int { return (n + lineBytes - 1) &^ (lineBytes - 1) }

func (r *rings) write(p []byte, _ bool) (int, error) {
	size := len(r.out)
	at := int(r.written) & (size - 1)
	n := min(len(p), size-at, size/pieces)
	if size-int(r.written-r.freed) < n {
		r.freed = r.theirs.consumed.Load()
		if n = min(n, size-int(r.written-r.freed)); n == 0 {
			return 0, r.stalled()
		}
	}
	copy(r.out[at:], p[:n])
	r.written += uint64(wholeLines(n))
	r.mine.written.Store(r.written)
	r.wake()
	return n, nil
}

func (r *rings) peek(rest int) ([]byte, error) {
	size := len(r.in)
	at := int(r.consumed) & (size - 1)
	n := min(rest, size-at, size/pieces)
	if int(r.arrived-r.consumed) < n {
		r.arrived = r.theirs.written.Load()
		if n = min(n, int(r.arrived-r.consumed)); n == 0 {
			return nil, r.stalled()
		}
	}
	return r.in[at : at+n], nil
}

func (r *rings) skip(n int) {
	r.consumed += uint64(wholeLines(n))
	r.mine.consumed.Store(r.consumed)
	r.wake()
}

func (r *rings) read(p []byte) (int, error) {
	data, err := r.peek(len(p))
	if len(data) > 0 {
		r.skip(copy(p, data))
	}
	return len(data), err
}

// stalled makes a dead peer an error only once nothing more can be done: what it
// wrote before it left is still good.
func (r *rings) stalled() error {
	if r.hungUp {
		return errHungUp
	}
	return nil
}

// wake cannot miss a sleeper. It looks at the flag after publishing, the sleeper
// looks at the counters after raising the flag, and atomics keep their order.
func (r *rings) wake() {
	if r.theirs.asleep.Load() == 1 && r.theirs.asleep.CompareAndSwap(1, 0) {
		_, _ = send(r.bell, r.chimes[:1], 0) // a full bell is ringing already, and a dead peer shows in poll
	}
}

func (r *rings) arm(_, _ bool) int16 {
	r.mine.asleep.Store(1)
	return unix.POLLIN
}

func (r *rings) disarm(happened int16) {
	r.mine.asleep.Store(0)
	if happened != 0 {
		_, err := receive(r.bell, r.chimes[:])
		r.hungUp = r.hungUp || errors.Is(err, errHungUp) || errors.Is(err, unix.ECONNRESET)
	}
}

func (r *rings) descriptor() int { return r.bell }

func (r *rings) shared() bool { return true }

func (r *rings) onCore(core uint32) bool {
	mark := uint64(core) + 1
	if r.mine.core.Load() != mark { // a store would take the line from the peer's cache
		r.mine.core.Store(mark)
	}
	return r.theirs.core.Load() == mark
}

func (r *rings) close() {
	unix.Close(r.bell)
	unmap(r.mem)
}
