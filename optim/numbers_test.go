package optim_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/optim"
)

// numbers are small cases with known answers, each of which a plausible mistake
// gets wrong. A case that needs more ranks than there are does nothing.
var numbers = []struct {
	name string
	run  func(ctx context.Context, r *rank) error
}{
	{"LAMB's ratio is the whole tensor's", func(ctx context.Context, r *rank) error {
		return lambOnFour(ctx, r, 0.01, false, 0.730163, 1.727491, 2.724819, 3.722147)
	}},
	{"LAMB does not adapt a tensor without decay", func(ctx context.Context, r *rank) error {
		return lambOnFour(ctx, r, 0, false, 0.900001, 1.900001, 2.900001, 3.900001)
	}},
	{"unless always", func(ctx context.Context, r *rank) error {
		move := 0.1 * math.Sqrt(30) / 2 // lr · ‖w‖, shared by four equal elements
		return lambOnFour(ctx, r, 0, true, 1-move, 2-move, 3-move, 4-move)
	}},
	{"the norm is the averaged gradient's", normOfAverage},
	{"a skipped step is not SGD's first", skippedFirstStep},
	{"bf16 is summed over ranks in fp32 if asked", func(ctx context.Context, r *rank) error { return sumInFP32(ctx, r, true) }},
	{"bf16 is summed over micro-batches in fp32", func(ctx context.Context, r *rank) error { return sumInFP32(ctx, r, false) }},
}

func TestNumbers(t *testing.T) {
	for _, world := range []int{1, 2, 3, 4, 5, 8} {
		t.Run(fmt.Sprint(world, " ranks"), func(t *testing.T) { onRanks(t, world, checkNumbers) })
	}
}

func checkNumbers(ctx context.Context, r *rank) error {
	for _, c := range numbers {
		if err := c.run(ctx, r); err != nil {
			return fmt.Errorf("%s: %w", c.name, err)
		}
	}
	return nil
}

func vector(t device.DType, n int) []optim.Tensor { return []optim.Tensor{{Shape: []int{n}, Type: t}} }

func lambOnFour(ctx context.Context, r *rank, decay float64, always bool, want ...float64) error {
	cfg := optim.Config{
		Groups:      []optim.Group{{LR: 0.1, WeightDecay: decay, Beta1: 0.9, Beta2: 0.999, Eps: 1e-6}},
		AlwaysAdapt: always, AlignBytes: 4, // so that four elements are cut between the ranks
	}
	return r.with(ctx, vector(device.Float32, 4), cfg, func(o *optim.Optimizer) error {
		if _, n := o.Layout().Owned(0, r.id); r.world > 1 && n == 4 {
			return fmt.Errorf("the tensor is not cut")
		}
		r.write(o.Weight(0), 1, 2, 3, 4)
		r.write(o.Grad(0), 0.1, 0.1, 0.1, 0.1)
		o.Ready(0)
		if err := o.Step(ctx); err != nil {
			return err
		}
		return r.wantWeight(ctx, o, 0, 6e-7, want...)
	})
}

func normOfAverage(ctx context.Context, r *rank) error {
	if r.world < 2 {
		return nil
	}
	cfg := optim.Config{Rule: optim.SGD, Groups: []optim.Group{{LR: 1}}, Clip: 1, AlignBytes: 4}
	if r.world > 2 {
		cfg.GradScale = 0.5 // the other ranks have no sample
	}
	return r.with(ctx, vector(device.Float32, 2), cfg, func(o *optim.Optimizer) error {
		if r.id < 2 {
			r.write(o.Grad(0), [][]float32{{6, 0}, {0, 8}}[r.id]...)
			o.Ready(0)
		}
		if err := o.Step(ctx); err != nil {
			return err
		}
		if report, err := o.Report(ctx, 0); err != nil || report.GradNorm != 5 {
			return errors.Join(err, fmt.Errorf("the report is %+v, want a norm of 5", report))
		}
		return r.wantWeight(ctx, o, 0, 3e-7, -0.6, -0.8)
	})
}

func skippedFirstStep(ctx context.Context, r *rank) error {
	cfg := optim.Config{Rule: optim.SGD, Groups: []optim.Group{{LR: 0.1, Momentum: 0.9, Dampening: 0.5}}}
	return r.with(ctx, vector(device.Float32, 1), cfg, func(o *optim.Optimizer) error {
		r.write(o.Weight(0), 1)
		for step, want := range []float64{1, 0.9} {
			grad := float32(1)
			if step == 0 && r.id == r.world-1 {
				grad = float32(math.Inf(1))
			}
			r.write(o.Grad(0), grad)
			o.Ready(0)
			if err := o.Step(ctx); err != nil {
				return err
			}
			if report, err := o.Report(ctx, 0); err != nil || report.Skipped != (step == 0) {
				return errors.Join(err, fmt.Errorf("step %d reports %+v", step+1, report))
			}
			if err := r.wantWeight(ctx, o, 0, 1e-7, want); err != nil {
				return err
			}
		}
		return nil
	})
}

// In bf16, 256 + 1 is 256. The gradients are dealt among the ranks, or all given to one.
func sumInFP32(ctx context.Context, r *rank, dealt bool) error {
	cfg := optim.Config{Rule: optim.SGD, Groups: []optim.Group{{LR: 1}}, GradScale: 1, ReduceFP32: dealt}
	return r.with(ctx, vector(device.BFloat16, 1), cfg, func(o *optim.Optimizer) error {
		for i, grad := range []float32{256, 1, 1, 1, 1} {
			if (dealt && i%r.world == r.id) || (!dealt && r.id == 0) {
				o.Begin(false)
				r.write(o.Grad(0), grad)
				o.Ready(0)
			}
		}
		if err := o.Step(ctx); err != nil {
			return err
		}
		return r.wantWeight(ctx, o, 0, 0, -260)
	})
}

func TestNinetySixFloatsOnTwoRanksTake128(t *testing.T) {
	l, err := optim.NewLayout(vector(device.Float32, 96), optim.Config{Rule: optim.SGD, Groups: []optim.Group{{}}}, 2)
	if err != nil {
		t.Fatal(err)
	}
	if b := l.Buckets(); len(b) != 1 || b[0].Len != 128 {
		t.Errorf("the buckets are %+v, want one of 128", b)
	}
}
