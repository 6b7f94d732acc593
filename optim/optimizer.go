package optim

import (
	"context"
	"errors"
	"fmt"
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

func (o *Optimizer) overlaps() bool { return o.side != o.main }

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
