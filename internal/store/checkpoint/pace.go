package checkpoint

import (
	"math"
	"slices"
	"time"
)

const (
	// copyShare is the part of training's time that copies in memory may take and count as free.
	copyShare = 0.02
	// linkShare is the part of the time for which second copies may use the link between hosts.
	linkShare = 0.05
	// longestGap keeps one bad measurement from ending the copies.
	longestGap = 1000
	// gpuRecall outlasts a passing slowdown, as after a start, so that copies which fit in a step stay a step apart.
	gpuRecall = 5 * time.Second
)

// cost is what one copy took.
type cost struct {
	step time.Duration // of training, without copies
	lost time.Duration // by training
	busy time.Duration // from the copy's start until it could be sealed
}

// pace chooses how many steps lie between two copies. It decides only when the state is
// read, so no result depends on it.
type pace struct {
	// recall is for how long an answer counts, beyond the last three.
	recall  time.Duration
	now     time.Duration
	answers []answer
}

type answer struct {
	gap int
	at  time.Duration
}

// next takes the least of the recent answers: a first copy pays for its pages, and
// any may be interrupted.
func (p *pace) next(c cost, sinceLast time.Duration) int {
	step := max(c.step.Seconds(), 1e-6)
	gap := math.Ceil(max(c.lost.Seconds()/copyShare, c.busy.Seconds()) / step)
	if p.answers == nil {
		p.answers = []answer{{gap: 1}}
	}
	p.now += sinceLast
	p.answers = append(p.answers, answer{int(min(max(gap, 1), longestGap)), p.now})
	for len(p.answers) > 3 && p.now-p.answers[0].at >= p.recall {
		p.answers = p.answers[1:]
	}
	return slices.MinFunc(p.answers, func(a, b answer) int { return a.gap - b.gap }).gap
}

// rest returns for how long the link is left alone after a second copy.
func rest(took time.Duration) time.Duration { return time.Duration(float64(took) * (1/linkShare - 1)) }
