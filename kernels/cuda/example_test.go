package cuda_test

import (
	"context"
	"fmt"
	"log"

	"github.com/drover-ml/drover/device"
	gpu "github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/kernels/cuda"
)

// This needs a GPU, and prints [4 6] <nil>.
func ExampleNew() {
	ctx := context.Background()
	dev, err := gpu.Open("")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	set, err := cuda.New(dev)
	if err != nil {
		log.Fatal(err)
	}
	defer set.Close()

	b, err := dev.Alloc(device.BFloat16, 6)
	if err != nil {
		log.Fatal(err)
	}
	rows, sum := b.Slice(0, 4), b.Slice(4, 6)
	if err := device.Upload(ctx, dev.Stream(), rows, []float32{1, 2, 3, 4}); err != nil {
		log.Fatal(err)
	}
	set.SumRows(sum, rows) // compiled now, or found in the cache, and then queued
	fmt.Println(device.Download(ctx, dev.Stream(), sum))
}
