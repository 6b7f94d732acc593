package checkpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/units"
)

// KeeperConfig describes the copies in memory to one rank.
type KeeperConfig struct {
	Vault Vault
	Epoch uint64
	// Comm joins the ranks on host memory. The Keeper closes it.
	Comm  *collective.Comm
	Hosts []string // by rank
	// Always copies every step, whatever that costs. Otherwise copies are as frequent as is nearly free.
	Always bool
	// Room is how many bytes of this host's memory all its ranks' copies may take.
	Room int
	// Patience, unless it is 0, is how long training waits for a slot's memory. The steps after that go uncopied until it is there.
	Patience time.Duration
}

// NoMemory is the error, on every rank at once, of memory that cannot be had.
type NoMemory struct{ error }

// Keeper copies a rank's share of the state into memory that outlives the rank.
//
// A copy runs under the next step. It is sealed once the caller has confirmed it, and the
// one before it is overwritten only when every rank has said that its own is sealed. So
// at any moment one state is whole. Its methods are for the goroutine that trains.
type Keeper struct {
	KeeperConfig
	store  *Store
	pieces []Piece

	stream device.Stream
	// updated: the state is that of the step. begun and copied enclose its copy, and filled follow each part of that.
	updated, begun, copied device.Event
	filled                 []device.Event
	// stalls enclose the main stream's wait for a copy. One may be read while the next is recorded.
	stalls [2][2]device.Event

	copies  chan *Copy
	stop    context.CancelFunc
	stopped sync.WaitGroup

	last   *Copy // or nil
	fenced bool
	due    int // the step of the next copy

	// The rest is the background's.

	slots     []*ownSlot
	whole     *ownSlot
	inherited []Kept // from the group before this one
	replicas  *replicas
	pace      pace
}

// Copy is one state on its way into memory.
type Copy struct {
	Step  int
	Blobs Blobs // must not change
	Run   *Run
	// Began is when the caller began to prepare it.
	Began time.Time

	held, sinceLast time.Duration
	steps           int // since the last
	stall           [2]device.Event
	verdict         chan *Manifest // its head, or nil

	// queued closes once the copy is on its stream. The rest is set by then, and is the same on all ranks.
	queued  chan struct{}
	gap     int
	failure error
}

// Position is where a job stands on disk.
type Position struct {
	Lineage *Lineage
	Step    int // of the last checkpoint, or 0
}

// Position is for rank 0, after Load and within Request.Done.
func (s *Store) Position() Position { return Position{s.lineage, s.parent} }

// Confirm says that the state is one to resume from: a later step has been applied, so its weights
// had not blown up, and the metrics and checkpoints up to it are stored. Any goroutine may call it.
// Each Copy must be confirmed or rejected, once, before the next is fenced.
func (c *Copy) Confirm(clocks Clocks, at Position) {
	c.verdict <- &Manifest{Lineage: at.Lineage, Parent: at.Step, Clocks: clocks}
}

// Reject leaves the state before it in place.
func (c *Copy) Reject() { c.verdict <- nil }

// NewKeeper returns a Keeper of this rank's share of the state. It is collective.
func (s *Store) NewKeeper(ctx context.Context, cfg KeeperConfig, share []Piece) (*Keeper, error) {
	k := &Keeper{KeeperConfig: cfg, store: s, pieces: arrange(share), copies: make(chan *Copy, 1), fenced: true, stop: func() {}}
	if err := k.open(ctx); err != nil {
		if errors.As(err, new(NoMemory)) {
			k.release(func(Kept) bool { return true })
		} else {
			k.Comm.Abort(err)
		}
		_ = k.Close(false) // The first error says more.
		return nil, err
	}
	ctx, k.stop = context.WithCancel(ctx)
	k.stopped.Go(func() { k.run(ctx) })
	return k, nil
}

func (k *Keeper) open(ctx context.Context) (err error) {
	dev := k.store.Device
	if dev.Space() == device.GPU {
		k.pace.recall = gpuRecall
	}
	if k.stream, err = dev.NewStream(); err != nil {
		return err
	}
	k.filled = make([]device.Event, (k.bytes()+partBytes-1)/partBytes)
	for _, e := range k.events() {
		if *e, err = dev.NewEvent(); err != nil {
			return err
		}
	}
	// No rank makes a slot until all have answered, below.
	if k.inherited, err = Survey(k.Vault, k.store.Out); err != nil {
		return err
	}
	return k.fit(ctx)
}

func (k *Keeper) events() []*device.Event {
	all := []*device.Event{&k.updated, &k.begun, &k.copied, &k.stalls[0][0], &k.stalls[0][1], &k.stalls[1][0], &k.stalls[1][1]}
	for i := range k.filled {
		all = append(all, &k.filled[i])
	}
	return all
}

// fit decides whether every host has room for the copies, and for second copies too.
func (k *Keeper) fit(ctx context.Context) error {
	all := make([]int64, 2*k.Comm.World())
	if err := k.Comm.Do(ctx, collective.AllGather(device.Of(all), device.Of([]int64{int64(k.bytes()), int64(k.Room)}))); err != nil {
		return err
	}
	ring := newRing(k.Hosts)
	own, others := map[string]int64{}, map[string]int64{}
	for rank, host := range k.Hosts {
		own[host] += all[2*rank]
		others[k.Hosts[ring.holder[rank]]] += all[2*rank]
	}
	lacking := func(ownSlots, replicaSlots int64) error {
		for rank, host := range k.Hosts {
			if need, room := ownSlots*own[host]+replicaSlots*others[host], all[2*rank+1]; need > room {
				return fmt.Errorf("the copies would take %s on %s, which can spare %s", units.Bytes(float64(need)), host, units.Bytes(float64(max(room, 0))))
			}
		}
		return nil
	}
	if err := lacking(2, 0); err != nil {
		return NoMemory{err}
	}
	if ring.hosts == 1 {
		return nil
	}
	// Beside the newest two, a rank holds the state that is on its way, and the last that has arrived.
	err := lacking(4, 2)
	if err == nil {
		k.replicas, err = k.connect(ctx, ring)
		return err
	}
	k.store.Warn(fmt.Sprintf("the state in memory has no copy on another host, so a lost host costs the steps since the last checkpoint: %v", err))
	return nil
}

// Due reports whether a step is to be copied. It is the same on every rank.
func (k *Keeper) Due(step int) bool { return step >= k.due }

// Keep begins a copy of the state as the work now on the main stream will leave it. Call
// Fence before queuing anything that changes the state, and before the next Due.
func (k *Keeper) Keep(c *Copy) {
	c.verdict, c.queued, c.held, c.stall = make(chan *Manifest, 1), make(chan struct{}), time.Since(c.Began), k.stalls[0]
	if k.last != nil {
		c.sinceLast, c.steps = c.Began.Sub(k.last.Began), c.Step-k.last.Step
		if k.last.stall == c.stall {
			c.stall = k.stalls[1]
		}
	}
	k.store.Device.Stream().Record(k.updated)
	k.last, k.fenced, k.due = c, false, c.Step+1
	k.copies <- c
}

// Fence holds the main stream back until the last copy has been made. For that the host waits,
// through await, until the copy before it has been settled.
func (k *Keeper) Fence(await func(<-chan struct{}) error) error {
	if k.fenced {
		return nil
	}
	k.fenced = true
	c, main := k.last, k.store.Device.Stream()
	main.Record(c.stall[0])
	if err := await(c.queued); err != nil {
		return err
	}
	if c.failure != nil {
		return c.failure
	}
	main.Wait(k.copied)
	main.Record(c.stall[1])
	k.due = c.Step + c.gap
	return nil
}

// Close ends the copying. With discard the memory is freed, and otherwise it is left for the next group.
func (k *Keeper) Close(discard bool) (err error) {
	k.stop()
	k.stopped.Wait()
	if discard {
		k.release(func(Kept) bool { return true })
	}
	if k.replicas != nil {
		k.replicas.close(discard)
	}
	idle := k.stream == nil || drain(k.stream, k.filled...)
	for _, s := range k.slots {
		if discard {
			k.drop(s.file)
		}
		if idle { // Otherwise a copy may yet write there.
			err = errors.Join(err, s.close())
		}
	}
	for _, e := range k.events() {
		if *e != nil {
			err = errors.Join(err, (*e).Close())
		}
	}
	if k.stream != nil {
		err = errors.Join(err, k.stream.Close())
	}
	return errors.Join(err, k.Comm.Close())
}

// drainTimeout is how long a stream may stand still. One that follows a failed collective may never move.
const drainTimeout = 2 * time.Second

// drain reports whether a stream has come to rest. Each mark that it passes on the way gives it more time.
func drain(stream device.Stream, marks ...device.Event) bool {
	ends := func(wait func(context.Context) error) bool {
		ctx, cancel := context.WithTimeout(context.Background(), drainTimeout)
		defer cancel()
		_ = wait(ctx) // Its failure has been reported, or concerns a copy that nobody wants.
		return ctx.Err() == nil
	}
	return !slices.ContainsFunc(marks, func(mark device.Event) bool { return mark != nil && !ends(mark.Sync) }) && ends(stream.Sync)
}

// drop needs no answer: a launcher that cannot be reached has freed everything.
func (k *Keeper) drop(file *os.File) { _ = k.Vault.Drop(k.store.Out, file.Name()) }

// release frees some of what the last group left.
func (k *Keeper) release(unwanted func(Kept) bool) {
	k.inherited = slices.DeleteFunc(k.inherited, func(old Kept) bool {
		return unwanted(old) && k.Vault.Drop(k.store.Out, old.Name) == nil
	})
}

func (k *Keeper) run(ctx context.Context) {
	gap, failure := 1, error(nil)
	for {
		select {
		case <-ctx.Done():
			return
		case c := <-k.copies:
			if c.gap, c.failure = gap, failure; failure != nil {
				close(c.queued)
				continue
			}
			gap, failure = k.keep(ctx, c)
			if failure != nil && ctx.Err() == nil && !errors.As(failure, new(NoMemory)) {
				k.Comm.Abort(failure)
			}
		}
	}
}

// What the ranks tell each other of a copy. All hear the greatest.
const (
	saysGap = iota
	saysUnsealed
	saysNoMemory
	saysSending
	saysCannotSend
	sayings
)

// keep takes a copy through to its end, and returns the steps between those to come.
func (k *Keeper) keep(ctx context.Context, c *Copy) (gap int, err error) {
	s, lack := k.freeSlot(ctx)
	ready := s != nil && lack == nil
	if ready {
		k.queue(s)
	}
	close(c.queued)
	says := [sayings]int64{saysGap: 1, saysUnsealed: 1}
	if ready {
		// The host is ahead of a GPU, which may have yet to take the step.
		if err := k.begun.Sync(ctx); err != nil {
			return 0, err
		}
		began := time.Now()
		l, blobs, err := k.describe(ctx, s, c)
		if err != nil {
			return 0, err
		}
		busy := time.Since(began)
		select {
		case l.Head = <-c.verdict:
		case <-ctx.Done():
			return 0, context.Cause(ctx)
		}
		if err := k.store.Healthy(); err != nil { // as for a checkpoint: see Saver.write
			return 0, err
		}
		if l.Head != nil {
			says[saysUnsealed], lack = 0, k.seal(s, c, l, blobs)
		}
		if says[saysGap], err = k.gapAfter(ctx, c, busy); err != nil {
			return 0, err
		}
	}
	if lack != nil {
		says[saysNoMemory] = 1
		lack = fmt.Errorf("rank %d: %w", k.Comm.Rank(), lack)
	}
	if k.replicas != nil {
		says[saysSending], says[saysCannotSend] = k.replicas.status()
	}
	if err := k.Comm.Do(ctx, collective.AllReduce(device.Of(says[:]), device.Of(says[:]), collective.Max)); err != nil {
		return 0, err
	}
	if says[saysNoMemory] != 0 {
		err := peers{k.Comm}.agree(ctx, lack)
		return 0, cmp.Or(k.Comm.Err(), error(NoMemory{errors.New(err.Error())})) // No rank is to blame.
	}
	if says[saysUnsealed] == 0 {
		k.advance(ctx, s, says[saysSending] != 0, says[saysCannotSend] != 0)
	}
	return int(says[saysGap]), nil
}

func (k *Keeper) seal(s *ownSlot, c *Copy, l label, blobs [][]byte) error {
	if m := l.Head; k.store.leads() {
		m.Version, m.Step, m.Identity, m.World, m.Run = Version, c.Step, k.store.Identity, k.Comm.World(), c.Run
		m.BlockBytes, m.Slots = blockBytes, []string{Weight}
	} else {
		l.Head = nil
	}
	return sealSlot(s.file, len(s.tensors.bytes), blobs, l)
}

// gapAfter returns the steps between copies that suit this rank.
func (k *Keeper) gapAfter(ctx context.Context, c *Copy, busy time.Duration) (int64, error) {
	if k.Always || c.steps == 0 {
		return 1, nil
	}
	if err := c.stall[1].Sync(ctx); err != nil {
		return 0, err
	}
	stall, err := c.stall[1].Since(c.stall[0])
	lost := c.held + stall
	step := max(c.sinceLast-lost, c.sinceLast/10) / time.Duration(c.steps)
	if k.store.Device.Space() == device.Host { // The copy has taken a core from training.
		lost = c.held + max(stall, busy)
	}
	return int64(k.pace.next(cost{step: step, lost: lost, busy: busy}, c.sinceLast)), err
}

// advance makes a slot that every rank has sealed the newest.
func (k *Keeper) advance(ctx context.Context, s *ownSlot, sending, cannotSend bool) {
	k.whole = s
	r := k.replicas
	if r != nil && cannotSend {
		k.store.Warn("the state in memory is no longer copied to other hosts, so a lost host costs the steps since the last checkpoint")
		r.close(true)
		r, k.replicas = nil, nil
	}
	if r != nil && !sending {
		r.send(ctx, s)
	}
	// Of what the last group left, the older state is the one that other hosts have too.
	if len(k.inherited) > 0 {
		oldest := slices.MaxFunc(k.inherited, func(a, b Kept) int { return a.State.compare(b.State) })
		k.release(func(old Kept) bool { return r == nil || r.arrived != nil || old.State != oldest.State })
	}
}
