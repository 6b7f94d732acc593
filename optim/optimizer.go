package optim

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/fnv"
	"time"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/plan"
	"github.com/drover-ml/drover/kernels"
)

// Kernels is what an Optimizer needs of a back end.
type Kernels interface {
	kernels.Arrays
	kernels.Optimizer
}

// Optimizer is one rank's part of a sharded optimizer.
type Optimizer struct {
	stepper
	layout *Layout
	set    Kernels
	comm   *collective.Comm // nil for one rank
	rank   int
	runner *plan.Runner

	// life bounds the communication that is queued, and so outlasts the call.
	life     context.Context
	end      context.CancelCauseFunc
	lifeFrom <-chan struct{} // of New's context, which needs no other watch
	// side carries the buckets. It is the main stream if nothing is to overlap.
	side    device.Stream
	handoff device.Event // recorded on one stream and at once awaited by the other

	buckets []bucket
	tables  []*table // the sparse tensors
	tableOf map[int]*table
	rows    rowExchange
	parts   []int // the tensor of each of the update's segments

	sharedNorms, ratios device.Buffer
	localNorm           kernels.Norm // with ClipBeforeReduce
	localSum            device.Buffer
	mastered            bool // the master weights have been set

	// The step in progress.
	written    []bool // by tensor: Ready in this micro-batch
	used       []bool // by tensor: Ready in this step
	begun      bool   // some tensor is written
	last       bool   // this micro-batch is the step's last
	sent       int    // buckets whose reduction has been queued
	reduced    bool   // Reduce has been called
	hostExtras []hostExtra
}

// bucket is the memory and the progress of a Bucket.
type bucket struct {
	Bucket
	weights, grads device.Buffer
	sum            device.Buffer // fp32: earlier micro-batches, and the wire of ReduceFP32
	lo, hi         int           // this rank's slice
	// These are as long as the slice. For fp32 weights, master is part of them.
	reduced, master device.Buffer
	moments         []device.Buffer

	unwritten int  // tensors not yet Ready in this micro-batch
	summed    bool // sum holds a micro-batch of this step
	gathering bool // the main stream has yet to wait for gathered
	gathered  device.Event
}

// wire returns the buffer that is summed over the ranks.
func (b *bucket) wire() device.Buffer {
	if b.Wire != b.Type {
		return b.sum
	}
	return b.grads
}

// New returns this rank's optimizer for tensors, which are given in the order
// that forward first reads them. comm may be nil for one rank. It is collective.
//
// ctx bounds not only New but all the communication that the optimizer ever
// queues, so it must last as long as the optimizer is used.
//
// The weights start as zeros. Set them with Init, with Pieces and Restore, or by
// writing the same values into Weight on every rank before the first Step.
func New(ctx context.Context, dev device.Device, set Kernels, comm *collective.Comm, tensors []Tensor, cfg Config) (*Optimizer, error) {
	o := &Optimizer{set: set, written: make([]bool, len(tensors)), used: make([]bool, len(tensors))}
	world := 1
	if comm != nil && comm.World() > 1 {
		o.comm, o.rank, world = comm, comm.Rank(), comm.World()
	}
	var err error
	if o.layout, err = NewLayout(tensors, cfg, world); err != nil {
		return nil, err
	}
	var groupOf []int
	if cfg.SkipUnused {
		groupOf = make([]int, len(tensors))
		for i, t := range tensors {
			groupOf[i] = t.Group
		}
	}
	o.life, o.end = context.WithCancelCause(ctx)
	o.lifeFrom = ctx.Done()
	o.open(dev, cfg, o.layout.totals, groupOf)
	o.side, o.hostExtras = o.main, make([]hostExtra, cfg.Extras)
	for _, stage := range []func(context.Context) error{o.agree, o.connect, o.allocate, o.prepareKernels} {
		if o.err == nil {
			o.fail(stage(ctx))
		}
	}
	if err := o.err; err != nil {
		return nil, errors.Join(err, o.Close())
	}
	return o, nil
}

// agree fails unless all ranks have one layout and config. Otherwise they would
// hang in NCCL, or quietly train different models.
func (o *Optimizer) agree(ctx context.Context) error {
	if o.comm == nil {
		return nil
	}
	cfg := o.cfg
	cfg.Trace, cfg.NoOverlap, cfg.Weights, cfg.Grads = nil, false, device.Buffer{}, device.Buffer{}
	text := fmt.Appendf(nil, "%v", cfg)
	for _, t := range o.layout.tensors {
		for _, n := range [...]int{t.Len(), t.width(), int(t.Type), t.Group, int(flag(t.Sparse))} {
			text = binary.AppendUvarint(text, uint64(n))
		}
	}
	hash := fnv.New64a()
	hash.Write(text)
	mine := int64(hash.Sum64())
	extremes := []int64{mine, ^mine}
	if err := o.allReduceNow(ctx, device.Of(extremes), collective.Max); err != nil {
		return err
	}
	if extremes[0] != ^extremes[1] {
		return fmt.Errorf("the ranks differ in their tensors or their config; rank %d has %d tensors and %+v", o.rank, len(o.layout.tensors), cfg)
	}
	return nil
}

// allReduceNow combines a buffer in host memory over the ranks, and waits.
func (o *Optimizer) allReduceNow(ctx context.Context, b device.Buffer, r collective.Reduction) error {
	if o.comm == nil || b.Len() == 0 {
		return nil
	}
	staged, err := o.dev.Alloc(b.Type(), b.Len())
	if err != nil {
		return err
	}
	if o.copyNow(ctx, staged, b) == nil {
		o.enqueue(ctx, collective.AllReduce(staged, staged, r))
	}
	return errors.Join(o.copyNow(ctx, b, staged), o.dev.Free(staged, o.main))
}

// enqueue puts a collective from outside the step on the main stream, behind the
// gathers. With ShardHybrid those are on another communicator, and NCCL may
// deadlock if two run at once.
func (o *Optimizer) enqueue(ctx context.Context, op collective.Op) {
	if o.failure() == nil {
		o.order(o.side, o.main)
		o.fail(o.comm.Enqueue(ctx, o.main, op))
	}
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

func (o *Optimizer) overlaps() bool { return o.side != o.main }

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

// Layout returns where the tensors lie.
func (o *Optimizer) Layout() *Layout { return o.layout }

// Weight returns tensor i, whole. The buffer never moves. After a Step, work on
// the main stream may read it once Need(i) has been called.
func (o *Optimizer) Weight(i int) device.Buffer {
	p := o.layout.places[i]
	if p.len == 0 {
		return device.At(nil, o.layout.tensors[i].Type, 0, o.dev.Space())
	}
	return o.buckets[p.bucket].weights.Slice(p.offset, p.offset+p.len)
}

// Grad returns where a micro-batch writes its gradient of tensor i. The buffer
// never moves, and holds nothing of use from Ready(i) until it is written again:
// overwrite it, do not add to it. For a sparse tensor it is empty.
func (o *Optimizer) Grad(i int) device.Buffer {
	p, t := o.layout.places[i], &o.layout.tensors[i]
	if p.len == 0 || t.Sparse {
		return device.At(nil, t.Type, 0, o.dev.Space())
	}
	return o.buckets[p.bucket].grads.Slice(p.offset, p.offset+p.len)
}

// closeTimeout bounds the wait for peers that may never send what is due.
const closeTimeout = 30 * time.Second

// Close waits for the communication in flight, since other ranks may depend on
// it, and frees the optimizer's memory. The Comm stays the caller's.
func (o *Optimizer) Close() error {
	if errors.Is(o.err, errClosed) {
		return nil
	}
	if o.err != nil {
		o.end(o.err)
	}
	var errs []error
	if o.comm != nil {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(o.life), closeTimeout)
		defer cancel()
		// A stream's own failure was Step's to report.
		if errors.Join(o.side.Sync(ctx), o.main.Sync(ctx)) != nil && ctx.Err() != nil {
			errs = append(errs, fmt.Errorf("optimizer: its communication had not ended %v after Close; has another rank stopped?", closeTimeout))
			o.comm.Abort(errs[0])
		}
	}
	o.end(errClosed)
	if o.runner != nil {
		errs = append(errs, o.runner.Close())
	}
	if o.localNorm != nil {
		errs = append(errs, o.localNorm.Close())
	}
	errs = append(errs, o.closeTables(), o.release(o.main, o.side))
	if o.overlaps() {
		errs = append(errs, o.side.Close())
	}
	return errors.Join(errs...)
}
