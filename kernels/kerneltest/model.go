package kerneltest

import (
	"math"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// Model tests a back end's kernels.Model, in every type.
func Model(t *testing.T, dev device.Device, set kernels.Set) {
	b := backEnd{dev, set}
	matrices := sizes(b,
		[]matrixCase{{1, 1}, {3, 7}, {5, 16}, {70, 33}, {130, 128}, {300, 100}, {2, 4101}},
		[]matrixCase{{1031, 384}, {520, 768}, {130, 1600}, {70, 6400}, {20000, 24}, {4, 196608}})
	each(t, b, "Embed", sizes(b,
		[]embedCase{{1, 1, 1, 1}, {3, 5, 7, 11}, {2, 64, 128, 256}, {5, 33, 70, 300}},
		[]embedCase{{2, 1024, 384, 256}, {3, 100, 1600, 300}, {2, 256, 16, 50257}}), testEmbed)
	each(t, b, "SumRows", matrices, testSumRows)
	each(t, b, "GELUBackward", matrices, testGELUBackward)
	each(t, b, "LayerNorm", layerNormCases(b), testLayerNorm)
	each(t, b, "LayerNormBackward", layerNormBackwardCases(b), testLayerNormBackward)
	each(t, b, "MatMul", matMulCases(b), testMatMul)
	each(t, b, "Attention", attentionCases(b), testAttention)
	each(t, b, "AttentionBackward", attentionCases(b), testAttentionBackward)
	each(t, b, "CrossEntropy", crossEntropyCases(b), testCrossEntropy)
}

type embedCase struct{ Batch, Context, Width, Vocab int }

func testEmbed(t *trial, c embedCase) {
	list := t.tokens(c.Batch*c.Context, c.Vocab)
	tokens := t.add("Tokens", device.Of(list))
	table, positions := t.normal("Table", c.Vocab*c.Width, 1), t.normal("Positions", c.Context*c.Width, 1)
	out := t.output("Out", t.dtype, len(list)*c.Width)
	for r, token := range list {
		for i := range c.Width {
			want := table.at(int(token)*c.Width+i) + positions.at(r%c.Context*c.Width+i)
			out.expect(r*c.Width+i, want, eps32*math.Abs(want))
		}
	}
	t.run(func() {
		t.set.Embed(kernels.Embed{
			Out: out.Buffer, Table: table.Buffer, Positions: positions.Buffer, Tokens: tokens.Buffer, Context: c.Context, Width: c.Width,
		})
	})
}

type matrixCase struct{ Rows, Width int }

func testSumRows(t *trial, c matrixCase) {
	x, out := t.normal("x", c.Rows*c.Width, 1), t.output("out", t.dtype, c.Width)
	sums := make([]sum, c.Width)
	for i, v := range x.values {
		sums[i%c.Width].add(v, 0)
	}
	for i, s := range sums {
		out.expect(i, s.total, s.slack())
	}
	t.run(func() { t.set.SumRows(out.Buffer, x.Buffer) })
}

// gelu returns the tanh GELU and its slope, and how far each may be off. In half
// precision a GPU may use its approximate tanh, which is good to 2⁻¹¹.
func gelu(dtype device.DType, x float64) (y, slope, ySlack, slopeSlack float64) {
	const cubic = 0.044715
	root := math.Sqrt(2 / math.Pi)
	tanh, inner := math.Tanh(root*(x+cubic*x*x*x)), root*(1+3*cubic*x*x)
	tanhSlack := 16 * eps32
	if dtype.Half() && math.Abs(x) < 8 {
		tanhSlack = 0x1p-11
	}
	y = x * (1 + tanh) / 2
	slope = (1+tanh)/2 + x*(1-tanh*tanh)*inner/2
	return y, slope, tanhSlack * math.Abs(x) / 2, tanhSlack * (1 + min(math.Abs(x*inner), 64))
}

func testGELUBackward(t *trial, c matrixCase) {
	n := c.Rows * c.Width
	d, total := t.normal("D", n, 1).written(), t.output("DSum", t.dtype, c.Width)
	far := []float64{0, 12, -12, 100, -100, 6e4, -6e4} // where a careless exponential overflows
	x := t.input("X", t.dtype, n, func(i int) float64 {
		if i > 0 && i <= len(far) {
			return far[i-1]
		}
		return 1.5 * t.random.NormFloat64()
	})
	sums := make([]sum, c.Width)
	for i := range n {
		_, slope, _, slack := gelu(t.dtype, x.at(i))
		d.expect(i, d.at(i)*slope, math.Abs(d.at(i))*slack)
		sums[i%c.Width].add(d.want[i], d.slack[i])
	}
	for i, s := range sums {
		total.expect(i, s.total, s.slackIfRounded(t.dtype))
	}
	t.run(func() { t.set.GELUBackward(kernels.GELUBackward{D: d.Buffer, X: x.Buffer, DSum: total.Buffer}) })
}
