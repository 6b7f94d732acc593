// Package pool hands out blocks of memory cut from a few large chunks, so that
// a steady training step asks the driver for nothing.
//
// A request takes the smallest free block that fits and splits off the rest; a
// freed block merges with its free neighbours, but only once no stream can
// still touch it. A guard follows the last byte of every block in use. The
// bookkeeping is on the host, so the memory itself may be a GPU's.
package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"
	"unsafe"
)

// Alignment divides the address of every block.
const Alignment = 256

const (
	defaultChunkBytes   = 64 << 20
	defaultPaddingBytes = 256
	pageBytes           = 2 << 20 // drivers hand out large blocks in this unit
	guardByte           = 0xA5
	fenceTimeout        = 30 * time.Second
)

// Config connects a pool to a kind of memory. The pool calls these functions
// one at a time, and each must have taken effect when it returns.
type Config struct {
	// Name says which memory this is, in errors: "GPU memory".
	Name string
	// Grow returns a new chunk at a multiple of Alignment.
	Grow func(bytes int) (unsafe.Pointer, error)
	// Release gives a chunk back. Before Close it is called only after Grow
	// has failed, because a driver may wait for the whole device to do it.
	Release func(p unsafe.Pointer, bytes int) error
	// Fill sets bytes at p, which need not be aligned.
	Fill func(p unsafe.Pointer, value byte, bytes int) error
	// Read copies len(dst) bytes from p.
	Read func(dst []byte, p unsafe.Pointer) error
	// GrowsZeroed says that a new chunk reads as zero. Its pages are then left
	// untouched until their first user touches them.
	GrowsZeroed bool
	// ChunkBytes is the size of the chunks that small blocks share; a block of
	// more than a quarter of it gets a chunk to fit. The default is 64 MiB.
	ChunkBytes int
	// PaddingBytes is the least length of a guard. The default is 256.
	PaddingBytes int
}

// Fence is a point in a stream; a device.Event is one.
type Fence interface {
	Reached() (bool, error)
	Sync(context.Context) error
	Close() error
}

// Stats describes a pool. Sizes are in bytes.
type Stats struct {
	InUse       int // asked for and not yet freed
	Peak        int // the most that InUse has been
	Waiting     int // freed, but behind a fence that was not reached when last asked
	Reserved    int // held in chunks
	Free        int // in free blocks
	LargestFree int // the largest request that would not call Grow
	Grows       int // successful calls to Grow
}

// Pool is safe for concurrent use.
type Pool struct {
	config Config

	mu      sync.Mutex
	arena   arena
	live    map[unsafe.Pointer]*block
	waiting []fenced
	stats   Stats
	scratch []byte // a guard being checked
	closed  bool
}

// fenced is a freed block that streams may still touch.
type fenced struct {
	block  *block
	fences []Fence
}

// New returns an empty pool.
func New(config Config) *Pool {
	config.ChunkBytes = roundUp(cmp.Or(config.ChunkBytes, defaultChunkBytes), Alignment)
	config.PaddingBytes = cmp.Or(config.PaddingBytes, defaultPaddingBytes)
	p := &Pool{config: config, live: map[unsafe.Pointer]*block{}}
	p.arena = newArena(p.span(1))
	p.scratch = make([]byte, config.PaddingBytes+Alignment)
	return p
}

// span returns the room that a request takes with its guard.
func (p *Pool) span(bytes int) int { return roundUp(bytes+p.config.PaddingBytes, Alignment) }

// Alloc returns zeroed memory, or nil for no bytes. Running out is an
// *OutOfMemoryError. It may also report the overrun of a block whose fences
// have been reached since it was freed.
func (p *Pool) Alloc(bytes int) (unsafe.Pointer, error) {
	if bytes == 0 {
		return nil, nil
	}
	if bytes < 0 || bytes > math.MaxInt/2 {
		return nil, fmt.Errorf("%s: cannot allocate %d bytes", p.config.Name, bytes)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	b, err := p.find(bytes)
	if err != nil {
		return nil, err
	}
	b.asked = bytes
	if err := p.prepare(b); err != nil {
		p.arena.give(b)
		return nil, fmt.Errorf("%s: clear a new block: %w", p.config.Name, err)
	}
	p.live[b.ptr()] = b
	p.stats.InUse += bytes
	p.stats.Peak = max(p.stats.Peak, p.stats.InUse)
	return b.ptr(), nil
}

// find takes a block for a request, by ever more costly means.
func (p *Pool) find(bytes int) (*block, error) {
	span := p.span(bytes)
	wanted := p.config.ChunkBytes
	if span > wanted/4 {
		wanted = roundUp(span, min(pageBytes, p.config.ChunkBytes))
	}
	var refusal error
	for _, makeRoom := range []func() error{
		p.reclaim,
		func() error { refusal = p.grow(wanted); return nil },
		p.awaitFences,
		func() error {
			err := p.releaseIdle()
			refusal = p.grow(span)
			return err
		},
	} {
		if p.closed { // checked each time round, since awaitFences unlocks
			return nil, fmt.Errorf("%s: %w", p.config.Name, ErrClosed)
		}
		if err := makeRoom(); err != nil {
			return nil, err
		}
		if b := p.arena.take(span); b != nil {
			return b, nil
		}
	}
	return nil, &OutOfMemoryError{Name: p.config.Name, Asked: bytes, Stats: p.snapshot(), Cause: refusal}
}

func (p *Pool) grow(bytes int) error {
	base, err := p.config.Grow(bytes)
	if err != nil {
		return err
	}
	if uintptr(base)%Alignment != 0 {
		return errors.Join(fmt.Errorf("the chunk at %p is not aligned to %d bytes", base, Alignment), p.config.Release(base, bytes))
	}
	c := &chunk{base: base, bytes: bytes, dirty: bytes}
	if p.config.GrowsZeroed {
		c.dirty = 0
	}
	p.arena.add(c)
	p.stats.Grows++
	return nil
}

// prepare zeroes a block and writes its guard.
func (p *Pool) prepare(b *block) error {
	stale := min(b.asked, b.chunk.dirty-b.offset)
	b.chunk.dirty = max(b.chunk.dirty, b.offset+b.bytes)
	if stale > 0 {
		if err := p.config.Fill(b.ptr(), 0, stale); err != nil {
			return err
		}
	}
	return p.config.Fill(unsafe.Add(b.ptr(), b.asked), guardByte, p.span(b.asked)-b.asked)
}

// Free takes back a block from Alloc, and the fences, which it will close. The
// block is not handed out again until they are all reached. Its guard is checked
// then, so an overrun is reported by this call or by a later Alloc, Free or Close.
func (p *Pool) Free(ptr unsafe.Pointer, fences ...Fence) error {
	if ptr == nil {
		return closeAll(fences)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed { // Close freed everything, and deferred calls come in any order
		return closeAll(fences)
	}
	b := p.live[ptr]
	if b == nil {
		return errors.Join(p.badFree(ptr), closeAll(fences))
	}
	delete(p.live, ptr)
	p.stats.InUse -= b.asked
	p.stats.Waiting += b.asked
	p.waiting = append(p.waiting, fenced{b, slices.Clone(fences)})
	return p.reclaim()
}

func (p *Pool) badFree(ptr unsafe.Pointer) error {
	why := "was not allocated here"
	if p.arena.holds(ptr) {
		why = "was already freed"
	}
	for start, b := range p.live {
		if into := uintptr(ptr) - uintptr(start); into < uintptr(b.asked) {
			why = fmt.Sprintf("is %d bytes into a block of %d; free the whole buffer, not a view of it", into, b.asked)
		}
	}
	return fmt.Errorf("%s: %w: %p %s", p.config.Name, ErrBadFree, ptr, why)
}

// reclaim frees the waiting blocks whose fences are reached. A fence's failure
// is for its stream to report; here it only matters that the work has ended.
func (p *Pool) reclaim() error {
	var errs []error
	p.waiting = slices.DeleteFunc(p.waiting, func(w fenced) bool {
		for _, f := range w.fences {
			if reached, _ := f.Reached(); !reached {
				return false
			}
		}
		errs = append(errs, closeAll(w.fences), p.checkGuard(w.block))
		p.stats.Waiting -= w.block.asked
		p.arena.give(w.block)
		return true
	})
	return errors.Join(errs...)
}

// awaitFences waits a while for every waiting block. It unlocks meanwhile,
// since the work before a fence may itself need the pool.
func (p *Pool) awaitFences() error {
	mine := p.waiting
	p.waiting = nil
	p.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), fenceTimeout)
	defer cancel()
	for _, w := range mine {
		for _, f := range w.fences {
			_ = f.Sync(ctx) // reclaim asks again
		}
	}
	p.mu.Lock()
	p.waiting = append(mine, p.waiting...)
	if p.closed {
		return p.dropWaiting()
	}
	return p.reclaim()
}

func (p *Pool) dropWaiting() error {
	var errs []error
	for _, w := range p.waiting {
		errs = append(errs, closeAll(w.fences))
	}
	p.waiting, p.stats.Waiting = nil, 0
	return errors.Join(errs...)
}

func (p *Pool) releaseIdle() error {
	var errs []error
	for _, c := range p.arena.removeIdle() {
		errs = append(errs, p.config.Release(c.base, c.bytes))
	}
	return errors.Join(errs...)
}

func (p *Pool) checkGuard(b *block) error {
	guard := p.scratch[:p.span(b.asked)-b.asked]
	if err := p.config.Read(guard, unsafe.Add(b.ptr(), b.asked)); err != nil {
		return fmt.Errorf("%s: read the guard of the block at %p: %w", p.config.Name, b.ptr(), err)
	}
	if i := slices.IndexFunc(guard, func(x byte) bool { return x != guardByte }); i >= 0 {
		return fmt.Errorf("%s: %w: byte %d of the block of %d bytes at %p was written", p.config.Name, ErrOverrun, b.asked+i, b.asked, b.ptr())
	}
	return nil
}

// Stats describes the pool as it is now.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.snapshot()
}

func (p *Pool) snapshot() Stats {
	s := p.stats
	s.Reserved, s.Free = p.arena.reservedBytes, p.arena.freeBytes
	s.LargestFree = max(0, p.arena.largest()-p.config.PaddingBytes)
	return s
}

// Close checks the guards of the blocks still in use, and releases all memory.
// No stream may touch that memory any more.
func (p *Pool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	// One broken guard is enough to report, and a lost GPU would break them all.
	var broken error
	for _, w := range p.waiting {
		p.live[w.block.ptr()] = w.block
	}
	for _, b := range p.live {
		if broken = p.checkGuard(b); broken != nil {
			break
		}
	}
	errs := []error{broken, p.dropWaiting()}
	for _, c := range p.arena.chunks {
		errs = append(errs, p.config.Release(c.base, c.bytes))
	}
	clear(p.live)
	p.arena, p.stats.InUse = newArena(p.span(1)), 0
	return errors.Join(errs...)
}

func closeAll(fences []Fence) error {
	var errs []error
	for _, f := range fences {
		errs = append(errs, f.Close())
	}
	return errors.Join(errs...)
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }
