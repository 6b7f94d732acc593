package worker

import "github.com/drover-ml/drover/optim"

// sendsEachRound reports whether gradients travel in every micro-batch, as sharded or reproducible ones do.
func (t *trainer) sendsEachRound() bool {
	return t.opt.config.Depth != optim.DepthState || t.cfg.Reproducible
}

// rounds returns how many micro-batches this rank runs in a step. If gradients
// are sent in each, every rank runs as many as the busiest.
func (t *trainer) rounds() int {
	_, share := part(t.cfg.Data.Batch, t.group.World(), t.group.Rank())
	if t.sendsEachRound() {
		share = ceilDiv(t.cfg.Data.Batch, t.group.World())
	}
	return max(ceilDiv(share, t.plan.microBatch), 1)
}

// deal makes the batch this rank's in one of a step's rounds. It may have no sample.
func (t *trainer) deal(round, rounds int) {
	first, share := part(t.cfg.Data.Batch, t.group.World(), t.group.Rank())
	at, n := part(share, rounds, round)
	first += at
	if t.cfg.Reproducible {
		var number int
		if number, first, n = t.inTurn(t.cfg.Data.Batch, round); n > 0 {
			t.addTo(&t.batch, t.opt.Extras(), number)
		}
	}
	t.batch.Step, t.batch.First, t.batch.Samples = t.step, t.samples+int64(first), n
}

// forward runs work in which the model may acquire weights, and writes no gradient.
// Every rank calls it equally often, as sharded weights are gathered for it.
func (t *trainer) forward(work func() error) error {
	t.opt.BeginForward()
	if err := work(); err != nil {
		return t.modelError(err)
	}
	return t.opt.EndForward()
}

func (t *trainer) afterStep() error {
	if t.spec.AfterStep == nil {
		return nil
	}
	t.opt.NeedAll()
	return t.forward(func() error { return t.spec.AfterStep(t.step) })
}
