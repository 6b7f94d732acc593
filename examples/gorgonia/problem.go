//go:build gorgonia

package main

import (
	"math"

	"github.com/drover-ml/drover/optim"
)

// The problem: each rank has a sample of its own, and the weights are to learn
// the mean of them all, which no rank can find without the others.

const steps = 60

// The odd sizes make tensors straddle ranks.
var tensors = []optim.Tensor{
	{Name: "first", Shape: []int{257, 129}},
	{Name: "bias", Shape: []int{1021}, Group: 1},
	{Name: "second", Shape: []int{64, 1031}},
}

var config = optim.Config{
	Rule: optim.LAMB,
	Groups: []optim.Group{
		{LR: 0.02, Beta1: 0.9, Beta2: 0.99, Eps: 1e-6, WeightDecay: 0.01},
		{LR: 0.02, Beta1: 0.9, Beta2: 0.99, Eps: 1e-6},
	},
	Schedule: optim.Schedule{Decay: optim.Linear, End: steps},
}

func initial(tensor, i int) float32 { return float32(1 + 0.5*math.Sin(float64(i*(tensor+1))/1000)) }

func sample(rank, tensor, i int) float32 {
	return initial(tensor, i) + float32(0.4+0.2*math.Cos(float64((rank+1)*i)))
}

func mean(world, tensor int) []float64 {
	m := make([]float64, tensors[tensor].Len())
	for i := range m {
		for rank := range world {
			m[i] += float64(sample(rank, tensor, i)) / float64(world)
		}
	}
	return m
}

// reference trains one tensor with LAMB in float64, on the host and unsharded.
func reference(world, tensor int) []float64 {
	g, target := config.Groups[tensors[tensor].Group], mean(world, tensor)
	n := len(target)
	w, m, v, u := make([]float64, n), make([]float64, n), make([]float64, n), make([]float64, n)
	for i := range w {
		w[i] = float64(initial(tensor, i))
	}
	for step := 1.0; step <= steps; step++ {
		bias1, bias2 := 1-math.Pow(g.Beta1, step), 1-math.Pow(g.Beta2, step)
		var ww, uu float64
		for i := range w {
			grad := w[i] - target[i]
			m[i] = g.Beta1*m[i] + (1-g.Beta1)*grad
			v[i] = g.Beta2*v[i] + (1-g.Beta2)*grad*grad
			u[i] = m[i]/bias1/(math.Sqrt(v[i]/bias2)+g.Eps) + g.WeightDecay*w[i]
			ww, uu = ww+w[i]*w[i], uu+u[i]*u[i]
		}
		rate := g.LR * (1 - step/steps)
		if g.WeightDecay != 0 {
			rate *= math.Sqrt(ww / uu)
		}
		for i := range w {
			w[i] -= rate * u[i]
		}
	}
	return w
}

// distance returns the largest difference between two elements, or NaN.
func distance(got []float32, want []float64) float64 {
	worst := 0.0
	for i, v := range got {
		worst = max(worst, math.Abs(float64(v)-want[i]))
	}
	return worst
}
