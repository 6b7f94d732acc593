package cuda_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/device/internal/pool"
	"github.com/drover-ml/drover/internal/nvidia/cudatest"
)

// gated adds 1 to each element once the host has opened the gate.
const gated = `
struct args { float *x; volatile int *gate; };
extern "C" __global__ void gated(args a) {
  while (!*a.gate) {}
  a.x[threadIdx.x] += 1;
}`

type gatedArgs struct{ x, gate unsafe.Pointer }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func gatedKernel(dev *cuda.Device) (*cuda.Kernel, device.Buffer) {
	module := must(dev.Compile(cuda.Source{Name: "gated.cu", Text: gated}))
	return must(module.Kernel("gated", 0)), must(dev.AllocPinned(device.Int32, 1))
}

func TestGPUEventsOrderStreamsAndWaitsCanBeCancelled(t *testing.T) {
	dev, ctx := cudatest.Open(t), t.Context()
	kernel, gate := gatedKernel(dev)
	main, side, done := dev.Stream().(*cuda.Stream), must(dev.NewStream()), must(dev.NewEvent())
	x, seen := must(dev.Alloc(device.Float32, 3)), must(dev.AllocPinned(device.Float32, 3))
	if err := device.Upload(ctx, main, x, []float32{1, 2, 3}); err != nil {
		t.Fatal(err)
	}
	cuda.Launch(main, kernel, cuda.Grid{X: 1, Threads: 3}, &gatedArgs{x.Ptr(), gate.Ptr()})
	main.Record(done)
	side.Wait(done)
	side.Copy(seen, x)

	short, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	if err := side.Sync(short); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a wait behind a closed gate gave %v", err)
	}
	device.Elements[int32](gate)[0] = 1
	if err := side.Sync(ctx); err != nil || !slices.Equal(device.Elements[float32](seen), []float32{2, 3, 4}) {
		t.Errorf("got %v, %v", device.Elements[float32](seen), err)
	}
}

func TestGPUMemoryIsNotReusedUnderAStream(t *testing.T) {
	dev := cudatest.Open(t)
	kernel, gate := gatedKernel(dev)
	main, x := dev.Stream().(*cuda.Stream), must(dev.Alloc(device.Float32, 64))
	cuda.Launch(main, kernel, cuda.Grid{X: 1, Threads: 64}, &gatedArgs{x.Ptr(), gate.Ptr()})
	if err := dev.Free(x, main); err != nil {
		t.Error(err)
	}
	if y := must(dev.Alloc(device.Float32, 64)); y.Ptr() == x.Ptr() {
		t.Error("a block was handed out while a kernel still had it")
	}
	device.Elements[int32](gate)[0] = 1
	if err := main.Sync(t.Context()); err != nil {
		t.Fatal(err)
	}
	z := must(dev.Alloc(device.Float32, 64))
	if got := must(device.Download(t.Context(), main, z)); z.Ptr() != x.Ptr() || slices.Max(got) != 0 {
		t.Errorf("want the freed block, cleared; got %p for %p, holding %v", z.Ptr(), x.Ptr(), got)
	}
}

func TestGPUPinnedMemoryOfAnySizeIsClearAndKernelsReachIt(t *testing.T) {
	dev := cudatest.Open(t)
	kernel, gate := gatedKernel(dev)
	device.Elements[int32](gate)[0] = 1
	for _, n := range []int{64, 80 << 20, 80 << 20} { // the last takes the block of the one before
		all := must(dev.AllocPinned(device.Float32, n))
		if most := slices.Max(device.Elements[float32](all)); most != 0 {
			t.Fatalf("%d new elements hold %v", n, most)
		}
		end := all.Slice(n-64, n)
		cuda.Launch(dev.Stream().(*cuda.Stream), kernel, cuda.Grid{X: 1, Threads: 64}, &gatedArgs{end.Ptr(), gate.Ptr()})
		if err := dev.Stream().Sync(t.Context()); err != nil || slices.Max(device.Elements[float32](end)) == 0 {
			t.Fatalf("a kernel has not written the end of %d elements (%v)", n, err)
		}
		if err := dev.Free(all); err != nil {
			t.Fatal(err)
		}
	}
}

func TestGPUPoolReportsMisuse(t *testing.T) {
	dev := cudatest.Open(t)
	x := must(dev.Alloc(device.Float32, 100))
	dev.Stream().Zero(device.At(x.Ptr(), device.Float32, 101, device.GPU))
	if err := dev.Stream().Sync(t.Context()); err != nil {
		t.Fatal(err)
	}
	if err := dev.Free(x); !errors.Is(err, pool.ErrOverrun) {
		t.Errorf("overrun: %v", err)
	}
	if err := dev.Free(x); !errors.Is(err, pool.ErrBadFree) {
		t.Errorf("second free: %v", err)
	}
	_, err := dev.Alloc(device.Byte, 2*must(dev.Memory()).Total)
	if _, ok := errors.AsType[*pool.OutOfMemoryError](err); !ok {
		t.Errorf("twice the GPU's memory: %v", err)
	}
}

func TestGPUDeferredFreesMayFollowClose(t *testing.T) {
	dev := cudatest.Open(t)
	x := must(dev.Alloc(device.Float32, 100))
	if err := errors.Join(dev.Close(), dev.Free(x, dev.Stream())); err != nil {
		t.Error(err)
	}
}

func TestGPUFailureSticksAndSpreadsThroughEvents(t *testing.T) {
	dev := cudatest.Open(t)
	side, e := must(dev.NewStream()), must(dev.NewEvent())
	side.Copy(must(dev.Alloc(device.Float32, 3)), must(dev.Alloc(device.Float32, 4)))
	side.Record(e)
	dev.Stream().Wait(e)
	if err := dev.Stream().Sync(t.Context()); err == nil || !strings.Contains(err.Error(), "cannot copy") {
		t.Errorf("got %v", err)
	}
}

func TestGPULateFailureReachesThoseThatWaited(t *testing.T) {
	dev := cudatest.Open(t)
	first, second, e := must(dev.NewStream()), must(dev.NewStream()), must(dev.NewEvent())
	first.Record(e)
	dev.Stream().Wait(e)
	dev.Stream().Record(e)
	second.Wait(e)
	aborted := errors.New("aborted")
	first.(*cuda.Stream).Fail(aborted)
	if err := second.Sync(t.Context()); !errors.Is(err, aborted) {
		t.Errorf("got %v", err)
	}
}

func TestGPUOpenNamesWhatIsVisible(t *testing.T) {
	cudatest.Need(t)
	if _, err := cuda.Open("GPU-nothing"); err == nil || !strings.Contains(err.Error(), must(cuda.Visible())[0]) {
		t.Errorf("got %v", err)
	}
}
