// Package random draws numbers that depend on a seed and a place, and on nothing else.
//
// A generator with state gives other values when the ranks divide the work in
// another way, or when a job resumes. These functions have no state, so any rank
// can make any part of the initial weights or of the data's order, at any time and
// from any goroutine.
//
// A checkpoint holds only the number of the next sample, so the values are a
// stored format: they are the same in every release. They are not for secrets.
package random

import (
	"math"
	"math/bits"
	"sync"
)

// Normal fills dst with a tensor's elements from first on, drawn from a normal
// distribution with mean 0. It has 65,536 values, out to 4.3 deviations.
func Normal(dst []float32, deviation float32, seed int64, tensor, first int) {
	key := scramble(mix(uint64(seed)) + uint64(tensor)*golden)
	normal := quantiles()
	var four uint64
	for i := range dst {
		place := uint64(first + i)
		if place%4 == 0 || i == 0 {
			four = scramble(key + place/4*golden)
		}
		dst[i] = deviation * normal[uint16(four>>(place%4*16))]
	}
}

// quantiles cuts the standard normal into equally likely values. A look-up is many
// times quicker than a logarithm and a cosine, which would be most of a large
// model's time to start.
var quantiles = sync.OnceValue(func() *[1 << 16]float32 {
	var q [1 << 16]float32
	for i := range q {
		q[i] = float32(math.Sqrt2 * math.Erfinv(float64(2*i+1)/float64(len(q))-1))
	}
	return &q
})

// Shuffle returns which of n items a sample is, from 0. Samples 0 to n−1 visit each
// item once, and so do the next n, in another order. It needs no table, however
// large n is. It panics if n is not positive or sample is negative.
func Shuffle(seed, sample, n int64) int64 {
	if n <= 0 || sample < 0 {
		panic("random.Shuffle needs at least one item, and a sample that is not negative")
	}
	// A Feistel network over the next power of four, repeated until it lands below n.
	const rounds = 8
	key, i := mix(mix(uint64(seed))+uint64(sample/n)), uint64(sample%n)
	half := (bits.Len64(uint64(n)-1) + 1) / 2
	mask := uint64(1)<<half - 1
	for {
		left, right := i>>half, i&mask
		for round := range uint64(rounds) {
			left, right = right, left^(mix(mix(key+round+1)^right)&mask)
		}
		if i = left<<half | right; i < uint64(n) {
			return int64(i)
		}
	}
}

// golden is SplitMix64's stride, scramble its output function, and mix one step of it.
const golden = 0x9e3779b97f4a7c15

func scramble(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

func mix(x uint64) uint64 { return scramble(x + golden) }
