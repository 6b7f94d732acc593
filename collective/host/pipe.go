package host

import "errors"

// lineBytes is a cache line, and a multiple of every element's size. Messages are
// cut only at its multiples, so that no element is ever split.
const lineBytes = 64

var errHungUp = errors.New("the connection was closed")

// pipe carries messages to and from one peer, in order, and never blocks. Both
// ends know each message's length, and hand over all that remains of it.
type pipe interface {
	// write sends a prefix of p. more says that another message follows at once.
	write(p []byte, more bool) (int, error)
	// read fills a prefix of p.
	read(p []byte) (int, error)
	// peek returns what has arrived of a message of which rest bytes remain,
	// and skip consumes n of them. A message is either read or peeked at.
	peek(rest int) ([]byte, error)
	skip(n int)

	// arm returns the poll events on descriptor that announce a chance to read or
	// write. The caller must try once more before it polls, and then call disarm
	// with the events that happened.
	arm(reading, writing bool) int16
	disarm(happened int16)
	descriptor() int
	// shared reports whether trying is so cheap that it is worth spinning.
	shared() bool
	// onCore notes where this rank waits, and reports whether the peer last waited there too.
	onCore(core uint32) bool
	close()
}
