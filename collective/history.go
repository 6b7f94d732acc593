package collective

import "sync"

// historyLen exceeds the collectives that a rank queues ahead of its GPU in a
// step or two, so that the first call to differ is still there to be shown.
const historyLen = 256

// History is a rank's latest collectives, without its sends and receives.
//
// NCCL does not compare the ranks' calls: it hangs. A watchdog that collects the
// histories of a hung group learns from Compare whether that is why.
type History struct {
	First int    `json:"first"` // how many collectives came before Calls[0]
	Calls []Call `json:"calls"`
}

// Compare returns a *MismatchError for the first collective on which the
// histories, keyed by rank, disagree. It returns nil if there is none.
func Compare(histories map[int]History) error {
	var first *MismatchError
	firstAt := 0
	agreed := map[int]Call{}
	for _, h := range histories {
		for i, call := range h.Calls {
			at := h.First + i
			if other, seen := agreed[at]; !seen {
				agreed[at] = call
			} else if other != call && (first == nil || at < firstAt) {
				first, firstAt = &MismatchError{Calls: map[int]Call{}}, at
			}
		}
	}
	if first == nil {
		return nil
	}
	for rank, h := range histories {
		if i := firstAt - h.First; i >= 0 && i < len(h.Calls) {
			first.Calls[rank] = h.Calls[i]
		}
	}
	return first
}

// recorder keeps a History. It has a lock of its own, since it is read while a
// call is stuck.
type recorder struct {
	mu    sync.Mutex
	count int
	calls [historyLen]Call
}

func (r *recorder) add(ops []Op) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for i := range ops {
		if !ops[i].Kind.PointToPoint() {
			r.calls[r.count%historyLen] = ops[i].Call()
			r.count++
		}
	}
}

// History returns this rank's latest collectives. It may be called at any time,
// from any goroutine.
func (c *Comm) History() History {
	r := &c.recent
	r.mu.Lock()
	defer r.mu.Unlock()
	h := History{First: max(0, r.count-historyLen)}
	for i := h.First; i < r.count; i++ {
		h.Calls = append(h.Calls, r.calls[i%historyLen])
	}
	return h
}
