//go:build gorgonia

// Gorgonia trains with Drover's sharded LAMB, on gradients from a kernel that
// it launches through gorgonia.org/cu. It checks the result against float64, and
// exits with status 1 if they differ.
//
//	scripts/build-gorgonia.sh build/gorgonia
//	launcher -np 2 -- build/gorgonia
package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/device/gorgonia"
	"github.com/drover-ml/drover/optim"
	"github.com/drover-ml/drover/worker"
)

//go:embed gradient.ptx
var ptx string

func main() {
	group, err := worker.Join(context.Background(), worker.Options{Device: "cuda"})
	if err == nil {
		err = group.Close(run(group))
	}
	worker.Exit(err)
}

// program is what gorgonia owns. It lasts as long as the context.
type program struct {
	group   *worker.Group
	dev     *cuda.Device
	stream  cu.Stream
	kernel  cu.Function
	samples []cu.DevicePtr // by tensor
}

func run(group *worker.Group) error {
	p := &program{group: group, dev: group.Device().(*cuda.Device)}
	if err := p.open(); err != nil {
		return fmt.Errorf("set gorgonia up: %w", err)
	}
	opt, err := optim.New(group.Context(), p.dev, group.Kernels(), group.Comm(), tensors, config)
	if err != nil {
		return err
	}
	if err = p.train(opt); err == nil {
		err = p.check(opt)
	}
	return errors.Join(err, opt.Close())
}

func (p *program) open() error {
	// gorgonia works in the thread's current context.
	ctx, err := gorgonia.Context(p.dev)
	if err != nil {
		return err
	}
	if err := ctx.Lock(); err != nil {
		return err
	}
	module, err := cu.LoadData(ptx)
	if err != nil {
		return err
	}
	if p.kernel, err = module.Function("gradient"); err != nil {
		return err
	}
	if p.stream, err = cu.MakeStream(cu.NonBlocking); err != nil {
		return err
	}
	gorgonia.UseStream(p.dev, p.stream)

	for t, tensor := range tensors {
		values := make([]float32, tensor.Len())
		for i := range values {
			values[i] = sample(p.group.Rank(), t, i)
		}
		ptr, err := cu.MemAlloc(int64(4 * len(values)))
		if err != nil {
			return err
		}
		if err := cu.MemcpyHtoD(ptr, unsafe.Pointer(&values[0]), int64(4*len(values))); err != nil {
			return err
		}
		p.samples = append(p.samples, ptr)
	}
	return cu.Synchronize() // the copies are on the default stream, which ours does not wait for
}

func (p *program) train(opt *optim.Optimizer) error {
	ctx := p.group.Context()
	err := opt.Init(ctx, func(tensor, first int, dst []float32) error {
		for i := range dst {
			dst[i] = initial(tensor, first+i)
		}
		return nil
	})
	if err != nil {
		return err
	}
	for step := 1; step <= steps; step++ {
		opt.Begin(true)
		for t := len(tensors) - 1; t >= 0; t-- {
			opt.Need(t)
			if err := p.gradient(opt.Grad(t), opt.Weight(t), p.samples[t]); err != nil {
				return fmt.Errorf("launch the kernel: %w", err)
			}
			opt.Ready(t)
		}
		if err := opt.Step(ctx); err != nil {
			return err
		}
		report, err := opt.Report(ctx, 0)
		if err != nil {
			return err
		}
		// The mean gradient is the way to the mean sample, so its norm gives the loss.
		norm := report.GradNorm
		if err := p.group.Log(worker.Progress{Step: step, Loss: norm * norm / 2, GradNorm: norm, LR: config.Groups[0].LR * report.Rate}); err != nil {
			return err
		}
	}
	return nil
}

// gradient launches the kernel on the optimizer's own buffers.
func (p *program) gradient(grad, weight device.Buffer, sample cu.DevicePtr) error {
	const threads = 256
	g, w, n := gorgonia.Pointer(grad), gorgonia.Pointer(weight), grad.Len()
	args := []unsafe.Pointer{unsafe.Pointer(&g), unsafe.Pointer(&w), unsafe.Pointer(&sample), unsafe.Pointer(&n)}
	return p.kernel.Launch((n+threads-1)/threads, 1, 1, threads, 1, 1, 0, p.stream, args)
}

// check averages gorgonia's memory in place, on gorgonia's stream, and compares
// that and the weights with the host's arithmetic.
func (p *program) check(opt *optim.Optimizer) error {
	ctx, world, stream := p.group.Context(), p.group.World(), gorgonia.Borrow(p.dev, p.stream)
	opt.NeedAll()
	for t, tensor := range tensors {
		samples, err := gorgonia.Buffer(p.dev, p.samples[t], device.Float32, tensor.Len())
		if err != nil {
			return err
		}
		if err := p.group.Comm().Enqueue(ctx, stream, collective.AllReduce(samples, samples, collective.Average)); err != nil {
			return err
		}
		if err := stream.Sync(ctx); err != nil {
			return err
		}
		if err := p.compare("the mean of "+tensor.Name, p.samples[t], mean(world, t), 1e-5); err != nil {
			return err
		}
		if err := p.compare("the weights of "+tensor.Name, gorgonia.Pointer(opt.Weight(t)), reference(world, t), 1e-4); err != nil {
			return err
		}
	}
	return nil
}

func (p *program) compare(what string, ptr cu.DevicePtr, want []float64, tolerance float64) error {
	got := make([]float32, len(want))
	if err := cu.MemcpyDtoH(unsafe.Pointer(&got[0]), ptr, int64(4*len(got))); err != nil {
		return err
	}
	d := distance(got, want)
	if !(d <= tolerance) {
		return worker.Fatal(fmt.Errorf("%s: %.2g from float64, and at most %g is right", what, d, tolerance))
	}
	if p.group.Rank() == 0 {
		fmt.Printf("%s: within %.2g of float64\n", what, d)
	}
	return nil
}
