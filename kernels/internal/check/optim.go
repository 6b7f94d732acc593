package check

import (
	"errors"
	"fmt"
	"math"
	"unsafe"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// Norm checks the argument of kernels.Optimizer.NewNorm.
func Norm(grads []device.Buffer) error {
	for i, g := range grads {
		if g.Len() > 0 && !gradientType(g.Type()) {
			return fmt.Errorf("norm: buffer %d is %v; want fp32, bf16 or fp16", i, g)
		}
	}
	return nil
}

// SumSquares checks the argument of kernels.Norm.SumSquares.
func SumSquares(out device.Buffer) error {
	if err := exactly("the sum of squares", out, device.Float64, 1); err != nil {
		return fmt.Errorf("norm: %w", err)
	}
	return nil
}

// Clip checks the arguments of kernels.Norm.Clip.
func Clip(sumSquares, lossScale device.Buffer, scale, limit float64) error {
	err := errors.Join(
		exactly("the sum of squares", sumSquares, device.Float64, 1),
		exactly("the loss scale", lossScale, device.Float32, 1))
	if err == nil && !(scale > 0 && limit > 0) {
		err = fmt.Errorf("the scale is %v and the limit %v; want both above 0", scale, limit)
	}
	if err != nil {
		return fmt.Errorf("clip: %w", err)
	}
	return nil
}

// Groups returns how many groups a spec has.
func Groups(spec kernels.UpdateSpec) int {
	return spec.Groups.Bytes() / int(unsafe.Sizeof(kernels.Group{}))
}

// Update checks the argument of kernels.Optimizer.NewUpdate. It cannot see the
// contents of Groups and State, which may be on a GPU.
func Update(spec kernels.UpdateSpec) error {
	if err := updateFrame(spec); err != nil {
		return fmt.Errorf("update: %w", err)
	}
	taken := make([]bool, spec.SharedNorms.Len()/2)
	for i := range spec.Segments {
		if err := updateSegment(&spec, &spec.Segments[i], taken); err != nil {
			return fmt.Errorf("update: segment %d: %w", i, err)
		}
	}
	return nil
}

// OptimizerSpace checks that the buffers of a spec, and any others, all live
// where a back end can reach them: on a GPU, or off it.
func OptimizerSpace(space device.Space, spec kernels.UpdateSpec, others ...device.Buffer) error {
	reach := func(buffers ...device.Buffer) error {
		for _, b := range buffers {
			if b.Len() > 0 && (b.Space() == device.GPU) != (space == device.GPU) {
				return fmt.Errorf("kernels that work in %v memory were given %v", space, b)
			}
		}
		return nil
	}
	for i := range spec.Segments {
		s := &spec.Segments[i]
		if err := reach(s.Grad, s.Weight, s.Master, s.M, s.V); err != nil {
			return fmt.Errorf("segment %d: %w", i, err)
		}
	}
	return errors.Join(reach(spec.Groups, spec.State, spec.SumSquares, spec.SharedNorms, spec.Ratios), reach(others...))
}

func updateFrame(spec kernels.UpdateSpec) error {
	p := spec.Policy
	groupBytes := int(unsafe.Sizeof(kernels.Group{}))
	switch {
	case spec.Rule < kernels.LAMB || spec.Rule > kernels.SGD:
		return fmt.Errorf("unknown rule %d", spec.Rule)
	case p.Decay < kernels.Constant || p.Decay > kernels.Linear:
		return fmt.Errorf("unknown decay %d", p.Decay)
	case math.IsNaN(p.GradScale) || math.IsInf(p.GradScale, 0) || !(p.Clip >= 0) || math.IsNaN(p.Final):
		return fmt.Errorf("the policy %+v needs a finite scale, and a clip of 0 or more", p)
	case p.Warmup < 0 || p.DecayEnd < 0 || p.GrowthInterval < 0:
		return fmt.Errorf("the policy %+v has a negative count of steps", p)
	case spec.Groups.Len() > 0 && (spec.Groups.Type() != device.Byte || spec.Groups.Len()%groupBytes != 0):
		return fmt.Errorf("the groups are %v; want a multiple of %d bytes", spec.Groups, groupBytes)
	case spec.SharedNorms.Len() > 0 && (spec.SharedNorms.Type() != device.Float64 || spec.SharedNorms.Len()%2 != 0):
		return fmt.Errorf("the shared norms are %v; want pairs of fp64", spec.SharedNorms)
	case uintptr(spec.Groups.Ptr())%8 != 0 || uintptr(spec.State.Ptr())%8 != 0:
		return errors.New("the groups and the state must be aligned to 8 bytes")
	}
	return errors.Join(
		exactly("the state", spec.State, device.Byte, int(unsafe.Sizeof(kernels.State{}))),
		exactlyOrAbsent("the sum of squares", spec.SumSquares, device.Float64, 1),
		exactlyOrAbsent("the list of ratios", spec.Ratios, device.Float32, len(spec.Segments)))
}

func updateSegment(spec *kernels.UpdateSpec, s *kernels.Segment, taken []bool) error {
	n := s.Weight.Len()
	switch {
	case s.Group < 0 || s.Group >= Groups(*spec):
		return fmt.Errorf("it is in group %d of %d", s.Group, Groups(*spec))
	case s.Grad.Len() != n || (n > 0 && (!gradientType(s.Grad.Type()) || !gradientType(s.Weight.Type()))):
		return fmt.Errorf("the gradient is %v and the weight %v; want one length, in fp32, bf16 or fp16", s.Grad, s.Weight)
	case s.Master.Len() > 0 && !s.Weight.Type().Half():
		return errors.New("only a half-precision weight has a master")
	case s.Shared && (spec.Rule != kernels.LAMB || !s.Adapt):
		return errors.New("only a tensor that LAMB adapts is shared")
	case s.Shared && (s.Slot < 0 || s.Slot >= len(taken)):
		return fmt.Errorf("it has slot %d of %d shared norms", s.Slot, len(taken))
	case s.Shared && taken[s.Slot]:
		return fmt.Errorf("another segment has slot %d too", s.Slot)
	}
	if s.Shared {
		taken[s.Slot] = true
	}
	moment := exactly
	if spec.Rule == kernels.SGD {
		moment = exactlyOrAbsent
	}
	return errors.Join(
		exactlyOrAbsent("the master", s.Master, device.Float32, n),
		moment("the first moment", s.M, device.Float32, n),
		moment("the second moment", s.V, device.Float32, n))
}

func gradientType(t device.DType) bool { return t == device.Float32 || t.Half() }

func exactly(what string, b device.Buffer, t device.DType, n int) error {
	if b.Len() != n || (n > 0 && b.Type() != t) {
		return fmt.Errorf("%s is %v; want %d %v", what, b, n, t)
	}
	return nil
}

func exactlyOrAbsent(what string, b device.Buffer, t device.DType, n int) error {
	if b.Len() == 0 {
		return nil
	}
	return exactly(what, b, t, n)
}
