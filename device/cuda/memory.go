package cuda

// #include "driver.h"
import "C"

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"time"
	"unsafe"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/internal/pool"
)

// choreTimeout bounds the wait for a fill or a guard's copy, which are slow
// only on a GPU that has stopped answering.
const choreTimeout = 2 * time.Minute

// memory is a device's two pools, and the buffers that it has adopted.
type memory struct {
	gpu, pinned *pool.Pool
	adopted     adoptedBuffers
	// chores clears blocks and reads guards. It is a stream of its own so that
	// an allocation does not wait for the work on the others.
	chores *Stream
}

func newMemory(d *Device) (*memory, error) {
	chores, err := d.newStream(0)
	if err != nil {
		return nil, err
	}
	finish := func() error { return finishChores(chores) }
	// compute-sanitizer sees only the driver's allocations, so under it each buffer should have its own.
	chunkBytes := 0
	if os.Getenv("DROVER_SEPARATE_BUFFERS") == "1" {
		chunkBytes = pool.Alignment
	}
	gpu := pool.New(pool.Config{
		Name:       "GPU memory",
		ChunkBytes: chunkBytes,
		Grow: func(bytes int) (p unsafe.Pointer, err error) {
			err = check("ask the driver", C.drover_cuMemAlloc_v2(d.context, &p, C.size_t(bytes)))
			return p, err
		},
		Release: func(p unsafe.Pointer, _ int) error {
			return check("free GPU memory", C.drover_cuMemFree_v2(d.context, p))
		},
		Fill: func(p unsafe.Pointer, value byte, bytes int) error {
			chores.fill(p, value, bytes)
			return finish()
		},
		Read: func(dst []byte, p unsafe.Pointer) error {
			chores.Copy(device.Of(dst), device.At(p, device.Byte, len(dst), device.GPU))
			return finish()
		},
	})
	return &memory{gpu: gpu, pinned: newPinnedPool(d), chores: chores}, nil
}

func finishChores(chores *Stream) error {
	ctx, cancel := context.WithTimeoutCause(context.Background(), choreTimeout, errors.New("the GPU has stopped answering"))
	defer cancel()
	return chores.Sync(ctx)
}

func (m *memory) close() error {
	return errors.Join(m.adopted.close(), m.gpu.Close(), m.pinned.Close(), m.chores.release())
}

func (m *memory) pool(space device.Space) *pool.Pool {
	if space == device.Pinned {
		return m.pinned
	}
	return m.gpu
}

// Alloc implements device.Device.
func (d *Device) Alloc(t device.DType, n int) (device.Buffer, error) {
	return d.alloc(t, n, device.GPU)
}

// AllocPinned implements device.Device. Kernels may read and write the buffer too.
func (d *Device) AllocPinned(t device.DType, n int) (device.Buffer, error) {
	return d.alloc(t, n, device.Pinned)
}

func (d *Device) alloc(t device.DType, n int, space device.Space) (device.Buffer, error) {
	if !t.Valid() || n < 0 || n > math.MaxInt/t.Size() {
		return device.Buffer{}, fmt.Errorf("cannot allocate %d %v", n, t)
	}
	p, err := d.memory.pool(space).Alloc(n * t.Size())
	if err != nil {
		return device.Buffer{}, err
	}
	d.memory.adopted.usage(d.memory.gpu.Stats()) // for the peak
	return device.At(p, t, n, space), nil
}

// Free implements device.Device. It reports a second Free of a buffer, and a
// write past a buffer's end.
func (d *Device) Free(b device.Buffer, users ...device.Stream) error {
	if b.Len() == 0 || d.closed.Load() { // Close freed everything, and destroyed the main stream
		return nil
	}
	var fences []pool.Fence
	for _, s := range users {
		e, err := d.NewEvent()
		if err != nil {
			for _, f := range fences {
				err = errors.Join(err, f.Close())
			}
			return err
		}
		s.Record(e)
		e.(*event).stream.Store(nil) // the stream's failure is no fault of this buffer
		fences = append(fences, e)
	}
	if adopted, err := d.memory.adopted.free(b.Ptr(), fences); adopted {
		return err
	}
	return d.memory.pool(b.Space()).Free(b.Ptr(), fences...)
}

// Memory implements device.Device.
func (d *Device) Memory() (device.Memory, error) {
	var free, total C.size_t
	err := check("read the GPU's memory", C.drover_cuMemGetInfo_v2(d.context, &free, &total))
	stats := d.memory.gpu.Stats()
	adopted, peak := d.memory.adopted.usage(stats)
	return device.Memory{InUse: stats.InUse + adopted, Peak: peak, Available: int(free) + stats.Free, Total: int(total)}, err
}
