package random_test

import (
	"fmt"

	"github.com/drover-ml/drover/worker/random"
)

// Two ranks that each make a part of a tensor get what one rank gets for the whole.
func ExampleNormal() {
	const seed, tensor = 1, 0
	whole, head, tail := make([]float32, 5), make([]float32, 3), make([]float32, 2)
	random.Normal(whole, 0.02, seed, tensor, 0)
	random.Normal(head, 0.02, seed, tensor, 0)
	random.Normal(tail, 0.02, seed, tensor, 3)
	fmt.Printf("%.4f\n%.4f %.4f\n", whole, head, tail)
	// Output:
	// [0.0084 -0.0099 -0.0066 -0.0350 0.0125]
	// [0.0084 -0.0099 -0.0066] [-0.0350 0.0125]
}

// Two passes over five items.
func ExampleShuffle() {
	const seed, items = 1, 5
	var order []int64
	for sample := range int64(2 * items) {
		order = append(order, random.Shuffle(seed, sample, items))
	}
	fmt.Println(order[:items], order[items:])
	// Output: [1 0 3 2 4] [4 2 1 0 3]
}
