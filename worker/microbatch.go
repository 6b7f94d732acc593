package worker

import (
	"fmt"
	"sort"
	"strings"

	"github.com/drover-ml/drover/device"
)

// part returns the i-th of n nearly equal parts of total, as a start and a length.
func part(total, n, i int) (first, length int) {
	first = total * i / n
	return first, total*(i+1)/n - first
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// fit chooses how many samples a rank holds at once.
type fit struct {
	share   int                      // the most samples that a rank has in a step
	need    func(microBatch int) int // bytes
	memory  device.Memory
	sharers int // the ranks that draw on this memory
	onGPU   bool
}

// room is the memory that a rank can count on now. The rest is for what no
// estimate covers: libraries' workspaces, and the pool's rounding.
func (f fit) room() int { return f.memory.Available / f.sharers / 100 * 95 }

// choose returns the micro-batch that takes the fewest rounds and still fits,
// or 0 if not even one sample does.
//
// The choice decides the order of sums, and so the result's bits. It is therefore
// made from the total memory, which is the same in every run, and what is free
// just now only counts when that is less.
func (f fit) choose() int {
	budget := f.memory.Total / f.sharers / 2 // a host has other work
	if f.onGPU {
		budget = f.memory.Total / f.sharers / 100 * 85
	}
	budget = min(budget, f.room())
	// The whole share is tried apart: it alone needs no accumulator, so it may
	// fit where a little less does not.
	if f.need(f.share) <= budget {
		return f.share
	}
	most := sort.Search(f.share-1, func(i int) bool { return f.need(i+1) > budget })
	switch {
	case most > 0:
		return ceilDiv(f.share, ceilDiv(f.share, most))
	case f.need(1) <= f.room():
		return 1
	case f.need(f.share) <= f.room():
		return f.share
	default:
		return 0
	}
}

// refuse returns the error of a micro-batch that does not fit. model is the
// part of its need that the samples do not change.
func (f fit) refuse(name string, microBatch, model int, remedies []string) error {
	shared := ""
	if f.sharers > 1 {
		shared = fmt.Sprintf(" for each of its %d ranks", f.sharers)
	}
	return fmt.Errorf("the model does not fit in memory: a rank needs %s (%s for weights, gradients and optimizer state, and %s for a micro-batch of %d), and %s has %s free%s, of %s in all. To make it fit: %s",
		size(f.need(microBatch)), size(model), size(f.need(microBatch)-model), microBatch,
		name, size(f.room()), shared, size(f.memory.Total), strings.Join(remedies, "; or "))
}

func size(bytes int) string {
	if bytes < 1<<30 {
		return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20))
	}
	return fmt.Sprintf("%.1f GiB", float64(bytes)/(1<<30))
}
