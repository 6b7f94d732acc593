// Package cpu is the host's own memory and cores as a device.Device.
//
// Its memory is outside the Go heap, so C kernels may keep pointers into it.
package cpu

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/drover-ml/drover/device"
)

// Device is the CPU.
type Device struct {
	main *stream
}

// Open returns the CPU. Its main stream runs work in the caller, at once;
// those from NewStream run it on a goroutine of their own.
func Open() *Device { return &Device{main: &stream{}} }

// Name implements device.Device.
func (d *Device) Name() string { return "CPU" }

// Space implements device.Device.
func (d *Device) Space() device.Space { return device.Host }

// Alloc implements device.Device.
func (d *Device) Alloc(t device.DType, n int) (device.Buffer, error) {
	if n == 0 {
		return device.At(nil, t, 0, device.Host), nil
	}
	mem, err := unix.Mmap(-1, 0, n*t.Size(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return device.Buffer{}, fmt.Errorf("allocate %d %v: %w", n, t, err)
	}
	return device.At(unsafe.Pointer(&mem[0]), t, n, device.Host), nil
}

// AllocPinned implements device.Device. On a CPU all memory is alike.
func (d *Device) AllocPinned(t device.DType, n int) (device.Buffer, error) { return d.Alloc(t, n) }

// Free implements device.Device.
func (d *Device) Free(b device.Buffer, _ ...device.Stream) error {
	if b.Len() == 0 {
		return nil
	}
	return unix.Munmap(device.Elements[byte](b))
}

// Memory implements device.Device.
func (d *Device) Memory() (device.Memory, error) {
	var info unix.Sysinfo_t
	err := unix.Sysinfo(&info)
	return device.Memory{Available: int(info.Freeram), Total: int(info.Totalram)}, err
}

// Stream implements device.Device. The stream is a device.HostStream.
func (d *Device) Stream() device.Stream { return d.main }

// NewStream implements device.Device. The stream is a device.HostStream.
func (d *Device) NewStream() (device.Stream, error) { return newQueue(), nil }

// NewEvent implements device.Device.
func (d *Device) NewEvent() (device.Event, error) { return &event{}, nil }

// Close implements device.Device.
func (d *Device) Close() error { return nil }
