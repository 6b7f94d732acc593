package device

import (
	"fmt"
	"unsafe"
)

// Space says where memory lives.
type Space uint8

// The memory spaces.
const (
	Host   Space = iota // ordinary memory
	Pinned              // host memory that a GPU reaches directly
	GPU                 // a GPU's own memory, which the host cannot read
)

func (s Space) String() string { return [...]string{"host", "pinned", "GPU"}[s] }

// Buffer is a view of typed memory that it does not own. Like a slice it is
// passed by value, and misuse of its bounds or type panics. The zero Buffer is
// empty, and stands for an optional operand that is absent.
type Buffer struct {
	ptr   unsafe.Pointer
	n     int
	dtype DType
	space Space
}

// Element is a Go type that has a DType.
type Element interface {
	float32 | float64 | int32 | int64 | byte
}

// At returns a view of n elements at ptr, which someone else allocated.
func At(ptr unsafe.Pointer, t DType, n int, space Space) Buffer {
	return Buffer{ptr: ptr, n: n, dtype: t, space: space}
}

// Of returns a view of a Go slice.
func Of[T Element](s []T) Buffer {
	return At(unsafe.Pointer(unsafe.SliceData(s)), dtypeOf[T](), len(s), Host)
}

// Elements returns a host or pinned buffer as a Go slice. T is the buffer's
// type, or byte for its raw bytes.
func Elements[T Element](b Buffer) []T {
	if b.n == 0 {
		return nil
	}
	want := dtypeOf[T]()
	if b.space == GPU || (want != b.dtype && want != Byte) {
		panic(fmt.Sprintf("device: cannot read %v as a slice of %v", b, want))
	}
	return unsafe.Slice((*T)(b.ptr), b.Bytes()/want.Size())
}

func dtypeOf[T Element]() DType {
	switch any((*T)(nil)).(type) {
	case *float32:
		return Float32
	case *float64:
		return Float64
	case *int32:
		return Int32
	case *int64:
		return Int64
	default:
		return Byte
	}
}

// Ptr returns the address of the first element.
func (b Buffer) Ptr() unsafe.Pointer { return b.ptr }

// Len returns the number of elements.
func (b Buffer) Len() int { return b.n }

// Bytes returns the size in bytes.
func (b Buffer) Bytes() int { return b.n * b.dtype.Size() }

// Type returns the type of the elements.
func (b Buffer) Type() DType { return b.dtype }

// Space returns where the memory lives.
func (b Buffer) Space() Space { return b.space }

// Slice returns the elements from lo up to hi.
func (b Buffer) Slice(lo, hi int) Buffer {
	if lo < 0 || hi < lo || hi > b.n {
		panic(fmt.Sprintf("device: slice [%d:%d] of %v", lo, hi, b))
	}
	// An empty view keeps the old address: one past the end of a Go slice
	// would point the garbage collector at another object.
	if lo < hi {
		b.ptr = unsafe.Add(b.ptr, lo*b.dtype.Size())
	}
	b.n = hi - lo
	return b
}

// As returns the same bytes as elements of another type.
func (b Buffer) As(t DType) Buffer {
	if b.Bytes()%t.Size() != 0 {
		panic(fmt.Sprintf("device: %v is not a whole number of %v", b, t))
	}
	b.n, b.dtype = b.Bytes()/t.Size(), t
	return b
}

func (b Buffer) String() string { return fmt.Sprintf("%d %v in %v memory", b.n, b.dtype, b.space) }
