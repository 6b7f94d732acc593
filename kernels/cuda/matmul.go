package cuda

// #include "args.h"
import "C"

import (
	"errors"
	"fmt"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/internal/cublas"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/internal/check"
)

// MatMul implements kernels.Model. fp32 is multiplied as fp32, never as TF32.
func (s *Set) MatMul(a kernels.MatMul) {
	if !s.admit(check.MatMul(a), a.Out) {
		return
	}
	if err := s.dev.Do(func() error { return s.multiply(&a) }); err != nil {
		s.stream.Fail(fmt.Errorf("multiply %d × %d by %d × %d in %v: %w", a.M, a.K, a.K, a.N, a.Out.Type(), err))
	}
}

func (s *Set) multiply(a *kernels.MatMul) error {
	if s.blas == nil {
		if err := s.openBLAS(); err != nil {
			return err
		}
	}
	p := cublas.Product{Out: a.Out, A: a.A, B: a.B, M: a.M, N: a.N, K: a.K, TransA: a.TransA, TransB: a.TransB, Bias: a.Bias, Add: a.Add}
	u := rowsUnit("layers.cu", a.N, a.Out, a.Bias, a.GELU)
	// cuBLASLt's GELU needs aligned rows, and its tanh is only as good as a half.
	if a.GELU.Len() > 0 && a.Out.Type().Half() && u.lanes > 1 && knob("fusegelu", 1) == 1 {
		p.GELU = a.GELU
	}
	// What it has no kernel for is left to a kernel of ours, the GELU before the bias.
	rest := C.epilogue_args{out: a.Out.Ptr(), n: C.i64(a.Out.Len()), width: C.int(a.N)}
	err := s.blas.Multiply(s.stream.Handle(), &p)
	if errors.Is(err, cublas.ErrUnsupported) && p.GELU.Len() > 0 {
		p.GELU = device.Buffer{}
		err = s.blas.Multiply(s.stream.Handle(), &p)
	}
	if errors.Is(err, cublas.ErrUnsupported) && p.Bias.Len() > 0 {
		p.Bias, rest.bias = device.Buffer{}, a.Bias.Ptr()
		err = s.blas.Multiply(s.stream.Handle(), &p)
	}
	if p.GELU.Len() == 0 {
		rest.gelu = optional(a.GELU)
	}
	if err == nil && (rest.bias != nil || rest.gelu != nil) {
		launch(s, u, "epilogue", elementGrid(u, a.Out), &rest)
	}
	return err
}

func loadBLAS() (*cublas.Library, error) {
	major, _, _, err := cuda.DriverVersion()
	if err != nil {
		return nil, err
	}
	return cublas.Load(major)
}

func (s *Set) openBLAS() error {
	lib, err := loadBLAS()
	if err != nil {
		return err
	}
	if s.blasWorkspace, err = s.dev.Alloc(device.Byte, cublas.WorkspaceBytes); err != nil {
		return err
	}
	s.blas, err = lib.NewHandle(s.blasWorkspace)
	return err
}
