package tokens

import "math/bits"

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
	key := mix(mix(uint64(seed)) + uint64(sample)/slots)
	shift := mix(key) % min(stride, starts)
	// The shift may push the last slot off the end; it then covers the beginning.
	return int64((shuffle(uint64(sample)%slots, slots, key)*stride + shift) % starts)
}

// shuffle is a keyed permutation of 0..n-1 that needs no table: a Feistel
// network over the next power of four, repeated until it lands below n.
func shuffle(i, n, key uint64) uint64 {
	const rounds = 8
	half := (bits.Len64(n-1) + 1) / 2
	mask := uint64(1)<<half - 1
	for {
		left, right := i>>half, i&mask
		for round := range uint64(rounds) {
			left, right = right, left^(mix(mix(key+round+1)^right)&mask)
		}
		if i = left<<half | right; i < n {
			return i
		}
	}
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
