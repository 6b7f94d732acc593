// Package cpu is the host's own memory and cores as a device.Device.
//
// Its memory is outside the Go heap, so C kernels may keep pointers into it.
package cpu

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync/atomic"
	"time"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/internal/pool"
)

// closeTimeout bounds Close's wait for work that has already begun.
const closeTimeout = 5 * time.Second

// Device is the CPU.
type Device struct {
	main   *stream
	pool   *pool.Pool
	closed atomic.Bool
	busy   atomic.Int32 // queued streams that have work
}

// Open returns the CPU. Its main stream runs work in the caller, at once;
// those from NewStream run it on a goroutine of their own.
func Open() *Device {
	d := &Device{pool: newPool()}
	d.main = &stream{device: d}
	return d
}

// Name implements device.Device.
func (d *Device) Name() string { return "CPU" }

// Space implements device.Device.
func (d *Device) Space() device.Space { return device.Host }

// Alloc implements device.Device.
func (d *Device) Alloc(t device.DType, n int) (device.Buffer, error) {
	if !t.Valid() || n < 0 || n > math.MaxInt/t.Size() {
		return device.Buffer{}, fmt.Errorf("cannot allocate %d %v", n, t)
	}
	p, err := d.pool.Alloc(n * t.Size())
	if err != nil {
		return device.Buffer{}, err
	}
	return device.At(p, t, n, device.Host), nil
}

// AllocPinned implements device.Device. On a CPU all memory is alike.
func (d *Device) AllocPinned(t device.DType, n int) (device.Buffer, error) { return d.Alloc(t, n) }

// Free implements device.Device. It reports a second Free of a buffer, and a
// write past a buffer's end.
func (d *Device) Free(b device.Buffer, users ...device.Stream) error {
	if b.Len() == 0 {
		return nil
	}
	fences := make([]pool.Fence, len(users))
	for i, s := range users {
		e := &event{}
		s.Record(e)
		fences[i] = e
	}
	return d.pool.Free(b.Ptr(), fences...)
}

// Memory implements device.Device. Total and Available honour the limits of
// the process's control groups, and leave swap out.
func (d *Device) Memory() (device.Memory, error) {
	host, err := readHostMemory(os.DirFS("/"))
	stats := d.pool.Stats()
	return device.Memory{
		InUse: stats.InUse,
		Peak:  stats.Peak,
		// The kernel does not count a page until it is touched, hence the second bound.
		Available: max(0, min(host.available+stats.Free, host.total-stats.InUse)),
		Total:     host.total,
	}, err
}

// Stream implements device.Device. The stream is a device.HostStream.
func (d *Device) Stream() device.Stream { return d.main }

// NewStream implements device.Device. The stream is a device.HostStream.
func (d *Device) NewStream() (device.Stream, error) { return newQueue(d), nil }

// NewEvent implements device.Device.
func (d *Device) NewEvent() (device.Event, error) { return &event{}, nil }

// Close implements device.Device. Queued work that has not begun is dropped.
func (d *Device) Close() error {
	d.closed.Store(true)
	for deadline := time.Now().Add(closeTimeout); d.busy.Load() > 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			return errors.New("a CPU stream is still running work, so the device's memory stays mapped")
		}
	}
	return d.pool.Close()
}
