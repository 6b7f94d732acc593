package cpu

// #include "model.h"
import "C"

import (
	"fmt"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/internal/check"
)

// Convert implements kernels.Arrays.
func (s *Set) Convert(dst, src device.Buffer) {
	if s.ready(dst, check.Convert(dst, src)) {
		s.ran("Convert", C.drover_copy(s.team, C.drover_copy_args{dst: buf(dst), src: buf(src), n: C.int64_t(dst.Len())}))
	}
}

// Add implements kernels.Arrays.
func (s *Set) Add(dst, src device.Buffer) {
	if s.ready(dst, check.Add(dst, src)) {
		s.ran("Add", C.drover_copy(s.team, C.drover_copy_args{dst: buf(dst), src: buf(src), n: C.int64_t(dst.Len()), add: 1}))
	}
}

// AddRows implements kernels.Arrays.
func (s *Set) AddRows(a kernels.AddRows) {
	if !s.ready(a.Dst, check.AddRows(a)) || a.Dst.Len() == 0 || !s.ready(a.Dst, checkPairs(a)) {
		return
	}
	s.ran("AddRows", C.drover_add_rows(s.team, C.drover_add_rows_args{
		dst: buf(a.Dst), src: buf(a.Src), pairs: (*C.int32_t)(a.Pairs.Ptr()),
		first: C.int64_t(a.First), n: C.int64_t(a.Dst.Len()), count: C.int64_t(a.Pairs.Len() / 2), width: C.int64_t(a.Width),
	}))
}

// checkPairs refuses what would make the kernel read out of bounds, or race.
func checkPairs(a kernels.AddRows) error {
	pairs, rows := device.Elements[int32](a.Pairs), a.Src.Len()/a.Width
	for i := 0; i < len(pairs); i += 2 {
		if from := int(pairs[i+1]); from < 0 || from >= rows {
			return fmt.Errorf("AddRows: pair %d names row %d of Src, which has %d", i/2, from, rows)
		}
		if i > 0 && pairs[i] < pairs[i-2] {
			return fmt.Errorf("AddRows: Pairs must be sorted by the table's row, but pair %d has row %d after row %d", i/2, pairs[i], pairs[i-2])
		}
	}
	return nil
}

// ran takes the status of one of model.h's kernels.
func (s *Set) ran(kernel string, status C.int) {
	if status != 0 {
		s.fail(fmt.Errorf("%s: out of memory for scratch space; use a smaller micro-batch or fewer threads", kernel))
	}
}
