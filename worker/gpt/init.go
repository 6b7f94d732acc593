package gpt

import (
	"math"
	"sync"
)

// Init fills dst with the initial values of a tensor's elements from first on.
// Matrices and embeddings are normal with deviation 0.02, which is divided by
// √(2·Layers) for those that write to the residual stream; gains are 1 and
// biases 0. A value depends only on the seed and on its place, so any rank can
// make any piece. Init may be called from several goroutines at once.
func (c Config) Init(seed int64, tensor, first int, dst []float32) {
	deviation := float32(0.02)
	if tensor >= firstLayer {
		switch (tensor - firstLayer) % layerTensors {
		case attentionIn, mlpIn:
		case attentionOut, mlpOut:
			deviation /= float32(math.Sqrt(float64(2 * c.Layers)))
		case attentionNorm, mlpNorm: // and the final norm
			for i := range dst {
				dst[i] = 1
			}
			return
		default:
			clear(dst)
			return
		}
	}
	const golden = 0x9e3779b97f4a7c15 // SplitMix64's stride
	key := mix(mix(uint64(seed)+golden) + uint64(tensor)*golden)
	normal := quantiles()
	var bits uint64
	for i := range dst {
		place := uint64(first + i)
		if place%4 == 0 || i == 0 {
			bits = mix(key + place/4*golden)
		}
		dst[i] = deviation * normal[uint16(bits>>(place%4*16))]
	}
}

// mix is SplitMix64's output function.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// quantiles cuts the standard normal into equally likely values, out to ±4.3.
// A look-up is many times quicker than a logarithm and a cosine, which would be
// most of a large model's time to start.
var quantiles = sync.OnceValue(func() *[1 << 16]float32 {
	var q [1 << 16]float32
	for i := range q {
		q[i] = float32(math.Sqrt2 * math.Erfinv(float64(2*i+1)/float64(len(q))-1))
	}
	return &q
})
