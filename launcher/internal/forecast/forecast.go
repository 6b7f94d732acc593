// Package forecast works out what a step of the built-in model will send, need
// and take, for "launcher plan". It uses training's own layout and graphs, and
// touches no device.
package forecast

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/config/fit"
	"github.com/drover-ml/drover/internal/config/job"
	"github.com/drover-ml/drover/internal/config/recipe"
	"github.com/drover-ml/drover/internal/model/nn"
	"github.com/drover-ml/drover/internal/plan"
	"github.com/drover-ml/drover/optim"
)

// maxWorld bounds the lists of ranks that a graph holds.
const maxWorld = 1 << 16

// Options describes the machines. Errors name them by the launcher's flags.
type Options struct {
	World int
	OnGPU bool
	// GPUMemory is by default an H100's, and HostMemory as much as is needed.
	GPUMemory, HostMemory Bytes
	HostInUse             int // by other programs
	RanksPerGPU           int
	Links                 plan.Links
	// Compute and Update are plan.Work's. Without Compute nothing is predicted.
	Compute, Update time.Duration
}

// Forecast is a job's step on some machines.
type Forecast struct {
	Options
	cfg       *job.Config
	precision device.DType
	model     nn.Model
	tensors   []optim.Tensor
	fitted    *fit.Plan
	refusal   *fit.Refusal // nil if the job fits

	step          plan.Step
	before, after *plan.Graph
}

// New returns the forecast, or what is wrong with the config or the options.
func New(cfg *job.Config, m nn.Model, o Options) (*Forecast, error) {
	if err := o.settle(); err != nil {
		return nil, err
	}
	f := &Forecast{Options: o, cfg: cfg, precision: recipe.Precision(cfg, o.OnGPU), model: m}
	err := f.choose()
	if err != nil {
		return nil, err
	}

	layout := f.fitted.Layout
	f.step = plan.Step{World: o.World, Shards: layout.Shards(), Depth: plan.Depth(f.fitted.Depth), MicroBatches: f.fitted.Rounds, Ordered: cfg.Reproducible}
	f.step.Totals, f.step.Norms = layout.Scalars()
	for _, b := range layout.Buckets() {
		f.step.Buckets = append(f.step.Buckets, plan.Bucket{
			Len: b.Len, Grad: b.Wire, Weight: b.Type, Sparse: b.Sparse,
			Stage: b.Stage, Tied: b.Tied, Whole: b.Whole, Owner: b.Owner,
		})
	}
	if f.before, err = f.step.Graph(); err != nil {
		return nil, err
	}
	f.after = plan.Rewrite(f.before)
	return f, nil
}

// settle checks the options and fills in RanksPerHost.
func (o *Options) settle() error {
	l := &o.Links
	if o.World < 1 || o.World > maxWorld {
		return fmt.Errorf("-np is %d, and must be from 1 to %d", o.World, maxWorld)
	}
	l.RanksPerHost = cmp.Or(l.RanksPerHost, o.World)
	switch {
	case l.RanksPerHost < 1 || o.World%l.RanksPerHost != 0:
		return fmt.Errorf("-ranks-per-host is %d, and must divide the %d ranks", l.RanksPerHost, o.World)
	case o.RanksPerGPU < 1 || o.RanksPerGPU > l.RanksPerHost:
		return fmt.Errorf("-ranks-per-gpu is %d, and must be from 1 to the %d ranks of a host", o.RanksPerGPU, l.RanksPerHost)
	case !o.OnGPU && (o.GPUMemory > 0 || o.RanksPerGPU > 1):
		return errors.New("-gpu-memory and -ranks-per-gpu have no effect on a CPU; add device=cuda")
	case o.Compute < 0 || o.Update < 0 || l.Latency < 0:
		return errors.New("-compute, -update and -latency must not be negative")
	case o.Compute == 0 && (o.Update > 0 || l.Local > 0 || l.Network > 0):
		return errors.New("a prediction needs -compute: the measured time of a step on one rank, with one rank's share of the batch")
	case o.Compute == 0:
		return nil
	case l.RanksPerHost > 1 && l.Local == 0:
		return fmt.Errorf("a prediction for %d ranks on a host needs the speed between them: add -link", l.RanksPerHost)
	case l.RanksPerHost < o.World && l.Network == 0:
		return fmt.Errorf("a prediction for %d hosts needs the speed between them: add -network", o.World/l.RanksPerHost)
	case l.RanksPerHost == o.World && o.World > 1 && l.Network > 0:
		return errors.New("-network has no effect while all ranks are on one host; add -ranks-per-host")
	}
	return nil
}

func (f *Forecast) precisionName() string { return recipe.PrecisionName(f.cfg, f.precision) }

func (f *Forecast) params() int {
	n := 0
	for _, t := range f.tensors {
		n += t.Len()
	}
	return n
}

func (f *Forecast) predict() plan.Prediction {
	p := f.step.Predict(f.after, plan.Work{Compute: f.Compute, Update: f.Update, MicroBatches: f.fitted.Rounds, Needed: f.needed()}, f.Links)
	if !f.cfg.Overlap {
		p.Exposed = p.Communication
	}
	return p
}

// needed returns plan.Work.Needed, by counting a token's multiplications.
func (f *Forecast) needed() []float64 {
	work, before := nn.Multiplications(f.model)
	var needed []float64
	for _, b := range f.fitted.Layout.Buckets() {
		first := work
		for _, i := range b.Tensors {
			first = min(first, before[i])
		}
		needed = append(needed, first/work)
	}
	return needed
}

func (f *Forecast) tokensPerSecond(p plan.Prediction) float64 {
	return float64(f.cfg.Data.Batch) * float64(f.cfg.Model.Context) / p.Step().Seconds()
}
