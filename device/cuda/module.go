package cuda

/*
#cgo noescape drover_launch
#cgo nocallback drover_launch
#include <stdlib.h>
#include "driver.h"

static int drover_launch(void *context, void *function, unsigned x, unsigned y, unsigned z, unsigned threads,
                         unsigned shared, void *stream, char *argument, int cooperative) {
  void *arguments[] = {argument};
  if (cooperative) return drover_cuLaunchCooperativeKernel(context, function, x, y, z, threads, 1, 1, shared, stream, arguments);
  return drover_cuLaunchKernel(context, function, x, y, z, threads, 1, 1, shared, stream, arguments, NULL);
}
*/
import "C"

import (
	"fmt"
	"math"
	"sync"
	"unsafe"

	"github.com/drover-ml/drover/internal/nvrtc"
)

// Source is CUDA C++ for NVRTC, which has no standard headers.
type Source struct {
	Name    string // for messages
	Text    string
	Headers map[string]string // by the name that #include gives
	Options []string          // such as -DWIDTH=64
}

// Module is compiled code on a GPU.
type Module struct {
	dev    *Device
	handle unsafe.Pointer

	mu      sync.Mutex
	allowed map[string]int // the most dynamic shared memory asked for each function, whose limit all its Kernels share
}

// Compile compiles source for this GPU, or finds it in the cache on disk, and loads it.
func (d *Device) Compile(source Source) (*Module, error) {
	drv, err := loadDriver()
	if err != nil {
		return nil, err
	}
	compiler, err := nvrtc.Load(drv.version / 1000)
	if err != nil {
		return nil, err
	}
	code, err := compiler.Cached(nvrtc.Source(source), d.limits.Arch)
	if err != nil {
		return nil, err
	}
	var handle unsafe.Pointer
	if err := check("load "+source.Name, C.drover_cuModuleLoadData(d.context, &handle, unsafe.Pointer(&code[0]))); err != nil {
		return nil, err
	}
	return &Module{dev: d, handle: handle, allowed: map[string]int{}}, nil
}

// Close unloads the module, whose kernels must have finished.
func (m *Module) Close() error {
	return check("unload kernels", C.drover_cuModuleUnload(m.dev.context, m.handle))
}

// Kernel is an extern "C" __global__ function whose one parameter is a struct.
type Kernel struct {
	dev         *Device
	name        string
	handle      unsafe.Pointer
	sharedBytes int
}

// Kernel returns a function of the module, to be launched with sharedBytes of
// dynamic shared memory for each block.
func (m *Module) Kernel(name string, sharedBytes int) (*Kernel, error) {
	cname := C.CString(name)
	defer C.free(unsafe.Pointer(cname))
	var handle unsafe.Pointer
	if err := check("find kernel "+name, C.drover_cuModuleGetFunction(m.dev.context, &handle, m.handle, cname)); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if sharedBytes > m.allowed[name] {
		code := C.drover_cuFuncSetAttribute(m.dev.context, handle, C.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, C.int(sharedBytes))
		if err := check(fmt.Sprintf("give kernel %s %d bytes of shared memory", name, sharedBytes), code); err != nil {
			return nil, err
		}
		m.allowed[name] = sharedBytes
	}
	return &Kernel{m.dev, name, handle, sharedBytes}, nil
}

// Resident returns how many blocks of that many threads the GPU runs at once.
func (k *Kernel) Resident(threads int) (int, error) {
	var each C.int
	code := C.drover_cuOccupancyMaxActiveBlocksPerMultiprocessor(k.dev.context, &each, k.handle, C.int(threads), C.size_t(k.sharedBytes))
	return int(each) * k.dev.limits.Multiprocessors, check("measure kernel "+k.name, code)
}

// Grid is the shape of a launch.
type Grid struct {
	X, Y, Z int // blocks; 0 counts as 1 for Y and Z, and launches nothing for X
	Threads int // in a block
	// Cooperative starts all blocks together, so that they may wait for each other.
	Cooperative bool
}

// Launch queues a kernel. arg has the layout of the kernel's parameter, with
// Buffer.Ptr for its pointers, and is copied before Launch returns.
func Launch[T any](s *Stream, k *Kernel, g Grid, arg *T) { s.launch(k, g, unsafe.Pointer(arg)) }

func (s *Stream) launch(k *Kernel, g Grid, arg unsafe.Pointer) {
	if s.Err() != nil || g.X == 0 {
		return
	}
	if min(g.X, g.Y, g.Z, g.Threads) < 0 || max(g.X, g.Y, g.Z, g.Threads) > math.MaxInt32 {
		s.Fail(fmt.Errorf("launch %s: no GPU takes the grid %+v", k.name, g))
		return
	}
	var cooperative C.int
	if g.Cooperative {
		cooperative = 1
	}
	code := C.drover_launch(s.dev.context, k.handle, C.uint(g.X), C.uint(max(g.Y, 1)), C.uint(max(g.Z, 1)), C.uint(g.Threads),
		C.uint(k.sharedBytes), s.Handle(), (*C.char)(arg), cooperative)
	if code != 0 {
		s.Fail(check(fmt.Sprintf("launch %s on %+v", k.name, g), code))
	}
}

// DriverVersion returns the newest CUDA that the driver runs, and the driver's
// library. It does not start the driver.
func DriverVersion() (major, minor int, path string, err error) {
	drv, err := loadDriver()
	return drv.version / 1000, drv.version % 1000 / 10, drv.path, err
}
