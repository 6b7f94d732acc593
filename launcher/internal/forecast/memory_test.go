package forecast

import (
	"cmp"
	"io"
	"math"
	"os"
	"strings"
	"testing"

	"github.com/drover-ml/drover/internal/config/fit"
	"github.com/drover-ml/drover/internal/config/job"
	builtin "github.com/drover-ml/drover/internal/model"
	"github.com/drover-ml/drover/internal/plan"
	"github.com/drover-ml/drover/optim"
)

const (
	gib = 1 << 30
	// seventyB is Llama 3 70B's shape.
	seventyB = "model={arch: llama, layers: 80, width: 8192, heads: 64, kv_heads: 8, hidden: 28672, context: 4096, vocab: 128256, tie: false}"
)

// h100s returns some H100s on one host, with 128 GiB of its memory for each.
func h100s(n int) Options { return Options{World: n, OnGPU: true, HostMemory: Bytes(n * 128 * gib)} }

// example returns the forecast of a config in examples/.
func example(t testing.TB, name string, o Options, overrides ...string) *Forecast {
	t.Helper()
	text, err := os.ReadFile("../../../examples/" + name + ".yaml")
	if err != nil {
		t.Fatal(err)
	}
	cfg, err := job.Parse("train.yaml", text, overrides, job.Options{})
	if err != nil {
		t.Fatal(err)
	}
	m, err := builtin.New(cfg.Model)
	if err != nil {
		t.Fatal(err)
	}
	o.RanksPerGPU = cmp.Or(o.RanksPerGPU, 1) // the flag's default
	f, err := New(cfg, m, o)
	if err != nil {
		t.Fatal(err)
	}
	return f
}

func TestQwen7BOnOneH100OffloadsAndKeepsItsActivations(t *testing.T) {
	f := example(t, "qwen2.5-7b", h100s(1))
	if f.refusal != nil {
		t.Fatal(f.refusal)
	}
	p := f.fitted
	if f.params() != 7_615_616_512 || f.cfg.Data.Batch != 512 || f.cfg.Model.Context != 1024 { // as Hugging Face counts them
		t.Fatalf("the example has %d parameters, and %d × %d tokens a step", f.params(), f.cfg.Data.Batch, f.cfg.Model.Context)
	}
	if p.Setting != (fit.Setting{Depth: optim.DepthGradients, Offload: true}) || p.MicroBatch < 4 {
		t.Errorf("chose %v, which needs %+v", p.Choice, p.Need)
	}
	if !padded(p.Need.Host(), 12*f.params()) || p.Need.Device() > 72*gib {
		t.Errorf("it needs %s on the GPU and %s on the host", size(p.Need.Device()), size(p.Need.Host()))
	}
}

// The figures are those of docs/performance.md.
func TestThePlanIsNearWhatAnH100HasMeasured(t *testing.T) {
	for _, c := range []struct {
		name, overrides string
		microBatch      int
		gib             float64
	}{
		{"gpt2-124m", "", 32, 14.1},
		{"gpt2-124m", "model.layers=48 model.width=1600 model.heads=25 model.recompute=true", 32, 32.8},
		{"llama-1b", "", 16, 62.3},
	} {
		p := example(t, c.name, h100s(1), strings.Fields(c.overrides)...).fitted
		if got := float64(p.Need.Device()) / gib; p.Adapted || p.MicroBatch != c.microBatch || math.Abs(got/c.gib-1) > 0.05 {
			t.Errorf("%s %s: %v in %.2f GiB, and it took a micro-batch of %d in %v", c.name, c.overrides, p.Choice, got, c.microBatch, c.gib)
		}
	}
}

func TestWhatIsSetStaysAndTheRestAdapts(t *testing.T) {
	for _, c := range []struct {
		gpus            int
		overrides, want string
	}{
		{64, "", "shard=state offload=none data"},
		{8, "", "shard=gradients offload=none data"}, // the state would leave room for one sequence
		{4, "", "shard=gradients offload=none data"},
		{2, "", "shard=weights offload=none model.recompute=true"}, // offload would be faster
		{2, "model.recompute=false", "shard=weights offload=none data.micro_batch=1"},
		{2, "offload=state", "offload=state data"},
		{1, "shard=state", "shard=state offload=state data"},
		{1, "model.recompute=true", "offload=state model.recompute=true"},
		{1, "data.micro_batch=16", "offload=state model.recompute=true data.micro_batch=16"},
		{16, "shard=weights", "shard=weights offload=none data"},
		{4, "optimizer.clip_before_reduce=true", "shard=state offload=state"}, // it needs whole gradients
	} {
		f := example(t, "qwen2.5-7b", h100s(c.gpus), strings.Fields(c.overrides)...)
		if got := f.fitted.String(); f.refusal != nil || !strings.Contains(got, c.want) {
			t.Errorf("%d GPUs and %q: chose %s (%v), want %s", c.gpus, c.overrides, got, f.refusal, c.want)
		}
	}
}

func TestARefusalSaysWhatWouldDo(t *testing.T) {
	small := h100s(1)
	small.HostMemory = 64 * gib
	for _, c := range []struct {
		o         Options
		overrides []string
		says      []string
	}{
		{h100s(1), []string{"offload=none"}, []string{"rank 0's GPU has", "set offload: auto"}},
		{small, nil, []string{"85.1 GiB of host memory", "of 64.0 GiB in all", "set optimizer.state: bf16"}},
		{h100s(1), []string{"data.micro_batch=16", "model.recompute=false"}, []string{"set data.micro_batch to 5"}},
		{h100s(4), []string{"sharding=none", "offload=none"}, []string{"set sharding: full", "would do under sharding: full"}},
		{h100s(4), []string{seventyB}, []string{"GPUs like this would do"}},
		{h100s(4), []string{seventyB, "shard=state"}, []string{"no number of these"}},
	} {
		f := example(t, "qwen2.5-7b", c.o, c.overrides...)
		if f.refusal == nil {
			t.Errorf("%v: it fits with %v", c.overrides, f.fitted.Choice)
			continue
		}
		for _, want := range c.says {
			if !strings.Contains(f.refusal.Error(), want) {
				t.Errorf("%v: no %q in: %v", c.overrides, want, f.refusal)
			}
		}
	}

	enough := example(t, "qwen2.5-7b", h100s(4), seventyB).refusal.Enough
	for gpus, want := range map[int]bool{enough - 1: false, enough: true} {
		if fits := example(t, "qwen2.5-7b", h100s(gpus), seventyB).refusal == nil; fits != want {
			t.Errorf("%d GPUs were said to be enough, and that it fits on %d is %v", enough, gpus, fits)
		}
	}
}

func TestACPUNeverOffloadsAndCountsEveryRankOfItsHost(t *testing.T) {
	// Weights, gradients, moments and the snapshot come to 28 bytes a parameter, or 199 GiB.
	if f := example(t, "qwen2.5-7b", Options{World: 1, HostMemory: 160 * gib}); f.refusal == nil {
		t.Errorf("it fits with %v", f.fitted.Choice)
	}
	together := example(t, "qwen2.5-7b", Options{World: 8, HostMemory: 160 * gib})
	apart := example(t, "qwen2.5-7b", Options{World: 8, HostMemory: 160 * gib, Links: plan.Links{RanksPerHost: 1}})
	if together.refusal == nil || apart.refusal != nil || apart.fitted.Offload {
		t.Errorf("on one host: %v; on eight: %v, %v", together.refusal, apart.fitted.Choice, apart.refusal)
	}
}

func TestBytes(t *testing.T) {
	for text, want := range map[string]Bytes{
		"80GiB": 80 * gib, "1.5 TB": 1.5e12, "512MiB": 512 << 20,
		"80": 0, "80G": 0, "80Gb": 0, "0GB": 0, "-1GB": 0, "9999999TB": 0, "": 0,
	} {
		var got Bytes
		if err := got.Set(text); got != want || (err == nil) != (want > 0) {
			t.Errorf("%q is %d with error %v, want %d", text, got, err, want)
		}
	}
}

func BenchmarkSeventyBillionOn1024Ranks(b *testing.B) {
	for b.Loop() {
		f := example(b, "qwen2.5-7b", Options{World: 1024, OnGPU: true}, seventyB, "data.batch=4096")
		if err := f.WriteJSON(io.Discard); err != nil {
			b.Fatal(err)
		}
	}
}
