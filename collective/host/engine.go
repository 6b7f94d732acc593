package host

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/drover-ml/drover/collective"
)

// mismatchGrace is how long a rank that has seen a different call waits for the
// remaining ranks' calls, to show them too.
const mismatchGrace = time.Second

// engine runs rounds. An algorithm lists a round's sends, receives and folds,
// and run then advances whichever of them can move until all are done. Nothing
// blocks on one peer, so no order of listing can deadlock.
//
// In a round, a peer's data goes either to receives or to folds.
type engine struct {
	rank, name int
	links      []*link // by rank
	life       context.Context
	crowded    bool

	ctx        context.Context
	done, dead <-chan struct{} // of ctx and life
	foreground bool            // the caller has nothing else to do

	busy    []*link // those with messages in this round
	folds   []fold
	folded  int     // how many are done
	blocked []*link // those that the last pass could not move on
	gone    *link   // a peer that had left before it was announced to

	mismatch *collective.MismatchError
	patience time.Time // when to report it

	inputs []uintptr
	armed  []*link
	polls  []unix.PollFd
	nap    unix.Timespec
	alarm  alarm
}

// traffic is a link's part in a round.
type traffic struct {
	out, in          []message
	sent, received   int // how many are done
	reading, writing bool
}

// message is a header if call is set, and otherwise data.
type message struct {
	data []byte
	call collective.Call // this rank's
	head header
	at   int
}

func (m *message) rest() []byte {
	if m.call.Kind != 0 {
		return m.head[m.at:]
	}
	return m.data[m.at:]
}

// begin readies the engine for the rounds of a call.
func (e *engine) begin(ctx context.Context, foreground bool) error {
	e.ctx, e.done, e.dead, e.foreground = ctx, ctx.Done(), e.life.Done(), foreground
	return e.interrupted()
}

func (e *engine) interrupted() error {
	select {
	case <-e.dead:
		return context.Cause(e.life)
	default:
	}
	select {
	case <-e.done:
		if len(e.blocked) == 0 {
			return context.Cause(e.ctx)
		}
		var names []int
		for _, l := range e.blocked {
			names = append(names, l.name)
		}
		return fmt.Errorf("waiting for ranks %v: %w", names, context.Cause(e.ctx))
	default:
		return nil
	}
}

func (e *engine) use(peer int) *link {
	l := e.links[peer]
	if len(l.out)+len(l.in) == 0 {
		e.busy = append(e.busy, l)
	}
	return l
}

// announce tells a peer of this rank's call.
func (e *engine) announce(peer int, call collective.Call) {
	l := e.use(peer)
	l.out = append(l.out, message{call: call, head: encodeHeader(call)})
	if l.hasLeft() {
		e.gone = l
	}
}

// expect checks that a peer announces the counterpart of this rank's call.
func (e *engine) expect(peer int, call collective.Call) {
	l := e.use(peer)
	l.in = append(l.in, message{call: call})
}

func (e *engine) send(peer int, data []byte) {
	if len(data) > 0 {
		l := e.use(peer)
		l.out = append(l.out, message{data: data})
	}
}

// sendAll sends to all of ranks but this one.
func (e *engine) sendAll(ranks []int, data []byte) {
	for _, peer := range ranks {
		if peer != e.rank {
			e.send(peer, data)
		}
	}
}

func (e *engine) receive(peer int, data []byte) {
	if len(data) > 0 {
		l := e.use(peer)
		l.in = append(l.in, message{data: data})
	}
}

func (e *engine) reduce(f fold) {
	if len(f.dst) > 0 {
		e.folds = append(e.folds, f)
	}
}

// run completes the round. After an error the engine is of no further use.
func (e *engine) run() error {
	if e.gone != nil {
		return e.gone.why
	}
	err := e.drive()
	if e.mismatch != nil {
		return e.mismatch
	}
	for _, l := range e.busy {
		clear(l.out)
		clear(l.in)
		l.traffic = traffic{out: l.out[:0], in: l.in[:0]}
	}
	clear(e.folds)
	e.busy, e.blocked, e.folds, e.folded = e.busy[:0], e.blocked[:0], e.folds[:0], 0
	return err
}

func (e *engine) drive() error {
	var idle idleness
	for {
		moved, err := e.pass()
		if err == nil && !moved && len(e.blocked) > 0 {
			moved, err = e.wait(&idle)
		}
		if err != nil || !e.unfinished() {
			return err
		}
		if e.mismatch != nil && (!moved && len(e.blocked) == 0 || time.Now().After(e.patience)) {
			return nil
		}
		if err := e.interrupted(); err != nil {
			return err
		}
		if moved {
			idle = idleness{}
		}
	}
}

func (e *engine) unfinished() bool {
	for _, l := range e.busy {
		if l.sent < len(l.out) || l.received < len(l.in) {
			return true
		}
	}
	return e.folded < len(e.folds)
}

// pass moves a little on every link, and notes where it could not.
func (e *engine) pass() (moved bool, err error) {
	for _, l := range e.blocked {
		l.reading, l.writing = false, false
	}
	e.blocked = e.blocked[:0]
	for _, l := range e.busy {
		pushed, err := e.push(l)
		if err != nil {
			return false, l.explain(err, e.dead)
		}
		moved = moved || pushed
	}
	for _, l := range e.busy {
		pulled, err := e.pull(l)
		if err != nil {
			return false, l.explain(err, e.dead)
		}
		moved = moved || pulled
	}
	if e.mismatch == nil && e.folded < len(e.folds) {
		folded, err := e.advance(&e.folds[e.folded])
		return moved || folded, err
	}
	return moved, nil
}

func (e *engine) block(l *link, direction *bool) {
	if !l.reading && !l.writing {
		e.blocked = append(e.blocked, l)
	}
	*direction = true
}

// push sends on until it has sent some data, which keeps the links abreast.
func (e *engine) push(l *link) (moved bool, err error) {
	for l.sent < len(l.out) {
		m := &l.out[l.sent]
		if e.mismatch != nil && m.call.Kind == 0 {
			break
		}
		rest := m.rest()
		n, err := l.pipe.write(rest, l.sent+1 < len(l.out) && e.mismatch == nil)
		if n == 0 {
			e.block(l, &l.writing)
			return moved, err
		}
		if m.at, moved = m.at+n, true; n < len(rest) {
			break
		}
		l.sent++
	}
	return moved, nil
}

func (e *engine) pull(l *link) (moved bool, err error) {
	for l.received < len(l.in) {
		m := &l.in[l.received]
		if e.mismatch != nil && (m.call.Kind == 0 || m.call.Kind.PointToPoint()) {
			break
		}
		rest := m.rest()
		n, err := l.pipe.read(rest)
		if n == 0 {
			e.block(l, &l.reading)
			return moved, err
		}
		if m.at, moved = m.at+n, true; n < len(rest) {
			break
		}
		l.received++
		if m.call.Kind != 0 {
			e.compare(l, m)
		}
	}
	return moved, nil
}

// compare checks a header that has arrived. From the first that differs, the
// round moves only the headers of a collective.
func (e *engine) compare(l *link, m *message) {
	want := m.call
	if want.Kind == collective.KindRecv {
		want.Kind, want.Peer = collective.KindSend, e.rank
	}
	if e.mismatch == nil && m.head != encodeHeader(want) {
		e.mismatch = &collective.MismatchError{Calls: map[int]collective.Call{e.name: m.call}}
		e.patience = time.Now().Add(mismatchGrace)
		for _, other := range e.busy {
			if other.received > 0 && !m.call.Kind.PointToPoint() {
				e.mismatch.Calls[other.name] = other.in[0].head.call()
			}
		}
	}
	if e.mismatch != nil {
		e.mismatch.Calls[l.name] = m.head.call()
	}
}
