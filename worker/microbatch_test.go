package worker

import (
	"testing"

	"github.com/drover-ml/drover/device"
)

func TestChooseTakesTheFewestEvenRoundsThatFit(t *testing.T) {
	const gib = 1 << 30
	for _, c := range []struct {
		name                                     string
		share, model, accumulator, free, sharers int
		want                                     int
	}{
		{"all at once", 32, 10, 5, 100, 1, 32},
		{"two even rounds, not 70 and 10", 80, 10, 5, 100, 1, 40},
		{"the same with a little less free", 80, 10, 5, 92, 1, 40},
		{"another program holds half", 80, 10, 5, 50, 1, 27},
		{"four ranks share the GPU", 32, 10, 5, 100, 4, 6},
		{"only without an accumulator", 2, 80, 40, 100, 1, 2},
		{"one sample, beyond the usual margin", 8, 88, 5, 100, 1, 1},
		{"not even one", 8, 96, 5, 100, 1, 0},
	} {
		f := fit{share: c.share, sharers: c.sharers, onGPU: true, memory: device.Memory{Total: 100 * gib, Available: c.free * gib}}
		f.need = func(microBatch int) int {
			if microBatch < c.share {
				return (c.model + c.accumulator + microBatch) * gib
			}
			return (c.model + microBatch) * gib
		}
		if got := f.choose(); got != c.want {
			t.Errorf("%s: chose %d, want %d", c.name, got, c.want)
		}
	}
}
