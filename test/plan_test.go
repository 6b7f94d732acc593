package test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/drover-ml/drover/test/harness"
)

func TestPlanNeedsNoGPUNorDataAndStartsNothing(t *testing.T) {
	dir := t.TempDir()
	harness.WriteFile(t, filepath.Join(dir, "train.yaml"),
		"model: {layers: 34, width: 4096, heads: 32, context: 2048, vocab: 50257}\ndata: {train: absent.bin, batch: 2048}\n")
	plan := func(args ...string) *harness.Process {
		return harness.Start(t, harness.Cmd{Dir: dir, Env: []string{"CUDA_VISIBLE_DEVICES="}, Args: append([]string{"plan"}, args...)})
	}

	var got struct {
		Ops []struct {
			Op     string
			Groups [][]int
		}
		Params int
		State  int `json:"state_bytes_per_rank"`
	}
	if err := json.Unmarshal([]byte(plan("-np", "1024", "-json", "train.yaml", "device=cuda").WantExit(0).Stdout()), &got); err != nil {
		t.Fatal(err)
	}
	least := 12 * got.Params / 1024
	if got.Params < 7e9 || got.State < least || got.State > least+least/100 || got.Ops[0].Op != "reduce_scatter" || len(got.Ops[0].Groups[0]) != 1024 {
		t.Errorf("%d parameters, %d bytes of state, and first a %s", got.Params, got.State, got.Ops[0].Op)
	}

	plan("train.yaml").WantExit(0).WantOutput("on 1 CPU rank", "add device=cuda")
	plan("-np", "8", "-compute", "2s", "-link", "370GB/s", "train.yaml", "device=cuda").WantExit(0).WantOutput("on 8 GPUs", "Prediction")
	plan("train.yaml", "data.train=", "-json").WantExit(0).WantOutput(fmt.Sprintf(`"params":%d,`, got.Params))
	plan().WantExit(2).WantOutput("train.yaml")
	plan("-np", "0", "train.yaml").WantExit(2).WantOutput("-np is 0")
	plan("-ranks-per-gpu", "0", "train.yaml").WantExit(2).WantOutput("-ranks-per-gpu is 0")
	plan("-link", "400", "train.yaml").WantExit(2).WantOutput("-link", "400Gbit/s")
	plan("train.yaml", "shardng=full").WantExit(2).WantOutput("sharding")

	if entries, err := os.ReadDir(dir); err != nil || len(entries) != 1 {
		t.Errorf("the folder now holds %v (%v)", entries, err)
	}
}

func TestScalingScriptPredictsOneHostAndSeveralInOneRun(t *testing.T) {
	j := newTraining(t)
	script, err := filepath.Abs("../scripts/scaling.sh")
	if err != nil {
		t.Fatal(err)
	}
	scale := func(links string) *harness.Process {
		return harness.Start(t, harness.Cmd{
			Path: script, Args: []string{"train.yaml", "2", "2,4"}, Dir: j.dir,
			Env: []string{"LAUNCHER=" + harness.Launcher(t), "STEPS=10", "PLAN_FLAGS=" + links},
		})
	}
	// At this speed the network takes over a second a step.
	table := scale("-link 5GB/s -ranks-per-host 2 --network=0.1MB/s").WantExit(0).Stdout()
	if !regexp.MustCompile(`(?m)^ +2 .* \d+\.\d\d\n +4 .* \d{4,}\.\d\d$`).MatchString(table) {
		t.Errorf("it printed\n%s", table)
	}
	if table := scale("-link 5GB/s -ranks-per-host 2").WantExit(2).WantOutput("add -network").Stdout(); table != "" {
		t.Errorf("it measured before it refused:\n%s", table)
	}
}
