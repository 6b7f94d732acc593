package collective_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/device"
)

var errInjected = errors.New("injected")

func want(what string, got, cause error) error {
	if !errors.Is(got, cause) {
		return fmt.Errorf("%s gave %q, want %q", what, fmt.Sprint(got), cause.Error())
	}
	return nil
}

func TestAbortAndCloseReachSubgroupsButNotParents(t *testing.T) {
	commtest.Run(t, 1, func(ctx context.Context, r *commtest.Rank) error {
		child, err1 := r.Comm.Split(ctx, 0, 0)
		sibling, err2 := r.Comm.Split(ctx, 0, 0)
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		grandchild, err := child.Split(ctx, 0, 0)
		if err != nil {
			return err
		}
		child.Abort(errInjected)
		return errors.Join(
			want("the grandchild", grandchild.Do(ctx, collective.Barrier()), errInjected),
			r.Comm.Do(ctx, collective.Barrier()), sibling.Do(ctx, collective.Barrier()), r.Comm.Close(),
			want("the sibling", sibling.Do(ctx, collective.Barrier()), collective.ErrClosed), sibling.Close())
	})
}

func TestSubgroupsRunBesideEachOther(t *testing.T) {
	commtest.RunOn(t, []string{"a", "a", "b", "b"}, func(ctx context.Context, r *commtest.Rank) error {
		row, err1 := r.Comm.Split(ctx, r.ID/2, 0)
		column, err2 := r.Comm.Split(ctx, r.ID%2, 0)
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		var both sync.WaitGroup
		for comm, total := range map[*collective.Comm]int{row: r.ID + (r.ID ^ 1), column: r.ID + (r.ID ^ 2)} {
			both.Go(func() {
				for range 50 {
					x := []int32{int32(r.ID)}
					if err := comm.Do(ctx, collective.AllReduce(device.Of(x), device.Of(x), collective.Sum)); err != nil || int(x[0]) != total {
						t.Errorf("rank %d got %d, want %d: %v", r.ID, x[0], total, err)
					}
				}
			})
		}
		both.Wait()
		return nil
	})
}

func TestAContextMayEndOnceItsCallHas(t *testing.T) {
	commtest.Run(t, 2, func(ctx context.Context, r *commtest.Rank) error {
		brief, cancel := context.WithCancel(ctx)
		err := r.Comm.Do(brief, collective.Barrier())
		cancel()
		return errors.Join(err, r.Comm.Do(ctx, collective.Barrier()))
	})
}

func TestAFailedMainStreamFailsTheGroup(t *testing.T) {
	commtest.Run(t, 1, func(ctx context.Context, r *commtest.Rank) error {
		r.Device.Stream().(device.HostStream).Run(func() error { return errInjected })
		return errors.Join(want("Do", r.Comm.Do(ctx, collective.Barrier()), errInjected), want("Err", r.Comm.Err(), errInjected))
	})
}

func TestHistoriesAreComparedWhereTheyOverlap(t *testing.T) {
	// Rank 3 has not got as far as the difference, and rank 4 has forgotten it.
	record := func(calls, oddAt int) (h collective.History) {
		commtest.Run(t, 1, func(ctx context.Context, r *commtest.Rank) error {
			for i := range calls {
				b := device.Of(make([]byte, 1+i%7))
				ops := []collective.Op{collective.Broadcast(b, 0)}
				if i >= oddAt {
					ops[0] = collective.Barrier()
				}
				if i%(calls/10) == 0 { // ranks differ in their messages, which do not count
					ops = append(ops, collective.Send(b, 0), collective.Recv(device.Of(make([]byte, b.Len())), 0))
				}
				if err := r.Comm.Do(ctx, ops...); err != nil {
					return err
				}
			}
			h = r.Comm.History()
			return nil
		})
		return h
	}
	histories := map[int]collective.History{1: record(420, 1000), 2: record(401, 1000), 3: record(399, 1000), 4: record(900, 1000)}
	if err := collective.Compare(histories); err != nil {
		t.Fatal(err)
	}
	histories[0] = record(410, 400)
	mismatch, ok := errors.AsType[*collective.MismatchError](collective.Compare(histories))
	if !ok || mismatch.Odd() != 0 || !slices.Equal(slices.Sorted(maps.Keys(mismatch.Calls)), []int{0, 1, 2}) || mismatch.Calls[2].Len != 1+400%7 {
		t.Errorf("got %v", mismatch)
	}
}
