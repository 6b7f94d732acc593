package optim_test

import (
	"context"
	"fmt"
	"log"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cpu"
	cpukernels "github.com/drover-ml/drover/kernels/cpu"
	"github.com/drover-ml/drover/optim"
)

// This minimises ‖w − target‖² on one rank. On several, pass the group's Comm to
// New instead of nil.
func ExampleOptimizer() {
	ctx := context.Background()
	dev := cpu.Open()
	defer dev.Close()
	set, err := cpukernels.New(dev, 1)
	if err != nil {
		log.Fatal(err)
	}
	defer set.Close()

	o, err := optim.New(ctx, dev, set, nil, []optim.Tensor{{Name: "w", Shape: []int{3}}}, optim.Config{
		Rule:     optim.AdamW,
		Groups:   []optim.Group{{LR: 0.2, Beta1: 0.8, Beta2: 0.99, Eps: 1e-8}},
		Schedule: optim.Schedule{Warmup: 5, Decay: optim.Cosine, End: 200},
		Clip:     1,
	})
	if err != nil {
		log.Fatal(err)
	}
	defer o.Close()

	w, grad := device.Elements[float32](o.Weight(0)), device.Elements[float32](o.Grad(0))
	for range 200 {
		o.Begin(true)
		o.Need(0)
		for i, target := range []float32{1, -2, 3} {
			grad[i] = 2 * (w[i] - target)
		}
		o.Ready(0)
		if err := o.Step(ctx); err != nil {
			log.Fatal(err)
		}
	}
	report, err := o.Report(ctx, 0)
	if err != nil {
		log.Fatal(err)
	}
	o.Need(0)
	fmt.Printf("%.2f after %d steps\n", w, report.State.Applied)
	// Output: [1.00 -2.00 3.00] after 200 steps
}

func ExampleList() {
	ctx := context.Background()
	dev := cpu.Open()
	defer dev.Close()
	set, err := cpukernels.New(dev, 1)
	if err != nil {
		log.Fatal(err)
	}
	defer set.Close()

	memory, err := dev.Alloc(device.Float32, 4)
	if err != nil {
		log.Fatal(err)
	}
	weight, grad := memory.Slice(0, 2), memory.Slice(2, 4)
	device.Encode(weight, []float32{1, 2})
	device.Encode(grad, []float32{1, -1})

	l, err := optim.NewList(ctx, dev, set, []optim.Param{{Weight: weight, Grad: grad}}, optim.Config{
		Rule:   optim.SGD,
		Groups: []optim.Group{{LR: 0.1, Momentum: 0.9, Nesterov: true}},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	if err := l.Step(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%.2f\n", device.Elements[float32](weight))
	// Output: [0.81 2.19]
}

func ExampleNewLayout() {
	tensors := []optim.Tensor{{Shape: []int{4096, 4096}, Type: device.BFloat16}}
	l, err := optim.NewLayout(tensors, optim.Config{Groups: []optim.Group{{Eps: 1e-6}}}, 8)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(l.Memory(false).State>>20, "MiB of state on each rank")
	// Output: 24 MiB of state on each rank
}
