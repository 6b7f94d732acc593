package gpt

import (
	"math"

	"github.com/drover-ml/drover/device"
)

// A GPU's fast matrix products need rows of a multiple of 16 bytes. For any
// other vocabulary, such as GPT-2's 50257, the output layer works on a copy of
// the token table that is padded with zero rows to a multiple of vocabMultiple,
// and a bias of noToken gives those rows no probability. The tensor keeps its
// true size, and the loss and gradients are those of the model without padding.
const (
	vocabMultiple = 64
	noToken       = -30000 // finite in fp16
)

// logitsWidth returns the length of a row of logits.
func (c Config) logitsWidth() int {
	if c.Vocab%8 == 0 {
		return c.Vocab
	}
	return (c.Vocab + vocabMultiple - 1) / vocabMultiple * vocabMultiple
}

// activations is all the device memory of a Net. The backward pass writes each
// gradient over an activation that it has finished with, so it needs only dx.
type activations struct {
	layers []layerActivations
	x      []device.Buffer // the residual stream before each layer, and after the last
	final  normActivations
	logits device.Buffer // then their gradient
	dx     device.Buffer // the residual stream's gradient
	batch  device.Buffer // what a feed's slot is copied to

	// For a padded vocabulary only.
	table, dTable, logitsBias device.Buffer
}

type normActivations struct{ out, stats device.Buffer }

// layerActivations is 15 × Width values for each token, and some fp32 statistics.
type layerActivations struct {
	attentionNorm, mlpNorm   normActivations
	qkv, attended, logSumExp device.Buffer
	middle                   device.Buffer // the residual stream between attention and MLP
	hidden, gelu             device.Buffer
}

// newActivations asks take for each buffer of a net that holds that many sequences.
func newActivations(c Config, o NetOptions, take func(t device.DType, rows, width int) device.Buffer) activations {
	rows, d := o.MicroBatch*c.Context, c.Width
	matrix := func(width int) device.Buffer { return take(o.Type, rows, width) }
	norm := func() normActivations { return normActivations{matrix(d), take(device.Float32, rows, 2)} }
	a := activations{
		x: []device.Buffer{matrix(d)}, final: norm(), logits: matrix(c.logitsWidth()), dx: matrix(d),
		batch: take(device.Int32, rows, slotWords),
	}
	for l := range c.Layers {
		a.x = append(a.x, matrix(d))
		if o.Recompute && l > 0 {
			a.layers = append(a.layers, a.layers[0])
			continue
		}
		a.layers = append(a.layers, layerActivations{
			attentionNorm: norm(), qkv: matrix(3 * d), attended: matrix(d), logSumExp: take(device.Float32, rows, c.Heads),
			middle: matrix(d), mlpNorm: norm(), hidden: matrix(4 * d), gelu: matrix(4 * d),
		})
	}
	if v := c.logitsWidth(); v != c.Vocab {
		a.table, a.dTable, a.logitsBias = take(o.Type, v, d), take(o.Type, v, d), take(o.Type, 1, v)
	}
	return a
}

// bufferAlignment is that of device.Device.Alloc.
const bufferAlignment = 256

// Memory returns the bytes of device memory that a Net takes, apart from its
// parameters and the kernels' scratch space. Beyond an int it is math.MaxInt.
func (c Config) Memory(o NetOptions) int {
	var total float64 // exact up to 8 PiB, and does not wrap
	newActivations(c, o, func(t device.DType, rows, width int) device.Buffer {
		total += math.Ceil(float64(rows)*float64(width)*float64(t.Size())/bufferAlignment) * bufferAlignment
		return device.Buffer{}
	})
	if total >= math.MaxInt || o.MicroBatch > math.MaxInt32 {
		return math.MaxInt
	}
	return int(total)
}

// carve lays a net's activations out in arena, which has c.Memory(o) bytes.
func carve(c Config, o NetOptions, arena device.Buffer) activations {
	at := 0
	return newActivations(c, o, func(t device.DType, rows, width int) device.Buffer {
		b := arena.Slice(at, at+rows*width*t.Size())
		at += (b.Len() + bufferAlignment - 1) / bufferAlignment * bufferAlignment
		return b.As(t)
	})
}
