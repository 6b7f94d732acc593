package gpt

import (
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// backward takes the gradient in n.logits to every parameter.
//
// Three of a layer's four biases get their gradient from the kernel that writes
// the rows to be summed, which saves a pass over those rows: the two that feed
// the residual stream from the next norm's backward, and the MLP's from the GELU's.
func (n *Net) backward(pairs device.Buffer) {
	c := n.config
	n.projectBackward()
	n.normBackward(layer(c.Layers), n.final, n.x[c.Layers], absent, layer(c.Layers-1)+mlpOut+1)
	for l := c.Layers - 1; l >= 0; l-- {
		if n.options.Recompute && l < c.Layers-1 {
			n.activate(l)
		}
		n.layerBackward(l)
	}
	n.kernels.SumRows(n.params.Grad(positionTable), n.used(n.dx))
	n.params.Ready(positionTable)
	n.kernels.AddRows(kernels.AddRows{Dst: n.params.Grad(tokenTable), Src: n.used(n.dx), Pairs: pairs, Width: c.Width})
	n.params.Ready(tokenTable)
}

// projectBackward begins the token table's gradient, and replaces the final norm's output by its gradient.
func (n *Net) projectBackward() {
	rows, d, v := n.rows(), n.config.Width, n.config.logitsWidth()
	dLogits, normed, grad := n.used(n.logits), n.used(n.final.out), n.params.Grad(tokenTable)
	product := kernels.MatMul{Out: grad, A: dLogits, B: normed, M: v, N: d, K: rows, TransA: true}
	if n.dTable.Len() > 0 {
		product.Out = n.dTable
	}
	n.kernels.MatMul(product)
	if n.dTable.Len() > 0 {
		n.dev.Stream().Copy(grad, n.dTable.Slice(0, grad.Len()))
	}
	n.kernels.MatMul(kernels.MatMul{Out: normed, A: dLogits, B: n.outputTable(), M: rows, N: d, K: v})
}

// layerBackward takes n.dx from a layer's output to its input.
func (n *Net) layerBackward(l int) {
	a, t, dx := &n.layers[l], layer(l), n.used(n.dx)

	dHidden := n.used(a.gelu)
	n.linearBackward(t+mlpOut, dHidden, a.gelu, dx)
	n.kernels.GELUBackward(kernels.GELUBackward{D: dHidden, X: n.used(a.hidden), DSum: n.params.Grad(t + mlpIn + 1)})
	n.params.Ready(t + mlpIn + 1)
	n.linearBackward(t+mlpIn, n.used(a.mlpNorm.out), a.mlpNorm.out, dHidden)
	n.normBackward(t+mlpNorm, a.mlpNorm, a.middle, dx, t+attentionOut+1)

	// Attention's backward still reads qkv and attended, so their gradients go where the MLP has finished.
	dAttended, dQKV := n.used(a.mlpNorm.out), a.gelu.Slice(0, 3*dx.Len())
	n.linearBackward(t+attentionOut, dAttended, a.attended, dx)
	n.kernels.AttentionBackward(kernels.AttentionBackward{Attention: n.attention(a), DQKV: dQKV, DOut: dAttended})
	n.kernels.SumRows(n.params.Grad(t+attentionIn+1), dQKV)
	n.params.Ready(t + attentionIn + 1)
	n.linearBackward(t+attentionIn, n.used(a.attentionNorm.out), a.attentionNorm.out, dQKV)
	bias := noBias
	if l > 0 {
		bias = layer(l-1) + mlpOut + 1
	}
	n.normBackward(t+attentionNorm, a.attentionNorm, n.x[l], dx, bias)
}

// linearBackward writes a matrix's gradient, and then that of its input x to dx, which may be x.
func (n *Net) linearBackward(matrix int, dx, x, dOut device.Buffer) {
	rows := n.rows()
	in, out := dx.Len()/rows, dOut.Len()/rows
	n.kernels.MatMul(kernels.MatMul{Out: n.params.Grad(matrix), A: n.used(x), B: dOut, M: in, N: out, K: rows, TransA: true})
	n.params.Ready(matrix)
	n.kernels.MatMul(kernels.MatMul{Out: dx, A: dOut, B: n.params.Weight(matrix), M: rows, N: in, K: out, TransB: true})
}

const noBias = -1

// normBackward sets n.dx to dResidual plus the gradient at x, given the gradient
// of the norm's output in a.out. bias is the tensor that was last added to x.
func (n *Net) normBackward(gain int, a normActivations, x, dResidual device.Buffer, bias int) {
	call := kernels.LayerNormBackward{
		DX: n.used(n.dx), DGain: n.params.Grad(gain), DBias: n.params.Grad(gain + 1),
		DOut: n.used(a.out), X: n.used(x), Gain: n.params.Weight(gain), Stats: n.used(a.stats), DResidual: dResidual,
	}
	if bias != noBias {
		call.DXSum = n.params.Grad(bias)
	}
	n.kernels.LayerNormBackward(call)
	n.params.Ready(gain + 1)
	n.params.Ready(gain)
	if bias != noBias {
		n.params.Ready(bias)
	}
}
