package cuda

// #include "driver.h"
import "C"

import (
	"unsafe"

	"github.com/drover-ml/drover/device"
)

// Register pins host memory that the caller has mapped, outside Go's heap, so that a stream can copy
// to and from it without making the host wait. It must stay mapped until Unregister.
func (d *Device) Register(memory []byte) (device.Buffer, error) {
	p := unsafe.Pointer(unsafe.SliceData(memory))
	if err := check("pin host memory", C.drover_cuMemHostRegister_v2(d.context, p, C.size_t(len(memory)), C.CU_MEMHOSTREGISTER_PORTABLE)); err != nil {
		return device.Buffer{}, err
	}
	return device.At(p, device.Byte, len(memory), device.Pinned), nil
}

// Unregister undoes Register. No stream may have work left on the buffer.
func (d *Device) Unregister(b device.Buffer) error { return d.unregister(b.Ptr()) }

func (d *Device) unregister(p unsafe.Pointer) error {
	return check("unpin host memory", C.drover_cuMemHostUnregister(d.context, p))
}
