package kerneltest

import (
	"bytes"
	"context"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/drover-ml/drover/device"
)

// optimMemory holds all the buffers of a test in one allocation, with a mirror on
// the host. The bytes between them are NaNs, so a kernel that reads past the end
// of one spoils its result, and one that writes there is seen.
type optimMemory struct {
	dev    device.Device
	size   int
	onDev  device.Buffer
	mirror []byte
}

// optimView is a buffer in an optimMemory.
type optimView struct {
	dtype       device.DType
	offset, len int
}

// reserve sets aside n elements, skew elements past a boundary of 16 bytes.
func (m *optimMemory) reserve(t device.DType, n, skew int) optimView {
	v := optimView{t, (m.size+4+15)&^15 + skew*t.Size(), n}
	m.size = v.offset + n*t.Size()
	return v
}

// allocate ends the reserving.
func (m *optimMemory) allocate(t *testing.T) {
	t.Helper()
	var err error
	if m.onDev, err = m.dev.Alloc(device.Byte, m.size+64); err != nil {
		t.Fatal(err)
	}
	m.mirror = bytes.Repeat([]byte{0xff}, m.onDev.Len())
}

func (m *optimMemory) free(t *testing.T) {
	t.Helper()
	if err := m.dev.Free(m.onDev, m.dev.Stream()); err != nil {
		t.Error(err)
	}
}

func (m *optimMemory) buffer(v optimView) device.Buffer { return v.in(m.onDev) }

func (m *optimMemory) host(v optimView) device.Buffer { return v.in(device.Of(m.mirror)) }

func (v optimView) in(memory device.Buffer) device.Buffer {
	return memory.Slice(v.offset, v.offset+v.len*v.dtype.Size()).As(v.dtype)
}

// floats decodes a view of a copy of the memory, reusing dst.
func (v optimView) floats(dst []float32, memory []byte) []float32 {
	dst = slices.Grow(dst[:0], v.len)[:v.len]
	device.Decode(dst, v.in(device.Of(memory)))
	return dst
}

// optimStructs returns a view of bytes as the structs that they hold.
func optimStructs[T any](v optimView, memory []byte) []T {
	var one T
	return unsafe.Slice((*T)(unsafe.Pointer(&memory[v.offset])), v.len/int(unsafe.Sizeof(one)))
}

func (m *optimMemory) upload(t *testing.T) {
	t.Helper()
	optimCopy(t, m.dev, m.onDev, device.Of(m.mirror))
}

// download returns a fresh copy of what the device holds.
func (m *optimMemory) download(t *testing.T) []byte {
	t.Helper()
	memory := make([]byte, len(m.mirror))
	optimCopy(t, m.dev, device.Of(memory), m.onDev)
	return memory
}

// adopt makes memory the mirror, and fails if the two differ outside the views.
func (m *optimMemory) adopt(t *testing.T, memory []byte, written []optimView) {
	t.Helper()
	for _, v := range written {
		copy(m.mirror[v.offset:], memory[v.offset:v.offset+v.len*v.dtype.Size()])
	}
	if bytes.Equal(m.mirror, memory) {
		return
	}
	for i := range memory {
		if memory[i] != m.mirror[i] {
			t.Fatalf("byte %d of %d went from %#x to %#x, and is in nothing that may change", i, len(memory), m.mirror[i], memory[i])
		}
	}
}

// optimCopy copies after the work now queued, and waits.
func optimCopy(t *testing.T, dev device.Device, dst, src device.Buffer) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	dev.Stream().Copy(dst, src)
	if err := dev.Stream().Sync(ctx); err != nil {
		t.Fatal(err)
	}
}

// optimNoise is a xorshift generator, since the largest cases need 10⁸ numbers.
type optimNoise struct {
	state   uint64
	scratch []float32
}

// fill sets a host buffer to values in (−scale, scale), most of them small.
func (r *optimNoise) fill(dst device.Buffer, scale float32) {
	r.scratch = slices.Grow(r.scratch[:0], dst.Len())[:dst.Len()]
	x := r.state | 1<<62
	for i := range r.scratch {
		x ^= x << 13
		x ^= x >> 7
		x ^= x << 17
		r.scratch[i] = scale * float32(int32(x)) * float32(uint32(x>>32)) * 0x1p-63
	}
	r.state = x
	device.Encode(dst, r.scratch)
}
