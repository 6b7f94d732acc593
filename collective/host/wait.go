package host

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Falling asleep and being woken takes tens of microseconds, so a rank with a
	// core to itself spins for a few times that. On a stream of its own it runs
	// beside compute that wants the core, and spins only for a peer in mid-copy.
	foregroundSpin = 200 * time.Microsecond
	backgroundSpin = 20 * time.Microsecond
	// checkInterval is how often a sleeping call looks at its context. Asking the
	// context to wake it instead would allocate in every call.
	checkInterval = 20 * time.Millisecond
)

// idleness is how long a round has not moved.
type idleness struct {
	passes int
	since  time.Time
	weary  bool // spinning did not help
}

// wait passes some time after a pass that moved nothing. It never spins for the
// network, nor where ranks outnumber cores.
func (e *engine) wait(idle *idleness) (moved bool, err error) {
	if !idle.weary && e.spin(idle) {
		return false, nil
	}
	idle.weary = true
	runtime.Gosched() // poll holds on to this thread's share of GOMAXPROCS for a while
	return e.sleep()
}

func (e *engine) spin(idle *idleness) bool {
	const passesPerLook = 32 // the clock costs more than a pass
	if idle.passes++; idle.passes == 1 {
		for _, l := range e.blocked {
			if !l.pipe.shared() {
				return false
			}
		}
	}
	switch {
	case idle.passes%passesPerLook != 0:
		return true
	case e.crowded:
		return false
	case idle.passes == passesPerLook:
		idle.since = time.Now()
		return true
	case e.foreground:
		return time.Since(idle.since) < foregroundSpin
	}
	return time.Since(idle.since) < backgroundSpin
}

// sleep waits in the kernel until a blocked link can move or hangs up.
func (e *engine) sleep() (moved bool, err error) {
	e.armed, e.polls = append(e.armed[:0], e.blocked...), e.polls[:0]
	for _, l := range e.armed {
		e.polls = append(e.polls, unix.PollFd{Fd: int32(l.pipe.descriptor()), Events: l.pipe.arm(l.reading, l.writing)})
	}
	if moved, err = e.pass(); err == nil && !moved {
		e.nap = unix.NsecToTimespec(int64(checkInterval))
		if _, pollErr := unix.Ppoll(e.polls, &e.nap, nil); pollErr != nil && !errors.Is(pollErr, unix.EINTR) {
			err = fmt.Errorf("poll: %w", pollErr)
		}
	}
	for i, l := range e.armed {
		l.pipe.disarm(e.polls[i].Revents)
	}
	return moved, err
}
