// Package gpt is GPT-2, with a hand-written backward pass over a back end's kernels.
//
// Its tensors have the names and shapes of Hugging Face's GPT2LMHeadModel, so
// matrices are stored [in, out], and the token embedding is also the output
// layer. There is no dropout.
package gpt

import (
	"fmt"
	"math"

	"github.com/drover-ml/drover/optim"
)

// Config is the size of a model.
type Config struct {
	Layers, Width, Heads int
	Context              int // the tokens in a sequence
	Vocab                int
}

// Tensors are numbered in the order that the forward pass reads them: the two
// embeddings, each layer's twelve, and the final norm's two.
const (
	tokenTable = iota
	positionTable
	firstLayer
)

// The tensors of a layer. Each bias follows its gain or matrix.
const (
	attentionNorm = 2 * iota
	attentionIn
	attentionOut
	mlpNorm
	mlpIn
	mlpOut
	layerTensors
)

const namePrefix = "transformer."

// layer returns the number of a layer's first tensor. That of layer c.Layers is the final norm's gain.
func layer(l int) int { return firstLayer + l*layerTensors }

// Tensors returns the parameters, in the order that the forward pass reads them.
// Their Type is left as fp32.
func (c Config) Tensors() []optim.Tensor {
	d := c.Width
	tensors := []optim.Tensor{
		{Name: namePrefix + "wte.weight", Shape: []int{c.Vocab, d}},
		{Name: namePrefix + "wpe.weight", Shape: []int{c.Context, d}},
	}
	add := func(name string, shape ...int) {
		tensors = append(tensors,
			optim.Tensor{Name: namePrefix + name + ".weight", Shape: shape},
			optim.Tensor{Name: namePrefix + name + ".bias", Shape: []int{shape[len(shape)-1]}})
	}
	for l := range c.Layers {
		h := fmt.Sprintf("h.%d.", l)
		add(h+"ln_1", d)
		add(h+"attn.c_attn", d, 3*d)
		add(h+"attn.c_proj", d, d)
		add(h+"ln_2", d)
		add(h+"mlp.c_fc", d, 4*d)
		add(h+"mlp.c_proj", 4*d, d)
	}
	add("ln_f", d)
	return tensors
}

// Check reports whether c describes a model.
func (c Config) Check() error {
	for _, size := range []struct {
		name        string
		value, most int
	}{
		{"layers", c.Layers, 1 << 16}, {"width", c.Width, 1 << 20}, {"heads", c.Heads, 1 << 20},
		{"context", c.Context, 1 << 24}, {"vocab", c.Vocab, math.MaxInt32 - vocabMultiple},
	} {
		if size.value < 1 || size.value > size.most {
			return fmt.Errorf("model.%s is %d, and must be from 1 to %d", size.name, size.value, size.most)
		}
	}
	if c.Width%c.Heads != 0 {
		return fmt.Errorf("model.width is %d, and must be a multiple of model.heads, which is %d", c.Width, c.Heads)
	}
	return nil
}
