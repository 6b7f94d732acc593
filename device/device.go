// Package device describes the memory and the queues of work of a CPU or a GPU.
//
// Work is put on a Stream and runs in the order it was put there; an Event
// orders work between streams. Putting work on a stream returns no error: the
// first failure sticks to the stream, later work is dropped, and Err and Sync
// report it. So a step reads as its arithmetic and is checked once.
package device

import (
	"context"
	"time"
)

// Device owns memory and streams. Its methods may be called from any goroutine.
type Device interface {
	// Name describes the hardware to a person.
	Name() string
	// Space says where the buffers of Alloc live: Host or GPU.
	Space() Space
	// Alloc returns n zeroed elements, aligned to at least 256 bytes.
	Alloc(t DType, n int) (Buffer, error)
	// AllocPinned returns n zeroed elements of host memory that a stream can
	// copy to and from without making the host wait.
	AllocPinned(t DType, n int) (Buffer, error)
	// Free takes back a buffer from Alloc or AllocPinned. Its memory is not
	// handed out again before the work now queued on users has run.
	Free(b Buffer, users ...Stream) error
	// Memory reports on the memory behind Alloc.
	Memory() (Memory, error)
	// Stream returns the stream that kernels run on.
	Stream() Stream
	// NewStream returns a stream whose work runs beside that of the others.
	NewStream() (Stream, error)
	// NewEvent returns an event that counts as reached until it is recorded.
	NewEvent() (Event, error)
	// Close releases the device and all its memory.
	Close() error
}

// Memory is a device's memory, in bytes.
type Memory struct {
	InUse     int // handed out by Alloc and not yet freed
	Peak      int // the most that InUse has been
	Available int // what Alloc could still hand out, at best
	Total     int
}

// Stream is a queue of work. One goroutine at a time may add to it.
type Stream interface {
	// Copy copies between buffers of one type and length, in any two spaces
	// that the device can reach. Host memory must stay as it is until then.
	// On a GPU, host memory that is not pinned may make Copy itself wait for the
	// work before it, with no deadline: Sync first if that work might hang.
	Copy(dst, src Buffer)
	// Zero clears a buffer.
	Zero(b Buffer)
	// Record makes e stand for the work queued so far.
	Record(e Event)
	// Wait holds later work back until e, as last recorded, is reached.
	Wait(e Event)
	// Sync waits for all queued work, and returns the stream's first failure.
	Sync(ctx context.Context) error
	// Err returns the first failure known so far, without waiting.
	Err() error
	// Close releases a stream from NewStream.
	Close() error
}

// HostStream is a Stream whose work is Go code.
type HostStream interface {
	Stream
	// Run queues work. An error from it becomes the stream's failure.
	Run(work func() error)
}

// Event marks a point in a stream. It may be recorded again and again.
type Event interface {
	// Reached reports whether the work before the point has ended, and its
	// failure if it had one.
	Reached() (bool, error)
	// Sync waits until the point is reached.
	Sync(ctx context.Context) error
	// Since returns the time between two events that have been reached.
	Since(start Event) (time.Duration, error)
	// Close releases the event.
	Close() error
}
