package test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/drover-ml/drover/internal/nvidia/cudatest"
	"github.com/drover-ml/drover/internal/observe/events"
	"github.com/drover-ml/drover/test/harness"
)

// deepModel is nearly all layers, with next to no activations.
var deepModel = strings.Fields("model.arch=llama model.width=128 model.heads=2 model.context=4 optimizer.name=adamw optimizer.lr=0.003")

// testBytesForAParameter measures what more layers add to a rank, which leaves out the buffers that do not grow with them.
func testBytesForAParameter(t *testing.T, snapshot float64, where ...string) {
	const ranks = 4
	for shard, want := range map[string]float64{"state": 4 + 12.0/ranks + 4, "gradients": 2 + 16.0/ranks, "weights": 18.0 / ranks} {
		args := slices.Concat(deepModel, where, strings.Fields("-np 4 -steps 1 precision=bf16 data.batch=8 data.micro_batch=1 offload=none shard="+shard))
		few, many := timeTraining(t, append(args, "model.layers=4")...), timeTraining(t, append(args, "model.layers=12")...)
		got := float64(many.PeakBytes-few.PeakBytes)/float64(many.Params-few.Params) - snapshot/ranks
		t.Logf("shard: %s takes %.2f bytes a parameter", shard, got)
		if got < 0.95*want || got > 1.05*want {
			t.Errorf("shard: %s takes %.2f bytes a parameter on each of %d ranks, want %.2f", shard, got, ranks, want)
		}
	}
}

// On a CPU the checkpoint's copy of the state, 12 bytes a parameter, is in the same memory.
func TestARanksMemoryFollowsItsDepth(t *testing.T) { testBytesForAParameter(t, 12) }

func TestGPUARanksMemoryFollowsItsDepth(t *testing.T) {
	cudatest.Need(t)
	testBytesForAParameter(t, 0, onGPU...)
}

// trainsOnlyWithShardedWeights ends the job before a checkpoint, for which there may be no room on the disk.
func trainsOnlyWithShardedWeights(t *testing.T, settings ...string) *training {
	j := newTraining(t, slices.Concat(settings, strings.Fields("offload=none precision=bf16 data.batch=4 eval.every=0 checkpoint.every=24h schedule.warmup=0"))...)
	j.start(4, "shard=state").WantExit(2).WantOutput("does not fit")
	p := j.start(4, endless, "shard=weights")
	for step := range int64(4) {
		j.AwaitStep(p, step+1)
	}
	p.SignalAll(syscall.SIGKILL)
	p.Wait()
	if losses := j.Losses(); !(losses[3] < losses[0]) {
		t.Errorf("the losses are %v", losses)
	}
	return j
}

func TestAModelThatIsRefusedTrainsWithShardedWeights(t *testing.T) {
	// Its 6.9M parameters take a rank 10 bytes each with the state sharded, and 7.5 with the weights.
	t.Setenv("DROVER_TEST_MEMORY", fmt.Sprint(4*68_000_000))
	trainsOnlyWithShardedWeights(t, append([]string{"model.layers=32"}, deepModel...)...)
}

func TestGPUAModelThatIsRefusedTrainsWithShardedWeights(t *testing.T) {
	memory, err := cudatest.Open(t).Memory()
	if err != nil {
		t.Fatal(err)
	}
	// A rank has 6 bytes for each parameter: it needs 7 with the state sharded, and 4.5 with the weights.
	const layerParams = 4*2048*2048 + 3*2048*8192
	model := fmt.Sprint("model.arch=llama model.width=2048 model.hidden=8192 model.heads=16 optimizer.name=adamw optimizer.lr=1e-5 optimizer.bucket_mb=128 model.layers=",
		memory.Available/4/6/layerParams)
	trainsOnlyWithShardedWeights(t, append(strings.Fields(model), onGPU...)...).ranOnNCCL(4)
}

// peakResident watches a command to its end, and returns the most memory that any of its processes had.
func peakResident(p *harness.Process) (bytes int64) {
	for deadline := time.Now().Add(5 * time.Minute); !p.Exited() && time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		for _, pid := range p.PIDs() {
			status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid)) // it may have ended
			_, rest, _ := strings.Cut(string(status), "VmHWM:")
			var kib int64
			_, _ = fmt.Sscan(rest, &kib)
			bytes = max(bytes, kib<<10)
		}
	}
	p.WantExit(0)
	return bytes
}

func TestNoProcessHoldsTheWholeModel(t *testing.T) {
	if !*shardAll {
		t.Skip("it writes gigabytes; ask for it with -shard.all")
	}
	// With no moments, a rank's weights, gradients and checkpoint are together 3/8 of the model.
	settings := strings.Fields("model.arch=llama model.layers=48 model.width=512 model.context=4 data.batch=8 data.val_fraction=0 " +
		"optimizer.name=sgd optimizer.momentum=0 optimizer.bucket_mb=8 shard=weights checkpoint.memory=false steps=1")
	j := newTraining(t, settings...)
	exported := filepath.Join(j.dir, "exported")
	for _, c := range []struct {
		name  string
		start func() *harness.Process
	}{
		{"a new job", func() *harness.Process { return j.start(8) }},
		{"resuming", func() *harness.Process { return j.start(8, "steps=2") }},
		{"export", func() *harness.Process { return harness.Launch(t, "export", j.Out, exported) }},
		{"init_from", func() *harness.Process { return newTraining(t, settings...).start(8, "model.init_from="+exported) }},
	} {
		peak := peakResident(c.start())
		whole := 4 * harness.Last[events.Start](j.Run).Params
		t.Logf("%s: %d MiB, for a model of %d MiB", c.name, peak>>20, whole>>20)
		if peak == 0 || peak >= whole {
			t.Errorf("in %s a process had %d MiB, and the model is %d MiB", c.name, peak>>20, whole>>20)
		}
	}
}
