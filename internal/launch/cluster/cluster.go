// Package cluster is the launcher of one host: it meets the other hosts, runs its
// share of the ranks, and agrees with the others on what to do when they end.
//
// Launchers send each other no commands. Each tells all the others its whole state,
// whenever that changes and again while it waits for something, and acts on the states
// that it holds. A lost, late or repeated message so does no harm, and no host is
// indispensable. A job on one host follows the same rules with nobody to tell.
//
// Each epoch has three parts:
//
//	meet      one host proposes a roster, which is in force once all in it have accepted
//	run       the ranks run until they end, here or anywhere
//	diagnose  each host reports how its ranks ended, and the first host decides
package cluster

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/launch/supervise"
	"github.com/drover-ml/drover/internal/member/blame"
	"github.com/drover-ml/drover/internal/member/session"
	"github.com/drover-ml/drover/internal/nvidia/gpus"
	"github.com/drover-ml/drover/internal/store/rundir"
)

// KeeperCommand is the launcher's command that calls supervise.Keep.
const KeeperCommand = "keeper"

// These end a launcher, but not its job.
var (
	ErrLeftOut = errors.New("the job goes on without this host")
	ErrNoPlace = errors.New("it has no place for this launcher")
)

// Job is what to run. It is the same on every host.
type Job struct {
	// Program is the user's command line. If it is empty, the ranks are this binary
	// with the arguments Args, and Config on their standard input.
	Program []string `json:"program,omitempty"`
	Args    []string `json:"args,omitempty"`
	Config  []byte   `json:"config,omitempty"`
	// Out is the folder for logs and events. If it is empty, the first that a rank
	// names is used.
	Out string `json:"out,omitempty"`
	// Mirrored says that the ranks can fetch checkpoints that no host has.
	Mirrored bool `json:"mirrored,omitempty"`

	Hosts       int            `json:"hosts"`
	NP          int            `json:"np,omitempty"`     // 0 is what the hosts offer
	MinNP       int            `json:"min_np,omitempty"` // 0 needs every host
	MaxRestarts int            `json:"max_restarts"`
	ResumeFrom  int64          `json:"resume_from,omitempty"` // 0 is the newest
	ShareGPUs   bool           `json:"share_gpus,omitempty"`
	Spares      bool           `json:"spares,omitempty"`     // only with a Config
	GPUSpares   bool           `json:"gpu_spares,omitempty"` // the same wherever a GPU has room, with no warning where none has
	Trace       bool           `json:"trace,omitempty"`
	Timeouts    blame.Timeouts `json:"timeouts"`

	// The rest is for a job on many hosts.

	Join   string `json:"join,omitempty"`
	Iface  string `json:"iface,omitempty"`
	Secret []byte `json:"secret,omitempty"`
}

// Resources is what a host's start-up check has found.
type Resources struct {
	GPUs []gpus.GPU // none for the CPU
	// Identity must be equal on all hosts.
	Identity map[string]string
	// Settled, if not nil, takes the place of the job's Config for this host's ranks.
	Settled []byte
	// Warnings have been shown, and are to be stored in metrics.jsonl.
	Warnings []string
}

// Local is what one host brings to a Job.
type Local struct {
	Resources
	// Check, if set, yields the Resources. It runs while the host already listens, so
	// that an error on any host ends the job on all of them at once. Each call of
	// progress gives it another -join-timeout, for which the other hosts then wait.
	Check func(ctx context.Context, progress func()) (Resources, error)
	// SharedLog says that all launchers' output goes to one place, so that only one
	// should say what concerns the whole job.
	SharedLog bool
	// Stdin, if set, is the standard input of a program's rank 0.
	Stdin   *os.File
	Console Console
	// Signals is as from Signals.
	Signals <-chan os.Signal
	// Listing is set on a host that was started from a list, and has no Job.Join.
	Listing *Listing
	// UseOut, if set, is told the folder for logs and events, which a program may
	// name only when it joins, and how to tell whether it is still this launcher's.
	UseOut func(dir string, mayWrite func() bool)
}

// Console is where the user watches.
type Console = supervise.Console

// Listing is a host's place in a list of hosts.
type Listing struct {
	Name  string
	Index int
	Slots int // 0 leaves the number of ranks to the host
	IP    netip.Addr
	// Announce is told where this launcher listens, and Others yields where the
	// others do.
	Announce func(netip.AddrPort)
	Others   <-chan netip.AddrPort
	// Checking yields when the start-up check of another host has made progress.
	Checking <-chan struct{}
}

// Run runs this host's part of the job to its end. If ctx ends, the ranks are killed.
func Run(ctx context.Context, job Job, local Local) error { return realSystem.run(ctx, job, local) }

func (s system) run(ctx context.Context, job Job, local Local) (err error) {
	h := &host{Job: job, Local: local, system: s, ctx: ctx, wakeups: make(chan struct{}, 1), shown: map[string]bool{}, locks: map[string]*rundir.Lock{}}
	defer func() {
		if h.givesUp(err) {
			h.finishUploads(h.rescue(err))
		}
		if h.close(); exit.IsReported(err) {
			time.Sleep(session.SpeakerHeadStart)
		}
	}()
	if err := h.open(); err != nil {
		return err
	}
	for {
		r, err := h.meet()
		if r == nil {
			return err
		}
		if err := h.run(r); err != nil {
			return err
		}
		d, err := h.diagnose(r)
		if err != nil {
			return err
		}
		if again, err := h.apply(d); !again {
			return err
		}
	}
}
