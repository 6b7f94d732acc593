package worker

import (
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"time"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/member/session"
	"github.com/drover-ml/drover/internal/observe/events"
	"github.com/drover-ml/drover/internal/store/checkpoint"
	"github.com/drover-ml/drover/optim"
)

const (
	// endSkipLimit is skipLimit for a job's last steps, if the loss itself is not
	// finite. No loss scale causes that, and no later step can show it to be a bad batch.
	endSkipLimit = 5
	// A model with more tensors than this reports no trust ratios.
	mostRatios = 2000
)

// trainer is one rank's run of a job.
type trainer struct {
	*declared
	group *Group

	found       *memories // before the job took any
	plan        plan
	opt         *Optimizer
	adapted     []int // the tensors that have a trust ratio
	checkpoints *Checkpoints
	timeline    timeline
	resumed     *checkpoint.Run // nil for a new job
	peakFLOPS   float64         // of all the job's GPUs, or 0 if it is not known

	first   int   // the step that this run carries on from
	step    int   // the last one queued
	samples int64 // the index of the next sample
	batch   Batch
	// uncounted says that the user was told of a step in which no token counts.
	uncounted bool
	// lastSave is when a checkpoint was last begun.
	lastSave time.Time

	collected int // the last step whose report has been read
	flights   [3]flight
	accounts  [ledgerDepth + 1]account
	accounted int
	// alwaysLate has a CPU read each report as late as a GPU does, for tests.
	alwaysLate bool

	// Evaluation adds to totals on the device, and reads them in pinnedTotals.
	totals, pinnedTotals device.Buffer
}

// flight is a step from when it is queued until its report has been acted on.
type flight struct {
	// computed follows its last backward pass, and ended its update. It began
	// where the step before it ended.
	computed, ended device.Event
	detailed        bool
	counted         int   // the tokens that its loss is the mean of
	samples         int64 // of the job, once it has run
	ratios          []float32

	clock      optim.State
	lossFailed bool // it was not finite
}

func (t *trainer) flight(step int) *flight { return &t.flights[step%len(t.flights)] }

func (t *trainer) run() error {
	if err := t.setUp(); err != nil {
		return err
	}
	if t.step < t.cfg.Steps {
		if err := t.start(); err != nil {
			return err
		}
		if err := t.train(); err != nil {
			return err
		}
	}
	if t.step > t.cfg.Steps {
		_ = t.group.emit(events.Note{Text: fmt.Sprintf("the job is at step %d, beyond steps: %d; -resume-from goes back", t.step, t.cfg.Steps)})
	}
	return t.finish()
}

// train runs to the job's last step, and leaves a checkpoint of it.
func (t *trainer) train() error {
	for due := false; ; {
		if err := t.takeStep(); err != nil {
			return err
		}
		requests, err := t.group.Poll()
		if err != nil {
			return err
		}
		last, stop := t.step == t.cfg.Steps, requests.Stop != nil
		if t.spec.EvalSamples > 0 && (last || every(t.step, t.cfg.Eval.Every)) {
			if err := t.evaluate(); errors.Is(err, errEvalStopped) {
				stop = true
			} else if err != nil {
				return err
			}
		}
		if t.timeline.tracing && (last || stop || t.step == t.first+traceSteps) {
			if err := t.writeTrace(); err != nil {
				return err
			}
		}
		if last || stop {
			return t.saveAndEnd(last)
		}
		// While steps are skipped in a row the weights may have blown up, and a
		// restart should not prefer them. A checkpoint that falls due then waits.
		due = due || every(t.step, t.cfg.Checkpoint.Every.Steps)
		if due && t.opt.late.SkippedRun < 2 || requests.Checkpoint || every(t.step, t.cfg.Checkpoint.KeepEvery) {
			due = false
			if err := t.save(); err != nil {
				return err
			}
		}
		if err := t.remember(); err != nil {
			return err
		}
	}
}

// takeStep queues the next step, and acts on the report of the one before.
func (t *trainer) takeStep() error {
	if err := t.queueStep(); err != nil {
		return err
	}
	if err := t.collectReady(); err != nil {
		return err
	}
	if err := t.opt.follow(t.group.Context()); err != nil {
		return err
	}
	if diverged(t.opt.late) {
		return t.diverged(t.step - 1)
	}
	return nil
}

func finite(x float64) bool { return !math.IsNaN(x) && !math.IsInf(x, 0) }

func every(step, interval int) bool { return interval > 0 && step%interval == 0 }

// nowAndThen holds for about that many of the job's steps, but no fewer than
// least and no more than most steps apart.
func (t *trainer) nowAndThen(times, least, most int) bool {
	return every(t.step, min(max(t.cfg.Steps/times, least), most))
}

// queueStep queues the next step: this rank's micro-batches, then the update.
func (t *trainer) queueStep() error {
	t.step++
	main, f := t.group.Device().Stream(), t.flight(t.step)
	f.detailed = t.step-t.first <= 10 || t.nowAndThen(100, 10, 100)
	t.timeline.step, t.timeline.on = t.step, f.detailed || t.timeline.tracing

	if err := errors.Join(t.countStep(f), t.coolDown()); err != nil {
		return err
	}
	rounds := t.rounds()
	for round := range rounds {
		t.group.progress(session.Stepping, t.step)
		if err := t.hastenCopy(round); err != nil {
			return err
		}
		t.deal(round, rounds)
		t.opt.Begin(round == rounds-1)
		if t.batch.Samples == 0 { // a rank with no sample takes part with a gradient of zero
			continue
		}
		if err := t.gradients(); err != nil {
			return t.modelError(err)
		}
	}
	t.samples += int64(t.cfg.Data.Batch)
	f.samples = t.samples
	t.group.progress(session.Stepping, t.step)
	main.Record(f.computed)

	t.askByTime()
	// The fence may wait for other ranks to reach theirs. Their backward waits for this
	// rank's part of the last micro-batch, which it has yet to send if it had no sample.
	if t.sendsEachRound() && t.group.World() > 1 {
		if err := t.opt.Reduce(t.group.Context()); err != nil {
			return err
		}
	}
	if err := t.fence(); err != nil {
		return err
	}
	if err := t.opt.queue(t.group.Context()); err != nil {
		return err
	}
	if err := t.afterStep(); err != nil {
		return err
	}
	main.Record(f.ended)
	return t.readRatios(f)
}

// fence keeps the update from overtaking the snapshot of the step before. The time
// that offloaded state takes to be written is no hang.
func (t *trainer) fence() error {
	saver := t.checkpoints.saver // a benchmark has none
	if saver == nil {
		return nil
	}
	if saver.Reading() {
		t.group.progress(session.Saving, t.step)
		defer t.group.progress(session.Stepping, t.step)
	}
	saver.Fence()
	if err := saver.Err(); err != nil {
		return err
	}
	return t.fenceCopy()
}

func (t *trainer) gradients() error {
	if !t.spec.Overlaps {
		t.opt.NeedAll()
	}
	end := t.timeline.begin(t.group.Device().Stream(), "forward and backward", -1)
	err := t.model.Gradients(&t.batch)
	end()
	// A kernel that refused its operands is the model's fault, not the optimizer's.
	if failure := t.group.Device().Stream().Err(); failure != nil && t.group.healthy() == nil && (err == nil || errors.Is(err, failure)) {
		err = failure
	}
	if err != nil || t.spec.Overlaps {
		return err
	}
	for i := len(t.spec.Tensors) - 1; i >= 0; i-- {
		if !t.spec.Tensors[i].Sparse {
			t.opt.Ready(i)
		}
	}
	return nil
}

// modelError keeps status 2 for what is found before any training.
func (t *trainer) modelError(err error) error {
	if err = fmt.Errorf("step %d: %w", t.step, err); exit.Code(err) == exit.BadUsage {
		return exit.Fatal(err)
	}
	return err
}

// readRatios fetches LAMB's trust ratios now and then. It waits for the device.
func (t *trainer) readRatios(f *flight) (err error) {
	f.ratios = nil
	if len(t.adapted) > 0 && (t.step == t.cfg.Steps || t.step == 50 || t.nowAndThen(20, 50, 1000)) {
		f.ratios, err = t.opt.Ratios(t.group.Context())
	}
	return err
}

// collectReady waits for the step before the one just queued, and takes that
// one too if it has already ended, as it has on a CPU.
func (t *trainer) collectReady() error {
	if err := t.collect(t.step - 1); err != nil || t.alwaysLate {
		return err
	}
	if ended, err := t.flight(t.step).ended.Reached(); !ended || err != nil {
		return err
	}
	return t.collect(t.step)
}

// collect waits for the reports up to a step, and posts them to the ledger.
func (t *trainer) collect(upTo int) error {
	ctx := t.group.Context()
	for t.collected < upTo {
		t.collected++
		f, began := t.flight(t.collected), t.flight(t.collected-1).ended
		if err := f.ended.Sync(ctx); err != nil {
			return err
		}
		report, err := t.opt.read(ctx, t.first+t.opt.steps-t.collected)
		if err != nil {
			return err
		}

		e := t.blankAccount()
		e.step, e.at, e.tokens = t.collected, time.Now(), float64(t.cfg.Data.Batch*t.spec.Tokens)
		e.counted, e.samples = float64(f.counted), f.samples
		clear(e.sums)
		t.addRows(e.sums, 0, report.Extras)
		f.clock, f.lossFailed = report.State, !finite(e.sums[0])
		e.rate, e.norm, e.skipped, e.lossScale = report.Rate*t.cooldown(e.step), report.GradNorm, report.Skipped, report.State.LossScale
		e.detailed, e.ratios = f.detailed, f.ratios
		if e.took, err = f.ended.Since(began); err != nil {
			return err
		}
		if e.compute, err = f.computed.Since(began); err != nil {
			return err
		}
		spent, err := t.timeline.harvest(t.collected)
		if err != nil {
			return err
		}
		e.compute, e.optimizer = e.compute-spent.gathering, spent.optimizer
		if err := errors.Join(t.post(e), t.confirmSave()); err != nil {
			return err
		}
	}
	return nil
}

// drain waits until every step so far is in the metrics, confirmed by every rank.
func (t *trainer) drain() error {
	if err := t.collect(t.step); err != nil {
		return err
	}
	return t.group.ledger.flush(t.group.Context())
}

// restartClock leaves what has happened since the last step out of the next one's time.
func (t *trainer) restartClock() { t.group.Device().Stream().Record(t.flight(t.step).ended) }

func (t *trainer) writeTrace() error {
	if err := t.drain(); err != nil {
		return err
	}
	defer t.restartClock()
	return t.timeline.endTrace(t.group.Context(), t.group.control, filepath.Join(t.cfg.Out, traceName))
}
