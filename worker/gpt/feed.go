package gpt

import (
	"context"
	"errors"
	"fmt"

	"github.com/drover-ml/drover/device"
)

const (
	// feedSlots is how many micro-batches the host may be ahead of the device.
	feedSlots = 4
	// slotWords is the int32 in a slot for each token: itself, its target, and a
	// pair for the embedding's gradient.
	slotWords = 4
)

// feed carries micro-batches to the device through a ring of pinned slots, so
// that the host prepares the next ones while the device works on this one.
type feed struct {
	pinned device.Buffer
	copied [feedSlots]device.Event // reached once a slot may be written again
	slot   int
	rows   int     // staged in that slot, or 0
	counts []int32 // for each token of the vocabulary
}

// batch is a micro-batch in a slot or on the device.
type batch struct{ tokens, targets, pairs device.Buffer }

func splitBatch(b device.Buffer, rows int) batch {
	return batch{b.Slice(0, rows), b.Slice(rows, 2*rows), b.Slice(2*rows, slotWords*rows)}
}

func (f *feed) open(dev device.Device, rows, vocab int) (err error) {
	f.counts = make([]int32, vocab)
	if f.pinned, err = dev.AllocPinned(device.Int32, feedSlots*slotWords*rows); err != nil {
		return err
	}
	for i := range f.copied {
		if f.copied[i], err = dev.NewEvent(); err != nil {
			return err
		}
	}
	return nil
}

func (f *feed) close(dev device.Device) (err error) {
	for _, e := range f.copied {
		if e != nil {
			err = errors.Join(err, e.Close())
		}
	}
	if f.pinned.Len() > 0 {
		err = errors.Join(err, dev.Free(f.pinned, dev.Stream()))
	}
	*f = feed{}
	return err
}

func (f *feed) staged() device.Buffer {
	first := f.slot * (f.pinned.Len() / feedSlots)
	return f.pinned.Slice(first, first+slotWords*f.rows)
}

// stage returns the next slot's tokens and targets, once the device has read what it last held.
func (f *feed) stage(ctx context.Context, rows int) (tokens, targets []int32, err error) {
	if err := f.copied[f.slot].Sync(ctx); err != nil {
		return nil, nil, err
	}
	f.rows = rows
	b := splitBatch(f.staged(), rows)
	return device.Elements[int32](b.tokens), device.Elements[int32](b.targets), nil
}

// send queues the copy of the staged slot to dst. It checks the tokens first,
// since a GPU would read out of bounds. The pairs are made only for a backward pass.
func (f *feed) send(s device.Stream, dst device.Buffer, backward bool) (batch, error) {
	src, rows := f.staged(), f.rows
	if rows == 0 {
		return batch{}, errors.New("no micro-batch is staged: call Stage before each Train or Eval")
	}
	f.rows = 0
	b := splitBatch(src, rows)
	tokens, targets := device.Elements[int32](b.tokens), device.Elements[int32](b.targets)
	for i, token := range tokens {
		if token < 0 || int(token) >= len(f.counts) {
			return batch{}, fmt.Errorf("token %d of the micro-batch is %d, outside the vocabulary of %d", i, token, len(f.counts))
		}
		if int(targets[i]) >= len(f.counts) {
			return batch{}, fmt.Errorf("target %d of the micro-batch is %d, outside the vocabulary of %d", i, targets[i], len(f.counts))
		}
	}
	if backward {
		f.sortPairs(device.Elements[int32](b.pairs), tokens)
	} else {
		src = src.Slice(0, 2*rows)
	}
	s.Copy(dst.Slice(0, src.Len()), src)
	s.Record(f.copied[f.slot])
	f.slot = (f.slot + 1) % feedSlots
	return splitBatch(dst, rows), nil
}

// sortPairs lists (token, row) in order, by a counting sort.
func (f *feed) sortPairs(pairs, tokens []int32) {
	clear(f.counts)
	for _, token := range tokens {
		f.counts[token]++
	}
	var before int32
	for token, count := range f.counts {
		f.counts[token] = before
		before += count
	}
	for row, token := range tokens {
		at := 2 * int(f.counts[token])
		f.counts[token]++
		pairs[at], pairs[at+1] = token, int32(row)
	}
}
