package cuda_test

import (
	"context"
	"fmt"
	"log"
	"unsafe"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
)

// A kernel of one's own. This needs a GPU, and prints [0 1 4 9] <nil>.
func ExampleLaunch() {
	dev, err := cuda.Open("")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	module, err := dev.Compile(cuda.Source{Name: "squares.cu", Text: `
		struct args { float *out; int n; };
		extern "C" __global__ void squares(args a) {
		  int i = blockIdx.x * blockDim.x + threadIdx.x;
		  if (i < a.n) a.out[i] = i * i;
		}`})
	if err != nil {
		log.Fatal(err)
	}
	kernel, err := module.Kernel("squares", 0)
	if err != nil {
		log.Fatal(err)
	}
	out, err := dev.Alloc(device.Float32, 4)
	if err != nil {
		log.Fatal(err)
	}
	args := struct {
		out unsafe.Pointer
		n   int32
	}{out.Ptr(), int32(out.Len())}
	cuda.Launch(dev.Stream().(*cuda.Stream), kernel, cuda.Grid{X: 1, Threads: 32}, &args)
	fmt.Println(device.Download(context.Background(), dev.Stream(), out))
}
