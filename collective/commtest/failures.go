package commtest

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

var errInjected = errors.New("injected")

// A failure makes a call that no other rank joins, ends it with errInjected, and
// returns the result of everything that waited for it.
type failure func(ctx context.Context, comm *collective.Comm, op collective.Op) (map[string]error, error)

func checkFailures(ctx context.Context, comm *collective.Comm) error {
	failures := []failure{abortOnAStream, cancelAfterStart, deadlineInDo, cancelInWait}
	switch {
	case comm.World() == 1: // no call can be left waiting
		failures = []failure{abortBeforehand}
	case slow(comm):
		failures = failures[:1]
	}
	b, err := comm.Device().Alloc(device.Float32, 1021)
	if err != nil {
		return err
	}
	for i, fail := range failures {
		sub, err := comm.Split(ctx, 0, 0)
		if err != nil {
			return err
		}
		// NCCL connects a route when it is first used, and holds the host meanwhile.
		if err := errors.Join(sub.Do(ctx, sum(b)), comm.Do(ctx, collective.Barrier())); err != nil {
			return err
		}
		if comm.Rank() == i%comm.World() {
			if err := wantFailure(ctx, sub, sum(b), fail); err != nil {
				return fmt.Errorf("case %d: %w", i, err)
			}
		}
		if err := errors.Join(comm.Do(ctx, collective.Barrier()), sub.Close()); err != nil {
			return fmt.Errorf("case %d: afterwards: %w", i, err)
		}
	}
	return comm.Device().Free(b)
}

func wantFailure(ctx context.Context, comm *collective.Comm, op collective.Op, fail failure) error {
	results, err := fail(ctx, comm, op)
	if err != nil {
		return err
	}
	s, err := comm.Device().NewStream()
	if err != nil {
		return err
	}
	results["Err"] = comm.Err()
	results["a later Do"] = comm.Do(ctx, op)
	_, results["a later Start"] = comm.Start(ctx, op)
	_, results["a later Split"] = comm.Split(ctx, 0, 0)
	results["a later Enqueue"] = comm.Enqueue(ctx, s, op)
	results["its stream"] = s.Sync(ctx)
	for what, err := range results {
		if !errors.Is(err, errInjected) {
			return fmt.Errorf("%s reported %s, not the cause of the failure", what, fmt.Sprint(err))
		}
	}
	return errors.Join(s.Close(), comm.Close())
}

func abortBeforehand(_ context.Context, comm *collective.Comm, _ collective.Op) (map[string]error, error) {
	comm.Abort(errInjected)
	comm.Abort(errors.New("only the first cause counts"))
	return map[string]error{}, nil
}

func abortOnAStream(ctx context.Context, comm *collective.Comm, op collective.Op) (map[string]error, error) {
	dev := comm.Device()
	s, err1 := dev.NewStream()
	follower, err2 := dev.NewStream()
	e, err3 := dev.NewEvent()
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	if err := comm.Enqueue(ctx, s, op); err != nil {
		return nil, err
	}
	s.Record(e)
	follower.Wait(e)
	time.AfterFunc(30*time.Millisecond, func() { comm.Abort(errInjected) })
	results := map[string]error{"a stream that waited": follower.Sync(ctx), "the stream": s.Sync(ctx), "the event": e.Sync(ctx)}
	return results, errors.Join(e.Close(), follower.Close(), s.Close())
}

func cancelAfterStart(ctx context.Context, comm *collective.Comm, op collective.Op) (map[string]error, error) {
	call, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	h, err := comm.Start(call, op)
	if err != nil {
		return nil, err
	}
	time.Sleep(30 * time.Millisecond)
	if done, err := h.Poll(); done {
		return nil, errors.Join(errors.New("a call that no other rank made has ended"), err)
	}
	cancel(errInjected)
	results := map[string]error{"Wait": h.Wait(ctx)}
	_, results["Poll"] = h.Poll()
	return results, nil
}

func deadlineInDo(ctx context.Context, comm *collective.Comm, op collective.Op) (map[string]error, error) {
	call, cancel := context.WithTimeoutCause(ctx, 30*time.Millisecond, errInjected)
	defer cancel()
	return map[string]error{"Do": comm.Do(call, op)}, nil
}

func cancelInWait(ctx context.Context, comm *collective.Comm, op collective.Op) (map[string]error, error) {
	h, err := comm.Start(ctx, op)
	if err != nil {
		return nil, err
	}
	wait, cancel := context.WithTimeoutCause(ctx, 30*time.Millisecond, errInjected)
	defer cancel()
	return map[string]error{"Wait": h.Wait(wait)}, nil
}
