package pool

import (
	"bytes"
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"unsafe"
)

var errFull = errors.New("the driver has no more")

// driver hands out Go memory up to a limit, dirty unless it promises otherwise.
type driver struct {
	limit, held int
	chunks      map[unsafe.Pointer]int
	zeroed      int // bytes cleared through Fill
}

func view(p unsafe.Pointer, n int) []byte { return unsafe.Slice((*byte)(p), n) }

func newPool(t *testing.T, limit int, config Config) (*Pool, *driver) {
	d := &driver{limit: limit, chunks: map[unsafe.Pointer]int{}}
	config.Name = "test memory"
	config.Grow = func(n int) (unsafe.Pointer, error) {
		if d.held+n > d.limit {
			return nil, errFull
		}
		mem := make([]byte, n+Alignment)
		if !config.GrowsZeroed {
			mem = bytes.Repeat([]byte{0xEE}, len(mem))
		}
		p := unsafe.Pointer(&mem[-uintptr(unsafe.Pointer(&mem[0]))%Alignment])
		d.chunks[p], d.held = n, d.held+n
		return p, nil
	}
	config.Release = func(p unsafe.Pointer, n int) error {
		if d.chunks[p] != n {
			t.Errorf("released %d bytes at %p, where the chunk has %d", n, p, d.chunks[p])
		}
		delete(d.chunks, p)
		d.held -= n
		return nil
	}
	config.Fill = func(p unsafe.Pointer, value byte, n int) error {
		if value == 0 {
			d.zeroed += n
		}
		copy(view(p, n), bytes.Repeat([]byte{value}, n))
		return nil
	}
	config.Read = func(dst []byte, p unsafe.Pointer) error {
		copy(dst, view(p, len(dst)))
		return nil
	}
	return New(config), d
}

type fence struct {
	reached bool
	closes  int
	onSync  func()
}

func (f *fence) Reached() (bool, error) { return f.reached, nil }
func (f *fence) Close() error           { f.closes++; return nil }
func (f *fence) Sync(context.Context) error {
	if f.onSync != nil {
		f.onSync()
	}
	return nil
}

func alloc(t *testing.T, p *Pool, n int) unsafe.Pointer {
	t.Helper()
	ptr, err := p.Alloc(n)
	if err != nil {
		t.Fatal(err)
	}
	return ptr
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// model is one chunk as a row of cells of Alignment bytes. It has no blocks, so
// it needs no merging: a free block is a longest run of free cells.
type model []bool

func (m model) runs() (runs [][2]int) {
	for i := 0; i < len(m); i++ {
		start := i
		for i < len(m) && !m[i] {
			i++
		}
		if i > start {
			runs = append(runs, [2]int{start, i - start})
		}
	}
	return runs
}

// take returns the first cell and the length of the best fit, or a length of 0.
func (m model) take(cells, least int) (best [2]int) {
	for _, run := range m.runs() {
		if run[1] >= cells && (best[1] == 0 || run[1] < best[1]) {
			best = run
		}
	}
	if best[1]-cells >= least {
		best[1] = cells
	}
	m.set(best, true)
	return best
}

func (m model) set(run [2]int, used bool) {
	for i := range run[1] {
		m[run[0]+i] = used
	}
}

func TestPoolFollowsTheModel(t *testing.T) {
	const chunkBytes = 128 << 10
	type held struct {
		ptr   unsafe.Pointer
		bytes int
		run   [2]int
		mark  byte
		fence *fence
	}
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		padding := []int{1, 256, 700}[seed%3]
		p, d := newPool(t, chunkBytes, Config{ChunkBytes: chunkBytes, PaddingBytes: padding, GrowsZeroed: seed%2 == 0})
		cellsFor := func(n int) int { return (n + padding + Alignment - 1) / Alignment }
		m := make(model, chunkBytes/Alignment)
		base := alloc(t, p, 1) // stays, so that the one chunk is never released
		m.take(cellsFor(1), cellsFor(1))
		var live, waiting []held
		inUse, peak, refusals := 1, 1, 0
		intact := func(h held) {
			if bytes.Count(view(h.ptr, h.bytes), []byte{h.mark}) != h.bytes {
				t.Fatalf("seed %d: a block of %d bytes was written by another", seed, h.bytes)
			}
		}
		for op := range 2000 {
			waiting = slices.DeleteFunc(waiting, func(h held) bool {
				if intact(h); random.IntN(4) == 0 {
					h.fence.reached = true
					m.set(h.run, false)
				}
				return h.fence.reached
			})
			if len(live) == 0 || random.IntN(100) < 55 {
				h := held{bytes: 1 + random.IntN(1<<random.IntN(15)), mark: byte(1 + op%100)}
				h.run = m.take(cellsFor(h.bytes), cellsFor(1))
				var err error
				h.ptr, err = p.Alloc(h.bytes)
				if _, full := errors.AsType[*OutOfMemoryError](err); full && h.run[1] == 0 {
					refusals++
					continue
				}
				if err != nil || h.run[1] == 0 || h.ptr != unsafe.Add(base, h.run[0]*Alignment) {
					t.Fatalf("seed %d, op %d: %d bytes got %p, %v; the model has cells %v from %p", seed, op, h.bytes, h.ptr, err, h.run, base)
				}
				if bytes.Count(view(h.ptr, h.bytes), []byte{0}) != h.bytes {
					t.Fatalf("seed %d, op %d: a new block is not zero", seed, op)
				}
				copy(view(h.ptr, h.bytes), bytes.Repeat([]byte{h.mark}, h.bytes))
				live, inUse = append(live, h), inUse+h.bytes
			} else {
				i := random.IntN(len(live))
				h := live[i]
				intact(h)
				live, inUse = slices.Delete(live, i, i+1), inUse-h.bytes
				if h.fence = (&fence{reached: random.IntN(2) == 0}); h.fence.reached {
					m.set(h.run, false)
				} else {
					waiting = append(waiting, h)
				}
				check(t, p.Free(h.ptr, h.fence))
			}
			peak = max(peak, inUse)
			want := Stats{InUse: inUse, Peak: peak, Reserved: chunkBytes, Grows: 1}
			for _, run := range m.runs() {
				want.Free += run[1] * Alignment
				want.LargestFree = max(want.LargestFree, run[1]*Alignment-padding)
			}
			for _, h := range waiting {
				want.Waiting += h.bytes
			}
			if got := p.Stats(); got != want {
				t.Fatalf("seed %d, op %d: stats are %+v, want %+v", seed, op, got, want)
			}
		}
		check(t, p.Close())
		if refusals == 0 || d.held != 0 {
			t.Errorf("seed %d: ran out %d times and kept %d bytes; want some and none", seed, refusals, d.held)
		}
	}
}

func TestSteadyStepsAskTheDriverForNothing(t *testing.T) {
	p, _ := newPool(t, math.MaxInt, Config{ChunkBytes: 16 << 10})
	step := func() {
		var ptrs []unsafe.Pointer
		for _, n := range []int{100, 50_000, 3000, 9000, 1, 20_000, 3000} {
			ptrs = append(ptrs, alloc(t, p, n))
		}
		for _, ptr := range ptrs {
			check(t, p.Free(ptr))
		}
	}
	step()
	first := p.Stats()
	for range 50 {
		step()
	}
	if got := p.Stats(); got != first || got.Grows < 2 {
		t.Errorf("stats went from %+v to %+v", first, got)
	}
}

func TestFreshZeroPagesAreNotTouched(t *testing.T) {
	p, d := newPool(t, math.MaxInt, Config{ChunkBytes: 1 << 20, GrowsZeroed: true})
	check(t, p.Free(alloc(t, p, 1024)))
	if d.zeroed != 0 {
		t.Errorf("cleared %d fresh bytes", d.zeroed)
	}
	if alloc(t, p, 100_000); d.zeroed != 1024+defaultPaddingBytes {
		t.Errorf("cleared %d bytes, want just the earlier block and its guard", d.zeroed)
	}
}

func TestGuardCatchesEveryByteOfAnOverrun(t *testing.T) {
	for _, n := range []int{1, 255, 256, 1000} {
		for _, past := range []int{0, 1, 255} {
			p, _ := newPool(t, math.MaxInt, Config{ChunkBytes: 8192})
			ptr := alloc(t, p, n)
			view(ptr, n+past+1)[n+past] = 0
			if err := p.Free(ptr); !errors.Is(err, ErrOverrun) {
				t.Errorf("writing %d past %d bytes: got %v", past, n, err)
			}
			check(t, p.Close())
		}
	}
}

func TestLateOverrunsAreReported(t *testing.T) {
	p, _ := newPool(t, math.MaxInt, Config{ChunkBytes: 8192})
	ptr, f := alloc(t, p, 10), &fence{}
	check(t, p.Free(ptr, f))
	view(ptr, 11)[10], f.reached = 1, true // by work that was still queued
	if _, err := p.Alloc(1); !errors.Is(err, ErrOverrun) || !strings.Contains(err.Error(), "byte 10 of the block of 10 bytes") || f.closes != 1 {
		t.Errorf("got %v, and the fence was closed %d times", err, f.closes)
	}
	view(alloc(t, p, 10), 11)[10] = 1
	if err := p.Close(); !errors.Is(err, ErrOverrun) {
		t.Errorf("Close with a broken guard: got %v", err)
	}
}

func TestBadFreesAreNamed(t *testing.T) {
	p, _ := newPool(t, math.MaxInt, Config{ChunkBytes: 8192})
	freed, fenced, live := alloc(t, p, 10), alloc(t, p, 10), alloc(t, p, 100)
	check(t, errors.Join(p.Free(freed), p.Free(fenced, &fence{})))
	before := p.Stats()
	for ptr, want := range map[unsafe.Pointer]string{
		freed: "already freed", fenced: "already freed", unsafe.Add(live, 8): "8 bytes into a block of 100", unsafe.Pointer(new(int)): "not allocated here",
	} {
		f := &fence{}
		if err := p.Free(ptr, f); !errors.Is(err, ErrBadFree) || !strings.Contains(err.Error(), want) || f.closes != 1 {
			t.Errorf("got %v and %d closes, want %q and 1", err, f.closes, want)
		}
	}
	if p.Stats() != before {
		t.Errorf("bad frees changed %+v to %+v", before, p.Stats())
	}
}

func TestRunningOutGivesTheNumbers(t *testing.T) {
	p, _ := newPool(t, 1<<20, Config{ChunkBytes: 1 << 20})
	alloc(t, p, 200<<10)
	_, err := p.Alloc(3 << 20)
	const want = "out of test memory: asked for 3.00 MiB with 200.00 KiB in use, 1.00 MiB reserved, and a largest free block of 823.50 KiB: the driver has no more"
	if !errors.Is(err, errFull) || err.Error() != want {
		t.Errorf("got %v\nwant %s", err, want)
	}
	alloc(t, p, p.Stats().LargestFree)
	for _, n := range []int{-1, math.MaxInt} {
		if _, err := p.Alloc(n); err == nil {
			t.Errorf("allocated %d bytes", n)
		}
	}
}

func TestRoomIsMadeBeforeRunningOut(t *testing.T) {
	t.Run("by releasing idle chunks", func(t *testing.T) {
		p, _ := newPool(t, 100_000, Config{ChunkBytes: 4096})
		check(t, errors.Join(p.Free(alloc(t, p, 30_000)), p.Free(alloc(t, p, 40_000))))
		alloc(t, p, 99_000)
	})
	t.Run("by a chunk below the usual size", func(t *testing.T) {
		p, _ := newPool(t, 1024, Config{})
		alloc(t, p, 100)
	})
	t.Run("by waiting for work that itself uses the pool", func(t *testing.T) {
		p, _ := newPool(t, 8192, Config{ChunkBytes: 8192})
		small, large, f := alloc(t, p, 10), alloc(t, p, 7000), &fence{}
		f.onSync = func() { check(t, p.Free(small)); f.reached = true }
		check(t, p.Free(large, f))
		alloc(t, p, 7900)
	})
}

func TestClosedPool(t *testing.T) {
	p, d := newPool(t, math.MaxInt, Config{ChunkBytes: 4096})
	ptr, f := alloc(t, p, 10), &fence{}
	check(t, errors.Join(p.Free(alloc(t, p, 10), f), p.Close(), p.Free(ptr), p.Close()))
	if _, err := p.Alloc(1); !errors.Is(err, ErrClosed) || d.held != 0 || f.closes != 1 {
		t.Errorf("got %v, with %d bytes held and %d closes of the fence", err, d.held, f.closes)
	}
}

func TestGoroutinesShareAPool(t *testing.T) {
	p, _ := newPool(t, math.MaxInt, Config{ChunkBytes: 16 << 10})
	var group sync.WaitGroup
	for id := range 8 {
		group.Go(func() {
			for n := 1; n < 9000; n += 97 {
				ptr, err := p.Alloc(n)
				if err != nil {
					t.Error(err)
					return
				}
				mine := bytes.Repeat([]byte{byte(id)}, n)
				if copy(view(ptr, n), mine); !bytes.Equal(view(ptr, n), mine) || p.Free(ptr) != nil {
					t.Error("a block was shared")
				}
			}
		})
	}
	group.Wait()
	if s := p.Stats(); s.InUse != 0 || s.Free != s.Reserved {
		t.Errorf("after freeing all: %+v", s)
	}
}
