package gpt

import (
	"math"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/drover-ml/drover/device"
	host "github.com/drover-ml/drover/device/cpu"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/cpu"
)

func must(t testing.TB, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

func wantError(t testing.TB, err error, words ...string) {
	t.Helper()
	for _, want := range words {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the error is %v, and must say %q", err, want)
		}
	}
}

type backEnd struct {
	dev device.Device
	set kernels.Set
}

func onCPU(t testing.TB, threads int) backEnd {
	dev := host.Open()
	set, err := cpu.New(dev, threads)
	must(t, err)
	t.Cleanup(func() {
		must(t, set.Close())
		must(t, dev.Close())
	})
	return backEnd{dev, set}
}

// model is a Net with plain buffers for parameters.
type model struct {
	*Net
	t              testing.TB
	weights, grads []device.Buffer
	total          device.Buffer
}

func (m *model) Weight(i int) device.Buffer { return m.weights[i] }
func (m *model) Grad(i int) device.Buffer   { return m.grads[i] }
func (m *model) Need(int)                   {}
func (m *model) Ready(int)                  {}

func newModel(t testing.TB, b backEnd, c Config, weights [][]float32, o NetOptions) *model {
	t.Helper()
	alloc := func(dtype device.DType, n int) device.Buffer {
		buffer, err := b.dev.Alloc(dtype, n)
		must(t, err)
		t.Cleanup(func() { must(t, b.dev.Free(buffer, b.dev.Stream())) })
		return buffer
	}
	m := &model{t: t, total: alloc(device.Float64, 1)}
	for i, w := range weights {
		m.weights, m.grads = append(m.weights, alloc(o.Type, len(w))), append(m.grads, alloc(o.Type, len(w)))
		must(t, device.Upload(t.Context(), b.dev.Stream(), m.weights[i], w))
	}
	var err error
	m.Net, err = NewNet(b.dev, b.set, c, m, o)
	must(t, err)
	t.Cleanup(func() { must(t, m.Close()) })
	return m
}

func (m *model) stage(b sequences) {
	tokens, targets, err := m.Stage(m.t.Context(), len(b.tokens)/m.config.Context)
	must(m.t, err)
	copy(tokens, b.tokens)
	copy(targets, b.targets)
}

// loss returns the total so far, and clears it.
func (m *model) loss() float64 {
	total, s := make([]float64, 1), m.dev.Stream()
	s.Copy(device.Of(total), m.total)
	s.Zero(m.total)
	must(m.t, s.Sync(m.t.Context()))
	return total[0]
}

func (m *model) gradients() (grads [][]float32) {
	for _, g := range m.grads {
		values, err := device.Download(m.t.Context(), m.dev.Stream(), g)
		must(m.t, err)
		grads = append(grads, values)
	}
	return grads
}

// train returns the summed loss and its gradients.
func (m *model) train(b sequences) (float64, [][]float32) {
	m.stage(b)
	must(m.t, m.Train(m.total, 1, device.Buffer{}))
	return m.loss(), m.gradients()
}

func initialWeights(c Config, seed int64) (weights [][]float32) {
	for i, t := range c.Tensors() {
		weights = append(weights, make([]float32, t.Len()))
		c.Init(seed, i, 0, weights[i])
	}
	return weights
}

// livelyWeights are unlike initial ones, which hide faults: no bias is 0, no gain
// is 1, and attention is far from uniform. Every type holds them exactly.
func livelyWeights(c Config) (weights [][]float32) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, t := range c.Tensors() {
		mean, deviation := 0.0, 0.2
		if len(t.Shape) == 2 {
			deviation = 1 / math.Sqrt(float64(c.Width))
		} else if strings.HasSuffix(t.Name, "weight") {
			mean = 1
		}
		w := make([]float32, t.Len())
		for i := range w {
			x := float32(math.Round((mean+deviation*random.NormFloat64())*4096) / 4096)
			w[i] = math.Float32frombits(math.Float32bits(x) &^ 0xffff)
		}
		weights = append(weights, w)
	}
	return weights
}

func widen(weights [][]float32) [][]float64 {
	wide := make([][]float64, len(weights))
	for i, w := range weights {
		for _, x := range w {
			wide[i] = append(wide[i], float64(x))
		}
	}
	return wide
}

type sequences struct{ tokens, targets []int32 }

// randomSequences ends with a short sequence: its last two targets are negative.
func randomSequences(c Config, n int, seed uint64) (b sequences) {
	random := rand.New(rand.NewPCG(seed, 3))
	for range n * c.Context {
		b.tokens, b.targets = append(b.tokens, random.Int32N(int32(c.Vocab))), append(b.targets, random.Int32N(int32(c.Vocab)))
	}
	b.tokens[0], b.targets[0] = int32(c.Vocab-1), int32(c.Vocab-1)
	copy(b.targets[len(b.targets)-2:], []int32{-1, -1})
	return b
}

// distance returns ‖got − want‖ ÷ ‖want‖.
func distance[T float32 | float64](got []float32, want []T) float64 {
	var difference, size float64
	for i, w := range want {
		d := float64(got[i]) - float64(w)
		difference, size = difference+d*d, size+float64(w)*float64(w)
	}
	return math.Sqrt(difference / size)
}

func wantClose[T float32 | float64](t testing.TB, c Config, got [][]float32, want [][]T, tolerance float64) {
	t.Helper()
	worst := 0.0
	for i, tensor := range c.Tensors() {
		off := distance(got[i], want[i])
		if worst = max(worst, off); !(off <= tolerance) {
			t.Errorf("%s is off by %.3g of its norm, and may be by %.3g", tensor.Name, off, tolerance)
		}
	}
	t.Logf("the worst tensor is off by %.3g of its norm", worst)
}

func wantNear(t testing.TB, what string, got, want, tolerance float64) {
	t.Helper()
	if !(math.Abs(got-want) <= tolerance*math.Abs(want)) {
		t.Errorf("%s is %.9g, and must be %.9g to a relative %.3g", what, got, want, tolerance)
	}
}

// tolerances is how far the loss and a tensor's gradient may be from the truth, relative to their size.
var tolerances = map[device.DType]struct{ loss, gradient float64 }{
	device.Float32:  {1e-6, 1e-5},
	device.Float16:  {5e-4, 6e-3},
	device.BFloat16: {4e-3, 5e-2},
}
