package main

// #include "host.h"
import "C"

import (
	"unsafe"

	"github.com/drover-ml/drover/worker"
)

type checkpoints struct {
	*worker.Checkpoints
	optimizer *optimizer
}

func (c *checkpoints) owner() *group { return c.optimizer.group }

//export goOpenCheckpoints
func goOpenCheckpoints(id C.uintptr_t, out *C.char, keep, keepEvery C.int, handle *C.uintptr_t) status {
	return with(id, func(o *optimizer) error {
		if handle == nil {
			return null("checkpoints")
		}
		*handle = 0
		if keep < 0 || keepEvery < 0 {
			return refusef("keep is %d and keep_every is %d; neither may be negative", keep, keepEvery)
		}
		return keepFromChildren(func() error {
			c, err := o.Checkpoints(worker.CheckpointOptions{Out: C.GoString(out), Keep: int(keep), KeepEvery: int(keepEvery)})
			if err == nil {
				o.checkpoints = append(o.checkpoints, c)
				*handle = newHandle(&checkpoints{c, o})
			}
			return err
		})
	})
}

//export goSave
func goSave(id C.uintptr_t, step C.int64_t, state unsafe.Pointer, bytes C.size_t) status {
	return with(id, func(c *checkpoints) error {
		switch {
		case step < 1:
			return refusef("cannot save a checkpoint of step %d: steps count from 1", step)
		case bytes > C.DROVER_MAX_STATE_BYTES:
			return refusef("the state has %d bytes, and the limit is %d", bytes, C.DROVER_MAX_STATE_BYTES)
		case state == nil && bytes > 0:
			return null("state")
		}
		if err := c.owner().quiet(); err != nil {
			return err
		}
		return c.Save(int(step), unsafe.Slice((*byte)(state), bytes))
	})
}

//export goWait
func goWait(id C.uintptr_t) status {
	return with(id, func(c *checkpoints) error { return c.Wait() })
}

//export goLoad
func goLoad(id C.uintptr_t, step *C.int64_t, state *C.uintptr_t, bytes *C.size_t) status {
	return with(id, func(c *checkpoints) error {
		if step == nil || state == nil || bytes == nil {
			return null("step, state or bytes")
		}
		*step, *state, *bytes = 0, 0, 0
		if err := c.owner().quiet(); err != nil {
			return err
		}
		loaded, own, err := c.Load()
		if err != nil {
			return err
		}
		*step, *bytes = C.int64_t(loaded), C.size_t(len(own))
		if len(own) > 0 {
			*state = C.uintptr_t(uintptr(C.CBytes(own)))
		}
		return nil
	})
}
