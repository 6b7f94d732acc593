package host

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// checkInterval is how often a call that waits for its turn looks whether the
// stream of the one before it has failed.
const checkInterval = 100 * time.Millisecond

// Transport is one rank's connections to its group. Give it to collective.New.
type Transport struct {
	cfg  Config
	name int // this rank in the outermost group

	life     context.Context // ends with the group's first failure
	end      context.CancelCauseFunc
	leaving  sync.Once
	closing  sync.Once
	links    []*link // only those that exist
	watchers sync.WaitGroup

	mu    sync.Mutex
	queue []*call // in the order they were made; only the first may run
	spare []*call

	running sync.Mutex // guards all below, and the pipes' memory
	engine  engine
	hosts   topology
	partial []byte  // sums over this host, on their way to another
	release [1]byte // what a star's hub sends to end a barrier
}

// call is one Enqueue. Calls are reused, so that a steady one allocates nothing.
type call struct {
	ctx    context.Context
	stream device.Stream // nil if it runs in the caller
	ops    []collective.Op
	run    func() error
	turn   chan struct{} // hints that the call may have become the first
	tick   *time.Ticker
}

func newTransport(cfg Config, cards []card, links []*link) *Transport {
	t := &Transport{cfg: cfg, name: cards[cfg.Rank].Rank, hosts: newTopology(cfg.Rank, cards)}
	t.life, t.end = context.WithCancelCause(context.Background())
	t.engine = engine{rank: cfg.Rank, name: t.name, links: links, life: t.life, crowded: crowded(cfg.Rank, cards)}
	t.hosts.layered = t.hosts.layered && !cfg.Star
	t.links = slices.DeleteFunc(slices.Clone(links), func(l *link) bool { return l == nil })
	for _, l := range t.links {
		t.watchers.Go(func() { l.watch(t.Abort) })
	}
	return t
}

// Name implements collective.Transport.
func (t *Transport) Name() string { return "host" }

// Rank implements collective.Transport.
func (t *Transport) Rank() int { return t.cfg.Rank }

// World implements collective.Transport.
func (t *Transport) World() int { return t.cfg.World }

// Space implements collective.Transport.
func (t *Transport) Space() device.Space { return device.Host }

// Enqueue implements collective.Transport.
func (t *Transport) Enqueue(ctx context.Context, s device.Stream, ops []collective.Op) error {
	if t.cfg.Star {
		if err := t.checkStar(ops); err != nil {
			return err
		}
	}
	if s == nil {
		return t.admit(ctx, nil, ops).run()
	}
	stream, ok := s.(device.HostStream)
	if !ok {
		return fmt.Errorf("rank %d: %w call: host collectives need a CPU's stream, not %T", t.name, collective.ErrInvalid, s)
	}
	if ctx.Err() != nil {
		t.Abort(context.Cause(ctx))
	}
	failure := t.Err()
	stream.Run(t.admit(ctx, s, ops).run) // also after a failure, which the stream must get
	if err := s.Err(); err != nil {      // then it drops the call, and the other ranks would wait for ever
		t.Abort(err)
		return t.Err()
	}
	return failure
}

func (t *Transport) admit(ctx context.Context, s device.Stream, ops []collective.Op) *call {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.spare) == 0 {
		c := &call{turn: make(chan struct{}, 1)}
		c.run = func() error { return t.run(c) }
		t.spare = append(t.spare, c)
	}
	c := t.spare[len(t.spare)-1]
	t.spare = t.spare[:len(t.spare)-1]
	c.ctx, c.stream, c.ops = ctx, s, append(c.ops[:0], ops...)
	t.queue = append(t.queue, c)
	return c
}

func (t *Transport) run(c *call) error {
	defer t.retire(c)
	err := t.awaitTurn(c)
	t.running.Lock()
	defer t.running.Unlock()
	if err == nil {
		err = t.execute(c)
	}
	if err != nil {
		t.Abort(err)
		return t.Err()
	}
	return nil
}

// awaitTurn keeps calls on different streams in the order they were made.
func (t *Transport) awaitTurn(c *call) error {
	for waited := false; ; waited = true {
		t.mu.Lock()
		first, stream := t.queue[0], t.queue[0].stream
		t.mu.Unlock()
		if first == c {
			return nil
		}
		if stream != nil && stream.Err() != nil { // a failed stream never runs its call
			return stream.Err()
		}
		if !waited {
			if c.tick == nil {
				c.tick = time.NewTicker(checkInterval)
			}
			c.tick.Reset(checkInterval)
			defer c.tick.Stop()
		}
		select {
		case <-c.turn:
		case <-c.tick.C:
		case <-c.ctx.Done():
			return fmt.Errorf("waiting for an earlier call: %w", context.Cause(c.ctx))
		case <-t.life.Done():
			return t.Err()
		}
	}
}

func (t *Transport) retire(c *call) {
	t.mu.Lock()
	defer t.mu.Unlock()
	at := slices.Index(t.queue, c)
	t.queue = slices.Delete(t.queue, at, at+1)
	clear(c.ops)
	c.ctx, c.stream = nil, nil
	t.spare = append(t.spare, c)
	if len(t.queue) > 0 {
		select {
		case t.queue[0].turn <- struct{}{}:
		default:
		}
	}
}

// Abort implements collective.Transport. It tells the other ranks the cause.
func (t *Transport) Abort(cause error) {
	t.leaving.Do(func() {
		t.end(fmt.Errorf("rank %d: %w", t.name, cause))
		bidFarewell(t.links, t.name, cause)
		for _, l := range t.links {
			l.hangUp()
		}
	})
}

// Err implements collective.Transport.
func (t *Transport) Err() error {
	if t.life.Err() == nil {
		return nil
	}
	return context.Cause(t.life)
}

// Close implements collective.Transport.
func (t *Transport) Close() error {
	t.Abort(collective.ErrClosed)
	t.closing.Do(func() {
		for _, l := range t.links {
			l.control.Close()
		}
		t.watchers.Wait()
		t.running.Lock()
		defer t.running.Unlock()
		t.engine.alarm.close()
		for _, l := range t.links {
			l.pipe.close()
		}
	})
	return nil
}
