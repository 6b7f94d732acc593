package gpt_test

import (
	"context"
	"fmt"
	"log"

	"github.com/drover-ml/drover/device"
	host "github.com/drover-ml/drover/device/cpu"
	"github.com/drover-ml/drover/kernels/cpu"
	"github.com/drover-ml/drover/worker/gpt"
)

// slices keeps parameters in Go memory, which suits a CPU. In a job, the optimizer keeps them.
type slices struct{ weights, grads [][]float32 }

func (s *slices) Weight(i int) device.Buffer { return device.Of(s.weights[i]) }
func (s *slices) Grad(i int) device.Buffer   { return device.Of(s.grads[i]) }
func (s *slices) Need(int)                   {}
func (s *slices) Ready(int)                  {}

// A tiny model learns to count, by plain gradient descent.
func ExampleNet() {
	check := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx, dev := context.Background(), host.Open()
	defer dev.Close()
	set, err := cpu.New(dev, 1)
	check(err)
	defer set.Close()

	config, params := gpt.Config{Layers: 1, Width: 16, Heads: 2, Context: 4, Vocab: 8}, &slices{}
	for i, t := range config.Tensors() {
		params.weights, params.grads = append(params.weights, make([]float32, t.Len())), append(params.grads, make([]float32, t.Len()))
		config.Init(0, i, 0, params.weights[i])
	}
	net, err := gpt.NewNet(dev, set, config, params, gpt.NetOptions{Type: device.Float32, MicroBatch: 1})
	check(err)
	defer net.Close()

	loss := device.Of([]float64{0})
	for range 200 {
		tokens, targets, err := net.Stage(ctx, 1)
		check(err)
		copy(tokens, []int32{1, 2, 3, 4})
		copy(targets, []int32{2, 3, 4, 5})
		check(net.Train(loss, 1.0/4, device.Buffer{}))
		for i, grad := range params.grads {
			for j, g := range grad {
				params.weights[i][j] -= 0.05 * g
			}
		}
	}

	logits, err := net.Predict(ctx, []int32{1, 2, 3})
	check(err)
	next := 0
	for token, logit := range logits {
		if logit > logits[next] {
			next = token
		}
	}
	fmt.Println("after 1 2 3 comes", next)
	// Output: after 1 2 3 comes 4
}
