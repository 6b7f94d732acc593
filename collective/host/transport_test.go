package host_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/collective/host"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cpu"
	"github.com/drover-ml/drover/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

var secret = []byte("secret")

// join connects a process that the harness started.
func join(t *testing.T, r harness.Rank, cfg host.Config) *collective.Comm {
	t.Helper()
	cfg.Rank, cfg.World, cfg.Secret, cfg.Exchange = r.ID, r.World, secret, commtest.ExchangeIn(r.Dir, r.ID, r.World)
	if cfg.Warn == nil {
		cfg.Warn = func(message string) { t.Error(message) }
	}
	transport, err := host.Connect(t.Context(), cfg)
	must(t, err)
	comm, err := collective.New(cpu.Open(), transport)
	must(t, err)
	return comm
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantText(err error, texts ...string) error {
	for _, text := range texts {
		if got := fmt.Sprint(err); !strings.Contains(got, text) {
			return fmt.Errorf("the error %q lacks %q", got, text)
		}
	}
	return nil
}

func wantPeer(err error, rank int, lost bool) error {
	if peer, ok := errors.AsType[*collective.PeerError](err); !ok || peer.Rank != rank || peer.Lost != lost {
		return fmt.Errorf("got %q (%s), want a PeerError for rank %d with Lost %v", fmt.Sprint(err), fmt.Sprintf("%#v", peer), rank, lost)
	}
	return nil
}

func sum(n int) collective.Op {
	b := device.Of(make([]float32, n))
	return collective.AllReduce(b, b, collective.Sum)
}

// Ranks 0 and 1 are amid all-reduces with rank 2 in a subgroup that numbers them
// backwards. Rank 3 waits only for rank 0, which leaves as soon as it fails.
func TestAKilledRankIsNamedAndNotItsVictims(t *testing.T) {
	for _, layout := range []string{"aaaa", "abcd", "abab"} {
		t.Run(layout, func(t *testing.T) {
			ranks, _ := harness.StartRanks(t, make([]*harness.Host, 4), func(t *testing.T, r harness.Rank) {
				comm := join(t, r, host.Config{Hosts: strings.Split(layout, "")})
				defer comm.Close()
				sub, err := comm.Split(t.Context(), r.ID/3, -r.ID)
				must(t, err)
				must(t, sub.Do(t.Context(), collective.Barrier()))
				fmt.Println("running")
				for op := sum(1 << 18); err == nil && r.ID != 3; {
					err = sub.Do(t.Context(), op)
				}
				if r.ID == 3 {
					err = comm.Do(t.Context(), collective.Recv(device.Of([]byte{0}), 0))
				}
				comm.Abort(err)
				must(t, wantPeer(err, 2, true))
			})
			for _, p := range ranks {
				p.AwaitOutput("running")
			}
			harness.Kill(t, ranks[2].PID())
			for _, rank := range []int{0, 1, 3} {
				ranks[rank].WantExit(0)
			}
		})
	}
}

func TestTheLastCallEndsAlthoughAPeerHasExited(t *testing.T) {
	for _, layout := range []string{"aa", "ab"} {
		t.Run(layout, func(t *testing.T) {
			harness.Ranks(t, 2, func(t *testing.T, r harness.Rank) {
				comm, pid := join(t, r, host.Config{Hosts: strings.Split(layout, "")}), []int64{int64(os.Getpid())}
				last := []int32{42}
				if r.ID == 0 {
					must(t, comm.Do(t.Context(), collective.Send(device.Of(pid), 1), collective.Send(device.Of(last), 1)))
					return // without Close
				}
				must(t, comm.Do(t.Context(), collective.Recv(device.Of(pid), 0)))
				harness.Eventually(t, "rank 0 to exit", func() bool { return !harness.Alive(int(pid[0])) })
				last[0] = 0
				if must(t, comm.Do(t.Context(), collective.Recv(device.Of(last), 0))); last[0] != 42 {
					t.Errorf("received %d", last[0])
				}
				must(t, wantPeer(comm.Do(t.Context(), collective.Barrier()), 0, true))
			})
		})
	}
}

func TestARankThatLeavesEarlyIsNamed(t *testing.T) {
	eachLayout(t, "aaa abc", func(ctx context.Context, r *commtest.Rank, _ []string) error {
		if r.ID == 1 {
			return nil
		}
		err := r.Comm.Do(ctx, sum(5))
		return errors.Join(wantPeer(err, 1, false), wantText(err, "rank 1 closed the group"))
	})
}

func TestAnAbortReachesTheOthersWithItsCause(t *testing.T) {
	eachLayout(t, "aaa abc", func(ctx context.Context, r *commtest.Rank, _ []string) error {
		if r.ID == 1 {
			r.Comm.Abort(errors.New("the disk is full"))
			return nil
		}
		err := r.Comm.Do(ctx, collective.Recv(device.Of([]byte{0}), 2-r.ID)) // neither waits for rank 1
		return errors.Join(wantPeer(err, 1, false), wantText(err, "rank 1 gave up: the disk is full"))
	})
}

func TestADeadlineNamesTheRanksAwaited(t *testing.T) {
	var over sync.WaitGroup
	over.Add(1)
	commtest.Run(t, 3, func(ctx context.Context, r *commtest.Rank) error {
		if r.ID != 0 {
			over.Wait()
			return nil
		}
		defer over.Done()
		ctx, cancel := context.WithCancelCause(ctx)
		defer cancel(nil)
		time.AfterFunc(300*time.Millisecond, func() { cancel(context.DeadlineExceeded) })
		err := r.Comm.Do(ctx, sum(5))
		if !errors.Is(err, context.DeadlineExceeded) {
			return fmt.Errorf("got %s", fmt.Sprint(err))
		}
		return wantText(err, "rank 0: all_reduce(5 fp32, sum): waiting for ranks [1 2]")
	})
}

func TestDifferentCallsAreShown(t *testing.T) {
	floats := func(n int) device.Buffer { return device.Of(make([]float32, n)) }
	for name, c := range map[string]struct{ most, odd func() collective.Op }{
		"kind":   {func() collective.Op { return sum(8) }, collective.Barrier},
		"length": {func() collective.Op { return sum(1 << 20) }, func() collective.Op { return sum(1<<20 + 1) }},
		"empty":  {func() collective.Op { return sum(0) }, func() collective.Op { return sum(1) }},
		"type": {
			func() collective.Op { return collective.Broadcast(floats(8), 0) },
			func() collective.Op { return collective.Broadcast(floats(8).As(device.Int32), 0) },
		},
		"reduction": {
			func() collective.Op { return sum(8) },
			func() collective.Op { return collective.AllReduce(floats(8), floats(8), collective.Max) },
		},
		"root": { // both roots only send, so nothing but the comparison can notice
			func() collective.Op { return collective.Broadcast(floats(8), 0) },
			func() collective.Op { return collective.Broadcast(floats(8), 1) },
		},
		"message": {collective.Barrier, func() collective.Op { return collective.Recv(floats(8), 0) }},
	} {
		t.Run(name, func(t *testing.T) {
			eachLayout(t, "aaa abb", func(ctx context.Context, r *commtest.Rank, _ []string) error {
				op := c.most()
				if r.ID == 1 {
					op = c.odd()
				}
				err := r.Comm.Do(ctx, op)
				mismatch, ok := errors.AsType[*collective.MismatchError](err)
				if !ok || mismatch.Calls[1] != c.odd().Call() || len(mismatch.Calls) < 2 {
					return fmt.Errorf("got %s", fmt.Sprint(err))
				}
				return wantText(err, "rank 1 called "+c.odd().Call().String(), "called "+c.most().Call().String())
			})
		})
	}
}

func TestAMessageOfAnotherLengthIsRefused(t *testing.T) {
	eachLayout(t, "aa ab", func(ctx context.Context, r *commtest.Rank, _ []string) error {
		buf := []int32{7, 7, 7}
		op := collective.Recv(device.Of(buf[:2]), 0)
		if r.ID == 0 {
			op = collective.Send(device.Of([]int32{1, 2, 3}), 1)
		}
		err := r.Comm.Do(ctx, op, collective.Barrier())
		if buf[0]+buf[1]+buf[2] != 21 {
			return fmt.Errorf("the buffer became %v", buf)
		}
		return wantText(err, "rank 0 called send(3 int32, to 1); rank 1 called recv(2 int32, from 0)")
	})
}

// A failed stream drops its work, so the call behind it must not wait for its turn.
func TestACallOnAStreamThatFailsFailsTheGroup(t *testing.T) {
	broken := errors.New("a kernel failed")
	commtest.Run(t, 2, func(ctx context.Context, r *commtest.Rank) error {
		if r.ID == 1 {
			return wantPeer(r.Comm.Do(ctx, sum(3)), 0, false)
		}
		s, err := r.Device.NewStream()
		if err != nil {
			return err
		}
		queued := make(chan struct{})
		s.(device.HostStream).Run(func() error { <-queued; return broken })
		err = r.Comm.Enqueue(ctx, s, sum(3))
		if close(queued); err != nil {
			return err
		}
		return wantText(r.Comm.Do(ctx, sum(3)), broken.Error())
	})
}

func TestCloseFailsACallInFlight(t *testing.T) {
	eachLayout(t, "aa ab", func(ctx context.Context, r *commtest.Rank, _ []string) error {
		h, err := r.Comm.Start(ctx, collective.Recv(device.Of([]byte{0}), 1-r.ID))
		if err != nil {
			return err
		}
		if r.ID == 1 {
			return wantPeer(h.Wait(ctx), 0, false)
		}
		return errors.Join(r.Comm.Close(), wantText(h.Wait(ctx), collective.ErrClosed.Error()))
	})
}

func TestASteadyCallAllocatesNothing(t *testing.T) {
	harness.Ranks(t, 3, func(t *testing.T, r harness.Rank) {
		comm := join(t, r, host.Config{Hosts: []string{"a", "a", "b"}})
		defer comm.Close()
		ctx, whole := t.Context(), device.Of(make([]float32, 3*4099))
		mine := whole.Slice(r.ID*4099, (r.ID+1)*4099)
		allocations := testing.AllocsPerRun(20, func() {
			must(t, comm.Do(ctx, collective.AllReduce(whole, whole, collective.Sum)))
			must(t, comm.Enqueue(ctx, comm.Device().Stream(), collective.ReduceScatter(mine, whole, collective.Sum), collective.AllGather(whole, mine)))
			must(t, comm.Do(ctx, collective.Send(whole.Slice(0, 5), (r.ID+1)%3), collective.Recv(whole.Slice(5, 10), (r.ID+2)%3)))
		})
		must(t, comm.Do(ctx, collective.Barrier())) // or a peer's farewell could be counted
		if allocations > 0 {
			t.Errorf("%v allocations a step", allocations)
		}
	})
}

func TestAWaitingRankLeavesItsCoreFree(t *testing.T) {
	const wait = 500 * time.Millisecond
	used := func() time.Duration {
		var usage syscall.Rusage
		must(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	for _, layout := range []string{"aa", "ab"} {
		t.Run(layout, func(t *testing.T) {
			harness.Ranks(t, 2, func(t *testing.T, r harness.Rank) {
				comm, op := join(t, r, host.Config{Hosts: strings.Split(layout, "")}), sum(1000)
				defer comm.Close()
				before := used()
				time.Sleep(time.Duration(r.ID) * wait)
				must(t, comm.Do(t.Context(), op))
				if spent := used() - before; spent > wait/10 {
					t.Errorf("used %v of CPU time to wait for %v", spent, wait)
				}
			})
		})
	}
}
