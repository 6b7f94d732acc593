package test

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/drover-ml/drover/internal/config/recipe"
	"github.com/drover-ml/drover/internal/nvidia/cudatest"
	"github.com/drover-ml/drover/test/harness"
)

// benchTrain runs the command on a config that names no data, and wants its folder left as it was.
func benchTrain(t *testing.T, args ...string) *harness.Process {
	t.Helper()
	dir := t.TempDir()
	harness.WriteFile(t, filepath.Join(dir, "train.yaml"), "device: cpu\nepochs: 2\nmodel: {layers: 2, width: 32, heads: 2, context: 16}\ndata: {batch: 7}\n")
	p := harness.Start(t, harness.Cmd{Args: append([]string{"bench", "train", "train.yaml"}, args...), Dir: dir})
	p.Wait()
	if entries, err := os.ReadDir(dir); err != nil || len(entries) != 1 {
		t.Errorf("the folder holds %v (%v), want only the config", entries, err)
	}
	return p
}

func timeTraining(t *testing.T, args ...string) (timing recipe.Timing) {
	t.Helper()
	out := benchTrain(t, append(args, "-json")...).WantExit(0).Stdout()
	if err := json.Unmarshal([]byte(out), &timing); err != nil {
		t.Fatalf("%q: %v", out, err)
	}
	return timing
}

func TestBenchTrainTimesRealRanksAndWritesNothing(t *testing.T) {
	one, three := timeTraining(t, "-steps", "3"), timeTraining(t, "-np", "3", "data.train=missing", "checkpoint.every=1")
	if one.Steps != 3 || one.Ranks != 1 || three.Ranks != 3 || three.MicroBatch != 3 {
		t.Errorf("got %+v and %+v", one, three)
	}
	if tokens := three.TokensPerS * three.StepMS / 1e3; !(math.Abs(tokens-7*16) < 1e-6) {
		t.Errorf("a step has %v tokens, want those of all ranks, %d", tokens, 7*16)
	}
	// LAMB in fp32 holds a weight, a gradient and two moments.
	if least := int64(16 * one.Params); one.PeakBytes < least || three.PeakBytes < least/2 || three.PeakBytes >= one.PeakBytes {
		t.Errorf("%d parameters took %d bytes on one rank and %d on each of three", one.Params, one.PeakBytes, three.PeakBytes)
	}
	out := benchTrain(t, "-steps", "1", "-json").Stdout()
	for _, key := range []string{`"tokens_per_s":`, `"mfu":`, `"peak_bytes":`} {
		if !strings.Contains(out, key) {
			t.Errorf("%s lacks %s", out, key)
		}
	}
	benchTrain(t, "model.arch=qwen3", "data.attend=document").WantExit(0).WantOutput("10 steps of 112 tokens", "tokens/s")
}

func TestBenchTrainRefusesWhatItCannotTime(t *testing.T) {
	benchTrain(t, "-steps", "0").WantExit(2).WantOutput("-steps 0")
	benchTrain(t, "model.init_from=missing").WantExit(2).WantOutput("no such file")
	benchTrain(t, "model.width=65536", "model.layers=16").WantExit(2).WantOutput("does not fit")
}

func TestACheckpointInOutDoesNotSilentlyStandInForInitFrom(t *testing.T) {
	dir := t.TempDir()
	harness.WriteFile(t, filepath.Join(dir, "text"), strings.Repeat("the drover counts his sheep ", 20))
	harness.WriteFile(t, filepath.Join(dir, "train.yaml"), "device: cpu\nsteps: 1\nmodel: {arch: llama, context: 8}\ndata: {train: text}\n")
	run := func(args ...string) *harness.Process {
		return harness.Start(t, harness.Cmd{Args: args, Dir: dir}).WantExit(0)
	}
	for name, layers := range map[string]string{"shallow": "1", "deep": "3"} {
		run("train.yaml", "out=made-"+name, "model.layers="+layers)
		run("export", "made-"+name, name)
	}
	run("train.yaml", "out=tuned", "model.init_from=shallow")

	// The table and the last norm, and in each block two norms, attention and a feed-forward width of 384.
	want := fmt.Sprintf(`"params":%d,`, 256*128+128+3*(2*128+4*128*128+3*128*384))
	run("bench", "train", "-steps", "1", "-json", "train.yaml", "out=tuned", "model.init_from=deep").WantOutput(want)
	const warning = "the sizes are those of the checkpoint"
	run("plan", "train.yaml", "out=tuned", "model.init_from=deep").WantOutput(warning)
	if out := run("plan", "train.yaml", "out=tuned", "model.init_from=shallow").Output(); strings.Contains(out, warning) {
		t.Errorf("init_from has not changed, yet:\n%s", out)
	}
}

func TestGPUBenchTrain(t *testing.T) {
	cudatest.Need(t)
	if got := timeTraining(t, "-np", "2", "-share-gpus", "device=cuda"); !(got.TokensPerS > 0) || got.PeakBytes < int64(10*got.Params) {
		t.Errorf("got %+v", got)
	}
}
