package cluster

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"github.com/drover-ml/drover/internal/awake"
	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/observe/events"
	"github.com/drover-ml/drover/internal/store/checkpoint"
)

// reportTimeout bounds the wait, on giving up, to hear what the other hosts hold in memory.
const reportTimeout = 2 * time.Second

func (h *host) openVault() (err error) {
	if h.system.openVault == nil {
		return nil
	}
	if h.vault, err = h.system.openVault(); err != nil {
		return fmt.Errorf("open a socket for the ranks' state: %w", err)
	}
	return nil
}

// vaultName is where the ranks leave their state, or "".
func (h *host) vaultName() string {
	if h.vault == nil {
		return ""
	}
	return string(h.vault.Client())
}

// findKept notes what the ranks have left in memory.
func (h *host) findKept() {
	if h.vault == nil {
		return
	}
	h.me.Kept = nil
	for _, folder := range h.vault.Folders() {
		kept, _ := checkpoint.Survey(h.vault.Client(), folder) // What cannot be listed is not counted on.
		h.me.Kept = append(h.me.Kept, kept...)
	}
}

// wholeStates returns the states that some hosts hold in memory between them, the newest first.
func wholeStates(hosts []*state) []checkpoint.StateID {
	var all []checkpoint.Kept
	for _, s := range hosts {
		all = append(all, s.Kept...)
	}
	return checkpoint.Whole(all)
}

// remember reports whether some hosts hold a state in memory that is ahead of their own checkpoints of
// a run, so that they can do without another's disk. That may have a later checkpoint, but may also be gone for good.
func remember(hosts []*state, run string) bool {
	return slices.ContainsFunc(wholeStates(hosts), func(id checkpoint.StateID) bool {
		return !slices.ContainsFunc(hosts, func(s *state) bool { return s.Disk.Run == run && s.Disk.Newest >= int64(id.Step) })
	})
}

// givesUp reports whether the job ends with err before its work is done, and this host may still save that work.
func (h *host) givesUp(err error) bool {
	switch {
	case err == nil, h.ctx.Err() != nil, errors.Is(err, ErrLeftOut), h.me.Formed == nil:
		return false
	case h.me.Run.Report == nil && (h.Hosts > 1 || h.me.Stop != 0):
		return false // Other hosts may be about to go on, or the user will not wait.
	case slices.ContainsFunc(h.peers.view(), func(p peer) bool { return p.state != nil && p.state.Formed.epoch() > h.me.Formed.epoch() }):
		return false // The job has gone on without this host.
	}
	lock := h.locks[h.Out]
	return lock == nil || lock.MayWrite()
}

// failedForGood reports whether training itself has failed, so that its last states are not to be gone on from.
func (h *host) failedForGood(err error) bool {
	d := h.me.Run.Decision
	// A restart that never began to train, as when a GPU has gone, says nothing against the state.
	began := h.me.Record.AsOf[0] == h.me.Formed.epoch()
	return began && (exit.Code(err) == exit.BadUsage || d != nil && d.Incurable)
}

// rescue writes the newest state in memory to disk, for a job that gives up with err. It reports whether that made a checkpoint.
func (h *host) rescue(err error) (wrote bool) {
	if h.me.Run.Report == nil { // The ranks could not be started, or will not die.
		h.findKept()
	}
	if len(h.me.Kept) == 0 || h.failedForGood(err) {
		return false
	}
	states := wholeStates(h.reporters())
	for _, folder := range h.vault.Folders() {
		began := time.Now()
		switch r, err := checkpoint.Rescue(h.vault.Client(), folder, states); {
		case err != nil:
			h.warnAndStore(fmt.Sprintf("the state in memory could not be written to %s, so the job will resume from its last checkpoint: %v", folder, err))
		case r.Parts != "":
			h.Console.Show(noteOf("this host's part of the state after step %d is in %s; the same command again resumes from there", r.Step, r.Parts))
		case r.Step > 0:
			if folder != h.Out {
				r.Path = filepath.Join(folder, r.Path)
			}
			saved := events.Stamped(events.Checkpoint{Step: int64(r.Step), Path: r.Path, Run: r.Run, Bytes: int64(r.Bytes), Seconds: time.Since(began).Seconds()})
			h.store(saved)
			h.Console.Show(saved)
			wrote = true
		}
	}
	return wrote
}

func (h *host) warnAndStore(text string) {
	h.store(events.Warning{Text: text})
	h.Console.Show(events.Warning{Text: text})
}

// reporters returns the hosts that end together with this one, once it is known what each holds.
func (h *host) reporters() []*state {
	for began := h.clock.Now(); ; time.Sleep(awake.Tick) {
		hosts, complete := []*state{&h.me}, true
		for _, p := range h.peers.view() {
			switch s := p.state; {
			case !s.under(h.me.Formed) || p.gone != nil && !s.Left:
			case s.Run.Report != nil:
				hosts = append(hosts, s)
			default:
				complete = false
			}
		}
		if complete || h.clock.Now()-began > reportTimeout {
			return hosts
		}
	}
}
