package nccl

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
)

const (
	// checkInterval is how often the contexts of unfinished calls and NCCL's own
	// threads are looked at.
	checkInterval = 20 * time.Millisecond
	// callGrace is how long an abort waits for a call to come out of NCCL.
	callGrace = time.Second
	// leaveTimeout bounds Close. NCCL may wait there for the ranks of its host, and
	// for the kernels of other groups.
	leaveTimeout = 20 * time.Second
)

// Transport is one rank's NCCL communicator. Give it to collective.New.
type Transport struct {
	cfg   Config // of the outermost group
	comm  *communicator
	token device.Buffer

	calling chan struct{} // held by the goroutine that is inside NCCL with a call
	lowered []collective.Op
	flights flights

	life    context.Context // ends with the group's first failure, or with Close
	end     context.CancelCauseFunc
	ending  sync.Once
	orderly bool       // set before life ends: nothing was in flight, so nothing needs aborting
	left    chan error // gets the result of freeing the communicator
	close   func() error
}

func newTransport(cfg Config, comm *communicator) (*Transport, error) {
	token, err := comm.dev.Alloc(device.Byte, 1)
	if err != nil {
		return nil, errors.Join(err, comm.abort())
	}
	t := &Transport{cfg: cfg, comm: comm, token: token, calling: make(chan struct{}, 1), left: make(chan error, 1)}
	t.flights.dev = comm.dev
	t.life, t.end = context.WithCancelCause(context.Background())
	t.close = sync.OnceValue(t.leave)
	go t.watch()
	return t, nil
}

// Name implements collective.Transport.
func (t *Transport) Name() string { return "nccl" }

// Rank implements collective.Transport.
func (t *Transport) Rank() int { return t.comm.rank }

// World implements collective.Transport.
func (t *Transport) World() int { return t.comm.world }

// Space implements collective.Transport.
func (t *Transport) Space() device.Space { return device.GPU }

// Enqueue implements collective.Transport.
func (t *Transport) Enqueue(ctx context.Context, s device.Stream, ops []collective.Op) error {
	stream, ok := s.(*cuda.Stream)
	if !ok {
		return fmt.Errorf("rank %d: %w call: NCCL needs a GPU's stream, not %T", t.cfg.Rank, collective.ErrInvalid, s)
	}
	if err := t.enqueue(ctx, stream, ops); err != nil {
		t.Abort(err)
	}
	// Also after a launch that went well: an abort may have freed it from a wait.
	err := t.Err()
	stream.Fail(err)
	return err
}

func (t *Transport) enqueue(ctx context.Context, s *cuda.Stream, ops []collective.Op) error {
	if err := t.enter(ctx); err != nil {
		return err
	}
	defer t.exit()
	f, err := t.flights.depart(ctx, s)
	if err != nil {
		return err
	}
	defer t.flights.launched()
	if err := s.Err(); err != nil { // the buffers hold results that were never computed
		return err
	}
	t.lowered = t.lowered[:0]
	for _, op := range ops {
		t.lowered = lower(t.lowered, op, t.comm.rank, t.comm.world, t.token)
	}
	if err := t.comm.launch(t.lowered, s); err != nil {
		t.Abort(err) // before launched: NCCL may have cut earlier calls short as well
		return err
	}
	s.Record(f.end)
	return s.Err()
}

// enter takes the right to call NCCL, unless the group or ctx has ended.
func (t *Transport) enter(ctx context.Context) error {
	select {
	case t.calling <- struct{}{}:
	case <-t.life.Done():
		return t.Err()
	}
	err := t.Err()
	if err == nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if err != nil {
		t.exit()
	}
	return err
}

func (t *Transport) exit() { <-t.calling }

// Split implements collective.Transport. It first waits for the calls in flight,
// as NCCL demands.
func (t *Transport) Split(ctx context.Context, color, key int) (collective.Transport, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(t.life, func() { cancel(t.Err()) })()
	comm, err := within(ctx, t.cfg.Timeout, func() (*communicator, error) {
		if err := t.enter(ctx); err != nil {
			return nil, err
		}
		defer t.exit()
		if err := t.flights.await(ctx); err != nil {
			return nil, err
		}
		return t.comm.split(color, key)
	})
	if err != nil {
		t.Abort(err)
		return nil, t.Err()
	}
	if comm == nil {
		return nil, nil
	}
	child, err := newTransport(t.cfg, comm)
	if err != nil {
		return nil, err
	}
	return child, nil
}

// Abort implements collective.Transport. NCCL takes about half a second more to
// release the GPU, and does not tell the other ranks.
func (t *Transport) Abort(cause error) { t.finish(cause, false) }

func (t *Transport) finish(cause error, orderly bool) {
	t.ending.Do(func() {
		err := fmt.Errorf("rank %d: %w", t.cfg.Rank, cause)
		t.orderly = orderly
		t.flights.fail(err)
		t.end(err)
	})
}

// Err implements collective.Transport.
func (t *Transport) Err() error {
	if t.life.Err() == nil {
		return nil
	}
	return context.Cause(t.life)
}

// watch looks for failures until the group ends, and then frees the communicator.
// Doing both on one goroutine keeps the first from touching what the second frees.
func (t *Transport) watch() {
	tick := time.NewTicker(checkInterval)
	defer tick.Stop()
	for t.life.Err() == nil {
		select {
		case <-t.life.Done():
		case <-tick.C:
			if err := t.comm.failure(); err != nil {
				t.Abort(err)
			} else if _, err := t.flights.review(); err != nil {
				t.Abort(err)
			}
		}
	}
	// A call that stays inside NCCL is waiting for a peer, and only the abort frees
	// it. NCCL raises its flag well before it frees anything.
	select {
	case t.calling <- struct{}{}:
		if t.orderly {
			t.left <- t.comm.destroy()
			return
		}
	case <-time.After(callGrace):
	}
	t.left <- t.comm.abort()
}

// Close implements collective.Transport.
func (t *Transport) Close() error { return t.close() }

func (t *Transport) leave() error {
	idle, err := t.flights.review()
	t.finish(collective.ErrClosed, idle && err == nil)
	select {
	case err := <-t.left:
		return errors.Join(err, t.flights.close(), t.comm.dev.Free(t.token))
	case <-time.After(leaveTimeout):
		// What it holds goes with the process, and every result is in hand.
		t.cfg.warn(fmt.Sprintf("rank %d: NCCL has not let go of its group after %v; going on without waiting", t.cfg.Rank, leaveTimeout))
		return nil
	}
}
