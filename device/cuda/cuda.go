// Package cuda is an NVIDIA GPU as a device.Device.
//
// The driver and NVRTC are loaded at run time, so a program that imports this
// package builds and starts without them. Every call makes the device's context
// current for itself: callers need not lock a thread.
package cuda

/*
#cgo noescape drover_enter
#cgo nocallback drover_enter
#include "driver.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/drover-ml/drover/device"
)

// Device is one GPU.
type Device struct {
	context unsafe.Pointer
	handle  C.int
	primary bool // Open retained the context, so Close releases it
	name    string
	limits  Limits
	main    *Stream
	memory  *memory
	closed  atomic.Bool
	// reachesRegistered says that kernels find registered memory at the host's address for it.
	reachesRegistered bool
}

// Limits is what a kernel's launch must fit.
type Limits struct {
	Arch            int // compute capability times ten: 90 for an H100
	Multiprocessors int
	SharedBytes     int // the most shared memory that a block may have
	CacheBytes      int // of L2
}

// Open returns the GPU with that UUID, or the first visible one for "". It uses
// the GPU's primary context, as the CUDA runtime, NCCL and PyTorch do.
func Open(uuid string) (*Device, error) {
	visible, err := Visible()
	if err != nil {
		return nil, err
	}
	// NVML writes MIG- before the UUID of a partition, and GPU- before a whole GPU's.
	want := strings.Replace(uuid, "MIG-", "GPU-", 1)
	ordinal := slices.IndexFunc(visible, func(u string) bool { return uuid == "" || strings.EqualFold(u, want) })
	if ordinal < 0 {
		return nil, fmt.Errorf("no GPU %q among those that CUDA shows, %v; check CUDA_VISIBLE_DEVICES, which is %q",
			uuid, visible, os.Getenv("CUDA_VISIBLE_DEVICES"))
	}
	d := &Device{primary: true}
	if d.handle, err = deviceAt(ordinal); err != nil {
		return nil, err
	}
	var context unsafe.Pointer
	if err := check("open "+visible[ordinal], C.drover_cuDevicePrimaryCtxRetain(&context, d.handle)); err != nil {
		return nil, fmt.Errorf("%w; see in nvidia-smi whether another program holds it", err)
	}
	d.context = context
	return d.start()
}

// Adopt returns the GPU behind a CUcontext that the caller made, and keeps
// alive until the Device is closed.
func Adopt(context unsafe.Pointer) (*Device, error) {
	if context == nil {
		return nil, errors.New("cannot adopt a nil CUDA context")
	}
	if _, err := Visible(); err != nil {
		return nil, err
	}
	var handle C.int
	if err := check("find the context's GPU", C.drover_cuCtxGetDevice(context, &handle)); err != nil {
		return nil, err
	}
	return (&Device{context: context, handle: handle}).start()
}

func (d *Device) start() (*Device, error) {
	var name [256]C.char
	err := check("read the GPU's name", C.drover_cuDeviceGetName(&name[0], C.int(len(name)), d.handle))
	attribute := func(which C.int) int {
		var value C.int
		err = errors.Join(err, check("read the GPU's limits", C.drover_cuDeviceGetAttribute(&value, which, d.handle)))
		return int(value)
	}
	d.name = C.GoString(&name[0])
	d.limits = Limits{
		Arch:            10*attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) + attribute(C.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
		Multiprocessors: attribute(C.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
		SharedBytes:     attribute(C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
		CacheBytes:      attribute(C.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
	}
	d.reachesRegistered = attribute(C.CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) != 0
	if err == nil {
		d.main, err = d.newStream(0)
	}
	if err == nil {
		d.memory, err = newMemory(d)
	}
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// Name implements device.Device.
func (d *Device) Name() string { return d.name }

// Space implements device.Device.
func (d *Device) Space() device.Space { return device.GPU }

// Limits returns what a kernel's launch must fit.
func (d *Device) Limits() Limits { return d.limits }

// Do runs f on a thread whose current context is the device's, for calls into
// other CUDA libraries.
func (d *Device) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before unsafe.Pointer
	if err := check("enter the GPU's context", C.drover_enter(d.context, &before)); err != nil {
		return err
	}
	err := f()
	C.drover_leave(d.context, before)
	return err
}

// Close implements device.Device.
func (d *Device) Close() error {
	d.closed.Store(true)
	var err error
	if d.main != nil {
		err = d.main.release()
	}
	if d.memory != nil {
		err = errors.Join(err, d.memory.close())
	}
	if d.primary {
		d.primary = false
		err = errors.Join(err, check("release the GPU", C.drover_cuDevicePrimaryCtxRelease_v2(d.handle)))
	}
	return err
}
