package check

import (
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// Embed checks kernels.Model.Embed. The last sequence may be short, and
// Positions may have more rows than Context.
func Embed(a kernels.Embed) error {
	c := begin("Embed", "Out", a.Out)
	width, context := c.size("Width", a.Width), c.size("Context", a.Context)
	c.typed("Tokens", a.Tokens, device.Int32, c.rows("Out", a.Out, width))
	c.same("Table", a.Table, c.rows("Table", a.Table, width)*width)
	c.same("Positions", a.Positions, max(context, a.Positions.Len()/width)*width)
	return c.err
}

// LayerNorm checks kernels.Model.LayerNorm.
func LayerNorm(a kernels.LayerNorm) error {
	c := begin("LayerNorm", "Out", a.Out)
	width := c.size("the length of Gain", a.Gain.Len())
	rows := c.rows("Out", a.Out, width)
	c.same("X", a.X, rows*width)
	c.same("Gain", a.Gain, width)
	c.same("Bias", a.Bias, width)
	c.typed("Stats", a.Stats, device.Float32, 2*rows)
	return c.err
}

// LayerNormBackward checks kernels.Model.LayerNormBackward.
func LayerNormBackward(a kernels.LayerNormBackward) error {
	c := begin("LayerNormBackward", "DX", a.DX)
	width := c.size("the length of Gain", a.Gain.Len())
	rows := c.rows("DX", a.DX, width)
	c.same("DGain", a.DGain, width)
	c.same("DBias", a.DBias, width)
	c.same("DOut", a.DOut, rows*width)
	c.same("X", a.X, rows*width)
	c.same("Gain", a.Gain, width)
	c.typed("Stats", a.Stats, device.Float32, 2*rows)
	c.optional("DResidual", a.DResidual, rows*width)
	c.optional("DXSum", a.DXSum, width)
	return c.err
}

// MatMul checks kernels.Model.MatMul.
func MatMul(a kernels.MatMul) error {
	c := begin("MatMul", "Out", a.Out)
	m, n, k := c.size("M", a.M), c.size("N", a.N), c.size("K", a.K)
	c.same("Out", a.Out, m*n)
	c.same("A", a.A, m*k)
	c.same("B", a.B, k*n)
	c.optional("Bias", a.Bias, n)
	c.optional("Add", a.Add, m*n)
	c.optional("GELU", a.GELU, m*n)
	return c.err
}

// GELUBackward checks kernels.Model.GELUBackward.
func GELUBackward(a kernels.GELUBackward) error {
	c := begin("GELUBackward", "D", a.D)
	width := c.size("the length of DSum", a.DSum.Len())
	c.same("X", a.X, c.rows("D", a.D, width)*width)
	c.same("DSum", a.DSum, width)
	return c.err
}

// SumRows checks kernels.Model.SumRows.
func SumRows(out, x device.Buffer) error {
	c := begin("SumRows", "out", out)
	width := c.size("the length of out", out.Len())
	c.same("x", x, c.rows("x", x, width)*width)
	return c.err
}

// Attention checks kernels.Model.Attention.
func Attention(a kernels.Attention) error {
	c := begin("Attention", "Out", a.Out)
	c.attention(a)
	return c.err
}

// AttentionBackward checks kernels.Model.AttentionBackward.
func AttentionBackward(a kernels.AttentionBackward) error {
	c := begin("AttentionBackward", "Out", a.Out)
	c.attention(a.Attention)
	c.same("DQKV", a.DQKV, a.QKV.Len())
	c.same("DOut", a.DOut, a.Out.Len())
	return c.err
}

func (c *call) attention(a kernels.Attention) {
	heads := c.size("Heads", a.Heads)
	rows := c.size("Batch × Context", c.size("Batch", a.Batch)*c.size("Context", a.Context))
	width := c.size("Heads × HeadWidth", heads*c.size("HeadWidth", a.HeadWidth))
	c.same("Out", a.Out, rows*width)
	c.same("QKV", a.QKV, 3*a.Out.Len())
	c.typed("LogSumExp", a.LogSumExp, device.Float32, rows*heads)
}

// CrossEntropy checks kernels.Model.CrossEntropy.
func CrossEntropy(a kernels.CrossEntropy) error {
	c := begin("CrossEntropy", "Logits", a.Logits)
	c.typed("Targets", a.Targets, device.Int32, c.rows("Logits", a.Logits, c.size("Vocab", a.Vocab)))
	c.typed("Total", a.Total, device.Float64, 1)
	if a.LossScale.Len() > 0 {
		c.typed("LossScale", a.LossScale, device.Float32, 1)
	}
	return c.err
}
