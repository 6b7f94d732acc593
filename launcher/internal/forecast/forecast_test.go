package forecast

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/drover-ml/drover/internal/config/job"
	builtin "github.com/drover-ml/drover/internal/model"
	"github.com/drover-ml/drover/internal/plan"
)

const (
	gpt2       = "model: {layers: 12, width: 768, heads: 12, context: 1024, vocab: 50257}"
	gpt2Params = 124_439_808 // as Hugging Face counts them
	sevenB     = "model: {layers: 34, width: 4096, heads: 32, context: 2048, vocab: 50257}"
)

func tryNew(model string, o Options, overrides ...string) (*Forecast, error) {
	cfg, err := job.Parse("train.yaml", []byte(model+"\ndata: {train: absent.txt}"), overrides, job.Options{})
	if err != nil {
		return nil, err
	}
	m, err := builtin.New(cfg.Model)
	if err != nil {
		return nil, err
	}
	o.RanksPerGPU = cmp.Or(o.RanksPerGPU, 1) // the flag's default
	return New(cfg, m, o)
}

func mustNew(t testing.TB, model string, o Options, overrides ...string) *Forecast {
	t.Helper()
	f, err := tryNew(model, o, overrides...)
	if err != nil {
		t.Fatal(err)
	}
	return f
}

// script is what a script reads, under the names that are promised to it.
type script struct {
	Ops []struct {
		Op     string  `json:"op"`
		Bytes  int     `json:"bytes"`
		Groups [][]int `json:"groups"`
	} `json:"ops"`
	State      int                `json:"state_bytes_per_rank"`
	Sent       int                `json:"sent_bytes_per_rank"`
	Params     int                `json:"params"`
	Memory     map[string]int     `json:"memory_bytes_per_rank"`
	Prediction map[string]float64 `json:"prediction"`
}

func read(t *testing.T, f *Forecast) (s script) {
	t.Helper()
	var b bytes.Buffer
	if err := f.WriteJSON(&b); err != nil {
		t.Fatal(err)
	}
	if err := json.Unmarshal(b.Bytes(), &s); err != nil {
		t.Fatal(err)
	}
	return s
}

// padded reports whether got is want, or at most a thousandth more.
func padded(got, want int) bool { return got >= want && got <= want+want/1000 }

func TestEachShardingOfGPT2(t *testing.T) {
	const all, inside, across = "[[0 1 2 3]]", "[[0 1] [2 3]]", "[[0 2] [1 3]]"
	for _, c := range []struct {
		overrides   string
		bytes       map[string]int // for each parameter, by operation and groups
		state, sent float64
	}{
		{"sharding=full", map[string]int{"reduce_scatter" + all: 2, "all_gather" + all: 2}, 3, 3},
		{"sharding=none", map[string]int{"all_reduce" + all: 2}, 12, 3},
		{"sharding=hybrid", map[string]int{"reduce_scatter" + inside: 2, "all_reduce" + across: 1, "all_gather" + inside: 2}, 6, 3},
		{"sharding=hybrid shard_group=4", map[string]int{"reduce_scatter" + all: 2, "all_gather" + all: 2}, 3, 3},
		{"optimizer.reduce_fp32=true", map[string]int{"reduce_scatter" + all: 4, "all_gather" + all: 2}, 3, 4.5},
		{"precision=fp32", map[string]int{"reduce_scatter" + all: 4, "all_gather" + all: 4}, 2, 6},
	} {
		s := read(t, mustNew(t, gpt2, Options{World: 4, OnGPU: true, Links: plan.Links{RanksPerHost: 2}}, strings.Fields(c.overrides)...))
		if s.Params != gpt2Params || !padded(s.State, int(c.state*gpt2Params)) || !padded(s.Sent, int(c.sent*gpt2Params)) {
			t.Errorf("%s: %d parameters, %d bytes of state and %d sent; want %v and %v for each of %d", c.overrides, s.Params, s.State, s.Sent, c.state, c.sent, gpt2Params)
		}
		got, small := map[string]int{}, 0
		for _, op := range s.Ops {
			if op.Bytes < 4096 {
				small++
			} else {
				got[op.Op+fmt.Sprint(op.Groups)] += op.Bytes
			}
		}
		for key := range got {
			if padded(got[key], c.bytes[key]*gpt2Params) {
				got[key] = c.bytes[key]
			}
		}
		if !reflect.DeepEqual(got, c.bytes) || small < 1 || small > 2 {
			t.Errorf("%s: got %v and %d small collectives, want %v and one or two", c.overrides, got, small, c.bytes)
		}
	}
}

func TestOneRankSendsNothing(t *testing.T) {
	if s := read(t, mustNew(t, gpt2, Options{World: 1})); s.Ops == nil || len(s.Ops) > 0 || s.Sent != 0 || s.Prediction != nil {
		t.Errorf("got %+v", s)
	}
}

func TestMicroBatchesTradeActivationsForAnAccumulator(t *testing.T) {
	o := Options{World: 2, OnGPU: true}
	whole, split := read(t, mustNew(t, gpt2, o)).Memory, read(t, mustNew(t, gpt2, o, "data.micro_batch=3")).Memory
	ratio := float64(whole["activations"]) / float64(split["activations"]) // a part does not grow
	if !padded(whole["grads"], 2*gpt2Params) || !padded(split["grads"], 6*gpt2Params) || ratio < 1.5 || ratio > 2 ||
		whole["total"] != whole["weights"]+whole["grads"]+whole["state"]+whole["activations"] {
		t.Errorf("six sequences at once need %v, and three need %v", whole, split)
	}
}

func TestPrediction(t *testing.T) {
	o := Options{World: 2, OnGPU: true, Compute: time.Second, Links: plan.Links{Local: 10 * gpt2Params}}
	on, off := read(t, mustNew(t, gpt2, o)).Prediction, read(t, mustNew(t, gpt2, o, "overlap=false")).Prediction
	// 2 bytes a parameter take 200 ms. The token embedding, 31% of the model, is
	// the last gradient and the first weight, so nothing hides it.
	if math.Abs(off["step_ms"]-1200) > 1 || math.Abs(off["tokens_per_s"]-12*1024/1.2) > 10 || on["step_ms"] < 1062 || on["step_ms"] > 1090 {
		t.Errorf("with overlap %v, and without %v", on, off)
	}
}

func TestTheTextIsShortAtAnySize(t *testing.T) {
	f := mustNew(t, sevenB, Options{World: 1024, OnGPU: true, Compute: time.Second, Links: plan.Links{RanksPerHost: 8, Local: 3e11, Network: 5e10}},
		"sharding=hybrid", "data.batch=2048")
	var short, long strings.Builder
	if f.WriteText(&short, false) != nil || f.WriteText(&long, true) != nil {
		t.Fatal("a write failed")
	}
	for _, want := range []string{
		"7.06B parameters in bf16", "128 groups of 8", "before the rewrite", "= reduce_scatter(", "{0-7} {8-15} ... {1016-1023}",
		"{0,8,...,1016}", "Each rank sends", "Each rank needs", "Prediction, not a measurement",
	} {
		if !strings.Contains(short.String(), want) {
			t.Errorf("there is no %q in\n%s", want, &short)
		}
	}
	lines := strings.Split(short.String(), "\n")
	if len(lines) > 70 || slices.ContainsFunc(lines, func(l string) bool { return len(l) > 130 }) {
		t.Errorf("too long or too wide:\n%s", &short)
	}
	if got := strings.Count(long.String(), "= reduce_scatter("); got != len(f.step.Buckets) {
		t.Errorf("the full text has %d reduce-scatters for %d buckets", got, len(f.step.Buckets))
	}
}

func TestBadOptionsNameTheirFlag(t *testing.T) {
	for want, o := range map[string]Options{
		"-np is 0":             {},
		"-np is 65537":         {World: 1<<16 + 1},
		"-ranks-per-host is 3": {World: 4, Links: plan.Links{RanksPerHost: 3}},
		"must not be negative": {World: 1, Compute: -1},
		"needs -compute":       {World: 2, Links: plan.Links{Local: 1e9}},
		"add -link":            {World: 2, Compute: 1},
		"add -network":         {World: 2, Compute: 1, Links: plan.Links{RanksPerHost: 1}},
		"add -ranks-per-host":  {World: 2, Compute: 1, Links: plan.Links{Local: 1e9, Network: 1e9}},
	} {
		if _, err := tryNew(gpt2, o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := tryNew(gpt2, Options{World: 4}, "sharding=hybrid", "shard_group=3"); err == nil || !strings.Contains(err.Error(), "divi") {
		t.Errorf("a shard group of 3 among 4 ranks: %v", err)
	}
}

func TestSpeed(t *testing.T) {
	for text, want := range map[string]Speed{
		"370GB/s": 370e9, "400Gbit/s": 50e9, "2.5 Gbps": 312.5e6, "800Mbit": 1e8, "1TB/s": 1e12,
		"400": 0, "400G": 0, "400Gb/s": 0, "0GB/s": 0, "-1GB/s": 0, "NaNGB/s": 0, "": 0,
	} {
		var got Speed
		if err := got.Set(text); got != want || (err == nil) != (want > 0) {
			t.Errorf("%q is %v with error %v, want %v", text, got, err, want)
		}
	}
}

func BenchmarkSevenBillionOn1024Ranks(b *testing.B) {
	for b.Loop() {
		if err := mustNew(b, sevenB, Options{World: 1024, OnGPU: true}).WriteJSON(io.Discard); err != nil {
			b.Fatal(err)
		}
	}
}
