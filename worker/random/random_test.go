package random

import (
	"math"
	"slices"
	"testing"
)

func TestNormalDoesNotDependOnHowATensorIsCut(t *testing.T) {
	whole := make([]float32, 101)
	Normal(whole, 1, 7, 3, 0)
	for first := range whole {
		part := make([]float32, min(6, len(whole)-first))
		if Normal(part, 1, 7, 3, first); !slices.Equal(part, whole[first:][:len(part)]) {
			t.Fatalf("the elements from %d on are %v, want %v", first, part, whole[first:][:len(part)])
		}
	}
}

func TestNormalHasItsMomentsAndNoTwoTensorsAreAlike(t *testing.T) {
	const n, deviation = 1 << 18, 0.5
	draw := func(seed int64, tensor int) []float32 {
		x := make([]float32, n)
		Normal(x, deviation, seed, tensor, 0)
		return x
	}
	x, otherTensor, otherSeed := draw(0, 0), draw(0, 1), draw(1, 0)
	for name, m := range map[string]struct {
		want, spread float64 // of one term
		term         func(i int) float32
	}{
		"mean":         {0, 0.5, func(i int) float32 { return x[i] }},
		"variance":     {0.25, 0.36, func(i int) float32 { return x[i] * x[i] }},
		"fourth power": {0.1875, 0.62, func(i int) float32 { return x[i] * x[i] * x[i] * x[i] }},
		"neighbours":   {0, 0.25, func(i int) float32 { return x[i] * x[(i+1)%n] }},
		"tensors":      {0, 0.25, func(i int) float32 { return x[i] * otherTensor[i] }},
		"seeds":        {0, 0.25, func(i int) float32 { return x[i] * otherSeed[i] }},
	} {
		var mean float64
		for i := range n {
			mean += float64(m.term(i)) / n
		}
		if math.Abs(mean-m.want) > 4*m.spread/math.Sqrt(n) {
			t.Errorf("%s: %v, want %v", name, mean, m.want)
		}
	}
}

func TestEachPassOfShuffleVisitsEveryItemOnce(t *testing.T) {
	for _, n := range []int64{1, 2, 3, 4, 5, 17, 1000} {
		var passes [][]int64
		for pass := range int64(3) {
			var order []int64
			for i := range n {
				order = append(order, Shuffle(-5, pass*n+i, n))
			}
			for i, item := range slices.Sorted(slices.Values(order)) {
				if item != int64(i) {
					t.Fatalf("pass %d over %d items is %v", pass, n, order)
				}
			}
			if n > 10 && (slices.IsSorted(order) || slices.ContainsFunc(passes, func(p []int64) bool { return slices.Equal(p, order) })) {
				t.Errorf("pass %d over %d items has no order of its own", pass, n)
			}
			passes = append(passes, order)
		}
	}
	if item := Shuffle(0, math.MaxInt64-1, math.MaxInt64); item < 0 {
		t.Errorf("of the most items it chose %d", item)
	}
}
