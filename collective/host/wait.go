package host

import (
	"errors"
	"fmt"
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// Falling asleep and being woken takes tens of microseconds, so a rank with a
	// core to itself spins for a few times that. On a stream of its own it runs
	// beside compute that wants the core, and spins only for a peer in mid-copy.
	foregroundSpin = 200 * time.Microsecond
	backgroundSpin = 20 * time.Microsecond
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
		return !e.inTheWay()
	case e.foreground:
		return time.Since(idle.since) < foregroundSpin
	}
	return time.Since(idle.since) < backgroundSpin
}

// inTheWay reports whether a rank that this one waits for seems to need its core.
// Other programs can push two ranks onto one although there are cores enough.
func (e *engine) inTheWay() bool {
	var core uint32
	_, _, errno := unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0)
	same := false
	for _, l := range e.blocked {
		same = l.pipe.onCore(core) || same
	}
	return same && errno == 0
}

// sleep waits in the kernel until a blocked link can move or hangs up, which an
// abort makes it do, or the call's context ends.
func (e *engine) sleep() (moved bool, err error) {
	if err := e.alarm.set(e.ctx); err != nil {
		return false, err
	}
	e.armed, e.polls = append(e.armed[:0], e.blocked...), e.polls[:0]
	for _, l := range e.armed {
		e.polls = append(e.polls, unix.PollFd{Fd: int32(l.pipe.descriptor()), Events: l.pipe.arm(l.reading, l.writing)})
	}
	e.polls = append(e.polls, unix.PollFd{Fd: int32(e.alarm.fd), Events: unix.POLLIN})
	if moved, err = e.pass(); err == nil && !moved {
		var timeout *unix.Timespec
		if e.mismatch != nil {
			e.nap = unix.NsecToTimespec(int64(max(time.Until(e.patience), 0)))
			timeout = &e.nap
		}
		if _, pollErr := unix.Ppoll(e.polls, timeout, nil); pollErr != nil && !errors.Is(pollErr, unix.EINTR) {
			err = fmt.Errorf("poll: %w", pollErr)
		}
	}
	for i, l := range e.armed {
		l.pipe.disarm(e.polls[i].Revents)
	}
	if e.polls[len(e.armed)].Revents != 0 {
		e.alarm.silence()
	}
	return moved, err
}
