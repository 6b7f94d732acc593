package worker

import (
	"fmt"
	"sort"
	"strings"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/units"
	"github.com/drover-ml/drover/optim"
)

// part returns the i-th of n nearly equal parts of total, as a start and a length.
func part(total, n, i int) (first, length int) {
	first = total * i / n
	return first, total*(i+1)/n - first
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// chooseMicroBatch returns the config's micro-batch, or else the recorded one,
// or else the best that fits on every rank. Ranks that share memory all measure
// it before any of them has the answer, and so before any allocates.
func (t *trainer) chooseMicroBatch(layout *optim.Layout, recorded int) (int, error) {
	g := t.group
	f := fit{share: ceilDiv(t.cfg.Data.Batch, g.World()), sharers: g.sharers(), onGPU: g.Device().Space() == device.GPU}
	var err error
	if f.memory, err = g.Device().Memory(); err != nil {
		return 0, err
	}
	fixed := func(microBatch int) int {
		m := layout.Memory(microBatch < f.share)
		if f.onGPU {
			return m.Weights + m.Grads + m.State
		}
		return m.Weights + m.Grads + m.State + t.snapshotBytes()
	}
	f.need = func(microBatch int) int {
		if t.spec.Memory == nil {
			return fixed(microBatch)
		}
		return fixed(microBatch) + t.spec.Memory(microBatch, t.plan.precision)
	}

	asked := min(t.cfg.Data.MicroBatch, f.share)
	mine := asked
	switch {
	case asked > 0 && f.need(asked) > f.room():
		mine = 0
	case asked > 0:
	case recorded > 0 && recorded <= f.share && f.need(recorded) <= f.room():
		mine = recorded
	default:
		mine = f.choose()
	}
	least := []int64{int64(mine)}
	if err := g.control.Do(g.Context(), collective.AllReduce(device.Of(least), device.Of(least), collective.Min)); err != nil {
		return 0, err
	}
	if mine == 0 {
		tried := max(asked, 1)
		return 0, exit.Usage(f.refuse(g.Device().Name(), tried, fixed(tried), t.remedies(f, tried, fixed(tried) <= f.room())))
	}
	if least[0] == 0 { // the rank that has too little says why, and the job's end releases this one
		return 0, g.control.Do(g.Context(), collective.Barrier())
	}
	if recorded > 0 && int(least[0]) != recorded {
		g.warn(fmt.Sprintf("the checkpoint's micro-batch of %d no longer fits, so it is %d: results agree to rounding, not to the bit", recorded, least[0]))
	}
	return int(least[0]), nil
}

// snapshotBytes is the most host memory that a rank's checkpoint takes.
func (t *trainer) snapshotBytes() int { return 3 * 4 * t.params() / t.group.World() }

func (t *trainer) params() (n int) {
	for _, tensor := range t.spec.Tensors {
		n += tensor.Len()
	}
	return n
}

// remedies lists what would help. Precision and recomputation shrink only the
// activations, so they do only if the state itself fits.
func (t *trainer) remedies(f fit, microBatch int, stateFits bool) (remedies []string) {
	if most := f.choose(); most > 0 && most != microBatch {
		return []string{fmt.Sprintf("set data.micro_batch to %d, or to 0 to have it chosen", most)}
	}
	if t.cfg.Sharding != "full" {
		remedies = append(remedies, "set sharding: full")
	}
	if stateFits && t.plan.precision == device.Float32 && t.spec.hasHalf() {
		remedies = append(remedies, "set precision: bf16")
	}
	if stateFits && t.cfg.Model.Layers > 0 && !t.cfg.Model.Recompute {
		remedies = append(remedies, "set model.recompute: true")
	}
	if f.sharers > 1 {
		remedies = append(remedies, "put fewer ranks on this device")
	}
	return append(remedies, "train on more GPUs or hosts", "make the model smaller")
}

// fit chooses how many samples a rank holds at once.
type fit struct {
	share   int                      // the most samples that a rank has in a step
	need    func(microBatch int) int // bytes
	memory  device.Memory
	sharers int // the ranks that draw on this memory
	onGPU   bool
}

// room is the memory that a rank can count on now. The rest is for what no
// estimate covers: libraries' workspaces, and the pool's rounding.
func (f fit) room() int { return f.memory.Available / f.sharers / 100 * 95 }

// choose returns the micro-batch that takes the fewest rounds and still fits,
// or 0 if not even one sample does.
//
// The choice decides the order of sums, and so the result's bits. It is therefore
// made from the total memory, which is the same in every run, and what is free
// just now only counts when that is less.
func (f fit) choose() int {
	budget := f.memory.Total / f.sharers / 2 // a host has other work
	if f.onGPU {
		budget = f.memory.Total / f.sharers / 100 * 85
	}
	budget = min(budget, f.room())
	// The whole share is tried apart: it alone needs no accumulator, so it may
	// fit where a little less does not.
	if f.need(f.share) <= budget {
		return f.share
	}
	most := sort.Search(f.share-1, func(i int) bool { return f.need(i+1) > budget })
	switch {
	case most > 0:
		return ceilDiv(f.share, ceilDiv(f.share, most))
	case f.need(1) <= f.room():
		return 1
	case f.need(f.share) <= f.room():
		return f.share
	default:
		return 0
	}
}

// refuse returns the error of a micro-batch that does not fit. model is the
// part of its need that the samples do not change.
func (f fit) refuse(name string, microBatch, model int, remedies []string) error {
	shared := ""
	if f.sharers > 1 {
		shared = fmt.Sprintf(" for each of its %d ranks", f.sharers)
	}
	return fmt.Errorf("the model does not fit in memory: a rank needs %s (%s for weights, gradients and optimizer state, and %s for a micro-batch of %d), and %s has %s free%s, of %s in all. To make it fit: %s",
		size(f.need(microBatch)), size(model), size(f.need(microBatch)-model), microBatch,
		name, size(f.room()), shared, size(f.memory.Total), strings.Join(remedies, "; or "))
}

func size(bytes int) string { return units.Bytes(float64(bytes)) }
