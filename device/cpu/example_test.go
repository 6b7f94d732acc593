package cpu_test

import (
	"context"
	"fmt"
	"log"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cpu"
)

// Work on a stream returns no error; the stream is checked once, at the end.
func Example() {
	dev := cpu.Open()
	defer dev.Close()
	weights, err := dev.Alloc(device.Float32, 4)
	if err != nil {
		log.Fatal(err)
	}

	stream := dev.Stream()
	stream.Copy(weights, device.Of([]float32{1, 2, 3, 4}))
	stream.Zero(weights.Slice(1, 3))
	if err := stream.Sync(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(device.Elements[float32](weights))
	// Output: [1 0 0 4]
}
