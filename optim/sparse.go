package optim

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/drover-ml/drover/collective/payload"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// A sparse tensor's gradient is kept as rows until Step. Each rank then merges the
// rows that it has more than once, and sends each of them only to the ranks that
// own a part of it. An owner adds what it receives to its zeroed slice, in the
// order of the ranks, and from there on the step is the dense one.

// table is a sparse tensor and the rows of its gradient so far.
type table struct {
	tensor, height, width int
	// keys holds row<<32 | position in values, so that sorting it is stable.
	keys   []int64
	values device.Buffer // fp32, with room to spare
}

// rowExchange is the memory that the tables use in turn. It grows, and is kept.
type rowExchange struct {
	codec         *payload.Codec
	merged        device.Buffer // fp32
	pairs, staged device.Buffer // int32, on the device and pinned
	copied        device.Event  // staged may be written again
}

// width returns the length of a sparse tensor's rows, and 0 for any other.
func (t Tensor) width() int {
	if !t.Sparse || t.Len() == 0 {
		return 0
	}
	return t.Len() / t.Shape[0]
}

func (o *Optimizer) openTables() {
	o.tableOf = map[int]*table{}
	var limits payload.Limits
	for i, t := range o.layout.tensors {
		if !t.Sparse {
			continue
		}
		o.tableOf[i] = &table{tensor: i, height: t.Shape[0], width: t.width()}
		if t.Len() > 0 {
			o.tables = append(o.tables, o.tableOf[i])
			limits = payload.Limits{DataBytes: max(limits.DataBytes, 4*t.Len()), Indices: max(limits.Indices, t.Shape[0])}
		}
	}
	if len(o.tables) > 0 {
		o.rows = rowExchange{codec: payload.NewCodec(o.dev, payload.Options{Limits: limits}), copied: o.newEvent()}
	}
}

func (o *Optimizer) closeTables() error {
	if len(o.tables) == 0 {
		return nil
	}
	errs := []error{o.rows.codec.Close(), o.free(o.rows.merged), o.free(o.rows.pairs), o.free(o.rows.staged)}
	for _, t := range o.tables {
		errs = append(errs, o.free(t.values))
	}
	return errors.Join(errs...)
}

func (o *Optimizer) free(b device.Buffer) error {
	if b.Len() == 0 {
		return nil
	}
	return o.dev.Free(b, o.main)
}

// grow makes *b at least n long, and keeps its first elements.
func (o *Optimizer) grow(b *device.Buffer, alloc func(device.DType, int) (device.Buffer, error), t device.DType, n, keep int) error {
	if n <= b.Len() {
		return nil
	}
	larger, err := alloc(t, n+n/2)
	if err != nil {
		return err
	}
	if keep > 0 {
		o.main.Copy(larger.Slice(0, keep), b.Slice(0, keep))
	}
	smaller := *b
	*b = larger
	return o.free(smaller)
}

// AddRows adds to this step's gradient of the sparse tensor i: row j of values goes
// to row rows[j]. Rows may repeat, within a call and between calls. values is
// fp32, bf16 or fp16 in the device's memory, and is read by work queued now.
//
// Rows that are refused are not added, and the optimizer stays sound.
func (o *Optimizer) AddRows(i int, rows []int64, values device.Buffer) error {
	if err := o.failure(); err != nil {
		return err
	}
	t := o.tableOf[i]
	err := o.checkRows(t, rows, values)
	if err == nil && values.Len() > 0 {
		held := len(t.keys) * t.width
		if err = o.grow(&t.values, o.dev.Alloc, device.Float32, held+values.Len(), held); err == nil {
			o.set.Convert(t.values.Slice(held, held+values.Len()), values)
			for _, row := range rows {
				t.keys = append(t.keys, row<<32|int64(len(t.keys)))
			}
		}
	}
	if err != nil {
		return fmt.Errorf("optimizer: rows for %s: %w", o.layout.name(i), err)
	}
	o.used[i] = true
	return nil
}

func (o *Optimizer) checkRows(t *table, rows []int64, values device.Buffer) error {
	switch {
	case t == nil:
		return errors.New("it was not declared Sparse; write Grad and call Ready instead")
	case values.Len() != len(rows)*t.width:
		return fmt.Errorf("%d rows of %d need %d values, not %d", len(rows), t.width, len(rows)*t.width, values.Len())
	case values.Len() > 0 && (values.Type() != device.Float32 && !values.Type().Half() || (values.Space() == device.GPU) != (o.dev.Space() == device.GPU)):
		return fmt.Errorf("the values are %v; give fp32, bf16 or fp16 in %v memory", values, o.dev.Space())
	case len(t.keys)+len(rows) > math.MaxInt32:
		return errors.New("a step takes fewer than 2³¹ rows from each rank")
	}
	for j, row := range rows {
		if row < 0 || row >= int64(t.height) {
			return fmt.Errorf("entry %d is row %d, but there are %d", j, row, t.height)
		}
	}
	return nil
}

// reduceRows leaves the sum of all ranks' rows in this rank's slices.
func (o *Optimizer) reduceRows(ctx context.Context) {
	if len(o.tables) == 0 || o.err != nil {
		return
	}
	defer o.span(o.main, "reduce", -1)()
	for i := range o.buckets {
		if o.buckets[i].Sparse {
			o.main.Zero(o.buckets[i].reduced)
		}
	}
	for _, t := range o.tables {
		slices.Sort(t.keys)
		if err := o.reduceTable(ctx, t); err != nil {
			o.fail(fmt.Errorf("rows of %s: %w", o.layout.name(t.tensor), err))
			return
		}
		t.keys = t.keys[:0]
	}
}

func (o *Optimizer) reduceTable(ctx context.Context, t *table) (err error) {
	add := kernels.AddRows{Width: t.width}
	if first, n := o.layout.Owned(t.tensor, o.rank); n > 0 {
		add.Dst, add.First = o.segment(t.tensor, first, n).Grad, first
	}
	if o.comm == nil {
		add.Src = t.values.Slice(0, len(t.keys)*t.width)
		return o.addRows(ctx, add, len(t.keys), func(j int) (to, from int32) { return int32(t.keys[j] >> 32), int32(t.keys[j]) })
	}

	out, err := o.frames(ctx, t)
	if err != nil {
		return err
	}
	in, err := o.rows.codec.Exchange(ctx, o.comm, out)
	for from, frame := range in {
		if err == nil && !t.fits(frame) {
			err = fmt.Errorf("rank %d sent %v of shape %v, which are not sorted rows of this table", from, frame.Data, frame.Shape)
		}
		if err == nil {
			add.Src = frame.Data
			err = o.addRows(ctx, add, len(frame.Rows), func(j int) (to, from int32) { return int32(frame.Rows[j]), int32(j) })
		}
		err = errors.Join(err, o.free(frame.Data))
	}
	return err
}

func (t *table) fits(frame payload.Tensor) bool {
	return frame.Layout == payload.SparseRows && frame.Height == t.height &&
		frame.Data.Len() == len(frame.Rows)*t.width && slices.IsSorted(frame.Rows)
}

// frames merges a table's equal rows, and returns those due to each rank. Being
// sorted, they are a run of the merged rows, and need no copy.
func (o *Optimizer) frames(ctx context.Context, t *table) ([]payload.Tensor, error) {
	var rows []int64
	places := make([]int32, len(t.keys))
	for j, key := range t.keys {
		if j == 0 || key>>32 != rows[len(rows)-1] {
			rows = append(rows, key>>32)
		}
		places[j] = int32(len(rows) - 1)
	}
	if err := o.grow(&o.rows.merged, o.dev.Alloc, device.Float32, len(rows)*t.width, 0); err != nil {
		return nil, err
	}
	merged := o.rows.merged.Slice(0, len(rows)*t.width)
	if merged.Len() > 0 {
		o.main.Zero(merged)
	}
	merge := kernels.AddRows{Dst: merged, Src: t.values.Slice(0, len(t.keys)*t.width), Width: t.width}
	if err := o.addRows(ctx, merge, len(t.keys), func(j int) (to, from int32) { return places[j], int32(t.keys[j]) }); err != nil {
		return nil, err
	}

	frames := make([]payload.Tensor, o.layout.world)
	for rank := range frames {
		lo, hi := 0, 0
		if first, n := o.layout.Owned(t.tensor, rank); n > 0 {
			lo, _ = slices.BinarySearch(rows, int64(first/t.width))
			hi, _ = slices.BinarySearch(rows, int64((first+n-1)/t.width+1))
		}
		frames[rank] = payload.Tensor{
			Layout: payload.SparseRows, Height: t.height, Rows: rows[lo:hi],
			Shape: []int{hi - lo, t.width}, Data: merged.Slice(lo*t.width, hi*t.width),
		}
	}
	return frames, nil
}

// addRows queues a kernel for n pairs of rows, which it brings to the device.
func (o *Optimizer) addRows(ctx context.Context, a kernels.AddRows, n int, pair func(j int) (to, from int32)) error {
	if n == 0 || a.Dst.Len() == 0 {
		return nil
	}
	x := &o.rows
	if err := errors.Join(x.copied.Sync(ctx),
		o.grow(&x.staged, o.dev.AllocPinned, device.Int32, 2*n, 0),
		o.grow(&x.pairs, o.dev.Alloc, device.Int32, 2*n, 0)); err != nil {
		return err
	}
	staged := device.Elements[int32](x.staged)
	for j := range n {
		staged[2*j], staged[2*j+1] = pair(j)
	}
	a.Pairs = x.pairs.Slice(0, 2*n)
	o.main.Copy(a.Pairs, x.staged.Slice(0, 2*n))
	o.main.Record(x.copied)
	o.set.AddRows(a)
	return nil
}
