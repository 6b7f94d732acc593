package device_test

import (
	"context"
	"fmt"
	"log"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cpu"
)

// The same calls work on a GPU: only the line that opens the device differs.
func Example() {
	ctx := context.Background()
	var dev device.Device = cpu.Open()
	defer dev.Close()

	b, err := dev.Alloc(device.BFloat16, 4)
	if err != nil {
		log.Fatal(err)
	}
	stream := dev.Stream()
	if err := device.Upload(ctx, stream, b.Slice(0, 2), []float32{1, 3.14159}); err != nil {
		log.Fatal(err)
	}
	stream.Copy(b.Slice(2, 4), b.Slice(0, 2)) // queued: a failure would show in the next wait
	stream.Zero(b.Slice(0, 1))
	fmt.Println(device.Download(ctx, stream, b))
	// Output: [0 3.140625 1 3.140625] <nil>
}

// Of and Elements are views, not copies.
func ExampleOf() {
	values := []float32{1, 2, 3}
	tail := device.Of(values).Slice(1, 3)
	device.Elements[float32](tail)[0] = 20
	fmt.Println(values, tail.Type(), tail.Bytes())
	// Output: [1 20 3] fp32 8
}
