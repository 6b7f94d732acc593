package cpu

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/drover-ml/drover/device"
)

// point is the end of a stream's task. The zero point has always been reached.
type point struct {
	stream *stream
	task   uint64
}

func (p point) reached() bool {
	if p.stream == nil || !p.stream.queued {
		return true
	}
	p.stream.mu.Lock()
	defer p.stream.mu.Unlock()
	return p.task <= p.stream.ended
}

// err returns the failure of the work before a point that has been reached.
func (p point) err() error {
	if p.stream != nil {
		if f := p.stream.failure.Load(); f != nil && f.task <= p.task {
			return f.err
		}
	}
	return nil
}

func (p point) await(ctx context.Context) error {
	s := p.stream
	if s == nil || !s.queued {
		return p.err()
	}
	s.mu.Lock()
	if p.task <= s.ended {
		s.mu.Unlock()
		return p.err()
	}
	me := waiter{p.task, wakeChannels.Get().(chan struct{})}
	s.waiters = append(s.waiters, me)
	s.mu.Unlock()
	select {
	case <-me.wake:
		wakeChannels.Put(me.wake)
		return p.err()
	case <-ctx.Done(): // the channel may hold a value by now, so it is not reused
		s.mu.Lock()
		defer s.mu.Unlock()
		s.waiters = slices.DeleteFunc(s.waiters, func(w waiter) bool { return w == me })
		return context.Cause(ctx)
	}
}

type event struct {
	mu    sync.Mutex
	point point     // where it was last recorded
	at    time.Time // when that was reached, or zero
}

func (e *event) load() (point, time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.point, e.at
}

func (e *event) moveTo(p point) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.point, e.at = p, time.Time{}
}

// stamp notes when p was reached, unless the event has been recorded again.
func (e *event) stamp(p point, now time.Time) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.point == p {
		e.at = now
	}
}

func (e *event) Reached() (bool, error) {
	if p, _ := e.load(); p.reached() {
		return true, p.err()
	}
	return false, nil
}

func (e *event) Sync(ctx context.Context) error {
	p, _ := e.load()
	return p.await(ctx)
}

func (e *event) Since(start device.Event) (time.Duration, error) {
	_, from := start.(*event).load()
	_, to := e.load()
	if from.IsZero() || to.IsZero() {
		return 0, errors.New("both events must be recorded and reached before they are timed")
	}
	return to.Sub(from), nil
}

func (e *event) Close() error { return nil }
