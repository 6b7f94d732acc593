package kerneltest

import (
	"math"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// optimNorms tests Norm alone. The cases of Update also check SumSquares at every step.
func optimNorms(t *testing.T, dev device.Device, set kernels.Optimizer) {
	lengths := []int{1, 0, 7, 64, 1021, 4096, 8193, 3, 70_001, 16, 33}
	if dev.Space() == device.GPU {
		lengths = append(lengths, 5_000_011, 1<<22)
	}
	mem := &optimMemory{dev: dev}
	var views []optimView
	for i, n := range lengths {
		for j, dtype := range optimFloats {
			views = append(views, mem.reserve(dtype, n, (i+j)%2*(i%4)))
		}
	}
	sum, lossScale := mem.reserve(device.Float64, 1, 1), mem.reserve(device.Float32, 1, 0)
	mem.allocate(t)
	defer mem.free(t)
	var grads []device.Buffer
	for _, v := range views {
		grads = append(grads, mem.buffer(v))
	}
	norm, err := set.NewNorm(grads)
	if err != nil {
		t.Fatal(err)
	}
	defer norm.Close()

	const scale, loss = 0.5, 4
	noise := optimNoise{state: 3}
	for _, c := range []struct {
		name          string
		limit, poison float64
		clipped       bool
	}{
		{"clipped", 1, 0, true},
		{"within the limit", 1e6, 0, false},
		{"with an infinity", 1, math.Inf(-1), false},
		{"with a NaN", 1, math.NaN(), false},
	} {
		want := 0.0
		for i, v := range views {
			noise.fill(mem.host(v), 3)
			if c.poison != 0 && i == 19 {
				device.Encode(mem.host(v).Slice(v.len-1, v.len), []float32{float32(c.poison)})
			}
			want += optimSumSquares(v.floats(nil, mem.mirror))
		}
		device.Encode(mem.host(lossScale), []float32{loss})
		mem.upload(t)
		norm.SumSquares(mem.buffer(sum))
		norm.Clip(mem.buffer(sum), mem.buffer(lossScale), scale, c.limit)
		after := mem.download(t)
		if err := optimCheckSum(device.Elements[float64](sum.in(device.Of(after)))[0], want); err != nil {
			t.Fatalf("%s: %v", c.name, err)
		}
		written := []optimView{sum}
		if c.clipped {
			factor := c.limit / (math.Sqrt(want)*scale/loss + 1e-6)
			for i, v := range views {
				got := v.floats(nil, after)
				for j, x := range v.floats(nil, mem.mirror) {
					if y := float64(x) * factor; !optimNear(got[j], y, optimRounding(v.dtype, y)+optimSumTolerance*math.Abs(y)) {
						t.Fatalf("clipping took element %d of buffer %d (%v) from %v to %v, want %v", j, i, grads[i], x, got[j], y)
					}
				}
			}
			written = append(written, views...)
		}
		mem.adopt(t, after, written)
	}
}
