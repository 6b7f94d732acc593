package device

import "fmt"

// DType is the type of a buffer's elements. Kernels and stored formats use its
// values, so they never change.
type DType uint8

// The element types.
const (
	Float32 DType = iota
	BFloat16
	Float16
	Float64
	Int32
	Int64
	Byte
)

var dtypes = [...]struct {
	name  string
	bytes int
}{
	Float32:  {"fp32", 4},
	BFloat16: {"bf16", 2},
	Float16:  {"fp16", 2},
	Float64:  {"fp64", 8},
	Int32:    {"int32", 4},
	Int64:    {"int64", 8},
	Byte:     {"byte", 1},
}

// Valid reports whether t is one of the element types.
func (t DType) Valid() bool { return int(t) < len(dtypes) }

// Size returns the bytes that one element takes.
func (t DType) Size() int { return dtypes[t].bytes }

// Half reports whether t is BFloat16 or Float16.
func (t DType) Half() bool { return t == BFloat16 || t == Float16 }

func (t DType) String() string {
	if !t.Valid() {
		return fmt.Sprintf("DType(%d)", uint8(t))
	}
	return dtypes[t].name
}
