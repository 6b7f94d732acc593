package cuda

// #include "args.h"
import "C"

import (
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/internal/check"
)

var arraysUnit = unit{file: "arrays.cu"}

// Convert implements kernels.Arrays.
func (s *Set) Convert(dst, src device.Buffer) {
	if s.admit(check.Convert(dst, src), dst) {
		s.convert(dst, src, 0)
	}
}

// Add implements kernels.Arrays.
func (s *Set) Add(dst, src device.Buffer) {
	if s.admit(check.Add(dst, src), dst) {
		s.convert(dst, src, 1)
	}
}

func (s *Set) convert(dst, src device.Buffer, add C.int) {
	launch(s, arraysUnit, "convert", cuda.Grid{X: ceilDiv(dst.Len(), C.CHUNK), Threads: C.CHUNK_THREADS}, &C.convert_args{
		dst: dst.Ptr(), src: src.Ptr(), n: C.i64(dst.Len()), dst_type: C.int(dst.Type()), src_type: C.int(src.Type()), add: add,
	})
}

// AddRows implements kernels.Arrays.
func (s *Set) AddRows(a kernels.AddRows) {
	if !s.admit(check.AddRows(a), a.Dst) {
		return
	}
	count := a.Pairs.Len() / 2
	launch(s, arraysUnit, "add_rows", cuda.Grid{X: count, Threads: min(256, 32*ceilDiv(a.Width, 128))}, &C.add_rows_args{
		dst: a.Dst.Ptr(), src: a.Src.Ptr(), pairs: a.Pairs.Ptr(),
		first: C.i64(a.First), n: C.i64(a.Dst.Len()), count: C.i64(count), width: C.i64(a.Width),
		dst_type: C.int(a.Dst.Type()), src_type: C.int(a.Src.Type()),
	})
}
