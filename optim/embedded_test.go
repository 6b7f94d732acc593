package optim_test

import (
	"context"
	"errors"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/optim"
)

func TestReduceChangesNoWeightAndSumsOnce(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, r *rank) error {
		cfg := optim.Config{Rule: optim.SGD, Groups: []optim.Group{{LR: 1}}, GradScale: 1}
		return r.with(ctx, []optim.Tensor{{Shape: []int{2}}}, cfg, func(o *optim.Optimizer) error {
			r.write(o.Grad(0), 1, 2)
			o.Ready(0)
			return errors.Join(o.Reduce(ctx), o.Reduce(ctx), r.wantWeight(ctx, o, 0, 0, 0, 0), o.Step(ctx), r.wantWeight(ctx, o, 0, 0, -2, -4))
		})
	})
}

func TestAGradientAfterReduceIsAFailure(t *testing.T) {
	onRanks(t, 1, func(ctx context.Context, r *rank) error {
		return r.with(ctx, []optim.Tensor{{}}, optim.Config{Rule: optim.SGD, Groups: []optim.Group{{}}}, func(o *optim.Optimizer) error {
			err := o.Reduce(ctx)
			o.Ready(0)
			return errors.Join(err, wantError(o.Step(ctx), "after Reduce"))
		})
	})
}

func TestTheFlatBuffersMayBeTheCallers(t *testing.T) {
	onRanks(t, 1, func(ctx context.Context, r *rank) error {
		tensors, weights, grads := []optim.Tensor{{Shape: []int{32}}}, make([]float32, 32), make([]float32, 32)
		weights[31] = 9
		cfg := optim.Config{Rule: optim.SGD, Groups: []optim.Group{{LR: 1}}, Grads: device.Of(grads).As(device.Byte)}
		cfg.Weights = device.Of(weights[1:]).As(device.Byte)
		refused := wantError(r.with(ctx, tensors, cfg, nil), "128 bytes")

		cfg.Weights = device.Of(weights).As(device.Byte)
		return errors.Join(refused, r.with(ctx, tensors, cfg, func(o *optim.Optimizer) error {
			grads[30] = 2
			o.Ready(0)
			return errors.Join(o.Step(ctx), near("weights", weights[30:], []float64{-2, 0}, 0))
		}))
	})
}
