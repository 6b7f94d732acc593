package optim_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/optim"
)

// A rank that is stuck must be able to give up, and nothing may reach the
// caller's memory once it has. A GPU cannot cancel a copy to or from Go memory, so
// none may be queued behind work that has not ended.
func TestAWaitThatIsGivenUpLeavesNoCopyBehind(t *testing.T) {
	j := newJob(optim.LAMB)
	for name, wait := range map[string]func(context.Context, *rank, *optim.Optimizer, []float32) error{
		"Download": func(ctx context.Context, r *rank, o *optim.Optimizer, _ []float32) error {
			_, err := device.Download(ctx, r.dev.Stream(), o.Weight(1))
			return err
		},
		"Upload": func(ctx context.Context, r *rank, o *optim.Optimizer, values []float32) error {
			return device.Upload(ctx, r.dev.Stream(), o.Weight(0), values)
		},
		"State": func(ctx context.Context, _ *rank, o *optim.Optimizer, _ []float32) error {
			_, err := o.State(ctx)
			return err
		},
		"Ratios": func(ctx context.Context, _ *rank, o *optim.Optimizer, _ []float32) error {
			_, err := o.Ratios(ctx)
			return err
		},
		"ReadMaster": func(ctx context.Context, _ *rank, o *optim.Optimizer, dst []float32) error {
			return o.ReadMaster(ctx, 0, dst)
		},
	} {
		t.Run(name, func(t *testing.T) {
			onQueuedRanks(t, 2, func(ctx context.Context, r *rank) error {
				main := &watched{HostStream: r.dev.Stream().(device.HostStream)}
				q := r.dev.(queued)
				q.main = main
				r.dev, r.set = q, q
				o, err := optim.New(ctx, q, q, r.comm, j.tensors, j.cfg)
				if err != nil {
					return err
				}
				defer o.Close()
				if err := errors.Join(o.Init(ctx, initWeights), main.Sync(ctx)); err != nil {
					return err
				}
				stuck := make(chan struct{})
				defer close(stuck)
				main.Run(func() error { <-stuck; return nil })
				main.copies = 0

				short, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
				defer cancel()
				if err := wait(short, r, o, make([]float32, j.tensors[0].Len())); !errors.Is(err, context.DeadlineExceeded) || main.copies > 0 {
					t.Errorf("rank %d: got %v, with %d copies behind the work that is stuck", r.id, err, main.copies)
				}
				return nil
			})
		})
	}
}

// watched counts the copies on a stream.
type watched struct {
	device.HostStream
	copies int
}

func (w *watched) Copy(dst, src device.Buffer) {
	w.copies++
	w.HostStream.Copy(dst, src)
}

// A CPU's main stream runs in the caller, which so waits for the other ranks.
func TestCallsOnACPUEndWithTheirContextIfAPeerIsAway(t *testing.T) {
	j := newJob(optim.LAMB)
	for name, call := range map[string]func(context.Context, *optim.Optimizer) error{
		"Step":    func(ctx context.Context, o *optim.Optimizer) error { return o.Step(ctx) },
		"Init":    func(ctx context.Context, o *optim.Optimizer) error { return o.Init(ctx, initWeights) },
		"Restore": func(ctx context.Context, o *optim.Optimizer) error { return o.Restore(ctx, optim.State{}) },
	} {
		t.Run(name, func(t *testing.T) {
			ready, returned := make(chan struct{}), make(chan struct{})
			onRanks(t, 2, func(ctx context.Context, r *rank) error {
				return r.with(ctx, j.tensors, j.cfg, func(o *optim.Optimizer) error {
					if r.id == 1 {
						close(ready)
						select {
						case <-returned:
							return nil
						case <-time.After(20 * time.Second):
							return errors.New("rank 0 is still waiting")
						}
					}
					defer close(returned)
					select {
					case <-ready: // the abort must not reach the peer's New
					case <-ctx.Done():
					}
					short, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
					defer cancel()
					if err := call(short, o); !errors.Is(err, context.DeadlineExceeded) {
						t.Errorf("got %v", err)
					}
					return nil
				})
			})
		})
	}
}
