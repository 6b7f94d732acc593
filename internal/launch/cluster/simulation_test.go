package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/launch/supervise"
	"github.com/drover-ml/drover/internal/member/blame"
	"github.com/drover-ml/drover/internal/member/control"
	"github.com/drover-ml/drover/internal/member/rendezvous"
	"github.com/drover-ml/drover/internal/nvidia/gpus"
	"github.com/drover-ml/drover/internal/observe/events"
)

// gossipDelay is how long a host is out of reach before it is reported lost.
const gossipDelay = 9 * time.Second

// A simulation is whole launchers in one synctest bubble, on a network in memory and with
// ranks that train for ever. Minutes of its time take milliseconds.
type simulation struct {
	t     *testing.T
	job   Job
	hosts []*simHost
	gpus  int // on each host

	mu sync.Mutex
}

// A simHost is one launcher's transport, console and ranks. simulation.mu guards it.
type simHost struct {
	sim     *simulation
	addr    netip.AddrPort
	signals chan os.Signal
	ended   chan error

	node      *rendezvous.NodeConfig // nil while nothing listens
	side      int                    // of a partition
	failures  []events.Failure
	worlds    []int // of each group that it has started
	ranks     *simRanks
	condemned map[string]string
}

// simulate runs body once the job's hosts are training.
func simulate(t *testing.T, job Job, body func(*simulation)) { simulateChecks(t, job, nil, body) }

// simulateChecks gives each host a start-up check, and runs body a second after they begin.
func simulateChecks(t *testing.T, job Job, check func(ctx context.Context, host int, progress func()) error, body func(*simulation)) {
	(&simulation{job: job}).run(t, check, body)
}

func (s *simulation) run(t *testing.T, check func(context.Context, int, func()) error, body func(*simulation)) {
	job := &s.job
	job.Timeouts.Join, job.MaxRestarts = blame.DefaultJoinTimeout, 3
	synctest.Test(t, func(t *testing.T) {
		s.t = t
		for i := range job.Hosts {
			addr := netip.AddrPortFrom(netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)}), 1)
			s.hosts = append(s.hosts, &simHost{sim: s, addr: addr, signals: make(chan os.Signal, 1), ended: make(chan error, 1)})
		}
		for i := range s.hosts {
			s.start(i, check)
		}
		time.Sleep(time.Second)
		body(s)
		t.Cleanup(func() { time.Sleep(time.Minute) }) // The launchers' context has ended by then.
	})
}

func (s *simulation) start(i int, check func(context.Context, int, func()) error) {
	h, others := s.hosts[i], make(chan netip.AddrPort, len(s.hosts))
	for _, other := range s.hosts {
		others <- other.addr
	}
	listing := &Listing{Name: fmt.Sprint("host", i), Index: i, IP: h.addr.Addr(), Announce: func(netip.AddrPort) {}, Others: others}
	local := Local{Console: h, Signals: h.signals, Listing: listing}
	for n := range s.gpus {
		local.GPUs = append(local.GPUs, gpus.GPU{Index: n, UUID: fmt.Sprintf("GPU-%d%d", i, n)})
	}
	if check != nil {
		local.Check = func(ctx context.Context, progress func()) (Resources, error) {
			return Resources{}, check(ctx, i, progress)
		}
	}
	go func() {
		h.ended <- system{listen: h.listen, startRanks: h.startRanks, watchGPUs: h.watchGPUs, awaitKilled: func(context.Context, func(string)) {}}.run(s.t.Context(), s.job, local)
	}()
}

// partition puts each host on the given side, and waits for gossip to notice.
func (s *simulation) partition(sides ...int) {
	s.mu.Lock()
	for i, h := range s.hosts {
		h.side = sides[i]
	}
	s.mu.Unlock()
	time.Sleep(gossipDelay)
	for i, h := range s.hosts {
		for k, other := range s.hosts {
			if node, _ := h.reach(h.addr); node != nil && sides[i] != sides[k] {
				node.Lost(other.addr, rendezvous.ErrUnreachable)
			}
		}
	}
}

// wantWorlds checks the sizes of the groups that each host has started.
func (s *simulation) wantWorlds(want string) {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	var got [][]int
	for _, h := range s.hosts {
		got = append(got, h.worlds)
	}
	if fmt.Sprint(got) != want {
		s.t.Errorf("the hosts have started groups of %v, want %s", got, want)
	}
}

func (s *simulation) wantFailure(host, rank int, cause string) {
	s.t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if got := s.hosts[host].failures; len(got) != 1 || got[0].Rank != rank || !strings.Contains(got[0].Cause, cause) {
		s.t.Errorf("host %d has shown %+v, want rank %d and %q", host, got, rank, cause)
	}
}

func (h *simHost) listen(config rendezvous.NodeConfig) (transport, error) {
	h.sim.mu.Lock()
	defer h.sim.mu.Unlock()
	h.node = &config
	return h, nil
}

func (h *simHost) Addr() netip.AddrPort { return h.addr }

func (h *simHost) Close() {
	h.sim.mu.Lock()
	defer h.sim.mu.Unlock()
	h.node = nil
}

func (h *simHost) reach(addr netip.AddrPort) (*rendezvous.NodeConfig, error) {
	h.sim.mu.Lock()
	defer h.sim.mu.Unlock()
	switch to := h.sim.hosts[addr.Addr().As4()[3]-1]; {
	case to.side != h.side:
		return nil, rendezvous.ErrUnreachable
	case to.node == nil:
		return nil, rendezvous.ErrGone
	default:
		return to.node, nil
	}
}

func (h *simHost) Join(ctx context.Context, addr netip.AddrPort) error {
	return h.Send(ctx, addr, rendezvous.Message{})
}

func (h *simHost) Send(ctx context.Context, addr netip.AddrPort, m rendezvous.Message) error {
	node, err := h.reach(addr)
	if errors.Is(err, rendezvous.ErrUnreachable) {
		<-ctx.Done() // The packets vanish.
	} else if err == nil {
		m.From = h.addr
		node.Receive(m)
	}
	return err
}

func (h *simHost) Print([]byte, bool) {}

func (h *simHost) Show(event events.Event) {
	h.sim.mu.Lock()
	defer h.sim.mu.Unlock()
	if failure, ok := event.(events.Failure); ok {
		h.failures = append(h.failures, failure)
	}
}

func (h *simHost) startRanks(config supervise.Config) (rankSet, error) {
	h.sim.mu.Lock()
	defer h.sim.mu.Unlock()
	h.ranks, h.worlds = &simRanks{config: config, progress: supervise.Progress{Started: h.sim.gpus > 0}}, append(h.worlds, config.Ranks[0].Welcome.World)
	return h.ranks, nil
}

// endRanks makes the host's ranks end with err.
func (h *simHost) endRanks(err error) {
	h.sim.mu.Lock()
	defer h.sim.mu.Unlock()
	h.ranks.end.Store(&err)
}

type simRanks struct {
	config   supervise.Config
	progress supervise.Progress
	step     atomic.Int64
	end      atomic.Pointer[error]
	ends     sync.Map // the errors of single ranks
}

func (r *simRanks) Poll() (s supervise.Snapshot) {
	for _, rank := range r.config.Ranks {
		status := blame.Status{Rank: rank.Rank, Joins: 1, Watched: true}
		if err := r.end.Load(); err != nil {
			status.End = blame.EndOf(rank.Rank, *err)
		}
		if err, ok := r.ends.Load(rank.Rank); ok {
			status.End, status.EndedFor = blame.EndOf(rank.Rank, err.(error)), time.Second
		}
		s.Statuses = append(s.Statuses, status)
	}
	s.Condition = blame.Detect(s.Statuses, r.config.Ranks[0].Welcome.World, r.config.Timeouts)
	return s
}

func (r *simRanks) Stop(sig syscall.Signal)               { r.end.CompareAndSwap(nil, new(exit.Signal(sig))) }
func (r *simRanks) Progress() (supervise.Progress, int64) { return r.progress, r.step.Load() }
func (r *simRanks) Changed() <-chan struct{}              { return nil }
func (r *simRanks) Settled() bool                         { return true }
func (r *simRanks) PIDs() []int                           { return nil }
func (r *simRanks) SetSeed(control.Seed)                  {}
func (r *simRanks) Checkpoint() bool                      { return true }
func (r *simRanks) Signal(syscall.Signal)                 {}
func (r *simRanks) Halt() error                           { return nil }
