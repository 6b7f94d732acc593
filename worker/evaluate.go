package worker

import (
	"fmt"
	"time"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/session"
)

// evaluate measures the loss on all of the validation data.
func (t *trainer) evaluate() error {
	if err := t.collect(t.step); err != nil {
		return err
	}
	began, main := time.Now(), t.group.Device().Stream()
	main.Zero(t.totals)
	t.opt.NeedAll()
	b := Batch{Step: t.step, Loss: t.totals.Slice(0, 1), Metrics: t.totals.Slice(1, t.totals.Len())}
	first, share := part(t.spec.EvalSamples, t.group.World(), t.group.Rank())
	for at := 0; at < share; at += t.plan.microBatch {
		t.group.progress(session.Evaluating, t.step)
		b.First, b.Samples = int64(first+at), min(t.plan.microBatch, share-at)
		if err := t.model.(Evaluator).Evaluate(&b); err != nil {
			return t.modelError(fmt.Errorf("evaluation: %w", err))
		}
		if err := t.group.sound(); err != nil {
			return err
		}
	}
	main.Copy(t.pinnedTotals, t.totals)
	if err := main.Sync(t.group.Context()); err != nil {
		return err
	}
	if err := t.group.sound(); err != nil {
		return err
	}
	e, err := t.ledger.blank()
	if err != nil {
		return err
	}
	e.step, e.isEval, e.took, e.tokens = t.step, true, time.Since(began), float64(t.spec.EvalSamples)*float64(t.spec.Tokens)
	copy(e.sums, device.Elements[float64](t.pinnedTotals))
	t.ledger.post(e)
	err = t.ledger.flush()
	t.restartClock()
	return err
}
