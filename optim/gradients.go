package optim

import (
	"errors"
	"fmt"

	"github.com/drover-ml/drover/device"
)

// Begin starts a micro-batch, and must come before its backward writes any
// gradient. It adds those of the micro-batch before to a sum in fp32.
//
// If last is set, no other micro-batch follows before Step, and each bucket's
// reduction starts as soon as its gradients are Ready; until Step the caller must
// then issue no collective of its own on the Comm. Otherwise the reductions wait
// for Step. A step's first micro-batch needs no Begin unless it is to be the last.
func (o *Optimizer) Begin(last bool) {
	if o.last && o.begun {
		o.fail(errors.New("a micro-batch was begun after the one that was to be the step's last; call Step first"))
	}
	if o.begun && o.err == nil {
		end := o.span(o.main, "accumulate", -1)
		for i := range o.buckets {
			o.accumulate(&o.buckets[i])
		}
		end()
		o.forgetMicroBatch()
	}
	o.last = last
}

// Ready says that the work now on the main stream writes the whole of Grad(i) for
// this micro-batch. A gradient that is not made Ready counts as zero.
func (o *Optimizer) Ready(i int) {
	if o.reduced {
		o.fail(fmt.Errorf("%s was Ready after Reduce, so its gradient is lost; call Step first", o.layout.name(i)))
	}
	if o.written[i] {
		o.fail(fmt.Errorf("%s was Ready twice in one micro-batch, so a gradient may be lost; call Begin between micro-batches", o.layout.name(i)))
	}
	o.written[i], o.used[i], o.begun = true, true, true
	p := o.layout.places[i]
	if p.len == 0 || o.err != nil {
		return
	}
	o.buckets[p.bucket].unwritten--
	if !o.last || !o.overlaps() || o.localNorm != nil {
		return
	}
	// Buckets go in one order on every rank, whichever is finished first.
	for o.sent < len(o.buckets) && (o.buckets[o.sent].unwritten == 0 || o.buckets[o.sent].Sparse) {
		o.complete(&o.buckets[o.sent])
		o.send()
	}
}

func (o *Optimizer) forgetMicroBatch() {
	clear(o.written)
	o.begun, o.last = false, false
	for i := range o.buckets {
		o.buckets[i].unwritten = len(o.buckets[i].Tensors)
	}
}

// fresh reports whether this micro-batch wrote any of a bucket's gradients, and
// if so clears the others, which still hold an earlier one's.
func (o *Optimizer) fresh(b *bucket) bool {
	if b.Sparse || b.unwritten == len(b.Tensors) {
		return false
	}
	for at := 0; b.unwritten > 0 && at < len(b.Tensors); at++ {
		if o.written[b.Tensors[at]] {
			continue
		}
		lo := o.layout.places[b.Tensors[at]].offset
		for at+1 < len(b.Tensors) && !o.written[b.Tensors[at+1]] {
			at++
		}
		p := o.layout.places[b.Tensors[at]]
		o.main.Zero(b.grads.Slice(lo, p.offset+p.len))
	}
	return true
}

// accumulate adds this micro-batch to a bucket's sum.
func (o *Optimizer) accumulate(b *bucket) {
	if !o.fresh(b) {
		return
	}
	if b.sum.Len() == 0 {
		if b.sum = o.alloc(device.Float32, b.Len); o.err != nil {
			return
		}
	}
	if b.summed {
		o.set.Add(b.sum, b.grads)
	} else {
		o.set.Convert(b.sum, b.grads)
	}
	b.summed = true
}

// complete leaves the step's gradient in a bucket's wire. After one micro-batch
// without ReduceFP32 it is there already.
func (o *Optimizer) complete(b *bucket) {
	switch {
	case b.Sparse:
	case b.Wire != b.Type:
		if o.accumulate(b); !b.summed {
			o.main.Zero(b.sum)
		}
	case o.fresh(b):
		if b.summed {
			o.set.Add(b.grads, b.sum) // in fp32, and rounded once
		}
	case b.summed:
		o.set.Convert(b.grads, b.sum)
	default:
		o.main.Zero(b.grads)
	}
	b.summed = false
}

// send queues the reduction of the next bucket, which is complete.
func (o *Optimizer) send() {
	i := o.sent
	o.sent++
	if b := &o.buckets[i]; o.comm != nil && !b.Sparse && o.err == nil {
		o.order(o.main, o.side) // backward must have written the bucket
		end := o.span(o.side, "reduce", i)
		o.fail(o.runner.Reduce(o.life, o.side, i, b.wire()))
		end()
	}
}

// reduce sends the buckets that are left, and has the main stream wait for all.
func (o *Optimizer) reduce() {
	for i := o.sent; i < len(o.buckets); i++ {
		if o.complete(&o.buckets[i]); o.localNorm == nil {
			o.send()
		}
	}
	if o.localNorm != nil {
		scale := o.cfg.policy(o.layout.world).GradScale * float64(o.layout.world)
		o.localNorm.SumSquares(o.localSum)
		o.localNorm.Clip(o.localSum, o.LossScale(), scale, o.cfg.Clip)
		for range o.buckets {
			o.send()
		}
	}
	if o.overlaps() {
		// This is also behind the last step's gathers, which the update must not overtake.
		end := o.span(o.main, "wait", -1)
		o.order(o.side, o.main)
		end()
	}
	o.sent = 0
	o.forgetMicroBatch()
}

// order holds later work on one stream back until that now on another has run.
func (o *Optimizer) order(first, then device.Stream) {
	if first != then {
		first.Record(o.handoff)
		then.Wait(o.handoff)
	}
}

func (o *Optimizer) span(s device.Stream, name string, bucket int) (end func()) {
	if o.cfg.Trace == nil {
		return func() {}
	}
	return o.cfg.Trace(s, name, bucket)
}
