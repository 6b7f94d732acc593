package host

import (
	"math"
	"math/rand/v2"
	"runtime"
	"testing"
	"unsafe"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// kept holds the inputs of combineAll, so that they are on the heap as combine needs.
var kept []device.Buffer

func combineAll(dst device.Buffer, reduction collective.Reduction, inputs ...device.Buffer) {
	kept = append(kept[:0], inputs...)
	var addresses []uintptr
	for _, b := range inputs {
		addresses = append(addresses, uintptr(b.Ptr()))
	}
	combine(raw(dst), addresses, collective.Call{Type: dst.Type(), Reduction: reduction}, len(inputs))
	runtime.KeepAlive(inputs)
}

func halves(t device.DType, bits []uint16) device.Buffer {
	return device.At(unsafe.Pointer(&bits[0]), t, len(bits), device.Host)
}

// Every bit pattern meets random others, so subnormals, ties, overflow, infinities
// and NaNs all occur. The reference converts with package device.
func TestHalfPrecisionRoundsOnceToNearestEven(t *testing.T) {
	const n = 1<<16 + 5
	random := rand.New(rand.NewPCG(1, 2))
	steps := map[collective.Reduction]func(a, b float32) float32{
		collective.Sum:     func(a, b float32) float32 { return a + b },
		collective.Average: func(a, b float32) float32 { return a + b },
		collective.Product: func(a, b float32) float32 { return a * b },
		collective.Max:     func(a, b float32) float32 { return max(a, b) },
		collective.Min:     func(a, b float32) float32 { return min(a, b) },
	}
	for _, dtype := range []device.DType{device.BFloat16, device.Float16} {
		for reduction, step := range steps {
			for _, count := range []int{2, 3} {
				var inputs []device.Buffer
				want, values := make([]float32, n), make([]float32, n)
				for k := range count {
					bits := make([]uint16, n)
					for i := range bits {
						if bits[i] = uint16(i); k > 0 { // half of them near enough in size to round
							bits[i] ^= uint16(random.Uint32()) & []uint16{0xffff, 0x87ff}[i%2]
						}
					}
					inputs = append(inputs, halves(dtype, bits))
					device.Decode(values, inputs[k])
					for i, x := range values {
						if k > 0 {
							x = step(want[i], x)
						}
						if want[i] = x; k == count-1 && reduction == collective.Average {
							want[i] /= float32(count)
						}
					}
				}
				rounded := halves(dtype, make([]uint16, n))
				device.Encode(rounded, want)
				device.Decode(want, rounded)
				combineAll(inputs[1], reduction, inputs...)
				device.Decode(values, inputs[1])
				for i, got := range values {
					if got != want[i] && (!math.IsNaN(float64(got)) || !math.IsNaN(float64(want[i]))) {
						t.Fatalf("%v of %d %v: element %d is %g, want %g", reduction, count, dtype, i, got, want[i])
					}
				}
			}
		}
	}
}

func TestANaNSurvivesEveryReductionWithTheSameBits(t *testing.T) {
	odd, negative := math.Float32frombits(0x7fc12345), math.Float32frombits(0xffc00000)
	for reduction := range collective.Average + 1 {
		got := make([]float32, 4)
		combineAll(device.Of(got), reduction, device.Of([]float32{odd, 1, odd, negative}), device.Of([]float32{1, odd, negative, odd}))
		for i, x := range got {
			if math.Float32bits(x) != 0x7fc00000 {
				t.Errorf("%v: element %d is %#x", reduction, i, math.Float32bits(x))
			}
		}
	}
}

func TestIntegersWrapRound(t *testing.T) {
	got := []int64{math.MaxInt64, math.MinInt64, 1<<53 + 1}
	combineAll(device.Of(got), collective.Sum, device.Of(got), device.Of([]int64{1, -1, 2}))
	if got[0] != math.MinInt64 || got[1] != math.MaxInt64 || got[2] != 1<<53+3 {
		t.Errorf("got %v", got)
	}
}

func BenchmarkCombine(b *testing.B) {
	for _, dtype := range []device.DType{device.Float32, device.BFloat16, device.Float16} {
		b.Run(dtype.String(), func(b *testing.B) {
			x, y := device.Of(make([]byte, 64<<10)).As(dtype), device.Of(make([]byte, 64<<10)).As(dtype)
			b.SetBytes(int64(x.Bytes()))
			for b.Loop() {
				combineAll(x, collective.Sum, x, y)
			}
		})
	}
}
