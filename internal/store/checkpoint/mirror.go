package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/drover-ml/drover/internal/store/bucket"
	"github.com/drover-ml/drover/internal/store/rundir"
)

const (
	// warnEvery spaces the warnings of one kind, since an outage may last all night.
	warnEvery = 10 * time.Minute
	// tick is how often a wait for the bucket tells the watchdog that it is not a hang.
	tick = 100 * time.Millisecond
)

// Mirror keeps a copy of a Store's checkpoints in a bucket, and brings one back to a disk
// that lacks it. Rank 0 does the work, as its disk has every shard. The methods of a nil
// Mirror do nothing.
//
// It has no queue. It compares the disk with the bucket and mends one difference at a time, so
// an outage, a restart and a kill all end the same way.
type Mirror struct {
	Address bucket.Address

	store  *Store
	bucket *bucket.Bucket // nil except on rank 0
	say    func(string)
	pruner *pruner // nil until there is a Saver

	wake    chan struct{}
	stop    context.CancelFunc // nil until the uploads have begun
	stopped sync.WaitGroup

	mu   sync.Mutex
	goal goal
	// reached is the last goal.version that the bucket has met.
	reached  int
	uploaded int // the newest step that is known to be whole there
	// failure is that of the last round. failures counts them, and objects the files that have gone up.
	failure           error
	failures, objects int
	// held is the step being uploaded, and release its deletion, if that fell due meanwhile.
	held    int
	release func()
	ending  bool
	warned  map[string]time.Time
}

// goal is what the bucket should hold: the disk's checkpoints of a lineage, and of the
// steps up to proven the newest keep.
type goal struct {
	lineage      *Lineage
	keep, proven int
	newest       int
	version      int
}

// NewMirror makes no connection. say is for news that is no warning. It is collective.
func (s *Store) NewMirror(ctx context.Context, address bucket.Address, say func(string)) (*Mirror, error) {
	m := &Mirror{Address: address, store: s, say: say, wake: make(chan struct{}, 1), warned: map[string]time.Time{}}
	var failure error
	if s.leads() {
		if m.bucket, failure = bucket.Open(address.String()); failure != nil {
			failure = Refusal{fmt.Errorf("the mirror %s: %w", address, failure)}
		}
	}
	if s.Comm != nil {
		_, failure = s.peers.announce(ctx, nil, failure)
	}
	if failure != nil {
		return nil, failure
	}
	return m, nil
}

func (m *Mirror) works() bool { return m != nil && m.bucket != nil && !m.store.ReadOnly }

// Follow has the checkpoints that a Saver commits uploaded. Call it before the first Save.
func (m *Mirror) Follow(s *Saver) {
	if m.works() {
		s.pruner.mirror, m.pruner = m, &s.pruner
	}
}

// Loaded uploads what earlier groups did not get to, once Load has settled the branch.
func (m *Mirror) Loaded() {
	if m.works() {
		m.aim(goal{lineage: m.store.lineage, newest: m.store.parent})
	}
}

// aim gives the uploads a new goal, and does not wait.
func (m *Mirror) aim(g goal) {
	if m == nil {
		return
	}
	m.mu.Lock()
	old := m.goal
	g.version = old.version + 1
	m.goal = g
	behind := m.held != 0 && m.held < old.newest && old.newest < g.newest && m.failure == nil
	if m.stop == nil {
		var ctx context.Context
		ctx, m.stop = context.WithCancel(context.Background())
		m.stopped.Go(func() { m.run(ctx) })
	}
	m.mu.Unlock()
	if behind {
		m.warn("slow", fmt.Sprintf("the mirror %s is slower than checkpoints are written, so it gets the newest and passes over others", m.bucket))
	}
	m.rouse()
}

func (m *Mirror) rouse() {
	select {
	case m.wake <- struct{}{}:
	default:
	}
}

func (m *Mirror) warn(kind, text string) {
	m.mu.Lock()
	last, before := m.warned[kind]
	due := !before || time.Since(last) > warnEvery
	if due {
		m.warned[kind] = time.Now()
	}
	m.mu.Unlock()
	if due {
		m.store.Warn(text)
	}
}

// postpone reports whether a step is being uploaded, and if so calls remove once that has ended.
func (m *Mirror) postpone(step int, remove func()) bool {
	if m == nil {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.held == step {
		m.release = remove
	}
	return m.held == step
}

// hold keeps a step on the disk in place of the last one held. 0 holds none.
func (m *Mirror) hold(step int) {
	m.mu.Lock()
	release := m.release
	m.held, m.release = step, nil
	m.mu.Unlock()
	if release != nil {
		release()
	}
}

func (m *Mirror) run(ctx context.Context) {
	u := &uploader{Mirror: m, records: map[string]*Lineage{}, known: map[int]*original{}}
	for pause := time.Duration(0); ; {
		m.mu.Lock()
		g, ending := m.goal, m.ending
		m.mu.Unlock()
		met, err := u.round(ctx, g, ending)
		if ctx.Err() != nil {
			return
		}
		m.report(g, met, err)
		var again <-chan time.Time
		switch {
		case err != nil:
			pause = min(max(2*pause, tick), m.bucket.Timeout/8)
			again = time.After(pause)
		case !met:
			pause = 0
			continue
		}
		select {
		case <-m.wake:
		case <-again:
		case <-ctx.Done():
			return
		}
	}
}

// report takes in the outcome of a round.
func (m *Mirror) report(g goal, met bool, err error) {
	m.mu.Lock()
	_, warned := m.warned["failed"]
	if m.failure = err; err != nil {
		m.failures++
	} else if met {
		m.reached = g.version
		delete(m.warned, "failed")
	}
	m.mu.Unlock()
	if err != nil {
		m.warn("failed", fmt.Sprintf("the mirror %s is behind: %v. The upload is tried again in the background", m.bucket, err))
	} else if met && warned {
		m.say(fmt.Sprintf("the mirror %s has caught up", m.bucket))
	}
}

// Wait returns once the bucket has all that has been committed. It fails if nothing moves
// for the bucket's Timeout, or if uploads keep failing for that long.
func (m *Mirror) Wait(ctx context.Context) error {
	if !m.works() {
		return nil
	}
	if m.pruner != nil {
		m.pruner.busy.Wait() // It may be about to move the goal.
	}
	m.mu.Lock()
	m.ending = true
	failures, objects := m.failures, m.objects
	m.mu.Unlock()
	m.rouse()
	began, moved, told := time.Now(), m.bucket.Moved(), false
	lastMove, lastObject := began, began
	for ; ; m.store.Progress() {
		m.mu.Lock()
		g, reached, uploaded, failure := m.goal, m.reached, m.uploaded, m.failure
		failedAgain := failure != nil && m.failures > failures
		if m.objects > objects {
			lastObject = time.Now()
		}
		failures, objects = m.failures, m.objects
		m.mu.Unlock()
		if now := m.bucket.Moved(); now > moved {
			moved, lastMove = now, time.Now()
		}
		switch {
		case reached == g.version, g.newest == 0:
			return nil
		case failedAgain && (hopeless(failure) || time.Since(lastObject) > m.bucket.Timeout):
			return m.giveUp(g, uploaded, failure)
		case time.Since(lastMove) > m.bucket.Timeout:
			return m.giveUp(g, uploaded, errors.Join(failure, fmt.Errorf("nothing has moved for %v", m.bucket.Timeout)))
		case !told && time.Since(began) > 2*time.Second:
			told = true
			m.say(fmt.Sprintf("waiting for the checkpoint of step %d to reach %s", g.newest, m.bucket))
		}
		select {
		case <-time.After(tick / 10):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func hopeless(err error) bool {
	return errors.Is(err, bucket.ErrRefused) || errors.Is(err, errSuperseded) || errors.Is(err, rundir.ErrRevoked) || errors.Is(err, ErrDamaged)
}

func (m *Mirror) giveUp(g goal, uploaded int, cause error) error {
	what := fmt.Sprintf("the checkpoint of step %d", g.newest)
	if uploaded == g.newest {
		what = "an earlier checkpoint that is to be kept"
	}
	// The cause is not wrapped: damage would have the job restart.
	return DiskError{fmt.Errorf("%s is in %s but has not reached the mirror %s: %s. The same command again uploads it, and %s sets how long to wait",
		what, m.store.folder, m.bucket, cause.Error(), bucket.TimeoutVariable)}
}

// Close ends the uploads at once. The Saver must have been closed.
func (m *Mirror) Close() {
	if !m.works() {
		return
	}
	if m.stop != nil {
		m.stop()
		m.stopped.Wait()
	}
	m.bucket.Close()
}
