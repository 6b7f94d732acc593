package cpu_test

import (
	"hash/crc32"
	"math"
	"runtime"
	"strings"
	"testing"
	"weak"

	"github.com/drover-ml/drover/device"
	devicecpu "github.com/drover-ml/drover/device/cpu"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/cpu"
	"github.com/drover-ml/drover/kernels/kerneltest"
)

func optimOpen(t *testing.T, threads int) (*devicecpu.Device, *cpu.Set) {
	dev := devicecpu.Open()
	t.Cleanup(func() { dev.Close() })
	set, err := cpu.New(dev, threads)
	if err != nil && strings.Contains(err.Error(), "DROVER_CPU_ISA") {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { set.Close() })
	return dev, set
}

func TestOptimizerContract(t *testing.T) {
	for _, isa := range []string{"avx512", "avx2", "portable"} {
		t.Run(isa, func(t *testing.T) {
			if testing.Short() && isa != "portable" {
				t.Skip("the instruction sets differ only in C, which the race detector does not see")
			}
			t.Setenv("DROVER_CPU_ISA", isa)
			dev, set := optimOpen(t, 2)
			kerneltest.Optimizer(t, dev, set)
		})
	}
}

// optimModel is a prepared LAMB step on fp32 tensors that lie end to end.
type optimModel struct {
	weights, sumSquares device.Buffer
	norm                kernels.Norm
	update              kernels.Update
}

func optimPrepare(t *testing.T, dev device.Device, set *cpu.Set, lengths ...int) optimModel {
	alloc := func(dtype device.DType, n int) device.Buffer {
		b, err := dev.Alloc(dtype, n)
		if err != nil {
			t.Fatal(err)
		}
		return b
	}
	place := func(raw device.Buffer) device.Buffer {
		b := alloc(device.Byte, raw.Len())
		dev.Stream().Copy(b, raw)
		return b
	}
	total := 0
	for _, n := range lengths {
		total += n
	}
	g, w, m, v := alloc(device.Float32, total), alloc(device.Float32, total), alloc(device.Float32, total), alloc(device.Float32, total)
	for i := range total {
		device.Elements[float32](g)[i] = float32(math.Sin(float64(i)))
		device.Elements[float32](w)[i] = float32(i%1013) / 700
	}
	spec := kernels.UpdateSpec{
		Policy:     kernels.Policy{GradScale: 1, Clip: 1},
		Groups:     place(kernels.Raw([]kernels.Group{{LR: 0.1, WeightDecay: 0.1, Beta1: 0.9, Beta2: 0.99, Eps: 1e-6}})),
		State:      place(kernels.Raw([]kernels.State{{LossScale: 1}})),
		SumSquares: alloc(device.Float64, 1),
	}
	at := 0
	for _, n := range lengths {
		spec.Segments = append(spec.Segments, kernels.Segment{
			Grad: g.Slice(at, at+n), Weight: w.Slice(at, at+n), M: m.Slice(at, at+n), V: v.Slice(at, at+n), Adapt: true,
		})
		at += n
	}
	norm, err := set.NewNorm([]device.Buffer{g})
	if err != nil {
		t.Fatal(err)
	}
	update, err := set.NewUpdate(spec)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { norm.Close(); update.Close() })
	return optimModel{w, spec.SumSquares, norm, update}
}

func (m optimModel) step() {
	m.norm.SumSquares(m.sumSquares)
	m.update.Apply()
}

func TestOptimizerGivesTheSameBitsOnAnyThreads(t *testing.T) {
	var want uint32
	for _, threads := range []int{1, 2, 3, 7} {
		dev, set := optimOpen(t, threads)
		m := optimPrepare(t, dev, set, 100_003, 5, 150_000, 8192, 400_001, 77, 60_000)
		m.step()
		m.step()
		if err := dev.Stream().Err(); err != nil {
			t.Fatal(err)
		}
		got := crc32.ChecksumIEEE(device.Elements[byte](m.weights))
		if threads == 1 {
			want = got
		} else if got != want {
			t.Errorf("%d threads give other weights than one", threads)
		}
	}
}

func TestOptimizerStepAllocatesNothing(t *testing.T) {
	dev, set := optimOpen(t, 2)
	if n := testing.AllocsPerRun(10, optimPrepare(t, dev, set, 20_000, 3).step); n != 0 {
		t.Errorf("a step makes %v allocations", n)
	}
}

func TestOptimizerMisuseFailsTheStream(t *testing.T) {
	for want, misuse := range map[string]func(m optimModel){
		"want 1 fp64": func(m optimModel) { m.norm.SumSquares(m.weights) },
		"after Close": func(m optimModel) { m.update.Close(); m.update.Apply() },
	} {
		dev, set := optimOpen(t, 1)
		misuse(optimPrepare(t, dev, set, 10))
		if err := dev.Stream().Err(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("the stream's failure is %v, want one with %q", err, want)
		}
	}
}

// The kernels' tables are C memory, in which the garbage collector sees no pointer.
func TestPreparedKernelsKeepGoMemoryAlive(t *testing.T) {
	_, set := optimOpen(t, 1)
	var watched []weak.Pointer[float32]
	slice := func() device.Buffer {
		values := make([]float32, 1000)
		watched = append(watched, weak.Make(&values[0]))
		return device.Of(values)
	}
	norm, err := set.NewNorm([]device.Buffer{slice()})
	if err != nil {
		t.Fatal(err)
	}
	defer norm.Close()
	update, err := set.NewUpdate(kernels.UpdateSpec{
		Groups: kernels.Raw(make([]kernels.Group, 1)), State: kernels.Raw(make([]kernels.State, 1)),
		Segments: []kernels.Segment{{Grad: slice(), Weight: slice(), M: slice(), V: slice()}},
	})
	if err != nil {
		t.Fatal(err)
	}
	defer update.Close()
	runtime.GC()
	for i, w := range watched {
		if w.Value() == nil {
			t.Errorf("buffer %d was collected while a kernel still had its address", i)
		}
	}
}
