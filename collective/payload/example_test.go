package payload_test

import (
	"bytes"
	"fmt"
	"log"

	"github.com/drover-ml/drover/collective/payload"
	"github.com/drover-ml/drover/device"
)

// Two rows of a large table's gradient cross a byte stream.
func Example() {
	var wire bytes.Buffer
	err := payload.Write(&wire, payload.Tensor{
		Name:   "embedding",
		Layout: payload.SparseRows,
		Shape:  []int{2, 3},
		Data:   device.Of([]float32{1, 2, 3, 4, 5, 6}),
		Rows:   []int64{17, 40000},
		Height: 50257,
	})
	if err != nil {
		log.Fatal(err)
	}

	t, err := payload.Read(&wire, payload.Limits{DataBytes: 1 << 20})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(t.Name, t.Rows, "of", t.Height, device.Elements[float32](t.Data))
	// Output: embedding [17 40000] of 50257 [1 2 3 4 5 6]
}
