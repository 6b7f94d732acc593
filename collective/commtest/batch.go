package commtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// batch is trials whose buffers lie in one arena, with guards between them. It
// goes to the device and back in one copy, and every byte is checked: results,
// inputs and guards.
type batch struct {
	comm          *collective.Comm
	before, after []byte // the arena as it starts, and as it must end
	regions       []region
	results       []region
	calls         []func(arena device.Buffer) []collective.Op
	label         string // of the trial being added
}

// region is a buffer in the arena.
type region struct {
	at, n     int // the first byte, and the elements
	dtype     device.DType
	label     string
	tolerance float64
}

func newBatch(comm *collective.Comm) *batch { return &batch{comm: comm} }

// reserve puts a region at every alignment in turn that its type allows.
func (b *batch) reserve(t device.DType, n int) region {
	const guard = 64
	r := region{at: len(b.before) + guard + len(b.regions)%8*t.Size(), n: n, dtype: t, label: b.label}
	pattern := bytes.Repeat([]byte{0x5a}, (r.at+n*t.Size()+2*guard-1)/guard*guard-len(b.before))
	b.before, b.after = append(b.before, pattern...), append(b.after, pattern...)
	b.regions = append(b.regions, r)
	return r
}

func (r region) slice(first, n int) region {
	r.at, r.n = r.at+first*r.dtype.Size(), n
	return r
}

func (r region) in(arena device.Buffer) device.Buffer {
	return arena.Slice(r.at, r.at+r.n*r.dtype.Size()).As(r.dtype)
}

func (r region) bytes(arena []byte) []byte { return arena[r.at:][:r.n*r.dtype.Size()] }

func (b *batch) fill(r region, value func(int) float64) {
	store(r.in(device.Of(b.before)), value)
	copy(r.bytes(b.after), r.bytes(b.before))
}

func (b *batch) expect(r region, value func(int) float64, tolerance float64) {
	store(r.in(device.Of(b.after)), value)
	r.tolerance = tolerance
	b.results = append(b.results, r)
}

func (b *batch) run(ctx context.Context, issue manner) error {
	dev := b.comm.Device()
	arena, err := dev.Alloc(device.Byte, len(b.before))
	if err != nil {
		return err
	}
	var calls [][]collective.Op
	for _, call := range b.calls {
		calls = append(calls, call(arena))
	}
	dev.Stream().Copy(arena, device.Of(b.before))
	if err := issue(ctx, b.comm, calls); err != nil {
		return err
	}
	got := make([]byte, len(b.after))
	dev.Stream().Copy(device.Of(got), arena)
	if err := errors.Join(dev.Stream().Sync(ctx), dev.Free(arena)); err != nil {
		return err
	}
	return b.compare(got)
}

func (b *batch) compare(got []byte) error {
	for _, r := range b.results {
		if bytes.Equal(r.bytes(got), r.bytes(b.after)) {
			continue
		}
		have, want := r.in(device.Of(got)), r.in(device.Of(b.after))
		for i := range r.n {
			if x, y := load(have, i), load(want, i); !(math.Abs(x-y) <= r.tolerance) {
				return fmt.Errorf("%s: element %d is %v, want %v", r.label, i, x, y)
			}
		}
		copy(r.bytes(got), r.bytes(b.after))
	}
	if bytes.Equal(got, b.after) {
		return nil
	}
	at := 0
	for got[at] == b.after[at] {
		at++
	}
	nearest := b.regions[0]
	for _, r := range b.regions {
		if r.at <= at {
			nearest = r
		}
	}
	return fmt.Errorf("%s: wrote outside the result, at byte %d of a buffer of %d elements", nearest.label, at-nearest.at, nearest.n)
}

func store(b device.Buffer, value func(int) float64) {
	switch b.Type() {
	case device.Float32:
		storeAs(device.Elements[float32](b), value)
	case device.Float64:
		storeAs(device.Elements[float64](b), value)
	case device.Int32:
		storeAs(device.Elements[int32](b), value)
	case device.Int64:
		storeAs(device.Elements[int64](b), value)
	case device.Byte:
		storeAs(device.Elements[byte](b), value)
	default:
		values := make([]float32, b.Len())
		storeAs(values, value)
		device.Encode(b, values)
	}
}

func storeAs[T device.Element](dst []T, value func(int) float64) {
	for i := range dst {
		dst[i] = T(value(i))
	}
}

func load(b device.Buffer, i int) float64 {
	switch b.Type() {
	case device.Float64:
		return device.Elements[float64](b)[i]
	case device.Int32:
		return float64(device.Elements[int32](b)[i])
	case device.Int64:
		return float64(device.Elements[int64](b)[i])
	case device.Byte:
		return float64(device.Elements[byte](b)[i])
	}
	var x [1]float32
	device.Decode(x[:], b.Slice(i, i+1))
	return float64(x[0])
}

// A manner makes calls, after the work on the main stream, and waits for them.
type manner func(ctx context.Context, comm *collective.Comm, calls [][]collective.Op) error

var manners = []manner{oneByOne, asOneCall, withHandles, onTwoStreams}

func oneByOne(ctx context.Context, comm *collective.Comm, calls [][]collective.Op) error {
	for _, ops := range calls {
		if err := comm.Do(ctx, ops...); err != nil {
			return err
		}
	}
	return nil
}

func asOneCall(ctx context.Context, comm *collective.Comm, calls [][]collective.Op) error {
	var all []collective.Op
	for _, ops := range calls {
		all = append(all, ops...)
	}
	return comm.Do(ctx, all...)
}

func withHandles(ctx context.Context, comm *collective.Comm, calls [][]collective.Op) error {
	var handles []*collective.Handle
	for _, ops := range calls {
		h, err := comm.Start(ctx, ops...)
		if err != nil {
			return err
		}
		handles = append(handles, h)
	}
	for i := range handles {
		if err := handles[len(handles)-1-i].Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}

// onTwoStreams has each rank deal its calls to the streams in a different way.
func onTwoStreams(ctx context.Context, comm *collective.Comm, calls [][]collective.Op) error {
	dev := comm.Device()
	first, err1 := dev.NewStream()
	second, err2 := dev.NewStream()
	if err := errors.Join(err1, err2, dev.Stream().Sync(ctx)); err != nil {
		return err
	}
	for i, ops := range calls {
		if err := comm.Enqueue(ctx, []device.Stream{first, second}[i/(comm.Rank()+1)%2], ops...); err != nil {
			return err
		}
	}
	return errors.Join(first.Sync(ctx), second.Sync(ctx), first.Close(), second.Close())
}
