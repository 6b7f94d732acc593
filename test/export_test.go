package test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/backend"
	"github.com/drover-ml/drover/test/harness"
	"github.com/drover-ml/drover/worker/gpt"
)

// trainVerse trains a small model on one line of text, and returns its out.
func trainVerse(t *testing.T, args ...string) string {
	dir := t.TempDir()
	out := filepath.Join(dir, "out")
	harness.WriteFile(t, filepath.Join(dir, "verse.txt"), strings.Repeat("the drover counts his sheep at dawn\n", 100))
	config := harness.WriteFile(t, filepath.Join(dir, "train.yaml"), `
device: cpu
steps: 150
model: {layers: 2, width: 32, heads: 2, context: 32}
data: {train: verse.txt, batch: 8}
optimizer: {name: adamw, lr: 0.01}
schedule: {warmup: 10}
checkpoint: {every: 100}
`)
	harness.Launch(t, append([]string{config, "out=" + out}, args...)...).WantExit(0)
	return out
}

func TestExportAndSample(t *testing.T) {
	out, dir := trainVerse(t), filepath.Join(t.TempDir(), "hf")
	harness.Launch(t, "export", out, dir).WantExit(0).WantOutput("exported step 150")

	t.Run("a cold sample takes the likeliest tokens", func(t *testing.T) {
		net, want := openExportedNet(t, out, 256), []int32{'t', 'h', 'e'}
		for range 100 { // well past the context
			logits, err := net.Predict(t.Context(), want[max(0, len(want)-32):])
			if err != nil {
				t.Fatal(err)
			}
			want = append(want, int32(slices.Index(logits, slices.Max(logits))))
		}
		p := harness.Launch(t, "sample", "-prompt", "the", "-tokens", "100", "-temperature", "0", out).WantExit(0)
		if text := exportText(want); p.Stdout() != text+"\n" {
			t.Errorf("the sample is %q, and must be %q", p.Stdout(), text)
		}
		p = harness.Launch(t, "sample", "-ids", "-prompt", "116, 104 101", "-tokens", "100", "-top-k", "1", "-temperature", "50", out).WantExit(0)
		if ids := strings.Trim(fmt.Sprint(want), "[]"); p.Stdout() != ids+"\n" {
			t.Errorf("the tokens are %q, and must be %q", p.Stdout(), ids)
		}
	})

	t.Run("the seed decides a sample", func(t *testing.T) {
		sample := func(seed string) string {
			return harness.Launch(t, "sample", "-tokens", "40", "-temperature", "5", "-seed", seed, out).WantExit(0).Stdout()
		}
		if first, again, other := sample("1"), sample("1"), sample("2"); first != again || first == other || len(first) != 41 {
			t.Errorf("seed 1 gives %q and %q, and seed 2 %q", first, again, other)
		}
	})

	t.Run("only an earlier export is replaced", func(t *testing.T) {
		other := t.TempDir()
		precious := harness.WriteFile(t, filepath.Join(other, "model.safetensors"), "someone's only copy")
		harness.Launch(t, "export", out, other).WantExit(2).WantOutput(precious, "-force")
		if text, _ := os.ReadFile(precious); string(text) != "someone's only copy" {
			t.Error("the refused export changed the file")
		}
		harness.Launch(t, "export", "-force", out, other).WantExit(0)
		harness.Launch(t, "export", "-step", "100", out, other).WantExit(0).WantOutput("exported step 100")
		harness.Launch(t, "export", "-force", out, out).WantExit(2).WantOutput("the job's own folder")
	})

	t.Run("bad usage", func(t *testing.T) {
		for want, args := range map[string][]string{
			"is a single checkpoint": {"export", filepath.Dir(harness.WriteFile(t, filepath.Join(t.TempDir(), "manifest.json"), "{}")), t.TempDir()},
			"holds no checkpoint":    {"export", t.TempDir(), t.TempDir()},
			"step 7":                 {"sample", "-step", "7", out},
			"-vocab is 300":          {"export", "-vocab", "300", out, t.TempDir()},
			"token 256":              {"sample", "-ids", "-prompt", "256", out},
			"-temperature is NaN":    {"sample", "-temperature", "nan", out},
		} {
			harness.Launch(t, args...).WantExit(2).WantOutput(want)
		}
	})

	t.Run("new tokens are kept", func(t *testing.T) {
		grown, dir := trainVerse(t, "steps=1", "optimizer.lr=1e-20", "model.init_from="+dir, "model.vocab=1000"), t.TempDir()
		harness.Launch(t, "export", grown, dir).WantExit(0)
		if config, _ := os.ReadFile(filepath.Join(dir, "config.json")); !bytes.Contains(config, []byte(`"vocab_size": 1000`)) {
			t.Errorf("the exported config is %s", config)
		}
		harness.Launch(t, "sample", grown).WantExit(2).WantOutput("1000 tokens", "-ids")
		sample := func(args ...string) string {
			return harness.Launch(t, append([]string{"sample", "-prompt", "the", "-tokens", "5", "-temperature", "0"}, args...)...).WantExit(0).Stdout()
		}
		if before, after := sample(out), sample("-bytes", grown); before != after {
			t.Errorf("new tokens and a step that moves nothing changed the sample from %q to %q", before, after)
		}
	})

	// The export goes back in, padded and sharded over two ranks, and comes out again.
	padded, trimmed := trainVerse(t, "-np", "2", "steps=5", "model.init_from="+dir, "model.vocab=320"), t.TempDir()
	harness.Launch(t, "export", padded, trimmed).WantExit(0).WantOutput("trimmed from 320 to 256")
	t.Run("transformers computes the same", func(t *testing.T) { compareWithTransformers(t, padded, trimmed) })
}

func compareWithTransformers(t *testing.T, out, exported string) {
	python := os.Getenv("DROVER_TEST_PYTHON")
	if python == "" {
		harness.Missing(t, "DROVER_TEST_PYTHON does not name a Python with transformers")
	}
	const prompt = "é\t\u00ad€ the drover"
	p := harness.Start(t, harness.Cmd{
		Path: python, Args: []string{filepath.Join(harness.Root(t), "test/testdata/load_export.py"), exported, prompt, "10"},
		Env: []string{"HF_HUB_OFFLINE=1"},
	}).WantExit(0)
	var theirs struct {
		Class, Decoded string
		Problems       []string
		Tokens, Greedy []int32
		Logits         [][]float64
	}
	if err := json.Unmarshal([]byte(p.Stdout()), &theirs); err != nil {
		t.Fatalf("%v in %s", err, p.Output())
	}
	if theirs.Class != "GPT2LMHeadModel" || len(theirs.Problems) > 0 || exportText(theirs.Tokens) != prompt || theirs.Decoded != prompt || len(theirs.Logits) != len(prompt) {
		t.Fatalf("transformers loads a %s with problems %q, and reads the prompt as %v and %q", theirs.Class, theirs.Problems, theirs.Tokens, theirs.Decoded)
	}

	// Drover's side is the job's own final weights, which never passed through export.
	net := openExportedNet(t, out, 320)
	var worst float64
	for at, want := range theirs.Logits {
		got, err := net.Predict(t.Context(), theirs.Tokens[:at+1])
		if err != nil || len(want) != 256 {
			t.Fatalf("%v, with %d logits from transformers", err, len(want))
		}
		for i, x := range want {
			worst = max(worst, math.Abs(float64(got[i])-x))
		}
	}
	if t.Logf("logits of up to %.1f differ by %.2g at most", slices.Max(slices.Concat(theirs.Logits...)), worst); !(worst <= 1e-4) {
		t.Error("that is more than 1e-4")
	}
	sample := harness.Launch(t, "sample", "-prompt", prompt, "-tokens", "10", "-temperature", "0", out).WantExit(0).Stdout()
	if want := exportText(theirs.Greedy) + "\n"; sample != want {
		t.Errorf("launcher sample gives %q, and transformers %q", sample, want)
	}
}

func exportText(tokens []int32) string {
	text := make([]byte, len(tokens))
	for i, token := range tokens {
		text[i] = byte(token)
	}
	return string(text)
}

type exportedWeights []device.Buffer

func (w exportedWeights) Weight(i int) device.Buffer { return w[i] }
func (exportedWeights) Grad(int) device.Buffer       { return device.Buffer{} }
func (exportedWeights) Need(int)                     {}
func (exportedWeights) Ready(int)                    {}

func openExportedNet(t *testing.T, dir string, vocab int) *gpt.Net {
	c := gpt.Config{Layers: 2, Width: 32, Heads: 2, Context: 32, Vocab: vocab}
	check := func(err error) {
		if t.Helper(); err != nil {
			t.Fatal(err)
		}
	}
	file, err := gpt.OpenWeights(dir, c)
	check(err)
	defer file.Close()
	var weights exportedWeights
	for i, tensor := range c.Tensors() {
		values := make([]float32, tensor.Len())
		check(file.Read(i, 0, values))
		weights = append(weights, device.Of(values))
	}
	b, err := backend.Open("", 1)
	check(err)
	t.Cleanup(func() { check(b.Close()) })
	net, err := gpt.NewNet(b.Device, b.Kernels, c, weights, gpt.NetOptions{MicroBatch: 1})
	check(err)
	return net
}
