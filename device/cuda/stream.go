package cuda

// #include "driver.h"
import "C"

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/drover-ml/drover/device"
)

// Stream is a CUDA stream. Every device.Stream of a Device is one.
type Stream struct {
	dev     *Device
	handle  atomic.Pointer[byte] // the CUstream that work goes to
	own     unsafe.Pointer       // the CUstream to destroy, if Drover made one
	failure atomic.Pointer[error]

	mu        sync.Mutex
	followers []*Stream // the streams that have waited for this one
}

// Stream implements device.Device.
func (d *Device) Stream() device.Stream { return d.main }

// NewStream implements device.Device. The stream has the highest priority, so
// that communication gets its few multiprocessors while large kernels wait.
func (d *Device) NewStream() (device.Stream, error) {
	var least, greatest C.int
	if err := check("read the stream priorities", C.drover_cuCtxGetStreamPriorityRange(d.context, &least, &greatest)); err != nil {
		return nil, err
	}
	s, err := d.newStream(greatest)
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (d *Device) newStream(priority C.int) (*Stream, error) {
	var handle unsafe.Pointer
	if err := check("make a stream", C.drover_cuStreamCreateWithPriority(d.context, &handle, C.CU_STREAM_NON_BLOCKING, priority)); err != nil {
		return nil, err
	}
	s := d.Borrow(handle)
	s.own = handle
	return s, nil
}

// Borrow returns a Stream over a CUstream of the caller's, which Close leaves
// alone. nil is CUDA's default stream.
func (d *Device) Borrow(handle unsafe.Pointer) *Stream {
	s := &Stream{dev: d}
	s.handle.Store((*byte)(handle))
	return s
}

// UseStream sends the main stream's work to a CUstream of the caller's from now
// on, where it runs after the work queued so far. nil is CUDA's default stream.
func (d *Device) UseStream(handle unsafe.Pointer) {
	if handle == d.main.Handle() {
		return
	}
	e, err := d.NewEvent()
	if err != nil {
		d.main.Fail(err)
		return
	}
	d.main.Record(e)
	d.main.handle.Store((*byte)(handle))
	d.main.Wait(e)
	d.main.Fail(e.Close())
}

// Handle returns the CUstream, for work that another library queues.
func (s *Stream) Handle() unsafe.Pointer { return unsafe.Pointer(s.handle.Load()) }

// Fail makes err the stream's failure, unless it is nil or the stream has one.
// It also fails every stream that has waited for this one, since work that was
// queued long before may yet turn out to have run on half the data.
func (s *Stream) Fail(err error) {
	if err == nil {
		return
	}
	first := err // a copy, so that err stays off the heap when it is nil
	if !s.failure.CompareAndSwap(nil, &first) {
		return
	}
	s.mu.Lock()
	followers := slices.Clone(s.followers)
	s.mu.Unlock()
	for _, follower := range followers {
		follower.Fail(err)
	}
}

// Err implements device.Stream.
func (s *Stream) Err() error {
	if err := s.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// Copy implements device.Stream. A copy to host memory that is not pinned makes
// the host wait.
func (s *Stream) Copy(dst, src device.Buffer) {
	if dst.Len() != src.Len() || dst.Type() != src.Type() {
		s.Fail(fmt.Errorf("cannot copy %v to %v", src, dst))
	}
	if s.Err() == nil && dst.Len() > 0 && dst.Ptr() != src.Ptr() {
		s.Fail(check("copy", C.drover_cuMemcpyAsync(s.dev.context, dst.Ptr(), src.Ptr(), C.size_t(dst.Bytes()), s.Handle())))
	}
}

// Zero implements device.Stream.
func (s *Stream) Zero(b device.Buffer) {
	if b.Len() > 0 && b.Space() == device.Host {
		s.Fail(fmt.Errorf("a GPU stream cannot clear %v", b))
	}
	s.fill(b.Ptr(), 0, b.Bytes())
}

func (s *Stream) fill(p unsafe.Pointer, value byte, bytes int) {
	if s.Err() == nil && bytes > 0 {
		s.Fail(check("fill memory", C.drover_cuMemsetD8Async(s.dev.context, p, C.uchar(value), C.size_t(bytes), s.Handle())))
	}
}

// Record implements device.Stream. It works on a failed stream too, whose
// earlier work may still be running.
func (s *Stream) Record(e device.Event) {
	ev := e.(*event)
	ev.stream.Store(s)
	s.Fail(check("record an event", C.drover_cuEventRecord(s.dev.context, ev.handle, s.Handle())))
}

// Wait implements device.Stream.
func (s *Stream) Wait(e device.Event) {
	ev := e.(*event)
	if leader := ev.stream.Load(); leader != nil && leader != s {
		leader.mu.Lock()
		if !slices.Contains(leader.followers, s) {
			leader.followers = append(leader.followers, s)
		}
		leader.mu.Unlock()
		s.Fail(leader.Err())
	}
	s.Fail(check("wait for an event", C.drover_cuStreamWaitEvent(s.dev.context, s.Handle(), ev.handle, 0)))
}

// Sync implements device.Stream.
func (s *Stream) Sync(ctx context.Context) error {
	return poll(ctx, func() (bool, error) {
		code := C.drover_cuStreamQuery(s.dev.context, s.Handle())
		if code == C.CUDA_ERROR_NOT_READY {
			return false, nil
		}
		s.Fail(check("work on the GPU failed", code))
		return true, s.Err()
	})
}

// Close implements device.Stream.
func (s *Stream) Close() error {
	if s == s.dev.main {
		return nil
	}
	return s.release()
}

func (s *Stream) release() error {
	own := s.own
	if own == nil {
		return nil
	}
	s.own = nil
	return check("destroy a stream", C.drover_cuStreamDestroy_v2(s.dev.context, own))
}

// poll waits for done. The driver's own waits cannot be cancelled, and would
// hold a thread for ever behind a collective whose peer has died. Short waits
// spin; longer ones sleep for a small share of the time that they have taken.
func poll(ctx context.Context, done func() (bool, error)) error {
	const spin, longestNap = 200 * time.Microsecond, time.Millisecond
	for start := time.Now(); ; {
		if ok, err := done(); ok {
			return err
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if waited := time.Since(start); waited > spin {
			// time.Sleep would round a short nap up to a millisecond.
			nap := unix.NsecToTimespec(int64(min(waited/32, longestNap)))
			_ = unix.Nanosleep(&nap, nil) // a signal only shortens it
		}
	}
}
