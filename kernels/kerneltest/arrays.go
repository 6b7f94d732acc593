package kerneltest

import (
	"math"
	"slices"
	"testing"
	"unsafe"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// Arrays tests a back end's kernels.Arrays, for every pair of types.
func Arrays(t *testing.T, dev device.Device, set kernels.Set) {
	b := backEnd{dev, set}
	var lengths []lengthCase
	var scatters []addRowsCase
	for _, src := range floatTypes {
		for _, n := range sizes(b, []int{0, 1, 7, 64, 1021, 70001}, []int{1<<21 + 5}) {
			lengths = append(lengths, lengthCase{src, n})
		}
		for _, c := range sizes(b, []addRowsCase{
			{Table: 5, Width: 1, Pairs: 9},
			{Table: 9, Width: 8, Pairs: 0},
			{Table: 40, Width: 64, Pairs: 30},
			{Table: 3, Width: 37, Pairs: 700}, // long runs
			{Table: 30, Width: 37, Pairs: 90, First: 100, Cut: 150},
			{Table: 30, Width: 64, Pairs: 90, First: 136, Cut: 200},
			{Table: 3, Width: 100, Pairs: 12, First: 110, Cut: 120}, // inside one row
			{Table: 3, Width: 8, Pairs: 4, First: 24},               // an empty share
		}, []addRowsCase{
			{Table: 256, Width: 384, Pairs: 4096},
			{Table: 2000, Width: 768, Pairs: 1500, First: 1000, Cut: 77},
			{Table: 2, Width: 1600, Pairs: 600},
		}) {
			c.Src = src
			scatters = append(scatters, c)
		}
	}
	each(t, b, "Convert", lengths, testConvert)
	each(t, b, "ConvertEveryEdge", floatTypes, testConvertEdges)
	each(t, b, "Add", lengths, testAdd)
	each(t, b, "AddRows", scatters, testAddRows)
}

type lengthCase struct {
	Src device.DType
	N   int
}

func testConvert(t *trial, c lengthCase) {
	t.convert(t.input("src", c.Src, c.N, func(int) float64 { return t.random.NormFloat64() * math.Exp(4*t.random.NormFloat64()) }))
}

// testConvertEdges converts every half. From fp32 it converts each of those, the
// tie above it, and that tie's neighbours: so every decision of rounding is made.
func testConvertEdges(t *trial, from device.DType) {
	patterns := make([]uint16, 1<<16)
	for i := range patterns {
		patterns[i] = uint16(i)
	}
	halves := func(dtype device.DType) device.Buffer {
		return device.At(unsafe.Pointer(&patterns[0]), dtype, len(patterns), device.Host)
	}
	if from.Half() {
		t.convert(t.add("src", halves(from)))
		return
	}
	values := []float32{math.MaxFloat32, math.SmallestNonzeroFloat32, math.Float32frombits(0x7f800001), math.Float32frombits(0xffffffff)}
	if t.dtype.Half() {
		for _, x := range decode(halves(t.dtype)) {
			step := halfULP(t.dtype, math.Abs(x))
			if t.dtype == device.BFloat16 && math.Abs(x) < 0x1p-118 {
				step = float64(math.Float32frombits(math.Float32bits(float32(math.Abs(x)))+0x8000)) - math.Abs(x)
			}
			tie := math.Float32bits(float32(x + math.Copysign(step, x)))
			values = append(values, float32(x), math.Float32frombits(tie-1), math.Float32frombits(tie), math.Float32frombits(tie+1))
		}
	}
	t.convert(t.add("src", device.Of(values)))
}

func (t *trial) convert(src *operand) {
	values := make([]float32, src.host.Len())
	device.Decode(values, src.host)
	dst := t.output("dst", t.dtype, len(values))
	dst.want, dst.exact = decode(encode(t.dtype, values)), true
	t.run(func() { t.set.Convert(dst.Buffer, src.Buffer) })
}

func testAdd(t *trial, c lengthCase) {
	dst := t.normal("dst", c.N, 1).written()
	src := t.input("src", c.Src, c.N, func(i int) float64 {
		if i == 5 {
			return math.Inf(1)
		}
		return t.random.NormFloat64()
	})
	for i := range c.N {
		want := dst.at(i) + src.at(i)
		dst.expect(i, want, eps32*math.Abs(want))
	}
	t.run(func() { t.set.Add(dst.Buffer, src.Buffer) })
}

// addRowsCase's Dst is a table without its first First and its last Cut elements.
type addRowsCase struct {
	Src                             device.DType
	Table, Width, Pairs, First, Cut int
}

func testAddRows(t *trial, c addRowsCase) {
	srcRows := c.Pairs + 3
	dst := t.normal("Dst", c.Table*c.Width-c.First-c.Cut, 1).written()
	src := t.input("Src", c.Src, srcRows*c.Width, func(int) float64 { return t.random.NormFloat64() })
	rows := t.tokens(c.Pairs, c.Table)
	slices.Sort(rows)
	sums := make([]sum, len(dst.values))
	var list []int32
	for _, to := range rows {
		from := t.random.IntN(srcRows)
		list = append(list, to, int32(from))
		for i := range c.Width {
			if at := int(to)*c.Width + i - c.First; at >= 0 && at < len(sums) {
				sums[at].add(src.at(from*c.Width+i), 0)
			}
		}
	}
	for i := range sums {
		sums[i].add(dst.at(i), 0)
		dst.expect(i, sums[i].total, sums[i].slack())
	}
	pairs := t.add("Pairs", device.Of(list))
	t.run(func() {
		t.set.AddRows(kernels.AddRows{Dst: dst.Buffer, First: c.First, Src: src.Buffer, Pairs: pairs.Buffer, Width: c.Width})
	})
}

// tokens returns n numbers below vocab, which begin with the largest and the smallest.
func (t *trial) tokens(n, vocab int) []int32 {
	tokens := make([]int32, n)
	for i := range tokens {
		tokens[i] = t.random.Int32N(int32(vocab))
	}
	copy(tokens, []int32{int32(vocab - 1), 0})
	return tokens
}
