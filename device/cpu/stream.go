package cpu

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/internal/pool"
)

// stream runs work in the caller, or on a goroutine if it is queued.
type stream struct {
	device  *Device
	queued  bool
	failure atomic.Pointer[error]

	mu       sync.Mutex
	backlog  []func()
	draining bool // a goroutine is running the backlog
}

// submit runs task in order, whether or not the stream has failed.
func (s *stream) submit(task func()) {
	if !s.queued {
		task()
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.backlog = append(s.backlog, task)
	if !s.draining {
		s.draining = true
		s.device.busy.Add(1)
		go s.drain()
	}
}

func (s *stream) drain() {
	defer s.device.busy.Add(-1)
	for {
		s.mu.Lock()
		tasks := s.backlog
		s.backlog, s.draining = nil, len(tasks) > 0
		s.mu.Unlock()
		if len(tasks) == 0 {
			return
		}
		for _, task := range tasks {
			task()
		}
	}
}

func (s *stream) Run(work func() error) {
	s.submit(func() {
		if s.Err() != nil {
			return
		}
		err := pool.ErrClosed // the work's memory may be gone
		if !s.device.closed.Load() {
			err = work()
		}
		if err != nil {
			s.fail(err)
		}
	})
}

func (s *stream) fail(err error) { s.failure.CompareAndSwap(nil, &err) }

func (s *stream) Copy(dst, src device.Buffer) {
	s.Run(func() error {
		if dst.Len() != src.Len() || dst.Type() != src.Type() || dst.Space() == device.GPU || src.Space() == device.GPU {
			return fmt.Errorf("a CPU stream cannot copy %v to %v", src, dst)
		}
		copy(device.Elements[byte](dst), device.Elements[byte](src))
		return nil
	})
}

func (s *stream) Zero(b device.Buffer) {
	s.Run(func() error {
		if b.Space() == device.GPU {
			return fmt.Errorf("a CPU stream cannot clear %v", b)
		}
		clear(device.Elements[byte](b))
		return nil
	})
}

func (s *stream) Record(e device.Event) {
	p := &point{reached: make(chan struct{})}
	e.(*event).last.Store(p)
	s.submit(func() {
		p.at, p.err = time.Now(), s.Err()
		close(p.reached)
	})
}

// Wait has no deadline of its own: work that can block, such as a collective,
// carries one, and its failure reaches the event.
func (s *stream) Wait(e device.Event) {
	if p := e.(*event).last.Load(); p != nil {
		s.Run(func() error {
			<-p.reached
			return p.err
		})
	}
}

func (s *stream) Sync(ctx context.Context) error {
	if !s.queued {
		return s.Err()
	}
	var e event
	s.Record(&e)
	return e.Sync(ctx)
}

func (s *stream) Err() error {
	if err := s.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (s *stream) Close() error { return nil }

// point is one recording of an event. at and err are set before reached closes.
type point struct {
	reached chan struct{}
	at      time.Time
	err     error
}

func (p *point) done() bool {
	select {
	case <-p.reached:
		return true
	default:
		return false
	}
}

type event struct{ last atomic.Pointer[point] }

func (e *event) Reached() (bool, error) {
	p := e.last.Load()
	switch {
	case p == nil:
		return true, nil
	case p.done():
		return true, p.err
	default:
		return false, nil
	}
}

func (e *event) Sync(ctx context.Context) error {
	if reached, err := e.Reached(); reached {
		return err
	}
	p := e.last.Load()
	select {
	case <-p.reached:
		return p.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (e *event) Since(start device.Event) (time.Duration, error) {
	from, to := start.(*event).last.Load(), e.last.Load()
	if from == nil || to == nil || !from.done() || !to.done() {
		return 0, errors.New("both events must be recorded and reached before they are timed")
	}
	return to.at.Sub(from.at), nil
}

func (e *event) Close() error { return nil }
