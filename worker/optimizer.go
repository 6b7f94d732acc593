package worker

import (
	"context"
	"slices"

	"github.com/drover-ml/drover/optim"
)

// Optimizer is a sharded optimizer on a Group's device and ranks.
type Optimizer struct {
	*optim.Optimizer
	group   *Group
	tensors []optim.Tensor
	rule    optim.Rule
	// unprepared are the Checkpoints that have yet to pin their memory. They
	// wait for a step, before which the weights may not be in place.
	unprepared []*Checkpoints
}

// NewOptimizer is optim.New for this Group. Every rank calls it. The Group's
// Close closes it.
func (g *Group) NewOptimizer(tensors []optim.Tensor, cfg optim.Config) (*Optimizer, error) {
	opt, err := optim.New(g.ctx, g.Device(), g.Kernels(), g.Comm(), tensors, cfg)
	if err != nil {
		return nil, err
	}
	o := &Optimizer{Optimizer: opt, group: g, tensors: slices.Clone(tensors), rule: cfg.Rule}
	g.optimizers = append(g.optimizers, o)
	return o, nil
}

// Step is the optimizer's Step, and a sign of life for the watchdog.
func (o *Optimizer) Step(ctx context.Context) error {
	o.group.Alive()
	if err := o.Optimizer.Step(ctx); err != nil {
		return err
	}
	for ; len(o.unprepared) > 0; o.unprepared = o.unprepared[1:] {
		if err := o.unprepared[0].prepare(); err != nil {
			return err
		}
	}
	return nil
}
