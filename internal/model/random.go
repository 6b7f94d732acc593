package model

import (
	"context"
	"io"
	"math/rand/v2"

	"github.com/drover-ml/drover/internal/config/job"
	"github.com/drover-ml/drover/internal/config/recipe"
	"github.com/drover-ml/drover/worker"
)

// RandomTrainer is a Trainer with random weights and random tokens, for timing.
// It reads no data, and of init_from only the sizes.
type RandomTrainer struct {
	trainer Trainer
}

// NewRandomTrainer is as NewTrainer.
func NewRandomTrainer(ctx context.Context, progress io.Writer) *RandomTrainer {
	return &RandomTrainer{*NewTrainer(ctx, progress)}
}

// Resolve is the package's Resolve, but ignores a checkpoint in out and refuses a missing
// init_from: either way another model would be timed.
func (r *RandomTrainer) Resolve(cfg *job.Config) (err error) {
	t := &r.trainer
	o := &origin{downloader: downloader{t.ctx, t.progress}, cfg: cfg}
	if t.origin, err = o.complete(nil); err != nil {
		return err
	}
	t.documents = cfg.Data.Attend == "document"
	return t.origin.missing
}

// Declare implements worker.Model.
func (r *RandomTrainer) Declare(j *worker.Job) (worker.Spec, error) {
	if err := r.Resolve(job.Of(j)); err != nil {
		return worker.Spec{}, err
	}
	return r.trainer.spec(), nil
}

// Workload is as a Trainer's, with no data.
func (r *RandomTrainer) Workload() recipe.Workload { return r.trainer.arithmetic() }

// Init implements worker.Model.
func (r *RandomTrainer) Init(tensor, first int, dst []float32) error {
	return r.trainer.Init(tensor, first, dst)
}

// Open implements worker.Model.
func (r *RandomTrainer) Open(rank *worker.Rank) error { return r.trainer.Open(rank) }

// Gradients implements worker.Model.
func (r *RandomTrainer) Gradients(b *worker.Batch) error {
	t := &r.trainer
	rows, err := t.net.Stage(t.rank.Context(), b.Samples)
	if err != nil {
		return err
	}
	cfg := t.origin.cfg
	draw, vocab := rand.New(rand.NewPCG(uint64(cfg.Seed), uint64(b.First))), int32(cfg.Model.Vocab)
	for i := range rows.Tokens {
		rows.Tokens[i], rows.Targets[i] = draw.Int32N(vocab), draw.Int32N(vocab)
	}
	return t.net.Train(b.Loss, b.Scale, b.LossScale)
}

// Close releases the net.
func (r *RandomTrainer) Close() error { return r.trainer.Close() }
