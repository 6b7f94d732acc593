package worker_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/observe/events"
	"github.com/drover-ml/drover/optim"
	"github.com/drover-ml/drover/test/harness"
	"github.com/drover-ml/drover/worker"
	"github.com/drover-ml/drover/worker/gpt"
)

func init() {
	programs["chain"] = func(args []string) error { return worker.RunLate(new(chain), args) }
	programs["wrapper"] = func(args []string) error { return worker.RunLate(wrapper{gpt.NewTrainer()}, args) }
}

const (
	chainLayers = 5
	chainWidth  = 70
	chainEvals  = 4
	chainConfig = "steps: 6\neval: {every: 2}\ndata: {batch: 7, micro_batch: 1}\n" +
		"optimizer: {name: sgd, lr: 0.05, clip: 0, weight_decay: 0}\nschedule: {warmup: 0, decay: constant}\n"
)

// chain multiplies each element of a sample by a weight of each layer, and wants 1. It
// takes one sample at a time. Its metric is the sum of the weights, as AfterStep saw them.
type chain struct {
	settings struct{ Forgets bool }
	rank     *worker.Rank
	x        [chainLayers + 1][chainWidth]float32
	seen     float64
}

func chainInput(sample int64, k int) float32 {
	return float32(1 + math.Sin(float64(sample)+float64(k*k))/4)
}
func chainInitial(layer, k int) float32 { return 0.75 + float32((layer+k)%5)/8 }

func (c *chain) Declare(j *worker.Job) (worker.Spec, error) {
	spec := worker.Spec{Acquires: true, CPUOnly: true, EvalSamples: chainEvals, Metrics: []string{"weights"}, AfterStep: c.look}
	for l := range chainLayers {
		spec.Tensors = append(spec.Tensors, optim.Tensor{Name: fmt.Sprint("w", l), Shape: []int{chainWidth}})
	}
	return spec, j.Section("chain", &c.settings)
}

func (c *chain) Init(tensor, first int, dst []float32) error {
	for i := range dst {
		dst[i] = chainInitial(tensor, first+i)
	}
	return nil
}

func (c *chain) Open(r *worker.Rank) error {
	c.rank = r
	return nil
}

func (c *chain) each(layer int, use func(k int, w float32)) {
	if !c.settings.Forgets {
		c.rank.Acquire(layer)
	}
	for k, w := range device.Elements[float32](c.rank.Weight(layer)) {
		use(k, w)
	}
	c.rank.Release(layer)
}

func (c *chain) look(int) error {
	c.seen = 0
	for l := range chainLayers {
		c.each(l, func(_ int, w float32) { c.seen += float64(w) })
	}
	return nil
}

func (c *chain) Evaluate(b *worker.Batch) error {
	if b.Samples != 1 {
		return worker.Fatal(fmt.Errorf("a batch of %d", b.Samples))
	}
	for k := range chainWidth {
		c.x[0][k] = chainInput(b.First, k)
	}
	for l := range chainLayers {
		c.each(l, func(k int, w float32) { c.x[l+1][k] = c.x[l][k] * w })
	}
	for _, y := range c.x[chainLayers] {
		device.Elements[float64](b.Loss)[0] += float64((y - 1) * (y - 1))
	}
	device.Elements[float64](b.Metrics)[0] += c.seen
	return nil
}

func (c *chain) Gradients(b *worker.Batch) error {
	if err := c.Evaluate(b); err != nil {
		return err
	}
	d := c.x[chainLayers]
	for k := range d {
		d[k] = 2 * (d[k] - 1) * b.Scale
	}
	for l := chainLayers - 1; l >= 0; l-- {
		grad := device.Elements[float32](c.rank.Grad(l))
		c.each(l, func(k int, w float32) { grad[k], d[k] = d[k]*c.x[l][k], d[k]*w })
		c.rank.Ready(l)
	}
	return nil
}

// chainReference is the same training in float64, with none of Drover.
type chainReference [chainLayers][chainWidth]float64

func (w *chainReference) loss(first int64, n int) (loss float64, grad chainReference) {
	for sample := range int64(n) {
		for k := range chainWidth {
			y := float64(chainInput(first+sample, k))
			for l := range w {
				y *= w[l][k]
			}
			loss += (y - 1) * (y - 1) / float64(n)
			for l := range w {
				grad[l][k] += 2 * (y - 1) * y / w[l][k] / float64(n)
			}
		}
	}
	return loss, grad
}

func followChain(j *job, batch int) {
	var w chainReference
	for i := range chainLayers * chainWidth {
		w[i/chainWidth][i%chainWidth] = float64(chainInitial(i/chainWidth, i%chainWidth))
	}
	sum := 0.0
	for _, event := range j.Events() {
		switch e := event.(type) {
		case events.Step:
			loss, grad := w.loss((e.Step-1)*int64(batch), batch)
			wantNear(j.t, fmt.Sprint("the loss of step ", e.Step), e.Loss, loss)
			sum = 0
			for l := range w {
				for k := range w[l] {
					w[l][k] -= 0.05 * grad[l][k]
					sum += w[l][k]
				}
			}
		case events.Eval:
			loss, _ := w.loss(0, chainEvals)
			wantNear(j.t, fmt.Sprint("the validation loss after step ", e.Step), e.ValLoss, loss)
			wantNear(j.t, fmt.Sprint("the weights' sum after step ", e.Step), e.Metrics["weights"], sum)
		}
	}
	if steps, evals := len(j.Losses()), len(harness.All[events.Eval](j.Run)); steps != 6 || evals != 3 {
		j.t.Errorf("%d steps and %d evaluations", steps, evals)
	}
}

func TestAModelThatAcquiresTrainsAsItsReferenceAtEveryDepth(t *testing.T) {
	for _, shard := range []string{"state", "gradients", "weights"} {
		for _, c := range []struct{ world, batch int }{{1, 3}, {3, 7}, {5, 2}} {
			t.Run(fmt.Sprintf("%s/%d ranks", shard, c.world), func(t *testing.T) {
				j := newJob(t, "chain", chainConfig)
				j.end(0, c.world, "shard="+shard, fmt.Sprint("data.batch=", c.batch))
				followChain(j, c.batch)
			})
		}
	}
}

// The other rank's backward waits for the idle one's part of each layer's sum, so the
// idle one must send those before it waits for the other's copy of the state.
func TestARankWithNoSampleDoesNotHangAJobThatKeepsItsStateInMemory(t *testing.T) {
	for _, setting := range []string{"shard=state", "shard=gradients", "shard=weights", "reproducible=true"} {
		t.Run(setting, func(t *testing.T) {
			j := newJob(t, "chain", chainConfig+"checkpoint: {memory: true}")
			j.launchTwo(setting, "data.batch=1", "optimizer.bucket_mb=0.0001").WantExit(0)
			followChain(j, 1)
		})
	}
}

func TestAWeightThatWasNotAcquiredEndsTheJob(t *testing.T) {
	j := newJob(t, "chain", chainConfig+"chain: {forgets: true}")
	j.end(1, 1, "shard=weights").WantOutput("w0", "Acquire")
	if steps := harness.All[events.Step](j.Run); len(steps) > 0 {
		t.Errorf("it reported %v", steps)
	}
}

// wrapper is a user's model around the built-in one, which may keep buffers as released models could.
type wrapper struct{ *gpt.Trainer }

func TestDeeperShardingIsRefusedToAModelThatDoesNotAcquire(t *testing.T) {
	for _, shard := range []string{"gradients", "weights"} {
		newJob(t, "line", lineConfig).end(2, 1, "shard="+shard).WantOutput("shard", "worker_test.line", "Spec.Acquires")
	}
	newGPTJob(t, "wrapper").end(2, 1, "device=cpu", "shard=weights").WantOutput("worker_test.wrapper", "Spec.Acquires")
}
