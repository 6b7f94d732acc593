package nccl

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/drover-ml/drover/device"
)

// failer is a stream that can be told of a failure.
type failer interface{ Fail(error) }

// flight is the unfinished calls on one stream under one context.
type flight struct {
	ctx    context.Context
	stream failer
	end    device.Event // follows the last of them
}

// flights knows which calls may still be running: whose contexts matter, and
// which streams an abort must fail. Its lock is never held across a call into
// the driver, which may be stuck.
type flights struct {
	dev interface{ NewEvent() (device.Event, error) }

	mu        sync.Mutex
	open      []flight
	spare     []device.Event
	launching context.Context // of the call between depart and launched
	launches  int
	failure   error

	reviewing sync.Mutex
	seen      []flight
}

// depart notes a call that is about to be launched. The caller records the
// flight's event after it, and then calls launched.
func (fs *flights) depart(ctx context.Context, s failer) (flight, error) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if len(fs.spare) == 0 {
		fs.mu.Unlock()
		e, err := fs.dev.NewEvent()
		fs.mu.Lock()
		if err != nil {
			return flight{}, err
		}
		fs.spare = append(fs.spare, e)
	}
	if fs.failure != nil {
		return flight{}, fs.failure
	}
	fs.launching = ctx
	fs.launches++
	for _, f := range fs.open {
		if f.stream == s && f.ctx.Done() == ctx.Done() {
			return f, nil
		}
	}
	f := flight{ctx, s, fs.spare[len(fs.spare)-1]}
	fs.open, fs.spare = append(fs.open, f), fs.spare[:len(fs.spare)-1]
	return f, nil
}

func (fs *flights) launched() {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.launching = nil
}

// snapshot returns the open flights, and which launch was the last.
func (fs *flights) snapshot(into []flight) (open []flight, launching context.Context, launches int) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return append(into, fs.open...), fs.launching, fs.launches
}

// review forgets the flights that have ended, and reports whether that was all.
// It returns an error if one has failed, or has outlived its context.
func (fs *flights) review() (idle bool, err error) {
	fs.reviewing.Lock()
	defer fs.reviewing.Unlock()
	open, launching, launches := fs.snapshot(fs.seen[:0])
	fs.seen = open
	if launching != nil && launching.Err() != nil {
		return false, fmt.Errorf("waiting in NCCL for the other ranks: %w", context.Cause(launching))
	}
	for _, f := range open {
		// The context comes first: it is free to end as soon as the call has.
		expired := f.ctx.Err() != nil
		reached, err := f.end.Reached()
		switch {
		case err != nil:
			return false, err
		case !reached && expired:
			return false, fmt.Errorf("a collective was still running: %w", context.Cause(f.ctx))
		case reached && launching == nil:
			fs.land(f, launches)
		}
	}
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return len(fs.open) == 0, nil
}

// land forgets a flight, unless a later launch may have joined it.
func (fs *flights) land(f flight, launches int) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if fs.launches == launches {
		fs.open = slices.DeleteFunc(fs.open, func(other flight) bool { return other.end == f.end })
		fs.spare = append(fs.spare, f.end)
	}
}

// await waits for all flights. None may depart meanwhile.
func (fs *flights) await(ctx context.Context) error {
	open, _, _ := fs.snapshot(nil)
	for _, f := range open {
		if err := f.end.Sync(ctx); err != nil {
			return err
		}
	}
	return nil
}

// fail fails the stream of every open flight, and lets no more depart.
func (fs *flights) fail(err error) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	fs.failure = err
	for _, f := range fs.open {
		f.stream.Fail(err)
	}
}

func (fs *flights) close() error {
	fs.mu.Lock()
	events := fs.spare
	for _, f := range fs.open {
		events = append(events, f.end)
	}
	fs.open, fs.spare = nil, nil
	fs.mu.Unlock()
	var errs []error
	for _, e := range events {
		errs = append(errs, e.Close())
	}
	return errors.Join(errs...)
}
