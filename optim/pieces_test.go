package optim_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/optim"
)

// saved is a checkpoint in memory, which counts how often each element is written.
type saved struct {
	mu     sync.Mutex
	state  optim.State
	values map[[3]int]float32
	twice  int
}

func (s *saved) save(ctx context.Context, r *rank, o *optim.Optimizer) error {
	report, err := o.Report(ctx, 0)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state = report.State
	for _, p := range o.Share() {
		for at, x := range device.Elements[float32](p.Data) {
			key := [3]int{p.Tensor, int(p.Slot), p.First + at}
			if _, ok := s.values[key]; ok {
				s.twice++
			}
			s.values[key] = x
		}
	}
	return err
}

func (s *saved) load(ctx context.Context, r *rank, o *optim.Optimizer) error {
	for _, p := range o.Pieces() {
		values := make([]float32, p.Data.Len())
		for at := range values {
			var ok bool
			if values[at], ok = s.values[[3]int{p.Tensor, int(p.Slot), p.First + at}]; !ok {
				return fmt.Errorf("nobody saved element %d of %v of tensor %d", p.First+at, p.Slot, p.Tensor)
			}
		}
		r.write(p.Data, values...)
	}
	return o.Restore(ctx, s.state)
}

func TestStateMovesBetweenWorldsAndShardings(t *testing.T) {
	legs := []struct {
		world    int
		sharding optim.Sharding
	}{{4, optim.ShardHybrid}, {3, optim.ShardNone}, {1, optim.ShardFull}, {5, optim.ShardFull}}
	for _, rule := range rules {
		j := newJob(rule).sparse()
		j.steps, j.uses, j.cfg.SkipUnused, j.cfg.ShardGroup = len(legs), sometimes, true, 2
		var last *saved
		for step, leg := range legs {
			next := &saved{values: map[[3]int]float32{}}
			j.cfg.Sharding = leg.sharding
			onRanks(t, leg.world, func(ctx context.Context, r *rank) error {
				return r.with(ctx, j.tensors, j.cfg, func(o *optim.Optimizer) (err error) {
					if last == nil {
						err = o.Init(ctx, initWeights)
					} else {
						err = last.load(ctx, r, o)
					}
					if err == nil {
						_, err = j.train(ctx, r, o, step, step+1)
					}
					if err == nil && step == len(legs)-1 {
						err = j.compare(ctx, r, o, step)
					}
					return errors.Join(err, next.save(ctx, r, o))
				})
			})
			if last = next; last.twice > 0 {
				t.Errorf("%v, %+v: %d elements were saved twice", rule, leg, last.twice)
			}
		}
	}
}

func TestALossScaleIsRestoredOnlyFromDynamicToDynamic(t *testing.T) {
	onRanks(t, 1, func(ctx context.Context, r *rank) (err error) {
		for _, c := range []struct {
			dynamic     bool
			saved, want float32
		}{{true, 64, 64}, {true, 0, 1 << 15}, {false, 64, 1}} {
			cfg := newJob(optim.LAMB).cfg
			cfg.LossScale.Dynamic = c.dynamic
			err = errors.Join(err, r.with(ctx, nil, cfg, func(o *optim.Optimizer) error {
				return errors.Join(o.Restore(ctx, optim.State{LossScale: c.saved}),
					near(fmt.Sprintf("the scale in %+v", c), device.Elements[float32](o.LossScale()), []float64{float64(c.want)}, 0))
			}))
		}
		return err
	})
}

func TestWeightsThatTheCallerWrites(t *testing.T) { onRanks(t, 3, checkWrittenWeights) }

func checkWrittenWeights(ctx context.Context, r *rank) error {
	cfg := optim.Config{Rule: optim.SGD, Groups: []optim.Group{{LR: 1}}, GradScale: 1, AlignBytes: 4}
	return r.with(ctx, slices.Concat(vector(device.BFloat16, 5), vector(device.Float32, 5)), cfg, func(o *optim.Optimizer) error {
		set := func(x float32) {
			o.NeedAll()
			r.write(o.Weight(0), x, x, x, x, x)
			r.write(o.Weight(1), x, x, x, x, x)
		}
		stepTo := func(want float64) error {
			for i := 0; r.id == 0 && i < 2; i++ {
				r.write(o.Grad(i), 1, 1, 1, 1, 1)
				o.Ready(i)
			}
			all := slices.Repeat([]float64{want}, 5)
			return errors.Join(o.Step(ctx), r.wantWeight(ctx, o, 0, 0, all...), r.wantWeight(ctx, o, 1, 0, all...))
		}
		set(7) // the first step takes them up unasked
		err := stepTo(6)
		set(float32(10 * r.id))
		err = errors.Join(err, o.Broadcast(r.world-1), stepTo(float64(10*(r.world-1)-1)))
		set(-3)
		o.Reload()
		err = errors.Join(err, stepTo(-4))

		var master []float32
		if r.id == 0 {
			master = make([]float32, 5)
		}
		err = errors.Join(err, o.ReadMaster(ctx, 0, master))
		return errors.Join(err, near("the master", master, slices.Repeat([]float64{-4}, len(master)), 0))
	})
}

// This tensor needs several rounds of staging on its way in and out.
func TestLongMasterWeightsComeBackExactly(t *testing.T) {
	if testing.Short() {
		t.Skip("slow under the race detector")
	}
	const n = 17_000_003
	onRanks(t, 2, func(ctx context.Context, r *rank) error {
		return r.with(ctx, vector(device.BFloat16, n), optim.Config{Rule: optim.SGD, Groups: []optim.Group{{}}}, func(o *optim.Optimizer) error {
			var got []float32
			if r.id == 1 {
				got = make([]float32, n)
			}
			err := errors.Join(o.Init(ctx, initWeights), o.ReadMaster(ctx, 0, got))
			for at, x := range got {
				if x != firstWeight(0, at) {
					return errors.Join(err, fmt.Errorf("element %d is %v, want %v", at, x, firstWeight(0, at)))
				}
			}
			return err
		})
	})
}

func TestFlatBuffersInTheCallersMemory(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, r *rank) error {
		j := newJob(optim.LAMB)
		layout, err := optim.NewLayout(j.tensors, j.cfg, r.world)
		if err != nil {
			return err
		}
		n := layout.Memory(false).Weights
		memory := device.Of(slices.Repeat([]int32{-1}, n)).As(device.Byte) // NaN in every type, should padding be left as it is
		j.cfg.Weights = memory.Slice(0, n)
		for want, grads := range map[string]device.Buffer{
			"must each be": memory.Slice(n, 2*n-4), "aligned": memory.Slice(n+2, 3*n), "overlap": memory.Slice(n-4, 3*n),
		} {
			j.cfg.Grads = grads
			if _, err := optim.New(ctx, r.dev, r.set, r.comm, j.tensors, j.cfg); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("got %v, want an error with %q", err, want)
			}
		}
		j.cfg.Grads = memory.Slice(n, 2*n)
		return j.check(ctx, r)
	})
}
