package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/member/vault"
)

// The tests' state then lies in several parts.
func init() { partBytes = hugePageBytes }

// hosts is the launchers' memory, by the host's name.
type hosts map[string]*vault.Vault

func newHosts(t *testing.T, names ...string) hosts {
	h := hosts{}
	for _, name := range names {
		v, err := vault.Open()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(v.Close)
		h[name] = v
	}
	return h
}

// remember resumes a job on some hosts, one name for each rank, and checks that its state is that of
// step from. It then copies the steps up to last, of which it rejects one.
func (h hosts) remember(j *job, epoch uint64, placed []string, from, last, rejected int) {
	j.t.Helper()
	j.world = len(placed)
	var copied sync.WaitGroup
	copied.Add(j.world)
	j.must(j.run(func(ctx context.Context, r rank) error {
		leave := sync.OnceFunc(copied.Done)
		defer leave()
		client := h[placed[r.Comm.Rank()]].Client()
		loaded, err := r.Load(ctx, Resume{Job: "job", Vault: client, Epoch: epoch}, func(*Manifest) ([]Piece, error) { return r.pieces, nil })
		if err != nil || (loaded == nil) != (from == 0) || from > 0 && (loaded.Step != from || string(loaded.Blobs.Shared[""]) != string(ownState(from))) {
			return errors.Join(err, fmt.Errorf("loaded %+v, want step %d", loaded, from))
		}
		for _, p := range r.pieces {
			if got, err := device.Download(ctx, r.Device.Stream(), p.Data); err != nil || from > 0 && !slices.Equal(got, r.values(from, p)) {
				return errors.Join(err, fmt.Errorf("slot %s of tensor %d from %d is wrong", p.Slot, p.Tensor, p.First))
			}
		}
		comm, err := r.Comm.Split(ctx, 0, r.Comm.Rank())
		if err != nil {
			return err
		}
		k, err := r.NewKeeper(ctx, KeeperConfig{Vault: client, Epoch: epoch, Comm: comm, Hosts: placed, Always: true, Room: 1 << 30}, r.pieces)
		if err != nil {
			return err
		}
		defer k.Close(false)
		var before *Copy
		for step := from + 1; step <= last && err == nil; step++ {
			c := &Copy{Step: step, Blobs: request(step).Blobs, Began: time.Now()}
			err = r.set(ctx, step)
			k.Keep(c)
			if before != nil && before.Step == rejected && r.leads() {
				before.Reject()
			} else if before != nil {
				before.Confirm(Clocks{"": {Applied: int64(before.Step)}}, r.Position())
			}
			err, before = errors.Join(err, k.Fence(func(ready <-chan struct{}) error { <-ready; return nil })), c
			if k.replicas != nil { // So the second copies are of every step. The background waits for c's verdict.
				<-k.replicas.done
			}
		}
		leave()
		copied.Wait()
		return errors.Join(err, r.Device.Stream().Sync(ctx))
	}))
}

func TestMemoryRestoresOntoOtherRanksAndOutlivesAHost(t *testing.T)    { outlivesAHost(t, false) }
func TestGPUMemoryRestoresOntoOtherRanksAndOutlivesAHost(t *testing.T) { outlivesAHost(t, true) }

func outlivesAHost(t *testing.T, gpu bool) {
	h, j := newHosts(t, "a", "b", "c"), newJob(t, t.TempDir(), 0)
	j.resume.Job, j.gpu = "job", gpu
	h.remember(j, 1, []string{"a", "a", "b", "c", "b"}, 0, 5, 0) // The last is never confirmed.
	h.remember(j, 2, []string{"c", "b", "b"}, 4, 4, 0)
	h.remember(j, 3, []string{"c", "b"}, 4, 8, 7) // One rank's word is enough to reject.
	h.remember(j, 4, []string{"b"}, 6, 12, 0)
	if kept, _ := h["b"].Client().List(j.out); len(kept) != 2 {
		t.Errorf("one rank holds %d slots", len(kept))
	}
	if Latest(j.out) != 0 || len(j.warnings) > 0 {
		t.Errorf("the disk has step %d, and the warnings are %q", Latest(j.out), j.warnings)
	}

	kept, _ := Survey(h["b"].Client(), j.out)
	if r, err := Rescue(h["b"].Client(), j.out, Whole(kept)); err != nil || r.Step != 11 {
		t.Fatalf("it rescued %+v: %v", r, err)
	}
	j.world = 3
	j.must(j.load(0, 11))
}

func TestMemoryYieldsToWhatTheJobHasDoneSince(t *testing.T) {
	start := func(t *testing.T) (hosts, *job) {
		h, j := newHosts(t, "a"), newJob(t, t.TempDir(), 2)
		j.resume.Job = "job"
		j.mustSave(1, 2)
		h.remember(j, 1, []string{"a", "a"}, 2, 7, 0)
		j.resume.Vault, j.resume.Epoch = h["a"].Client(), 2
		j.must(j.load(0, 6))
		return h, j
	}
	wantFreed := func(t *testing.T, h hosts, j *job) {
		if kept, _ := h["a"].Client().List(j.out); len(kept) > 0 {
			t.Errorf("%d slots are left", len(kept))
		}
	}
	t.Run("going back", func(t *testing.T) {
		h, j := start(t)
		j.must(j.load(1, 1))
		wantFreed(t, h, j)
	})
	t.Run("going back while its host was away", func(t *testing.T) {
		h, j := start(t)
		away := newJob(t, j.out, 2)
		away.must(away.load(2, 2))
		j.must(j.load(0, 2))
		wantFreed(t, h, j)
	})
	t.Run("a checkpoint while its host was away", func(t *testing.T) {
		_, j := start(t)
		j.mustSave(3)
		j.must(j.load(0, 3))
	})
	t.Run("but not to one that has gone with its host", func(t *testing.T) {
		_, j := start(t)
		j.resume.Step = 8
		j.must(j.load(0, 6))
		j.wantWarning("the checkpoint of step 8 is on none of these hosts", "step 6 in memory")
	})
	t.Run("a damaged label", func(t *testing.T) {
		h, j := start(t)
		files, _ := h["a"].Client().List(j.out)
		info, _ := files[0].Stat()
		if _, err := files[0].WriteAt([]byte("x"), info.Size()-100); err != nil {
			t.Fatal(err)
		}
		j.must(j.load(0, 2))
	})
}

func TestCopiesAreAsFrequentAsIsNearlyFree(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct {
		cost
		gap int
	}{
		{cost{step: 100 * ms, lost: ms, busy: 50 * ms}, 1},
		{cost{step: 100 * ms, lost: ms, busy: 250 * ms}, 3}, // It is hidden, but takes longer than a step.
		{cost{step: 100 * ms, lost: 19 * ms, busy: 19 * ms}, 10},
		{cost{lost: time.Hour}, longestGap},
	} {
		var p pace
		for range 3 {
			p.next(c.cost, c.step)
		}
		if gap := p.next(cost{step: ms, lost: time.Hour}, ms); gap != c.gap { // One interruption does not count.
			t.Errorf("%+v gives a gap of %d, want %d", c.cost, gap, c.gap)
		}
	}
}

func TestAGPUCopiesLessOftenOnlyForACostThatLasts(t *testing.T) {
	const step = 50 * time.Millisecond
	p := pace{recall: gpuRecall}
	after := func(lasting, lost time.Duration) (gap int) {
		for range lasting / step {
			gap = p.next(cost{step: step, lost: lost}, step)
		}
		return gap
	}
	const slow = 3500 * time.Microsecond
	got := []int{after(3*time.Second, slow), after(time.Minute, 0), after(3*time.Second, slow), after(3*time.Second, slow), after(step, 0)}
	if want := []int{1, 1, 1, 4, 1}; !slices.Equal(got, want) {
		t.Errorf("the gaps are %v, want %v", got, want)
	}
}

func TestSecondCopiesAreOnAnotherHostAndNeedThreeRoundsAtMost(t *testing.T) {
	for _, placed := range []string{"ab", "aab", "abab", "abc", "aaabcc", "abcd", "abcdeedcba"} {
		var names []string
		for _, name := range placed {
			names = append(names, string(name))
		}
		r := newRing(names)
		for rank, holder := range r.holder {
			if names[rank] == names[holder] || r.round(rank) == r.round(holder) || r.round(rank) >= 2+r.hosts%2 {
				t.Errorf("on %s, rank %d sends to %d in round %d, which sends in round %d", placed, rank, holder, r.round(rank), r.round(holder))
			}
		}
	}
}
