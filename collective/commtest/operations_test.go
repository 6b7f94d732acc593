package commtest

import (
	"context"
	"math/big"
	"testing"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// What ranks that share a GPU run is checked here too, where there may be no GPU.
func TestTheShortListHasEveryOperationTypeAndReduction(t *testing.T) {
	for _, world := range []int{3, 5, 8} {
		var all []trial
		for d := range dtypes {
			all = append(all, trials(d, world, true)...)
		}
		for dtype := device.Float32; dtype.Valid(); dtype++ {
			for kind := collective.KindAllReduce; kind <= collective.KindSend; kind++ {
				for reduction := collective.Sum; reduction <= collective.Average && kind != collective.KindBarrier; reduction++ {
					var empty, prime bool
					for _, x := range all {
						if x.kind == kind && x.dtype == dtype {
							empty = empty || x.n == 0
							prime = prime || big.NewInt(int64(x.n)).ProbablyPrime(0) && (x.reduction == reduction || !x.reduces())
						}
					}
					if !empty || !prime {
						t.Errorf("%v of %v (%v) on %d ranks: empty %v, prime %v", kind, dtype, reduction, world, empty, prime)
					}
				}
			}
		}
		Run(t, world, func(ctx context.Context, r *Rank) error {
			b := newBatch(r.Comm)
			for _, x := range all {
				b.add(x)
			}
			return b.run(ctx, oneByOne)
		})
	}
}
