package cpu

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/internal/pool"
)

func queue(t *testing.T, d *Device) device.HostStream {
	s, err := d.NewStream()
	check(t, err)
	return s.(device.HostStream)
}

// blocked returns a stream whose first work has begun, and lasts until release.
func blocked(t *testing.T, d *Device) (s device.HostStream, release func()) {
	begun, gate := make(chan struct{}), make(chan struct{})
	s, release = queue(t, d), sync.OnceFunc(func() { close(gate) })
	t.Cleanup(release)
	s.Run(func() error { close(begun); <-gate; return nil })
	<-begun
	return s, release
}

func newEvent(t *testing.T, d *Device) device.Event {
	e, err := d.NewEvent()
	check(t, err)
	return e
}

func TestWorkRunsInOrder(t *testing.T) {
	d := open(t)
	for _, s := range []device.HostStream{d.Stream().(device.HostStream), queue(t, d)} {
		var got, want []int
		for i := range 1000 {
			s.Run(func() error { got = append(got, i); return nil })
			want = append(want, i)
		}
		check(t, s.Sync(t.Context()))
		if !slices.Equal(got, want) {
			t.Errorf("ran %v", got)
		}
	}
}

func TestWaitHoldsToTheRecordingBeforeIt(t *testing.T) {
	d := open(t)
	producer, release := blocked(t, d)
	consumer, e := queue(t, d), newEvent(t, d)
	consumer.Wait(e) // never recorded, so it holds nothing
	check(t, consumer.Sync(t.Context()))

	middle, out := floats(t, d, 3), make([]float32, 3)
	producer.Copy(middle, device.Of([]float32{1, 2, 3}))
	producer.Record(e)
	if reached, _ := e.Reached(); reached {
		t.Error("an event was reached behind work that has not run")
	}
	consumer.Wait(e)
	d.Stream().Record(e) // reached at once, which must not let the consumer go
	consumer.Zero(middle.Slice(1, 2))
	consumer.Copy(device.Of(out), middle)
	runtime.Gosched()
	release()
	check(t, consumer.Sync(t.Context()))
	if !slices.Equal(out, []float32{1, 0, 3}) {
		t.Errorf("got %v", out)
	}
}

func TestTheFirstFailureSticksAndCrossesEvents(t *testing.T) {
	d := open(t)
	s, before, after, first := queue(t, d), newEvent(t, d), newEvent(t, d), errors.New("first")
	s.Record(before)
	s.Run(func() error { return first })
	s.Run(func() error { t.Error("work ran after a failure"); return nil })
	s.Record(after)
	d.Stream().Wait(after)
	check(t, before.Sync(t.Context()))
	for i, err := range []error{s.Sync(t.Context()), s.Err(), after.Sync(t.Context()), d.Stream().Err()} {
		if !errors.Is(err, first) {
			t.Errorf("report %d is %v", i, err)
		}
	}
}

func TestBadCopiesFailTheStream(t *testing.T) {
	d := open(t)
	dst := floats(t, d, 2)
	for _, src := range []device.Buffer{dst.Slice(0, 1), dst.As(device.Int32), device.At(dst.Ptr(), device.Float32, 2, device.GPU)} {
		s := queue(t, d)
		if s.Copy(dst, src); s.Sync(t.Context()) == nil {
			t.Errorf("copied %v to %v", src, dst)
		}
	}
}

func TestSyncHonoursItsContext(t *testing.T) {
	s, release := blocked(t, open(t))
	cause := errors.New("gave up")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(cause)
	if err := s.Sync(ctx); !errors.Is(err, cause) {
		t.Errorf("got %v", err)
	}
	release()
	check(t, s.Sync(t.Context()))
}

func TestSinceNeedsReachedEvents(t *testing.T) {
	d := open(t)
	start, end := newEvent(t, d), newEvent(t, d)
	d.Stream().Record(start)
	s, release := blocked(t, d)
	s.Record(end)
	if _, err := end.Since(start); err == nil {
		t.Error("timed an event that was not reached")
	}
	release()
	check(t, end.Sync(t.Context()))
	if took, err := end.Since(start); err != nil || took <= 0 {
		t.Errorf("got %v, %v", took, err)
	}
}

func TestCloseWaitsForRunningWorkAndDropsTheRest(t *testing.T) {
	d := Open()
	b, s, begun := floats(t, d, 100), queue(t, d), make(chan struct{})
	s.Run(func() error {
		for close(begun); !d.closed.Load(); {
			runtime.Gosched()
		}
		device.Elements[float32](b)[0] = 1 // faults if Close did not wait
		return nil
	})
	s.Zero(b)
	<-begun
	check(t, d.Close())
	if err := s.Sync(t.Context()); !errors.Is(err, pool.ErrClosed) {
		t.Errorf("got %v", err)
	}
}

func TestASteadyStepAllocatesNothing(t *testing.T) {
	if testing.Short() {
		t.Skip("under the race detector, sync.Pool drops values on purpose")
	}
	d := open(t)
	main, side, ready, done := d.Stream(), queue(t, d), newEvent(t, d), newEvent(t, d)
	a, b, ctx := floats(t, d, 100), floats(t, d, 100), t.Context()
	if allocs := testing.AllocsPerRun(200, func() {
		main.Zero(a)
		main.Record(ready)
		side.Wait(ready)
		side.Copy(b, a)
		side.Record(done)
		main.Wait(done)
		if ready.Sync(ctx) != nil || side.Sync(ctx) != nil {
			t.Error("a stream failed")
		}
	}); allocs > 0 {
		t.Errorf("a step allocates %v times", allocs)
	}
}
