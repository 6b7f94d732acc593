package optim

import (
	"context"
	"errors"
	"fmt"
	"hash/fnv"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/plan"
	"github.com/drover-ml/drover/kernels"
)

// agree fails unless all ranks have one layout and config. Otherwise they would
// hang in NCCL, or quietly train different models.
func (o *Optimizer) agree(ctx context.Context) error {
	if o.comm == nil {
		return nil
	}
	cfg := o.cfg
	cfg.Trace, cfg.NoOverlap, cfg.Weights, cfg.Grads = nil, false, device.Buffer{}, device.Buffer{}
	tensors := make([]int64, len(o.layout.tensors))
	for i, t := range o.layout.tensors {
		tensors[i] = digest([]any{t.Len(), t.width(), t.Type, t.Group, t.Sparse})
	}
	const advice = "every rank must make the same"
	switch at, err := o.firstDifference(ctx, []int64{int64(len(tensors)), digest(cfg)}); {
	case err != nil:
		return err
	case at == 0:
		return exit.Usagef("the ranks differ in their number of tensors, which is %d on rank %d; %s model", len(tensors), o.rank, advice)
	case at == 1:
		return exit.Usagef("the ranks differ in their config; %s optimizer. That of rank %d is %+v", advice, o.rank, cfg)
	}
	at, err := o.firstDifference(ctx, tensors)
	if err != nil || at < 0 {
		return err
	}
	t := o.layout.tensors[at]
	return exit.Usagef("the ranks differ in %s, which on rank %d is %v %v in group %d; %s model", o.layout.name(at), o.rank, t.Type, t.Shape, t.Group, advice)
}

func digest(v any) int64 {
	hash := fnv.New64a()
	hash.Write(fmt.Append(nil, v))
	return int64(hash.Sum64())
}

// firstDifference returns the first index at which some ranks' values differ, or −1.
func (o *Optimizer) firstDifference(ctx context.Context, values []int64) (int, error) {
	var extremes []int64
	for _, v := range values {
		extremes = append(extremes, v, ^v)
	}
	if err := o.allReduceNow(ctx, device.Of(extremes), collective.Max); err != nil {
		return 0, err
	}
	for i := range values {
		if extremes[2*i] != ^extremes[2*i+1] {
			return i, nil
		}
	}
	return -1, nil
}

func (o *Optimizer) connect(ctx context.Context) (err error) {
	if o.comm == nil {
		return nil
	}
	step := plan.Step{World: o.layout.world, Shards: o.layout.shards}
	step.Totals, step.Norms = o.layout.Scalars()
	for _, b := range o.layout.buckets {
		step.Buckets = append(step.Buckets, plan.Bucket{Len: b.Len, Grad: b.Wire, Weight: b.Type, Sparse: b.Sparse})
	}
	if o.runner, err = plan.NewRunner(ctx, o.dev, o.comm, step); err != nil || o.cfg.NoOverlap {
		return err
	}
	side, err := o.dev.NewStream()
	if err == nil {
		o.side, o.handoff = side, o.newEvent()
	}
	return err
}

// allocate takes the memory that Layout.Memory counts, but for the sums of
// micro-batches, which wait until there is a second.
func (o *Optimizer) allocate(context.Context) error {
	weights, grads := o.cfg.Weights, o.cfg.Grads
	if err := o.checkGiven(weights, grads); err != nil {
		return err
	}
	o.buckets = make([]bucket, len(o.layout.buckets))
	for i := range o.buckets {
		b := &o.buckets[i]
		b.Bucket = o.layout.buckets[i]
		b.lo, b.hi = o.layout.slice(i, o.rank)
		b.unwritten = len(b.Tensors)
		b.weights = o.flat(&weights, b.Bucket)
		if b.Sparse {
			b.reduced = o.alloc(device.Float32, b.hi-b.lo)
		} else if b.grads = o.flat(&grads, b.Bucket); b.Wire != b.Type {
			b.sum = o.alloc(device.Float32, b.Len)
		}
		if b.Type.Half() {
			b.master = o.alloc(device.Float32, b.hi-b.lo)
		}
		for range o.layout.moments[i] {
			b.moments = append(b.moments, o.alloc(device.Float32, b.hi-b.lo))
		}
		if o.overlaps() {
			b.gathered = o.newEvent()
		}
		if o.err != nil {
			m := o.layout.Memory(false)
			o.err = fmt.Errorf("%w; each rank needs %d MiB for weights, %d for gradients and %d for its share of the state",
				o.err, m.Weights>>20, m.Grads>>20, m.State>>20)
			return nil
		}
		if !b.Sparse {
			b.reduced = b.wire().Slice(b.lo, b.hi)
		}
		if !b.Type.Half() {
			b.master = b.weights.Slice(b.lo, b.hi)
		}
	}
	o.openTables()
	return nil
}

// checkGiven checks the caller's memory for the flat buffers.
func (o *Optimizer) checkGiven(weights, grads device.Buffer) error {
	need := o.layout.Memory(false).Weights
	for _, b := range []device.Buffer{weights, grads} {
		if b.Len() > 0 && (b.Type() != device.Byte || b.Len() < need || b.Space() != o.dev.Space() || uintptr(b.Ptr())%4 != 0) {
			return fmt.Errorf("Config.Weights and Config.Grads must each be %d bytes of %v memory, aligned to 4 or more, and one is %v at %p", need, o.dev.Space(), b, b.Ptr())
		}
	}
	if w, g := uintptr(weights.Ptr()), uintptr(grads.Ptr()); weights.Len() > 0 && grads.Len() > 0 && max(w, g)-min(w, g) < uintptr(need) {
		return errors.New("Config.Weights and Config.Grads overlap; give each its own memory")
	}
	return nil
}

// flat returns zeroed memory for a bucket: the start of what is left of the caller's, if it gave any.
func (o *Optimizer) flat(given *device.Buffer, b Bucket) device.Buffer {
	if given.Len() == 0 {
		return o.alloc(b.Type, b.Len)
	}
	taken := given.Slice(0, b.Len*b.Type.Size())
	*given = given.Slice(taken.Len(), given.Len())
	o.main.Zero(taken)
	return taken.As(b.Type)
}

// prepareKernels makes one Norm and one Update for the whole model.
func (o *Optimizer) prepareKernels(ctx context.Context) (err error) {
	spec := kernels.UpdateSpec{Policy: o.cfg.policy(o.layout.world)}
	var shares, wires []device.Buffer
	for at := range o.buckets {
		b := &o.buckets[at]
		// Replicas hold the same sums, so each measures a part of them.
		lo, hi := o.layout.share(at, o.rank)
		shares, wires = append(shares, b.reduced.Slice(lo-b.lo, hi-b.lo)), append(wires, b.wire())
		for _, i := range b.Tensors {
			if first, n := o.layout.Owned(i, o.rank); n > 0 {
				spec.Segments, o.parts = append(spec.Segments, o.segment(i, first, n)), append(o.parts, i)
			}
		}
	}
	if _, norms := o.layout.Scalars(); norms > 0 {
		o.sharedNorms = o.alloc(device.Float64, norms)
	}
	if o.cfg.Rule == LAMB {
		o.ratios = o.alloc(device.Float32, len(o.parts))
	}
	spec.SharedNorms, spec.Ratios = o.sharedNorms, o.ratios
	if o.cfg.ClipBeforeReduce && o.cfg.Clip > 0 {
		spec.Policy.Clip, o.localSum = 0, o.alloc(device.Float64, 1)
		if o.localNorm, err = o.set.NewNorm(wires); err != nil {
			return err
		}
	}
	if o.err != nil {
		return nil
	}
	return o.prepare(ctx, o.set, spec, shares)
}

// segment returns n elements of a tensor from first on, all of which this rank owns.
func (o *Optimizer) segment(i, first, n int) kernels.Segment {
	p, group := o.layout.places[i], o.layout.tensors[i].Group
	b := &o.buckets[p.bucket]
	lo := p.offset + first - b.lo
	s := kernels.Segment{
		Grad: b.reduced.Slice(lo, lo+n), Weight: b.weights.Slice(b.lo+lo, b.lo+lo+n),
		Group: group, Adapt: o.cfg.adapts(o.cfg.Groups[group]),
	}
	if b.Type.Half() {
		s.Master = b.master.Slice(lo, lo+n)
	}
	for k, moment := range []*device.Buffer{&s.M, &s.V}[:o.cfg.moments(o.cfg.Groups[group])] {
		*moment = b.moments[k].Slice(lo, lo+n)
	}
	if o.cfg.SkipUnused {
		s.Group = i
	}
	s.Slot, s.Shared = o.layout.shared[i]
	return s
}
