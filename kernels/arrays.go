package kernels

import "github.com/drover-ml/drover/device"

// Arrays is the arithmetic that both models and optimizers need. Operands are
// fp32, bf16 or fp16, in any mixture and at any alignment.
type Arrays interface {
	// Convert sets dst to src, rounding to nearest even.
	Convert(dst, src device.Buffer)
	// Add adds src to dst.
	Add(dst, src device.Buffer)
	// AddRows adds rows of one matrix to rows of another.
	AddRows(a AddRows)
}

// AddRows adds row Pairs[2i+1] of Src to row Pairs[2i] of a table, for every i.
// The rows that meet in one row are summed in fp32 and rounded once.
type AddRows struct {
	// Dst is the table's elements from First on. It may begin and end inside a
	// row; what falls outside it is dropped.
	Dst   device.Buffer
	First int
	Src   device.Buffer
	// Pairs is int32, sorted by the table's row, which is what lets a GPU do
	// without atomics.
	Pairs device.Buffer
	Width int
}
