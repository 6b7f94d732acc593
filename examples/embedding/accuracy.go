package main

import (
	_ "embed"
	"slices"
	"unsafe"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
)

//go:embed accuracy.cu
var accuracySource string

// accuracy is a kernel of the program's own: CUDA on Drover's stream, and its twin
// in Go for a CPU.
type accuracy struct {
	stream *cuda.Stream // nil on a CPU
	kernel *cuda.Kernel
}

func newAccuracy(dev device.Device) (*accuracy, error) {
	gpu, ok := dev.(*cuda.Device)
	if !ok {
		return &accuracy{}, nil
	}
	module, err := gpu.Compile(cuda.Source{Name: "accuracy.cu", Text: accuracySource})
	if err != nil {
		return nil, err
	}
	kernel, err := module.Kernel("accuracy", 0)
	return &accuracy{stream: gpu.Stream().(*cuda.Stream), kernel: kernel}, err
}

// count adds to total, an fp64, the number of rows whose largest logit is their target's.
func (a *accuracy) count(total, logits, targets device.Buffer) {
	if a.stream == nil {
		for i, target := range device.Elements[int32](targets) {
			if row := device.Elements[float32](logits)[i*topics:][:topics]; slices.Index(row, slices.Max(row)) == int(target) {
				device.Elements[float64](total)[0]++
			}
		}
		return
	}
	const threads = 128
	args := struct { // accuracy_args
		total, logits, targets unsafe.Pointer
		rows, classes          int32
	}{total.Ptr(), logits.Ptr(), targets.Ptr(), int32(targets.Len()), topics}
	cuda.Launch(a.stream, a.kernel, cuda.Grid{X: (targets.Len() + threads - 1) / threads, Threads: threads}, &args)
}
