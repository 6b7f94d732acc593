//go:build gorgonia

package gorgonia

import (
	"fmt"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
)

// Adopt returns the GPU behind a context, which must outlive the Device. For a
// *cu.Ctx, pass its CUDAContext.
//
// Kernels and optimizers work in any context. NCCL works in the GPU's primary
// one, so a program with several ranks takes Context of its rank's device, or
// adopts that of cu.Device.RetainPrimaryCtx.
func Adopt(ctx cu.CUContext) (*cuda.Device, error) {
	return cuda.Adopt(cast[unsafe.Pointer](ctx))
}

// Context returns the context that a device works in, until it is closed.
func Context(dev *cuda.Device) (ctx cu.CUContext, err error) {
	err = dev.Do(func() (err error) {
		ctx, err = cu.CurrentContext()
		return err
	})
	return ctx, err
}

// UseStream makes s the device's main stream. Drover's kernels and the caller's
// then run in the order they were launched, and need no events between them.
// s must outlive the Device, or the next UseStream.
func UseStream(dev *cuda.Device, s cu.Stream) { dev.UseStream(cast[unsafe.Pointer](s)) }

// Borrow returns s as a stream to put collectives, copies and events on.
func Borrow(dev *cuda.Device, s cu.Stream) *cuda.Stream { return dev.Borrow(cast[unsafe.Pointer](s)) }

// Stream returns one of Drover's streams for gorgonia to launch on.
func Stream(s *cuda.Stream) cu.Stream { return cast[cu.Stream](s.Handle()) }

// Buffer returns a view of the n elements at p. It asks the driver whether they
// lie inside one allocation, so it belongs outside a training loop.
func Buffer(dev *cuda.Device, p cu.DevicePtr, t device.DType, n int) (device.Buffer, error) {
	if !t.Valid() || n < 0 || int(p)%t.Size() != 0 {
		return device.Buffer{}, fmt.Errorf("gorgonia: there cannot be %d %v at %v", n, t, p)
	}
	if n > 0 {
		if err := dev.Do(func() error { return checkRange(p, t, n) }); err != nil {
			return device.Buffer{}, err
		}
	}
	return device.At(cast[unsafe.Pointer](p), t, n, device.GPU), nil
}

func checkRange(p cu.DevicePtr, t device.DType, n int) error {
	size, base, err := p.AddressRange()
	if err != nil {
		return fmt.Errorf("gorgonia: %v is not memory of this device's context: %w", p, err)
	}
	if room := int(size) - int(p-base); n > room/t.Size() {
		return fmt.Errorf("gorgonia: %d %v do not fit at %v, which is %d bytes from its allocation's end", n, t, p, room)
	}
	return nil
}

// Pointer returns the address of a buffer, such as an optimizer's Weight or
// Grad, for a kernel's argument. Like a misuse of a Buffer's bounds, ordinary
// host memory panics: a GPU cannot reach it.
func Pointer(b device.Buffer) cu.DevicePtr {
	if b.Space() == device.Host && b.Len() > 0 {
		panic(fmt.Sprintf("gorgonia: %v has no device pointer", b))
	}
	return cu.DevicePtr(b.Ptr())
}

// cast converts between a driver's handle and gorgonia's wrapper of it, which
// has the handle as its only field and mostly offers no way in or out.
func cast[To, From any](v From) To { return *(*To)(unsafe.Pointer(&v)) }

// These fail to compile if a wrapper stops being one word.
var (
	_ [unsafe.Sizeof(uintptr(0))]byte = [unsafe.Sizeof(cu.CUContext{})]byte{}
	_ [unsafe.Sizeof(uintptr(0))]byte = [unsafe.Sizeof(cu.Stream{})]byte{}
	_ [unsafe.Sizeof(uintptr(0))]byte = [unsafe.Sizeof(cu.DevicePtr(0))]byte{}
)
