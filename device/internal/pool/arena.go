package pool

import (
	"cmp"
	"slices"
	"unsafe"

	"github.com/google/btree"
)

// chunk is the memory from one call to Grow.
type chunk struct {
	base   unsafe.Pointer
	bytes  int
	dirty  int // bytes from here on are known to be zero
	serial int
	first  *block
}

// block is a part of a chunk. A chunk's blocks cover it, in a list by address,
// and no two free ones are neighbours.
type block struct {
	chunk         *chunk
	offset, bytes int
	asked         int // the bytes that its user may touch
	free          bool
	prev, next    *block
}

func (b *block) ptr() unsafe.Pointer { return unsafe.Add(b.chunk.base, b.offset) }

// arena splits and merges blocks, without touching their memory.
type arena struct {
	chunks        []*chunk
	bySize        *btree.BTreeG[*block] // the free blocks
	leastBytes    int                   // a smaller remainder is not split off
	serial        int
	reservedBytes int
	freeBytes     int
}

// newArena breaks ties in size by age and offset, not by address, so that the
// same requests get the same places in every run.
func newArena(leastBytes int) arena {
	return arena{leastBytes: leastBytes, bySize: btree.NewG(8, func(a, b *block) bool {
		return cmp.Or(cmp.Compare(a.bytes, b.bytes), cmp.Compare(a.chunk.serial, b.chunk.serial), cmp.Compare(a.offset, b.offset)) < 0
	})}
}

func (a *arena) add(c *chunk) {
	a.serial++
	c.serial, c.first = a.serial, &block{chunk: c, bytes: c.bytes}
	a.chunks = append(a.chunks, c)
	a.reservedBytes += c.bytes
	a.list(c.first)
}

// take returns the best fit for bytes, or nil.
func (a *arena) take(bytes int) *block {
	var b *block
	a.bySize.AscendGreaterOrEqual(&block{chunk: &chunk{}, bytes: bytes}, func(fit *block) bool {
		b = fit
		return false
	})
	if b == nil {
		return nil
	}
	a.unlist(b)
	if b.bytes-bytes >= a.leastBytes {
		rest := &block{chunk: b.chunk, offset: b.offset + bytes, bytes: b.bytes - bytes, prev: b, next: b.next}
		if b.next != nil {
			b.next.prev = rest
		}
		b.bytes, b.next = bytes, rest
		a.list(rest)
	}
	return b
}

// give is the reverse of take.
func (a *arena) give(b *block) {
	if b.next != nil && b.next.free {
		a.unlist(b.next)
		b.absorbNext()
	}
	if b.prev != nil && b.prev.free {
		b = b.prev
		a.unlist(b)
		b.absorbNext()
	}
	a.list(b)
}

func (b *block) absorbNext() {
	b.bytes, b.next = b.bytes+b.next.bytes, b.next.next
	if b.next != nil {
		b.next.prev = b
	}
}

func (a *arena) list(b *block) {
	b.free = true
	a.freeBytes += b.bytes
	a.bySize.ReplaceOrInsert(b)
}

func (a *arena) unlist(b *block) {
	b.free = false
	a.freeBytes -= b.bytes
	a.bySize.Delete(b)
}

// removeIdle forgets the chunks that are wholly free, and returns them.
func (a *arena) removeIdle() (idle []*chunk) {
	a.chunks = slices.DeleteFunc(a.chunks, func(c *chunk) bool {
		if !c.first.free || c.first.next != nil {
			return false
		}
		a.unlist(c.first)
		a.reservedBytes -= c.bytes
		idle = append(idle, c)
		return true
	})
	return idle
}

func (a *arena) largest() int {
	if b, ok := a.bySize.Max(); ok {
		return b.bytes
	}
	return 0
}

func (a *arena) holds(p unsafe.Pointer) bool {
	return slices.ContainsFunc(a.chunks, func(c *chunk) bool { return uintptr(p)-uintptr(c.base) < uintptr(c.bytes) })
}
