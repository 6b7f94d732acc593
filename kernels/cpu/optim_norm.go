package cpu

// #include "optim.h"
import "C"

import (
	"errors"
	"math"
	"slices"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/internal/check"
)

type norm struct {
	arena
	set  *Set
	work *C.drover_work
}

// NewNorm implements kernels.Optimizer.
func (s *Set) NewNorm(grads []device.Buffer) (kernels.Norm, error) {
	if err := errors.Join(check.Norm(grads), check.OptimizerSpace(device.Host, kernels.UpdateSpec{}, grads...)); err != nil {
		return nil, err
	}
	n := &norm{arena: arena{operands: slices.Clone(grads)}, set: s}
	segments := allocate[C.drover_segment](&n.arena, len(grads))
	for i, g := range grads {
		segments[i] = C.drover_segment{grad: buf(g), len: C.int64_t(g.Len())}
	}
	n.work = &allocate[C.drover_work](&n.arena, 1)[0]
	*n.work = n.chunked(segments)
	return n, nil
}

func (n *norm) SumSquares(out device.Buffer) {
	if n.set.ready(out, n.unless(check.SumSquares(out))) {
		device.Elements[float64](out)[0] = float64(C.drover_sum_squares(n.set.team, n.work))
	}
}

func (n *norm) Clip(sumSquares, lossScale device.Buffer, scale, limit float64) {
	if n.set.ready(sumSquares, n.unless(check.Clip(sumSquares, lossScale, scale, limit))) && n.set.ready(lossScale, nil) {
		length := math.Sqrt(device.Elements[float64](sumSquares)[0]) * scale / float64(device.Elements[float32](lossScale)[0])
		C.drover_clip_by_norm(n.set.team, n.work, C.double(length), C.double(limit))
	}
}
