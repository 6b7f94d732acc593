package gpt

import (
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// Parameters holds a model's tensors, numbered as in Config.Tensors and all of
// the net's type. An optim.Optimizer is one.
type Parameters interface {
	Weight(tensor int) device.Buffer
	// Grad is overwritten by each Train. Eval and Predict do not ask for it.
	Grad(tensor int) device.Buffer
	// Need is called before a pass first reads a weight, and may be called again.
	Need(tensor int)
	// Ready is called once all the work that writes a gradient is queued.
	Ready(tensor int)
}

// NetOptions says how a Net computes.
type NetOptions struct {
	// Type is that of weights, gradients and activations: fp32, bf16 or fp16.
	Type device.DType
	// MicroBatch is the most sequences that it holds at once.
	MicroBatch int
	// Recompute keeps only each layer's input, and runs the layer again in the
	// backward pass. That is a sixteenth of the layers' memory for about a
	// quarter more time, and the same bits.
	Recompute bool
}

// Net runs a model on a device's main stream. Train and Eval only queue work,
// and allocate nothing. It serves one goroutine at a time.
type Net struct {
	config  Config
	options NetOptions
	dev     device.Device
	kernels kernels.Set
	params  Parameters
	arena   device.Buffer
	feed    feed
	activations

	// The micro-batch at hand.
	sequences, length int
}

// NewNet allocates a net's activations: c.Memory(o) bytes.
func NewNet(dev device.Device, set kernels.Set, c Config, params Parameters, o NetOptions) (*Net, error) {
	if err := c.Check(); err != nil {
		return nil, err
	}
	if o.Type != device.Float32 && !o.Type.Half() {
		return nil, fmt.Errorf("a net computes in fp32, bf16 or fp16, not in %v", o.Type)
	}
	if most := math.MaxInt32 / c.Context; o.MicroBatch < 1 || o.MicroBatch > most {
		return nil, fmt.Errorf("the micro-batch is %d sequences, and must be from 1 to %d", o.MicroBatch, most)
	}
	for i, t := range c.Tensors() {
		if w := params.Weight(i); w.Len() != t.Len() || w.Type() != o.Type {
			return nil, fmt.Errorf("%s is %v, and must be %d %v", t.Name, w, t.Len(), o.Type)
		}
	}
	arena, err := dev.Alloc(device.Byte, c.Memory(o))
	if err != nil {
		remedy := "lower data.micro_batch"
		if !o.Recompute {
			remedy += ", or recompute activations"
		}
		return nil, fmt.Errorf("allocate the activations of %d sequences of %d tokens: %w; %s", o.MicroBatch, c.Context, err, remedy)
	}
	n := &Net{config: c, options: o, dev: dev, kernels: set, params: params, arena: arena, activations: carve(c, o, arena)}
	if err := n.feed.open(dev, o.MicroBatch*c.Context, c.Vocab); err != nil {
		return nil, errors.Join(fmt.Errorf("allocate staging for tokens: %w", err), n.Close())
	}
	n.maskPadding()
	return n, nil
}

// maskPadding sets the bias of a padded vocabulary's logits, by way of the
// pinned memory that no micro-batch has used yet.
func (n *Net) maskPadding() {
	if n.logitsBias.Len() == 0 {
		return
	}
	one := n.feed.pinned.As(n.options.Type).Slice(0, 1)
	device.Encode(one, []float32{noToken})
	s := n.dev.Stream()
	for i := n.config.Vocab; i < n.logitsBias.Len(); i++ {
		s.Copy(n.logitsBias.Slice(i, i+1), one)
	}
	s.Record(n.feed.copied[0])
}

// Close frees the activations, once the work queued on them has run.
func (n *Net) Close() error {
	if n.arena.Len() == 0 {
		return nil
	}
	err := errors.Join(n.feed.close(n.dev), n.dev.Free(n.arena, n.dev.Stream()))
	n.arena = device.Buffer{}
	return err
}

// Stage returns the tokens and the targets of the next micro-batch, Context of
// each for every sequence, for the caller to fill before Train or Eval. A
// negative target is left out of the loss: so a short sequence is padded with
// any token, and −1. Stage waits only if the device is four micro-batches behind.
func (n *Net) Stage(ctx context.Context, sequences int) (tokens, targets []int32, err error) {
	if sequences < 1 || sequences > n.options.MicroBatch {
		return nil, nil, fmt.Errorf("cannot stage %d sequences on a net that holds 1 to %d", sequences, n.options.MicroBatch)
	}
	return n.stage(ctx, sequences, n.config.Context)
}

func (n *Net) stage(ctx context.Context, sequences, length int) (tokens, targets []int32, err error) {
	if n.arena.Len() == 0 {
		return nil, nil, errors.New("the net is closed")
	}
	n.sequences, n.length = sequences, length
	return n.feed.stage(ctx, sequences*length)
}

// Train adds the staged micro-batch's summed loss to total, which is one fp64 on
// the device, and sets every gradient to that of the summed loss times scale. If
// lossScale is present it is one fp32 on the device, and multiplies them too.
func (n *Net) Train(total device.Buffer, scale float32, lossScale device.Buffer) error {
	b, err := n.feed.send(n.dev.Stream(), n.batch, true)
	if err != nil {
		return err
	}
	n.forward(b.tokens)
	n.kernels.CrossEntropy(kernels.CrossEntropy{
		Logits: n.project(0), Targets: b.targets, Total: total, Vocab: n.config.logitsWidth(),
		Gradient: true, Scale: scale, LossScale: lossScale,
	})
	n.backward(b.pairs)
	return n.dev.Stream().Err()
}

// Eval adds the staged micro-batch's summed loss to total, which is one fp64 on the device.
func (n *Net) Eval(total device.Buffer) error {
	b, err := n.feed.send(n.dev.Stream(), n.batch, false)
	if err != nil {
		return err
	}
	n.forward(b.tokens)
	n.kernels.CrossEntropy(kernels.CrossEntropy{Logits: n.project(0), Targets: b.targets, Total: total, Vocab: n.config.logitsWidth()})
	return n.dev.Stream().Err()
}

// Predict returns the logits of the token that follows a sequence of 1 to Context. It waits for the device.
func (n *Net) Predict(ctx context.Context, sequence []int32) ([]float32, error) {
	if len(sequence) < 1 || len(sequence) > n.config.Context {
		return nil, fmt.Errorf("cannot predict from %d tokens with a model that sees 1 to %d", len(sequence), n.config.Context)
	}
	tokens, targets, err := n.stage(ctx, 1, len(sequence))
	if err != nil {
		return nil, err
	}
	copy(tokens, sequence)
	clear(targets)
	b, err := n.feed.send(n.dev.Stream(), n.batch, false)
	if err != nil {
		return nil, err
	}
	n.forward(b.tokens)
	return device.Download(ctx, n.dev.Stream(), n.project(len(sequence)-1).Slice(0, n.config.Vocab))
}

func (n *Net) rows() int { return n.sequences * n.length }

// used returns the part of an activation that the micro-batch at hand fills.
func (n *Net) used(b device.Buffer) device.Buffer {
	return b.Slice(0, b.Len()/(n.options.MicroBatch*n.config.Context)*n.rows())
}
