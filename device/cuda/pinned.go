package cuda

// #include "driver.h"
import "C"

import (
	"errors"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/drover-ml/drover/device/internal/pool"
)

// leastMapped is the size from which pinned memory is mapped here, in huge pages. The driver's
// small ones take several times as long to pin and to give back, and a restart waits for both.
const leastMapped = 256 << 20

func newPinnedPool(d *Device) *pool.Pool {
	mapped := map[unsafe.Pointer]bool{} // under the pool's lock
	return pool.New(pool.Config{
		Name:        "pinned memory",
		ChunkBytes:  8 << 20, // pinning takes time for every page
		GrowsZeroed: true,
		Grow: func(bytes int) (p unsafe.Pointer, err error) {
			if bytes >= leastMapped && d.reachesRegistered {
				if p, err = d.mapPinned(bytes); err == nil {
					mapped[p] = true
					return p, nil
				}
				slog.Warn("pinning host memory in small pages, which is slower", "bytes", bytes, "cause", err)
			}
			if err = check("ask the driver", C.drover_cuMemHostAlloc(d.context, &p, C.size_t(bytes), C.CU_MEMHOSTALLOC_PORTABLE)); err == nil {
				clear(unsafe.Slice((*byte)(p), bytes))
			}
			return p, err
		},
		Release: func(p unsafe.Pointer, bytes int) error {
			if mapped[p] {
				delete(mapped, p)
				return errors.Join(d.unregister(p), unix.MunmapPtr(p, uintptr(bytes)))
			}
			return check("free pinned memory", C.drover_cuMemFreeHost(d.context, p))
		},
		Fill: func(p unsafe.Pointer, value byte, bytes int) error {
			b := unsafe.Slice((*byte)(p), bytes)
			clear(b)
			for i := 0; value != 0 && i < len(b); i++ {
				b[i] = value
			}
			return nil
		},
		Read: func(dst []byte, p unsafe.Pointer) error {
			copy(dst, unsafe.Slice((*byte)(p), len(dst)))
			return nil
		},
	})
}

func (d *Device) mapPinned(bytes int) (unsafe.Pointer, error) {
	p, err := unix.MmapPtr(-1, 0, nil, uintptr(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	memory := unsafe.Slice((*byte)(p), bytes)
	_ = unix.Madvise(memory, unix.MADV_HUGEPAGE) // A kernel without them refuses, which changes only speed.
	// A fork, as for a data loader, would copy pinned pages.
	if err = os.NewSyscallError("madvise", unix.Madvise(memory, unix.MADV_DONTFORK)); err == nil {
		touch(memory)
		_, err = d.Register(memory)
	}
	if err != nil {
		return nil, errors.Join(err, unix.MunmapPtr(p, uintptr(bytes)))
	}
	return p, nil
}

// touch has the kernel clear the pages on every core, where the driver would use one.
func touch(memory []byte) {
	var threads sync.WaitGroup
	page := os.Getpagesize()
	for part := range slices.Chunk(memory, len(memory)/runtime.GOMAXPROCS(0)+1) {
		threads.Go(func() {
			for at := 0; at < len(part); at += page {
				part[at] = 0
			}
		})
	}
	threads.Wait()
}
