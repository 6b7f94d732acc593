package device

import (
	"context"
	"fmt"
	"math"
	"unsafe"

	"github.com/x448/float16"
)

// Encode stores values in a host or pinned buffer of as many fp32, bf16 or fp16
// elements, rounding to nearest even.
func Encode(dst Buffer, values []float32) {
	if dst.dtype == Float32 && dst.n == len(values) {
		copy(Elements[float32](dst), values)
		return
	}
	bits := halves(dst, len(values))
	for i, x := range values {
		if dst.dtype == BFloat16 {
			bits[i] = bfloat16Bits(x)
		} else {
			bits[i] = float16.Fromfloat32(x).Bits()
		}
	}
}

// Decode is the reverse of Encode.
func Decode(values []float32, src Buffer) {
	if src.dtype == Float32 && src.n == len(values) {
		copy(values, Elements[float32](src))
		return
	}
	for i, h := range halves(src, len(values)) {
		if src.dtype == BFloat16 {
			values[i] = math.Float32frombits(uint32(h) << 16)
		} else {
			values[i] = float16.Frombits(h).Float32()
		}
	}
}

// Upload encodes values into a buffer in any space, after the work queued on s,
// and waits for it. It is for set-up and tests: a step should not wait.
func Upload(ctx context.Context, s Stream, dst Buffer, values []float32) error {
	staged := hostTwin(dst)
	Encode(staged, values)
	return copyNow(ctx, s, dst, staged)
}

// Download is the reverse of Upload.
func Download(ctx context.Context, s Stream, src Buffer) ([]float32, error) {
	staged := hostTwin(src)
	if err := copyNow(ctx, s, staged, src); err != nil {
		return nil, err
	}
	values := make([]float32, src.n)
	Decode(values, staged)
	return values, nil
}

// copyNow waits before it copies, since ctx could not end a copy of Go memory
// that is queued behind other work.
func copyNow(ctx context.Context, s Stream, dst, src Buffer) error {
	if err := s.Sync(ctx); err != nil {
		return err
	}
	s.Copy(dst, src)
	return s.Sync(ctx)
}

// hostTwin returns Go memory of b's type and length.
func hostTwin(b Buffer) Buffer {
	words := make([]int64, (b.Bytes()+7)/8)
	return At(unsafe.Pointer(unsafe.SliceData(words)), b.dtype, b.n, Host)
}

func halves(b Buffer, n int) []uint16 {
	if !b.dtype.Half() || b.n != n || b.space == GPU {
		panic(fmt.Sprintf("device: cannot convert between %d floats and %v", n, b))
	}
	return unsafe.Slice((*uint16)(b.ptr), n)
}

func bfloat16Bits(x float32) uint16 {
	bits := math.Float32bits(x)
	if math.IsNaN(float64(x)) {
		return uint16(bits>>16) | 0x40 // rounding could carry a NaN into infinity
	}
	return uint16((bits + 0x7fff + (bits>>16)&1) >> 16)
}
