package cuda

// #include "args.h"
import "C"

import (
	"errors"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/internal/check"
)

var normUnit = unit{file: "norm.cu"}

type norm struct {
	tables
	sum, clip kernel
	blocks    int
	args      C.norm_args
}

// NewNorm implements kernels.Optimizer.
func (s *Set) NewNorm(grads []device.Buffer) (kernels.Norm, error) {
	if err := errors.Join(check.Norm(grads), check.OptimizerSpace(device.GPU, kernels.UpdateSpec{}, grads...)); err != nil {
		return nil, err
	}
	var runs []C.norm_run
	for _, g := range grads {
		for lo := 0; lo < g.Len(); lo += C.NORM_RUN {
			run := g.Slice(lo, min(lo+C.NORM_RUN, g.Len()))
			runs = append(runs, C.norm_run{at: run.Ptr(), n: C.int(run.Len()), dtype: C.int(run.Type())})
		}
	}
	n := &norm{tables: tables{set: s}}
	n.sum, n.clip = n.kernel(normUnit, "sum_squares", C.NORM_THREADS, 0), n.kernel(normUnit, "clip", C.NORM_THREADS, 0)
	n.blocks = max(1, min(len(runs), n.sum.resident))
	n.args = C.norm_args{
		runs: upload(&n.tables, runs), count: C.i64(len(runs)),
		partials: reserve[float64](&n.tables, n.blocks), arrived: reserve[uint32](&n.tables, 1),
	}
	if err := n.ready(); err != nil {
		return nil, err
	}
	return n, nil
}

func (n *norm) SumSquares(out device.Buffer) {
	if n.set.admit(check.SumSquares(out), out) {
		n.args.sum_squares = out.Ptr()
		cuda.Launch(n.set.stream, n.sum.Kernel, cuda.Grid{X: n.blocks, Threads: C.NORM_THREADS}, &n.args)
	}
}

func (n *norm) Clip(sumSquares, lossScale device.Buffer, scale, limit float64) {
	if n.set.admit(check.Clip(sumSquares, lossScale, scale, limit), sumSquares) && n.set.admit(nil, lossScale) {
		n.args.sum_squares, n.args.loss_scale = sumSquares.Ptr(), lossScale.Ptr()
		n.args.scale, n.args.limit = C.double(scale), C.double(limit)
		cuda.Launch(n.set.stream, n.clip.Kernel, cuda.Grid{X: int(n.args.count), Threads: C.NORM_THREADS}, &n.args)
	}
}
