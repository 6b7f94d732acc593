package kernels_test

import (
	"fmt"
	"log"

	"github.com/drover-ml/drover/device"
	host "github.com/drover-ml/drover/device/cpu"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/cpu"
)

// The loss and the gradient of a linear classifier, for one sample with two features
// and two classes. A model is given its Set by worker.Rank.Kernels.
func Example() {
	dev := host.Open()
	defer dev.Close()
	k, err := cpu.New(dev, 1)
	if err != nil {
		log.Fatal(err)
	}
	defer k.Close()

	// On a CPU, Go slices serve as operands.
	x, weights, target := device.Of([]float32{1, 2}), device.Of(make([]float32, 4)), device.Of([]int32{1})
	logits, grad, loss := device.Of(make([]float32, 2)), make([]float32, 4), make([]float64, 1)

	k.MatMul(kernels.MatMul{Out: logits, A: x, B: weights, M: 1, N: 2, K: 2})
	k.CrossEntropy(kernels.CrossEntropy{Logits: logits, Targets: target, Vocab: 2, Total: device.Of(loss), Gradient: true, Scale: 1})
	k.MatMul(kernels.MatMul{Out: device.Of(grad), A: x, TransA: true, B: logits, M: 2, N: 2, K: 1})
	fmt.Printf("loss %.4f, gradient %.2f, error %v\n", loss[0], grad, dev.Stream().Err())
	// Output: loss 0.6931, gradient [0.50 -0.50 1.00 -1.00], error <nil>
}
