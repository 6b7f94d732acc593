package collective

import (
	"context"
	"errors"
	"time"

	"github.com/drover-ml/drover/device"
)

// releaseTimeout bounds the wait for an aborted call to let go of its buffers.
const releaseTimeout = 5 * time.Second

// Handle stands for a call that has been started. Its buffers belong to the
// call until Wait returns or Poll reports the end, which also frees the Handle's
// resources. One goroutine at a time may use it.
type Handle struct {
	comm *Comm
	end  device.Event // nil once the result is known
	err  error
}

// Wait waits for the call and returns its result. If ctx ends first, the group
// is aborted.
func (h *Handle) Wait(ctx context.Context) error {
	if h.end == nil {
		return h.err
	}
	err := h.end.Sync(ctx)
	if err != nil && ctx.Err() != nil {
		h.comm.Abort(err)
		release, cancel := context.WithTimeout(context.WithoutCancel(ctx), releaseTimeout)
		defer cancel()
		_ = h.end.Sync(release) // the result is the abort, whatever this says
	}
	return h.finish(err)
}

// Poll reports whether the call has ended, and if so its result.
func (h *Handle) Poll() (bool, error) {
	if h.end == nil {
		return true, h.err
	}
	reached, err := h.end.Reached()
	if !reached && err == nil {
		return false, nil
	}
	return true, h.finish(err)
}

func (h *Handle) finish(err error) error {
	h.err = h.comm.outcome(err)
	if err := h.end.Close(); err != nil {
		h.err = errors.Join(h.err, err)
	}
	h.end = nil
	return h.err
}
