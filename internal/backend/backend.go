// Package backend picks a rank's device, kernels and Comms. It is the only
// package of the runtime that names a concrete back end.
//
// It never substitutes one for another: a GPU that was asked for and cannot be
// used is an error.
package backend

import (
	"context"
	"errors"
	"fmt"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cpu"
	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/kernels"
	cpukernels "github.com/drover-ml/drover/kernels/cpu"
	cudakernels "github.com/drover-ml/drover/kernels/cuda"
)

// Backend is a device and its kernels.
type Backend struct {
	// Kind is "cpu" or "cuda".
	Kind    string
	Device  device.Device
	Kernels Kernels
}

// Kernels is a kernels.Set that can say how it computes.
type Kernels interface {
	kernels.Set
	// Choices names what was chosen automatically and bears on the results' bits.
	Choices() string
}

// Open returns the GPU with that UUID, or for "" the CPU with kernels that run
// on that many threads; 0 is all.
func Open(gpu string, threads int) (*Backend, error) {
	b, err := openDevice(gpu)
	if err != nil {
		return nil, err
	}
	if err := b.loadKernels(threads); err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, nil
}

func openDevice(gpu string) (*Backend, error) {
	if gpu == "" {
		return &Backend{Kind: "cpu", Device: cpu.Open()}, nil
	}
	dev, err := cuda.Open(gpu)
	if err != nil {
		return nil, unusable(gpu, err)
	}
	return &Backend{Kind: "cuda", Device: dev}, nil
}

func (b *Backend) loadKernels(threads int) error {
	if dev, ok := b.Device.(*cuda.Device); ok {
		set, err := cudakernels.New(dev)
		if err != nil {
			return unusable(dev.Name(), err)
		}
		b.Kernels = set
		return nil
	}
	set, err := cpukernels.New(b.Device.(*cpu.Device), threads)
	if err != nil {
		return err
	}
	b.Kernels = set
	return nil
}

// ErrUnusable marks a GPU whose driver or libraries will not load.
var ErrUnusable = errors.New("cannot use")

func unusable(gpu string, err error) error {
	return fmt.Errorf(`%w %s: %w; "launcher doctor" checks this machine, and device=cpu trains without its GPUs`, ErrUnusable, gpu, err)
}

// Close releases the kernels and the device, with all its memory.
func (b *Backend) Close() error {
	var err error
	if b.Kernels != nil {
		err = b.Kernels.Close()
	}
	return errors.Join(err, b.Device.Close())
}

// Order returns the UUIDs of the visible GPUs in CUDA's order. It starts the
// driver, so it is for processes that are about to use a GPU.
func Order(context.Context) ([]string, error) { return cuda.Visible() }
