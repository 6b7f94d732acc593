package plan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cpu"
)

func testStep(world, shards int) Step {
	return Step{World: world, Shards: shards, Totals: 2, Norms: 2, Buckets: []Bucket{
		{Len: 1021 * shards}, {Len: 0}, {Len: shards}, {Len: 4 * shards, Sparse: true},
	}}
}

func TestARunnerTakesAStepUnderEverySharding(t *testing.T) {
	for _, c := range [][2]int{{1, 1}, {2, 1}, {2, 2}, {3, 3}, {4, 2}, {6, 1}, {6, 2}, {6, 3}, {6, 6}} {
		step := testStep(c[0], c[1])
		t.Run(fmt.Sprintf("%d ranks in groups of %d", step.World, step.Shards), func(t *testing.T) {
			commtest.Run(t, step.World, func(ctx context.Context, r *commtest.Rank) error {
				runner, err := NewRunner(ctx, r.Device, r.Comm, step)
				if err != nil {
					return err
				}
				for range 2 {
					if err := descend(ctx, r, runner, step); err != nil {
						return err
					}
				}
				return runner.Close()
			})
		})
	}
}

// descend takes a step of w = -Σg on new buffers, where g[i] = (rank+1)·i.
func descend(ctx context.Context, r *commtest.Rank, runner *Runner, step Step) error {
	stream, err := r.Device.NewStream()
	if err != nil {
		return err
	}
	defer stream.Close()
	sum := step.World * (step.World + 1) / 2

	totals, norms := []float64{1, float64(r.ID + 1)}, []float64{float64(r.ID + 1), 2}
	err = errors.Join(runner.SumTotals(ctx, stream, device.Of(totals)), runner.SumNorms(ctx, stream, device.Of(norms)), stream.Sync(ctx))
	if want := []float64{float64(step.World), float64(sum), float64(sum), float64(2 * step.World)}; err != nil || !slices.Equal(append(totals, norms...), want) {
		return errors.Join(err, fmt.Errorf("the small sums are %v and %v, want %v", totals, norms, want))
	}

	for b, bucket := range step.Buckets {
		grads, weights := make([]float32, bucket.Len), make([]float32, bucket.Len)
		for i := range grads {
			grads[i] = float32((r.ID + 1) * i)
			if bucket.Sparse {
				grads[i] = float32(sum * i) // as if the rows had travelled
			}
		}
		if err := runner.Reduce(ctx, stream, b, device.Of(grads)); err != nil {
			return err
		}
		stream.(device.HostStream).Run(func() error {
			n := bucket.Len / step.Shards
			for i := r.ID % step.Shards * n; n > 0; i, n = i+1, n-1 {
				weights[i] -= grads[i]
			}
			return nil
		})
		if err := errors.Join(runner.Gather(ctx, stream, b, device.Of(weights)), stream.Sync(ctx)); err != nil {
			return err
		}
		for i, w := range weights {
			if w != float32(-sum*i) {
				return fmt.Errorf("bucket %d: weight %d is %v, want %d", b, i, w, -sum*i)
			}
		}
	}
	return nil
}

// counter is a transport that moves nothing, so that what is measured is the
// Runner alone.
type counter struct {
	collective.Transport
	world         int
	splits, calls *int
}

func (c counter) Rank() int           { return 0 }
func (c counter) World() int          { return c.world }
func (c counter) Space() device.Space { return device.Host }
func (c counter) Err() error          { return nil }

func (c counter) Enqueue(_ context.Context, _ device.Stream, ops []collective.Op) error {
	*c.calls += len(ops)
	return nil
}

func (c counter) Split(context.Context, int, int) (collective.Transport, error) {
	*c.splits++
	c.world = 2
	return c, nil
}

func TestASteadyStepAllocatesNothingAndSplitsNoGroup(t *testing.T) {
	var splits, calls int
	dev := cpu.Open()
	defer dev.Close()
	comm, err := collective.New(dev, counter{world: 4, splits: &splits, calls: &calls})
	if err != nil {
		t.Fatal(err)
	}
	ctx, s := t.Context(), dev.Stream()
	r, err := NewRunner(ctx, dev, comm, Step{World: 4, Shards: 2, Totals: 1, Norms: 1, Buckets: []Bucket{{Len: 8}, {Len: 8}}})
	if err != nil {
		t.Fatal(err)
	}
	bucket, scalar := device.Of(make([]float32, 8)), device.Of(make([]float64, 1))
	allocs := testing.AllocsPerRun(9, func() {
		err = errors.Join(err, r.Reduce(ctx, s, 0, bucket), r.Reduce(ctx, s, 1, bucket), r.SumTotals(ctx, s, scalar),
			r.SumNorms(ctx, s, scalar), r.Gather(ctx, s, 1, bucket), r.Gather(ctx, s, 0, bucket))
	})
	if err != nil || allocs != 0 || splits != 2 || calls != 10*8 {
		t.Errorf("ten steps: error %v, %v allocations each, %d splits, %d collectives; want none, 0, 2 and 80", err, allocs, splits, calls)
	}
}

func TestMisuseIsAnError(t *testing.T) {
	dev := cpu.Open()
	defer dev.Close()
	ctx, s := t.Context(), dev.Stream()
	r, err := NewRunner(ctx, dev, nil, Step{World: 1, Shards: 1, Buckets: []Bucket{{Len: 8}}})
	if err != nil {
		t.Fatal(err)
	}
	g := &Graph{World: 1}
	g.Output(g.Slice(g.Input("x", device.Int32, 2, 2), Shape{2, 1}, Start{}, Start{}))
	x, err := NewExecutor(ctx, dev, nil, g)
	if err != nil {
		t.Fatal(err)
	}
	defer x.Close()
	_, wrongWorld := NewRunner(ctx, dev, nil, Step{World: 2, Shards: 2})

	for want, err := range map[string]error{
		"is 8 fp32, but was given 7 fp32":  r.Reduce(ctx, s, 0, device.Of(make([]float32, 7))),
		"is 8 fp32, but was given 8 int32": r.Gather(ctx, s, 0, device.Of(make([]int32, 8))),
		"no bucket 1 among 1":              r.Reduce(ctx, s, 1, device.Buffer{}),
		`input "x" is not bound`:           x.Run(ctx, s, 0),
		"no part 1 among 1":                x.Run(ctx, s, 1),
		"is not an input":                  x.Bind(g.Outputs[0], device.Buffer{}),
		"for 2 ranks, but the group has 1": wrongWorld,
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
