package nccl_test

import (
	"context"
	"fmt"
	"log"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/nccl"
)

// This needs a GPU. A larger group also needs Rank and Exchange.
func ExampleConnect() {
	ctx := context.Background()
	dev, err := cuda.Open("")
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	transport, err := nccl.Connect(ctx, dev, nccl.Config{World: 1})
	if err != nil {
		log.Fatal(err)
	}
	comm, err := collective.New(dev, transport)
	if err != nil {
		log.Fatal(err)
	}
	defer comm.Close()
	grads, err := dev.Alloc(device.BFloat16, 1<<20)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(comm.Do(ctx, collective.AllReduce(grads, grads, collective.Average)))
}
