package kerneltest

import (
	"math"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// attentionCase's Deviation is that of queries, keys and values. At 6 the scores overflow an exponential.
type attentionCase struct {
	Batch, Context, Heads, HeadWidth int
	Deviation                        float64
}

func attentionCases(b backEnd) []attentionCase {
	large := []attentionCase{{1, 1024, 2, 64, 1}, {1, 1024, 1, 32, 1.5}, {1, 1024, 1, 128, 1}, {2, 300, 2, 64, 6}, {1, 65, 25, 64, 1}, {1, 70, 1, 256, 1}}
	for _, width := range []int{32, 64, 128, 27, 80} {
		for _, context := range []int{1, 64, 100, 256} {
			large = append(large, attentionCase{2, context, 3, width, 1})
		}
	}
	return sizes(b, []attentionCase{
		{1, 1, 1, 1, 1}, {2, 1, 2, 32, 1}, {2, 5, 3, 7, 1}, {1, 33, 2, 16, 1}, {2, 64, 2, 32, 1},
		{1, 65, 2, 40, 1}, {1, 49, 1, 64, 6}, {1, 131, 1, 8, 1.5},
	}, large)
}

// attentionHead is one head of one sequence, as the reference sees it.
type attentionHead struct {
	attentionCase
	sequence, head int
	qkv            []float64
	p              [][]float64 // each query's probabilities
	logSumExp      []float64
	relative       []float64 // how far each query's probabilities may be off, as a share
}

// outAt and qkvAt return where a token's part of this head begins. part is 0, 1 or 2 for q, k or v.
func (h *attentionHead) outAt(token int) int {
	return ((h.sequence*h.Context+token)*h.Heads + h.head) * h.HeadWidth
}

func (h *attentionHead) qkvAt(part, token int) int {
	return (((h.sequence*h.Context+token)*3+part)*h.Heads + h.head) * h.HeadWidth
}

func (h *attentionHead) row(part, token int) []float64 {
	return h.qkv[h.qkvAt(part, token):][:h.HeadWidth]
}

func (h *attentionHead) scale() float64 { return 1 / math.Sqrt(float64(h.HeadWidth)) }

func (h *attentionHead) softmax(i int) {
	p, top, size := make([]float64, i+1), math.Inf(-1), 0.0
	for j := range p {
		score, terms := dot(h.row(0, i), h.row(1, j))
		p[j] = score * h.scale()
		top, size = max(top, p[j]), max(size, terms*h.scale())
	}
	var total float64
	for _, score := range p {
		total += math.Exp(score - top)
	}
	h.logSumExp[i] = top + math.Log(total)
	for j := range p {
		p[j] = math.Exp(p[j] - h.logSumExp[i])
	}
	h.p[i], h.relative[i] = p, 8*eps32*(size+math.Abs(h.logSumExp[i])+4)
}

// weigh expects a weighted sum of rows at dst[at:]. term gives a weight, how far
// it may be off, and its row. Tensor cores round the weights to the operands' type.
func (t *trial) weigh(dst *operand, at, width, from, to int, term func(j int) (weight, slack float64, row []float64)) {
	sums := make([]sum, width)
	for j := from; j < to; j++ {
		weight, slack, row := term(j)
		slack += max(halfULP(t.dtype, 0), 1e-24) // a weight that small may be taken as 0
		for i := range sums {
			sums[i].add(weight*row[i], slack*math.Abs(row[i]))
		}
	}
	for i, s := range sums {
		dst.expect(at+i, s.total, s.slackIfRounded(t.dtype))
	}
}

// attend fills in what out and logSumExp must be.
func (t *trial) attend(c attentionCase, qkv, out, logSumExp *operand) (heads []*attentionHead) {
	for index := range c.Batch * c.Heads {
		h := &attentionHead{
			attentionCase: c, sequence: index / c.Heads, head: index % c.Heads, qkv: qkv.values,
			p: make([][]float64, c.Context), logSumExp: make([]float64, c.Context), relative: make([]float64, c.Context),
		}
		inParallel(c.Context, func(i int) {
			h.softmax(i)
			logSumExp.expect(index*c.Context+i, h.logSumExp[i], h.relative[i])
			t.weigh(out, h.outAt(i), c.HeadWidth, 0, i+1, func(j int) (float64, float64, []float64) {
				return h.p[i][j], h.p[i][j] * h.relative[i], h.row(2, j)
			})
		})
		heads = append(heads, h)
	}
	return heads
}

func (t *trial) attentionOperands(c attentionCase) (qkv, out, logSumExp *operand, call func() kernels.Attention) {
	n := c.Batch * c.Context * c.Heads
	qkv = t.normal("QKV", 3*n*c.HeadWidth, c.Deviation)
	out, logSumExp = t.output("Out", t.dtype, n*c.HeadWidth), t.output("LogSumExp", device.Float32, n)
	return qkv, out, logSumExp, func() kernels.Attention {
		return kernels.Attention{
			Out: out.Buffer, QKV: qkv.Buffer, LogSumExp: logSumExp.Buffer,
			Batch: c.Batch, Context: c.Context, Heads: c.Heads, HeadWidth: c.HeadWidth,
		}
	}
}

func testAttention(t *trial, c attentionCase) {
	qkv, out, logSumExp, call := t.attentionOperands(c)
	t.attend(c, qkv, out, logSumExp)
	t.run(func() { t.set.Attention(call()) })
}

// asInput turns an output into an input that holds what was expected of it, rounded.
func (o *operand) asInput() {
	values := make([]float32, len(o.want))
	for i, x := range o.want {
		values[i] = float32(x)
	}
	o.host, o.want = encode(o.host.Type(), values), nil
	o.values = decode(o.host)
}

// The forward pass's results come from the reference, so that its faults do not show here too.
func testAttentionBackward(t *trial, c attentionCase) {
	qkv, out, logSumExp, call := t.attentionOperands(c)
	heads := t.attend(c, qkv, out, logSumExp)
	unrounded := out.want
	out.asInput()
	logSumExp.asInput()
	dOut, dQKV := t.normal("DOut", len(out.values), 1), t.output("DQKV", t.dtype, len(qkv.values))

	for _, h := range heads {
		d := func(i int) []float64 { return dOut.values[h.outAt(i):][:c.HeadWidth] }
		ds, slack := make([][]float64, c.Context), make([][]float64, c.Context)
		inParallel(c.Context, func(i int) {
			// The mean of dp under p is dOut·Out, which may be taken from the rounded Out.
			mean, meanSize := dot(d(i), unrounded[h.outAt(i):])
			fromRounded, _ := dot(d(i), out.values[h.outAt(i):])
			ds[i], slack[i] = make([]float64, i+1), make([]float64, i+1)
			for j, p := range h.p[i] {
				dp, size := dot(d(i), h.row(2, j))
				ds[i][j] = p * (dp - mean) * h.scale()
				slack[i][j] = p*h.scale()*(math.Abs(fromRounded-mean)+16*eps32*(size+meanSize)) + h.relative[i]*math.Abs(ds[i][j])
			}
		})
		inParallel(c.Context, func(token int) {
			t.weigh(dQKV, h.qkvAt(0, token), c.HeadWidth, 0, token+1, func(j int) (float64, float64, []float64) {
				return ds[token][j], slack[token][j], h.row(1, j)
			})
			t.weigh(dQKV, h.qkvAt(1, token), c.HeadWidth, token, c.Context, func(i int) (float64, float64, []float64) {
				return ds[i][token], slack[i][token], h.row(0, i)
			})
			t.weigh(dQKV, h.qkvAt(2, token), c.HeadWidth, token, c.Context, func(i int) (float64, float64, []float64) {
				return h.p[i][token], h.p[i][token] * h.relative[i], d(i)
			})
		})
	}
	// dS as it is rounded includes the error of that mean, which so grows by a rounding of its own.
	for i := range dQKV.slack {
		dQKV.slack[i] *= 1 + 2*halfULP(t.dtype, 1)
	}
	t.run(func() {
		t.set.AttentionBackward(kernels.AttentionBackward{Attention: call(), DQKV: dQKV.Buffer, DOut: dOut.Buffer})
	})
}
