// Package payload carries tensors between processes in a frame that describes
// itself, so that the receiver need not know what is coming.
//
// A frame travels over a byte stream (Write, Read) or between the ranks of a
// collective.Comm (Codec.Send, Recv and Exchange). Host memory is never copied
// on its way out or in; GPU memory reaches a byte stream through pinned staging.
// A receiver checks every length against its Limits before it allocates.
package payload

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/drover-ml/drover/device"
)

// Layout says what a tensor's first dimension means. Frames store its values,
// so they never change.
type Layout uint8

// The layouts.
const (
	Dense      Layout = iota
	Ragged            // the rows form sequences of different lengths
	SparseRows        // the rows are some of those of a taller table
)

// Tensor is what one frame holds.
type Tensor struct {
	Name   string // at most 65,535 bytes
	Layout Layout
	// Shape is that of Data, row-major, in at most 255 dimensions. With none
	// the tensor is one element.
	Shape []int
	Data  device.Buffer

	// Offsets, for Ragged, has a list for each of 1 to 255 levels of nesting,
	// outermost first. Sequence i of a level is the entries from list[i] up to
	// list[i+1] of the next level, or those rows of Data at the last.
	Offsets [][]int64

	// Rows, for SparseRows, gives each row of Data its place in a table of
	// Height rows. They may be in any order, and rows with one place add up.
	Rows   []int64
	Height int
}

// check returns what makes t unfit for a frame, if its data is of that length.
func (t *Tensor) check(elements int) error {
	if len(t.Name) > math.MaxUint16 || len(t.Shape) > math.MaxUint8 || len(t.Offsets) > math.MaxUint8 {
		return fmt.Errorf("a name of %d bytes, %d dimensions and %d levels; the most are 65535, 255 and 255", len(t.Name), len(t.Shape), len(t.Offsets))
	}
	if n, ok := count(t.Shape); !ok || n != elements {
		return fmt.Errorf("the shape %v does not describe %d elements", t.Shape, elements)
	}
	switch {
	case t.Layout > SparseRows:
		return fmt.Errorf("unknown layout %d", t.Layout)
	case t.Layout != Ragged && len(t.Offsets) > 0:
		return errors.New("it has offsets, but its layout is not Ragged")
	case t.Layout != SparseRows && (len(t.Rows) > 0 || t.Height != 0):
		return errors.New("it has rows or a height, but its layout is not SparseRows")
	case t.Layout == Dense:
		return nil
	case len(t.Shape) == 0:
		return errors.New("a ragged or sparse tensor needs a dimension for its rows")
	case t.Layout == Ragged:
		return t.checkOffsets()
	default:
		return t.checkRows()
	}
}

func (t *Tensor) checkOffsets() error {
	if len(t.Offsets) == 0 {
		return errors.New("a ragged tensor needs a level of offsets")
	}
	entries := t.Shape[0]
	for level, list := range slices.Backward(t.Offsets) {
		if len(list) == 0 || list[0] != 0 || list[len(list)-1] != int64(entries) || !slices.IsSorted(list) {
			return fmt.Errorf("the offsets of level %d must run from 0 to %d and never fall", level, entries)
		}
		entries = len(list) - 1
	}
	return nil
}

func (t *Tensor) checkRows() error {
	if len(t.Rows) != t.Shape[0] || t.Height < 0 {
		return fmt.Errorf("%d row numbers for %d rows, of a table of height %d", len(t.Rows), t.Shape[0], t.Height)
	}
	for _, row := range t.Rows {
		if row < 0 || row >= int64(t.Height) {
			return fmt.Errorf("row %d is outside a table of height %d", row, t.Height)
		}
	}
	return nil
}

// count returns the number of elements in a shape. It refuses a negative
// length, and lengths whose product overflows even if another length is 0: a
// caller may well multiply only some of them.
func count(shape []int) (n int, ok bool) {
	n = 1
	for _, d := range shape {
		if d < 0 || d > math.MaxInt/n {
			return 0, false
		}
		n *= max(d, 1)
	}
	if slices.Contains(shape, 0) {
		n = 0
	}
	return n, true
}
