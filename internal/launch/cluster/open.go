package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"os"
	"os/exec"
	"time"

	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/launch/supervise"
	"github.com/drover-ml/drover/internal/member/rendezvous"
	"github.com/drover-ml/drover/internal/observe/events"
)

// cleanUpTimeout is how long a start-up check that is cut short has to return.
const cleanUpTimeout = 3 * time.Second

// open makes the host ready for its first meeting.
func (h *host) open() error {
	h.me.Info, h.me.Checking = hostInfo{ID: rand.Text(), Name: "localhost", Want: 1}, true
	if name, err := os.Hostname(); err == nil && name != "" {
		h.me.Info.Name = name
	}
	if err := h.openVault(); err != nil {
		return err
	}
	if h.Listing != nil && h.Check == nil { // To listen tells the first launcher that the checks have passed.
		h.awaitKilled(h.ctx)
		if err := h.prepare(); err != nil {
			return err
		}
		return h.listen()
	}
	defer h.startCheck()()
	if err := h.listen(); err != nil {
		return cmp.Or(h.check.failure(), err)
	}
	h.publish()
	for !h.check.finished() {
		if marks := h.checkMarks.Load(); marks != h.me.CheckMarks {
			h.me.CheckMarks = marks
			h.publish()
		}
		h.peers.repeat()
		if err := h.followRefusal(h.peers.view()); err != nil {
			return err
		}
		if err := cmp.Or(h.wait(), h.stopped()); err != nil {
			return err
		}
	}
	err := h.check.err
	if err == nil {
		h.Resources = h.check.found
		err = h.prepare()
	}
	if err != nil {
		return h.refuse(err)
	}
	return nil
}

// A check is a run of Local.Check. Its results are valid once done is closed.
type check struct {
	done  chan struct{}
	found Resources
	err   error
}

func (c *check) finished() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

func (c *check) failure() error {
	if c.finished() {
		return c.err
	}
	return nil
}

// startCheck returns a function that ends the check.
func (h *host) startCheck() (stop func()) {
	ctx, cancel := context.WithCancel(h.ctx)
	h.check = check{done: make(chan struct{}), found: h.Resources}
	go func() {
		defer h.wake()
		defer close(h.check.done)
		h.awaitKilled(ctx)
		if h.Check != nil {
			h.check.found, h.check.err = h.Check(ctx, func() { h.checkMarks.Add(1) })
		}
	}()
	return func() {
		cancel()
		select {
		case <-h.check.done:
		case <-time.After(cleanUpTimeout):
		}
	}
}

// awaitKilled speaks in notes, since a console holds warnings back until the start-up check has passed.
func (h *host) awaitKilled(ctx context.Context) {
	h.system.awaitKilled(ctx, func(text string) { h.Console.Show(events.Note{Text: text}) })
}

// prepare takes what the ranks will need.
func (h *host) prepare() (err error) {
	h.path = supervise.Self()
	if len(h.Program) > 0 {
		if h.path, err = exec.LookPath(h.Program[0]); err != nil {
			return exit.Usagef("cannot run the program: %w", err)
		}
	}
	if err := h.offerRanks(); err != nil {
		return err
	}
	if h.Hosts == 1 {
		h.Secret = rendezvous.NewSecret()
		if _, err := divideRanks(h.NP, []hostInfo{h.me.Info}); err != nil {
			return err
		}
	} else {
		h.me.Identity = h.identity()
	}
	if _, err := h.lockOut(h.Out); err != nil {
		return err
	}
	if len(h.Program) > 0 {
		if h.keeper, err = supervise.StartKeeper(KeeperCommand); err != nil {
			return err
		}
	}
	h.health = h.system.watchGPUs(h.GPUs)
	problems := h.health.BeginProblems()()
	if err := h.listGPUs(); err != nil {
		return err
	}
	h.me.Warnings, h.me.Checking = h.Warnings, false
	for _, problem := range problems {
		warning := h.me.Info.Name + ": " + problem
		h.me.Warnings = append(h.me.Warnings, warning)
		h.Console.Show(events.Warning{Text: warning})
	}
	return nil
}

// offerRanks says how many ranks this host can run.
func (h *host) offerRanks() error {
	info := &h.me.Info
	info.Want, info.GPUs = max(1, len(h.GPUs)), len(h.GPUs)
	if !h.ShareGPUs {
		info.Most = len(h.GPUs)
	}
	if listing := h.Listing; listing != nil {
		info.Name, info.Index, info.Primary = listing.Name, listing.Index, listing.Index == 0
		if listing.Slots > 0 {
			if _, err := divideRanks(listing.Slots, []hostInfo{*info}); err != nil {
				return err
			}
			info.Want, info.Most = listing.Slots, listing.Slots
		}
	}
	return nil
}

// othersCheckMarks changes whenever the start-up check of another host makes progress,
// as it may for hours when it tokenizes the data.
func (h *host) othersCheckMarks(v view) int64 {
	marks := h.listedMarks
	for _, p := range v {
		if p.state != nil {
			marks += p.state.CheckMarks
		}
	}
	return marks
}
