// Package bench times the step of optim.Optimizer, as training queues it, attention, and the
// operations of a collective.Comm.
//
// Times are between events on the device's stream. The host queues each step
// while the one before runs, as it does in training.
package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/units"
	"github.com/drover-ml/drover/optim"
)

const (
	warmups  = 3
	maxRuns  = 10_000
	maxWorld = 1 << 16
)

// OptimCase is one thing to time.
type OptimCase struct {
	Model       string
	Rule        optim.Rule
	Type        device.DType
	Clip        float64 // 0 leaves out the gradient's norm
	Rank, World int
	Runs        int
}

// OptimResult is what a OptimCase measured.
type OptimResult struct {
	MS          float64 `json:"ms"`           // the median step
	Params      int     `json:"params"`       // that the rank owns
	CutParams   int     `json:"cut_params"`   // those of them in tensors that it owns only in part
	ModelParams int     `json:"model_params"` // of all ranks
	// MuonParams are those of Params that follow Muon. AdamW takes the rest, in the same step.
	MuonParams int `json:"muon_params,omitempty"`
}

// Check says what is wrong with a case.
func (c OptimCase) Check() error {
	switch _, known := models[c.Model]; {
	case !known:
		return fmt.Errorf("there are no shapes named %q; choose from %s", c.Model, strings.Join(Models(), ", "))
	case c.Rank < 0 || c.Rank >= c.World || c.World > maxWorld:
		return fmt.Errorf("there is no shard %d/%d; ranks count from 0, and there are at most %d", c.Rank, c.World, maxWorld)
	case !(c.Clip >= 0) || math.IsInf(c.Clip, 0):
		return fmt.Errorf("the clip is %v; give a norm, or 0 for none", c.Clip)
	case c.Runs < 1 || c.Runs > maxRuns:
		return fmt.Errorf("cannot time %d runs; give from 1 to %d", c.Runs, maxRuns)
	}
	return nil
}

// Config returns the optimizer that a case times.
func (c OptimCase) Config() optim.Config {
	plain := optim.Group{LR: 1e-3, Beta1: 0.9, Beta2: 0.999, Eps: 1e-6, Momentum: 0.9}
	decayed := plain
	decayed.WeightDecay = 0.01
	groups := []optim.Group{matrices: decayed, vectors: plain, tables: decayed}
	// With no peers there is nothing for a second stream to carry.
	cfg := optim.Config{Rule: c.Rule, Groups: groups, Clip: c.Clip, NoNorm: c.Clip == 0, NoOverlap: true}
	if c.Rule == optim.Muon {
		cfg.Rules = []optim.Rule{matrices: optim.Muon, vectors: optim.AdamW, tables: optim.AdamW}
		groups[matrices].Momentum, groups[matrices].Nesterov = 0.95, true
	}
	return cfg
}

// Run times a case.
func (c OptimCase) Run(ctx context.Context, dev device.Device, set optim.Kernels) (r OptimResult, err error) {
	tensors, cfg := Tensors(c.Model, c.Type), c.Config()
	if err := c.fits(dev, tensors); err != nil {
		return r, err
	}
	comm, err := collective.New(dev, alone{c.Rank, c.World, dev.Space()})
	if err != nil {
		return r, err
	}
	defer comm.Close()
	o, err := optim.New(ctx, dev, set, comm, tensors, cfg)
	if err != nil {
		return r, err
	}
	defer func() { err = errors.Join(err, o.Close()) }()

	var weights, grads []device.Buffer
	for i, t := range tensors {
		weights, grads = append(weights, o.Weight(i)), append(grads, o.Grad(i))
		_, n := o.Layout().Owned(i, c.Rank)
		r.Params, r.ModelParams = r.Params+n, r.ModelParams+t.Len()
		if n < t.Len() {
			r.CutParams += n
		}
		if cfg.RuleOf(t.Group) == optim.Muon {
			r.MuonParams += n
		}
	}
	if err := errors.Join(fill(ctx, dev, 0.02, weights...), fill(ctx, dev, 0.001, grads...)); err != nil {
		return r, err
	}
	median, err := timed(ctx, dev, c.Runs, func() error {
		o.Begin(true)
		for i := range slices.Backward(tensors) {
			o.Ready(i)
		}
		return o.Step(ctx)
	})
	if err != nil {
		return r, err
	}
	r.MS = milliseconds(median)
	// A skipped step would be very fast.
	state, err := o.State(ctx)
	if err == nil && state.Applied != int64(warmups+c.Runs) {
		err = fmt.Errorf("only %d of %d steps were applied", state.Applied, warmups+c.Runs)
	}
	return r, err
}

// fits refuses a model that would have the system kill this process, or swap.
func (c OptimCase) fits(dev device.Device, tensors []optim.Tensor) error {
	layout, err := optim.NewLayout(tensors, c.Config(), c.World)
	if err != nil {
		return err
	}
	have, err := dev.Memory()
	if m := layout.Memory(false); err == nil && m.Weights+m.Grads+m.State > have.Available {
		return fmt.Errorf("it needs %s, but %s has %s available; choose smaller shapes, or one shard of several",
			units.Bytes(float64(m.Weights+m.Grads+m.State)), dev.Name(), units.Bytes(float64(have.Available)))
	}
	return err
}

// CopyRate returns the bytes read and written in a second by a copy that is far
// larger than any cache.
func CopyRate(ctx context.Context, dev device.Device) (rate float64, err error) {
	n := 64 << 20
	if dev.Space() == device.GPU {
		n = 256 << 20
	}
	both, err := dev.Alloc(device.Float32, 2*n)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, dev.Free(both, dev.Stream())) }()
	src, dst := both.Slice(0, n), both.Slice(n, 2*n)
	if err := fill(ctx, dev, 1, src); err != nil {
		return 0, err
	}
	median, err := timed(ctx, dev, 9, func() error {
		dev.Stream().Copy(dst, src)
		return nil
	})
	return float64(both.Bytes()) / median.Seconds(), err
}

// fill gives buffers of one type normal values. They repeat with a period, so that
// the device can make billions of them by copying.
func fill(ctx context.Context, dev device.Device, deviation float64, buffers ...device.Buffer) (err error) {
	const period = 1<<20 - 3 // a prime, so that no matrix has equal rows
	values, source := make([]float32, period), rand.New(rand.NewPCG(1, math.Float64bits(deviation)))
	for i := range values {
		values[i] = float32(deviation * source.NormFloat64())
	}
	pattern, err := dev.Alloc(buffers[0].Type(), period)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, dev.Free(pattern, dev.Stream())) }()
	if err := device.Upload(ctx, dev.Stream(), pattern, values); err != nil {
		return err
	}
	for _, b := range buffers {
		for lo := 0; lo < b.Len(); lo += period {
			n := min(period, b.Len()-lo)
			dev.Stream().Copy(b.Slice(lo, lo+n), pattern.Slice(0, n))
		}
	}
	return dev.Stream().Sync(ctx)
}

// timed returns the median time of what work queues, after some runs to warm up.
func timed(ctx context.Context, dev device.Device, runs int, work func() error) (time.Duration, error) {
	ends := make([]device.Event, warmups+runs)
	for i := range ends {
		var err error
		if ends[i], err = dev.NewEvent(); err != nil {
			return 0, err
		}
		defer ends[i].Close()
	}
	for _, end := range ends {
		if err := errors.Join(context.Cause(ctx), work()); err != nil {
			return 0, err
		}
		dev.Stream().Record(end)
	}
	if err := dev.Stream().Sync(ctx); err != nil {
		return 0, err
	}
	times := make([]time.Duration, runs)
	for i := range times {
		var err error
		if times[i], err = ends[warmups+i].Since(ends[warmups+i-1]); err != nil {
			return 0, err
		}
	}
	slices.Sort(times)
	return times[runs/2], nil
}
