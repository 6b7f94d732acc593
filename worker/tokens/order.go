package tokens

import (
	"math/bits"

	"github.com/drover-ml/drover/worker/random"
)

// The order of training. A window can begin at any of starts = tokens − context
// places. One pass over the data takes every context-th of them from a random
// shift, so that its windows tile the data, and visits these slots in a random
// order. Unlike drawing with replacement, a pass leaves nothing out; unlike
// fixed slots, a token meets a new position and new neighbours in each pass.
//
// Checkpoints hold only a sample's index, so this function is a stored format:
// a job that resumed under a changed one would repeat and skip data.

func windowStart(seed, sample, tokens int64, context int) int64 {
	stride := uint64(context)
	starts := uint64(tokens) - stride
	slots := (starts + stride - 1) / stride
	slot := uint64(random.Shuffle(seed, sample, int64(slots)))
	shift := mix(mix(mix(uint64(seed))+uint64(sample)/slots)) % min(stride, starts)
	// The shift may push the last slot off the end; it then covers the beginning.
	return int64((slot*stride + shift) % starts)
}

// mix is one step of SplitMix64.
func mix(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// spread returns i·whole ÷ parts, for i ≤ parts, without overflow.
func spread(i, parts, whole int64) int64 {
	hi, lo := bits.Mul64(uint64(i), uint64(whole))
	quotient, _ := bits.Div64(hi, lo, uint64(parts))
	return int64(quotient)
}
