//go:build gorgonia

package gorgonia_test

import (
	"context"
	"log"

	"gorgonia.org/cu"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/gorgonia"
)

// Drover clears memory that gorgonia allocated, in gorgonia's context.
func Example() {
	ctx := cu.NewContext(cu.Device(0), cu.SchedAuto)
	defer ctx.Close()
	ptr, err := ctx.MemAlloc(4 * 1000)
	if err != nil {
		log.Fatal(err)
	}

	dev, err := gorgonia.Adopt(ctx.CUDAContext())
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	b, err := gorgonia.Buffer(dev, ptr, device.Float32, 1000)
	if err != nil {
		log.Fatal(err)
	}
	dev.Stream().Zero(b)
	if err := dev.Stream().Sync(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output:
}
