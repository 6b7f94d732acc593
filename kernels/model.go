package kernels

import "github.com/drover-ml/drover/device"

// Model is the layers of a transformer. Matrices are dense and row-major, with
// a row for each token. Unless a field says otherwise, the operands of one call
// share a type: fp32, bf16 or fp16. Outputs are overwritten, gradients too.
type Model interface {
	Embed(a Embed)
	LayerNorm(a LayerNorm)
	LayerNormBackward(a LayerNormBackward)
	MatMul(a MatMul)
	GELUBackward(a GELUBackward)
	// SumRows sets out to the sum of the rows of x, each as long as out.
	SumRows(out, x device.Buffer)
	Attention(a Attention)
	AttentionBackward(a AttentionBackward)
	CrossEntropy(a CrossEntropy)
}

// Embed sets row r of Out to Table[Tokens[r]] + Positions[r mod Context].
type Embed struct {
	Out, Table, Positions device.Buffer
	Tokens                device.Buffer // int32, each a row of Table
	Context, Width        int
}

// LayerNorm sets each row of Out to (x − mean) ÷ √(variance + 1e-5) · Gain + Bias.
// Rows are as long as Gain.
type LayerNorm struct {
	Out, X, Gain, Bias device.Buffer
	Stats              device.Buffer // fp32: receives each row's mean and 1 ÷ √(variance + 1e-5), in turn
}

// LayerNormBackward is the gradient of LayerNorm, joined to a residual stream's.
type LayerNormBackward struct {
	DX, DGain, DBias     device.Buffer
	DOut, X, Gain, Stats device.Buffer
	// DResidual, if present, is added to DX. It may be DX itself.
	DResidual device.Buffer
	// DXSum, if present, receives the sum of the rows of DX: the gradient of
	// the bias that was last added to X.
	DXSum device.Buffer
}

// MatMul sets Out, which is M × N, to A·B + Bias + Add.
type MatMul struct {
	Out, A, B device.Buffer
	M, N, K   int
	TransA    bool          // A is stored K × M instead of M × K
	TransB    bool          // B is stored N × K instead of K × N
	Bias      device.Buffer // optional: a row of N, added to every row
	Add       device.Buffer // optional: M × N; it may be Out itself
	GELU      device.Buffer // optional: M × N; receives the tanh GELU of Out
}

// GELUBackward multiplies D, in place, by the slope of the tanh GELU at X, and
// sets DSum to the sum of the resulting rows, each as long as DSum.
type GELUBackward struct {
	D, X, DSum device.Buffer
}

// Attention is causal softmax(q·kᵀ ÷ √HeadWidth)·v, for each sequence and head.
type Attention struct {
	Out device.Buffer // a row is [Heads][HeadWidth]
	QKV device.Buffer // a row is [3][Heads][HeadWidth]
	// LogSumExp is fp32, [Batch][Heads][Context]. It receives the natural
	// logarithm of each softmax's denominator, from which backward rebuilds it.
	LogSumExp                        device.Buffer
	Batch, Context, Heads, HeadWidth int
}

// AttentionBackward is the gradient of an Attention that has run.
type AttentionBackward struct {
	Attention
	DQKV, DOut device.Buffer
}

// CrossEntropy adds each row's −log softmax(Logits)[target] to Total.
type CrossEntropy struct {
	Logits  device.Buffer
	Targets device.Buffer // int32, one for each row; a row with a negative one has no loss and a zero gradient
	Total   device.Buffer // one fp64
	Vocab   int
	// Gradient asks that Logits be replaced by the gradient of the summed
	// loss, times Scale, times LossScale if that is present.
	Gradient  bool
	Scale     float32
	LossScale device.Buffer // one fp32
}
