package nccl

import (
	"context"
	"errors"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cpu"
)

var errInjected = errors.New("injected")

// heldStream is a real queue whose work waits to be released, as a kernel waits for its peers.
type heldStream struct {
	device.HostStream
	release chan struct{}
	failure error
}

func (s *heldStream) Fail(err error) { s.failure = err }

func (s *heldStream) finish(t *testing.T) {
	close(s.release)
	must(t, s.Sync(t.Context()))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func launchHeld(ctx context.Context, t *testing.T, fs *flights) *heldStream {
	queue, err := fs.dev.(device.Device).NewStream()
	must(t, err)
	s := &heldStream{HostStream: queue.(device.HostStream), release: make(chan struct{})}
	for range 2 {
		f, err := fs.depart(ctx, s)
		must(t, err)
		s.Run(func() error { <-s.release; return nil })
		s.Record(f.end)
		fs.launched()
	}
	return s
}

func wantReview(t *testing.T, fs *flights, wantIdle bool, wantErr error) {
	t.Helper()
	if idle, err := fs.review(); idle != wantIdle || !errors.Is(err, wantErr) {
		t.Fatalf("review gave %v, %v; want %v, %v", idle, err, wantIdle, wantErr)
	}
}

func TestAnAbortFailsJustTheStreamsWithUnfinishedCalls(t *testing.T) {
	fs := &flights{dev: cpu.Open()}
	finished, running := launchHeld(t.Context(), t, fs), launchHeld(t.Context(), t, fs)
	defer running.finish(t)
	finished.finish(t)
	wantReview(t, fs, false, nil)
	fs.fail(errInjected)
	if finished.failure != nil || running.failure == nil {
		t.Errorf("the finished stream has %v, the running one %v", finished.failure, running.failure)
	}
	if _, err := fs.depart(t.Context(), finished); !errors.Is(err, errInjected) {
		t.Errorf("a later call gave %v", err)
	}
}

func TestAContextMattersOnlyWhileItsCallRuns(t *testing.T) {
	fs := &flights{dev: cpu.Open()}
	ctx, cancel := context.WithCancelCause(t.Context())
	launchHeld(ctx, t, fs).finish(t)
	cancel(errInjected)
	wantReview(t, fs, true, nil)

	ctx, cancel = context.WithCancelCause(t.Context())
	defer launchHeld(ctx, t, fs).finish(t)
	wantReview(t, fs, false, nil)
	cancel(errInjected)
	wantReview(t, fs, false, errInjected)
}

// Its event is not yet recorded, and so counts as reached.
func TestACallStillInsideNCCLIsUnfinished(t *testing.T) {
	fs, s := &flights{dev: cpu.Open()}, &heldStream{}
	ctx, cancel := context.WithCancelCause(t.Context())
	_, err := fs.depart(ctx, s)
	must(t, err)
	wantReview(t, fs, false, nil)
	cancel(errInjected)
	wantReview(t, fs, false, errInjected)
	if fs.fail(errInjected); s.failure == nil {
		t.Error("its stream was not failed")
	}
}
