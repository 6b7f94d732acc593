package cluster

import (
	"context"
	"fmt"
	"strings"

	"github.com/drover-ml/drover/internal/config/job"
	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/observe/events"
	"github.com/drover-ml/drover/internal/store/bucket"
	"github.com/drover-ml/drover/internal/store/checkpoint"
	"github.com/drover-ml/drover/internal/store/rundir"
)

// finishUploads brings the mirror of a job that gives up level with the disk, which may end with the
// machine. The ranks were killed in mid-upload, and never saw a checkpoint that this host has rescued.
func (h *host) finishUploads(rescued bool) {
	run, hadRank0 := h.me.Record.Run, h.me.Formed.Members[0].Info.ID == h.me.Info.ID
	if !run.Mirrored || !rescued && (!hadRank0 || !run.Saved || h.me.Run.Decision.awaitedMirror()) {
		return
	}
	if len(h.Program) > 0 { // It may have set the server and the keys itself, so this launcher's could lead elsewhere.
		h.warnAndStore("the mirror may lack the last checkpoint, which the same command again uploads from this disk")
		return
	}
	if err := h.upload(); err != nil {
		h.warnAndStore(fmt.Sprintf("the mirror is left behind: %v", err))
	}
}

// awaitedMirror reports whether the ranks have done so themselves: they were stopped, or the wait is why they failed.
func (d *decision) awaitedMirror() bool {
	if d == nil || d.Outcome == nil {
		return false
	}
	_, stopped := exit.Signaled(d.Outcome.err())
	return stopped || d.Failure != nil && strings.Contains(d.Failure.Cause, bucket.TimeoutVariable)
}

// upload waits as a rank would, and heeds signals meanwhile.
func (h *host) upload() error {
	ctx, cancel := context.WithCancelCause(h.ctx)
	defer cancel(nil)
	ended := make(chan error, 1)
	go func() {
		defer h.wake()
		ended <- uploadCheckpoints(ctx, h.Config, h.Console)
	}()
	for len(ended) == 0 && ctx.Err() == nil {
		if err := h.wait(); err != nil {
			cancel(err)
		}
	}
	return <-ended
}

func uploadCheckpoints(ctx context.Context, encoded []byte, console Console) error {
	config, err := job.Decode(encoded)
	if err != nil {
		return err
	}
	address, err := bucket.Parse(config.Checkpoint.Mirror)
	if err != nil {
		return err
	}
	lease := rundir.NewLease(config.Out)
	defer lease.Release()
	store, err := checkpoint.NewStore(ctx, checkpoint.Config{
		Out: config.Out, Lease: lease, Progress: func() {}, Warn: func(text string) { console.Show(events.Warning{Text: text}) },
	})
	if err != nil {
		return err
	}
	mirror, err := store.NewMirror(ctx, address, func(text string) { console.Show(events.Note{Text: text}) })
	if err != nil {
		return err
	}
	defer mirror.Close()
	mirror.Loaded()
	return mirror.Wait(ctx)
}
