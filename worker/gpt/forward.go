package gpt

import (
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

var absent device.Buffer

// forward runs the model up to its final norm.
func (n *Net) forward(tokens device.Buffer) {
	c := n.config
	n.kernels.Embed(kernels.Embed{
		Out: n.used(n.x[0]), Table: n.await(tokenTable), Positions: n.await(positionTable).Slice(0, n.length*c.Width),
		Tokens: tokens, Context: n.length, Width: c.Width,
	})
	for l := range c.Layers {
		n.activate(l)
		n.linear(layer(l)+mlpOut, n.x[l+1], n.layers[l].gelu, n.layers[l].middle, absent)
	}
	n.norm(layer(c.Layers), n.final, n.x[c.Layers])
}

// await returns a weight for the next kernel. Each is awaited no sooner, so that
// the first part of a layer runs while the rest is still being gathered.
func (n *Net) await(tensor int) device.Buffer {
	n.params.Need(tensor)
	return n.params.Weight(tensor)
}

// activate runs all of a layer that its backward pass reads: all but the last product.
func (n *Net) activate(l int) {
	a, t := &n.layers[l], layer(l)
	n.norm(t+attentionNorm, a.attentionNorm, n.x[l])
	n.linear(t+attentionIn, a.qkv, a.attentionNorm.out, absent, absent)
	n.kernels.Attention(n.attention(a))
	n.linear(t+attentionOut, a.middle, a.attended, n.x[l], absent)
	n.norm(t+mlpNorm, a.mlpNorm, a.middle)
	n.linear(t+mlpIn, a.hidden, a.mlpNorm.out, absent, a.gelu)
}

func (n *Net) norm(gain int, a normActivations, x device.Buffer) {
	n.kernels.LayerNorm(kernels.LayerNorm{
		Out: n.used(a.out), Stats: n.used(a.stats), X: n.used(x), Gain: n.await(gain), Bias: n.await(gain + 1),
	})
}

// linear sets out to x·matrix + its bias + residual, and gelu to the GELU of that.
func (n *Net) linear(matrix int, out, x, residual, gelu device.Buffer) {
	w, bias := n.await(matrix), n.await(matrix+1)
	n.kernels.MatMul(kernels.MatMul{
		Out: n.used(out), A: n.used(x), B: w, M: n.rows(), N: bias.Len(), K: w.Len() / bias.Len(),
		Bias: bias, Add: n.used(residual), GELU: n.used(gelu),
	})
}

func (n *Net) attention(a *layerActivations) kernels.Attention {
	return kernels.Attention{
		Out: n.used(a.attended), QKV: n.used(a.qkv), LogSumExp: n.used(a.logSumExp),
		Batch: n.sequences, Context: n.length, Heads: n.config.Heads, HeadWidth: n.config.Width / n.config.Heads,
	}
}

// project returns the logits of the rows from first on.
func (n *Net) project(first int) device.Buffer {
	rows, d, v := n.rows()-first, n.config.Width, n.config.logitsWidth()
	if w := n.params.Weight(tokenTable); n.table.Len() > 0 {
		n.dev.Stream().Copy(n.table.Slice(0, w.Len()), w)
	}
	logits := n.logits.Slice(0, rows*v)
	n.kernels.MatMul(kernels.MatMul{
		Out: logits, A: n.final.out.Slice(first*d, n.rows()*d), B: n.outputTable(), M: rows, N: v, K: d, TransB: true, Bias: n.logitsBias,
	})
	return logits
}

// outputTable returns the token table with a row for each column of the logits.
func (n *Net) outputTable() device.Buffer {
	if n.table.Len() > 0 {
		return n.table
	}
	return n.params.Weight(tokenTable)
}
