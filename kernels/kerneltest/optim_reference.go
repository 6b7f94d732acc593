package kerneltest

import (
	"math"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// The reference follows the published rules in float64, and shares nothing with
// arith.h. Beside each result it carries the size of the terms that were added
// to make it, because that, and not the result, bounds fp32's rounding.
const (
	optimElementTolerance = 1e-6 // of a few operations in fp32
	optimSumTolerance     = 5e-6 // of a sum of squares, or what is computed from one
)

// optimBegin advances a state, and returns what multiplies the gradients.
func optimBegin(s *kernels.State, p kernels.Policy, sumSquares float64) float64 {
	scale := p.GradScale / float64(s.LossScale)
	s.GradNorm = math.Sqrt(sumSquares) * scale
	s.Rate = optimRate(p, s.Applied+1)
	if math.IsNaN(sumSquares) || math.IsInf(sumSquares, 0) {
		s.Skipped, s.SkippedRun, s.SoundRun = 1, s.SkippedRun+1, 0
		if p.GrowthInterval > 0 {
			s.LossScale /= 2
		}
		return 0
	}
	s.Skipped, s.SkippedRun, s.SoundRun, s.Applied = 0, 0, s.SoundRun+1, s.Applied+1
	if s.SoundRun == p.GrowthInterval {
		s.LossScale, s.SoundRun = 2*s.LossScale, 0
	}
	if p.Clip > 0 {
		scale *= min(1, p.Clip/(s.GradNorm+1e-6))
	}
	return scale
}

func optimRate(p kernels.Policy, step int64) float64 {
	if step <= p.Warmup {
		return float64(step) / float64(p.Warmup)
	}
	done := min(1, float64(step-p.Warmup)/float64(p.DecayEnd-p.Warmup))
	switch p.Decay {
	case kernels.Cosine:
		return p.Final + (1-p.Final)*math.Pow(math.Cos(done*math.Pi/2), 2)
	case kernels.Linear:
		return 1 - (1-p.Final)*done
	default:
		return 1
	}
}

// optimRule is one group's rule at one step.
type optimRule struct {
	kernels.Group
	rule         kernels.Rule
	scale, lr    float64
	first        bool
	bias1, bias2 float64
}

func optimRuleAt(rule kernels.Rule, g kernels.Group, s kernels.State, scale float64) optimRule {
	step := float64(s.Applied - g.Missed)
	return optimRule{g, rule, scale, g.LR * s.Rate, step == 1, 1 - math.Pow(g.Beta1, step), 1 - math.Pow(g.Beta2, step)}
}

// optimElement is an element's new moments, and the direction it moves in.
type optimElement struct{ m, v, u, mSize, uSize float64 }

func (r *optimRule) element(grad, weight, moment1, moment2 float32) optimElement {
	g, w, m, v := float64(grad)*r.scale, float64(weight), float64(moment1), float64(moment2)
	decay := r.WeightDecay * w
	if r.Idle == 1 {
		return optimElement{m: m, v: v}
	}
	if r.rule != kernels.SGD {
		e := optimElement{m: r.Beta1*m + (1-r.Beta1)*g, v: r.Beta2*v + (1-r.Beta2)*g*g}
		divisor := r.bias1 * (math.Sqrt(e.v/r.bias2) + r.Eps)
		e.mSize = r.Beta1*math.Abs(m) + (1-r.Beta1)*math.Abs(g)
		e.u, e.uSize = e.m/divisor+decay, e.mSize/divisor+math.Abs(decay)
		return e
	}
	size := math.Abs(g) + math.Abs(decay) + math.Abs(m)
	if r.DecayAfterMomentum == 0 {
		g += decay
	}
	if r.Momentum != 0 {
		if r.first {
			m = g
		} else {
			m = r.Momentum*m + (1-r.Dampening)*g
		}
		if r.Nesterov == 1 {
			g += r.Momentum * m
		} else {
			g = m
		}
	}
	if r.DecayAfterMomentum == 1 {
		g += decay
	}
	return optimElement{m: m, u: g, mSize: size, uSize: 2 * size}
}

// move returns the new weight, and how far from it one of a type may be.
func (r *optimRule) move(weight float32, e optimElement, ratio float64, t device.DType) (w, tolerance float64) {
	w = float64(weight) - r.lr*ratio*e.u
	return w, optimRounding(t, w) + optimSumTolerance*r.lr*ratio*e.uSize
}

func optimTrust(ww, uu float64) float64 {
	if ww == 0 || uu == 0 {
		return 1
	}
	return math.Sqrt(ww) / math.Sqrt(uu)
}

// optimRounding bounds the error of storing x in a type.
func optimRounding(t device.DType, x float64) float64 {
	switch t {
	case device.BFloat16:
		return math.Abs(x) * (0x1p-8 + 0x1p-23)
	case device.Float16:
		return math.Abs(x)*(0x1p-11+0x1p-23) + 0x1p-25
	default:
		return math.Abs(x) * 0x1p-23
	}
}

// optimNear is false for a NaN. The floor lets a back end flush subnormals.
func optimNear[T float32 | float64](got T, want, tolerance float64) bool {
	return math.Abs(float64(got)-want) <= tolerance+0x1p-126
}
