package cuda

/*
#cgo noescape drover_cuEventElapsedTime
#cgo nocallback drover_cuEventElapsedTime
#include "driver.h"
*/
import "C"

import (
	"context"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/drover-ml/drover/device"
)

type event struct {
	dev    *Device
	handle unsafe.Pointer
	stream atomic.Pointer[Stream] // where it was last recorded
}

// NewEvent implements device.Device.
func (d *Device) NewEvent() (device.Event, error) {
	var handle unsafe.Pointer
	if err := check("make an event", C.drover_cuEventCreate(d.context, &handle, 0)); err != nil {
		return nil, err
	}
	return &event{dev: d, handle: handle}, nil
}

// err is the failure of the event's stream, even one that came after the
// recording: an aborted collective reaches its event as if it had succeeded, and
// only the stream's failure tells.
func (e *event) err() error {
	if s := e.stream.Load(); s != nil {
		return s.Err()
	}
	return nil
}

func (e *event) Reached() (bool, error) {
	switch code := C.drover_cuEventQuery(e.dev.context, e.handle); code {
	case C.CUDA_ERROR_NOT_READY:
		return false, nil
	case 0:
		return true, e.err()
	default:
		return true, check("work on the GPU failed", code)
	}
}

func (e *event) Sync(ctx context.Context) error { return poll(ctx, e.Reached) }

func (e *event) Since(start device.Event) (time.Duration, error) {
	var ms C.float
	err := check("time two events", C.drover_cuEventElapsedTime(e.dev.context, &ms, start.(*event).handle, e.handle))
	return time.Duration(float64(ms) * float64(time.Millisecond)), err
}

func (e *event) Close() error {
	handle := e.handle
	if handle == nil {
		return nil
	}
	e.handle = nil
	return check("destroy an event", C.drover_cuEventDestroy_v2(e.dev.context, handle))
}
