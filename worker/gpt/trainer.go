package gpt

import (
	"encoding/json"
	"errors"
	"strconv"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/worker"
	"github.com/drover-ml/drover/worker/tokens"
)

// Trainer is the worker.Model that the launcher trains: a Net, on the model and
// data sections of train.yaml.
type Trainer struct {
	config    Config
	recompute bool
	seed      int64
	corpus    *tokens.Corpus
	initial   *Weights // those of model.init_from, if it is set
	// noInitial is why they could not be opened, which matters only if no checkpoint is found.
	noInitial error

	// state outlasts init_from, which a job that resumes need not name.
	state TrainerState

	rank   *worker.Rank
	net    *Net
	window []int32
}

// TrainerState is a Trainer's own state in a checkpoint, as JSON.
type TrainerState struct {
	// Vocab, if set, is that of model.init_from, which model.vocab padded.
	Vocab int `json:"vocab,omitempty"`
}

var _ interface {
	worker.Model
	worker.Evaluator
} = (*Trainer)(nil)

// NewTrainer returns a Trainer for one job.
func NewTrainer() *Trainer { return new(Trainer) }

// Declare implements worker.Model.
func (t *Trainer) Declare(j *worker.Job) (worker.Spec, error) {
	model, err := j.Transformer()
	if err != nil {
		return worker.Spec{}, err
	}
	data, err := j.Text()
	if err != nil {
		return worker.Spec{}, err
	}
	c := Config{Layers: model.Layers, Width: model.Width, Heads: model.Heads, Context: model.Context, Vocab: model.Vocab}
	if err := c.Check(); err != nil {
		return worker.Spec{}, j.Errorf("model", "%w", err)
	}
	t.config, t.recompute, t.seed = c, model.Recompute, j.Seed()

	t.corpus, err = tokens.Open(tokens.Config{
		Train: data.Train, Val: data.Val, Include: data.Include, Format: data.Format, ValFraction: data.ValFraction,
		Context: c.Context, Vocab: c.Vocab, Seed: t.seed, MaxValWindows: j.EvalLimit(),
	})
	if err != nil {
		return worker.Spec{}, err
	}
	for _, text := range t.corpus.Warnings() {
		j.Warn(text)
	}
	if model.InitFrom != "" {
		if t.initial, err = OpenWeights(model.InitFrom, c); err != nil {
			if t.noInitial = j.Errorf("model.init_from", "%w", err); !j.MayResume() {
				return worker.Spec{}, t.noInitial
			}
		} else if t.initial.Vocab() < c.Vocab {
			t.state.Vocab = t.initial.Vocab()
		}
	}

	spec := worker.Spec{
		Tokens: c.Context, EvalSamples: t.corpus.ValWindows(), Overlaps: true,
		Memory: func(microBatch int, precision device.DType) int { return c.Memory(t.options(microBatch, precision)) },
		Identity: map[string]string{
			"model.layers": strconv.Itoa(c.Layers), "model.width": strconv.Itoa(c.Width), "model.heads": strconv.Itoa(c.Heads),
			"model.context": strconv.Itoa(c.Context), "model.vocab": strconv.Itoa(c.Vocab),
		},
		Data:  t.corpus.Fingerprint(),
		Files: map[string][]byte{"config.json": c.HuggingFace()},
	}
	for _, tensor := range c.Tensors() {
		tensor.Type = device.BFloat16
		spec.Tensors = append(spec.Tensors, tensor)
	}
	return spec, nil
}

func (t *Trainer) options(microBatch int, precision device.DType) NetOptions {
	return NetOptions{Type: precision, MicroBatch: microBatch, Recompute: t.recompute}
}

// Init implements worker.Model.
func (t *Trainer) Init(tensor, first int, dst []float32) error {
	if t.noInitial != nil {
		return worker.Fatal(t.noInitial)
	}
	if t.initial != nil {
		return worker.Fatal(t.initial.Read(tensor, first, dst))
	}
	t.config.Init(t.seed, tensor, first, dst)
	return nil
}

// Open implements worker.Model.
func (t *Trainer) Open(r *worker.Rank) (err error) {
	t.rank, t.window = r, make([]int32, t.config.Context+1)
	t.net, err = NewNet(r.Device(), r.Kernels(), t.config, r, t.options(r.MicroBatch, r.Precision))
	return err
}

// Gradients implements worker.Model.
func (t *Trainer) Gradients(b *worker.Batch) error {
	if err := t.stage(b, t.corpus.Train); err != nil {
		return err
	}
	return t.net.Train(b.Loss, b.Scale, b.LossScale)
}

// Evaluate implements worker.Evaluator.
func (t *Trainer) Evaluate(b *worker.Batch) error {
	if err := t.stage(b, func(i int64, window []int32) error { return t.corpus.Val(int(i), window) }); err != nil {
		return err
	}
	return t.net.Eval(b.Loss)
}

// stage reads a batch's windows into the net's pinned memory. The host is a step
// ahead of a GPU, so this runs while the GPU works on the batch before.
func (t *Trainer) stage(b *worker.Batch, read func(sample int64, window []int32) error) error {
	inputs, targets, err := t.net.Stage(t.rank.Context(), b.Samples)
	if err != nil {
		return err
	}
	n := t.config.Context
	for i := range b.Samples {
		if err := read(b.First+int64(i), t.window); err != nil {
			return worker.Fatal(err)
		}
		copy(inputs[i*n:], t.window[:n])
		copy(targets[i*n:], t.window[1:])
	}
	return nil
}

// MarshalBinary returns the Trainer's state for a checkpoint.
func (t *Trainer) MarshalBinary() ([]byte, error) { return json.Marshal(t.state) }

// UnmarshalBinary is the reverse of MarshalBinary.
func (t *Trainer) UnmarshalBinary(data []byte) error {
	t.state = TrainerState{}
	return json.Unmarshal(data, &t.state)
}

// Close releases the data and the net.
func (t *Trainer) Close() error {
	var errs []error
	if t.net != nil {
		errs = append(errs, t.net.Close())
	}
	if t.initial != nil {
		errs = append(errs, t.initial.Close())
	}
	if t.corpus != nil {
		errs = append(errs, t.corpus.Close())
	}
	*t = Trainer{}
	return errors.Join(errs...)
}
