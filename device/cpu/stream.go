package cpu

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/internal/pool"
)

// stream runs work in the caller, or on a goroutine if it is queued.
//
// A queued stream numbers its tasks from 1, and a point in it is such a number.
// Tasks and points are plain values, so a steady step allocates nothing here.
type stream struct {
	device    *Device
	queued    bool
	drainFunc func() // s.drain; a go statement on the method would allocate
	failure   atomic.Pointer[failure]

	mu               sync.Mutex
	backlog, spare   []task
	submitted, ended uint64
	draining         bool // a goroutine is running the backlog
	waiters          []waiter
}

type failure struct {
	err  error
	task uint64
}

type taskKind uint8

const (
	runTask taskKind = iota
	copyTask
	zeroTask
	waitTask
	recordTask
)

type task struct {
	kind     taskKind
	number   uint64
	work     func() error
	dst, src device.Buffer
	point    point
	event    *event
}

// waiter is sent one value when a task has ended.
type waiter struct {
	task uint64
	wake chan struct{}
}

var wakeChannels = sync.Pool{New: func() any { return make(chan struct{}, 1) }}

func newQueue(d *Device) *stream {
	s := &stream{device: d, queued: true}
	s.drainFunc = s.drain
	return s
}

func (s *stream) Run(work func() error)       { s.submit(task{kind: runTask, work: work}) }
func (s *stream) Copy(dst, src device.Buffer) { s.submit(task{kind: copyTask, dst: dst, src: src}) }
func (s *stream) Zero(b device.Buffer)        { s.submit(task{kind: zeroTask, dst: b}) }
func (s *stream) Record(e device.Event)       { s.submit(task{kind: recordTask, event: e.(*event)}) }

// Wait has no deadline of its own: work that can block, such as a collective,
// carries one, and its failure reaches the event.
func (s *stream) Wait(e device.Event) {
	if p, _ := e.(*event).load(); p.stream != nil {
		s.submit(task{kind: waitTask, point: p})
	}
}

func (s *stream) submit(t task) {
	s.mu.Lock()
	s.submitted++
	t.number = s.submitted
	if t.kind == recordTask {
		t.event.moveTo(point{s, t.number})
	}
	if !s.queued {
		s.mu.Unlock()
		s.execute(&t)
		return
	}
	s.backlog = append(s.backlog, t)
	if !s.draining {
		s.draining = true
		s.device.busy.Add(1)
		go s.drainFunc()
	}
	s.mu.Unlock()
}

func (s *stream) drain() {
	defer s.device.busy.Add(-1)
	s.mu.Lock()
	for len(s.backlog) > 0 {
		tasks := s.backlog
		s.backlog = s.spare
		for i := range tasks {
			s.mu.Unlock()
			s.execute(&tasks[i])
			s.mu.Lock()
			s.ended, tasks[i] = tasks[i].number, task{}
			s.waiters = slices.DeleteFunc(s.waiters, func(w waiter) bool {
				if w.task <= s.ended {
					w.wake <- struct{}{}
				}
				return w.task <= s.ended
			})
		}
		s.spare = tasks[:0]
	}
	s.draining = false
	s.mu.Unlock()
}

func (s *stream) execute(t *task) {
	var err error
	switch {
	case t.kind == recordTask: // even after a failure, which the event then reports
		t.event.stamp(point{s, t.number}, time.Now())
	case s.Err() != nil:
	case s.device.closed.Load(): // the work's memory may be gone
		err = pool.ErrClosed
	case t.kind == runTask:
		err = t.work()
	case t.kind == waitTask:
		err = t.point.await(context.Background())
	case t.dst.Space() == device.GPU || t.src.Space() == device.GPU:
		err = fmt.Errorf("a CPU stream cannot reach %v memory", device.GPU)
	case t.kind == zeroTask:
		clear(device.Elements[byte](t.dst))
	case t.dst.Len() != t.src.Len() || t.dst.Type() != t.src.Type():
		err = fmt.Errorf("a CPU stream cannot copy %v to %v", t.src, t.dst)
	default:
		copy(device.Elements[byte](t.dst), device.Elements[byte](t.src))
	}
	if err != nil {
		s.failure.CompareAndSwap(nil, &failure{err, t.number})
	}
}

func (s *stream) Sync(ctx context.Context) error {
	s.mu.Lock()
	end := point{s, s.submitted}
	s.mu.Unlock()
	return end.await(ctx)
}

func (s *stream) Err() error {
	if f := s.failure.Load(); f != nil {
		return f.err
	}
	return nil
}

func (s *stream) Close() error { return nil }
