package host_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/collective/host"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/test/harness"
)

func eachStar(t *testing.T, f func(ctx context.Context, comm *collective.Comm) error) {
	for _, layout := range []string{"a", "aa", "aaaaa", "abc", "abaab"} {
		hosts := strings.Split(layout, "")
		commtest.RunOn(t, hosts, func(ctx context.Context, r *commtest.Rank) error {
			transport, err := host.Connect(ctx, host.Config{Rank: r.ID, World: r.World, Hosts: hosts, Secret: secret, Exchange: r.Exchange, Star: true})
			if err != nil {
				return err
			}
			comm, err := collective.New(r.Device, transport)
			if err != nil {
				return err
			}
			defer comm.Close()
			return f(ctx, comm)
		})
	}
}

func TestAStarRunsWhatPassesThroughRankZero(t *testing.T) {
	eachStar(t, func(ctx context.Context, comm *collective.Comm) error {
		me, world := comm.Rank(), comm.World()
		for _, n := range []int{0, 1, 140009} {
			series := func(n int, value func(i int) int) []int64 {
				values := make([]int64, n)
				for i := range values {
					values[i] = int64(value(i))
				}
				return values
			}
			mine := func() []int64 { return series(n, func(i int) int { return me*n + i }) }
			whole, sums := series(n*world, func(i int) int { return i }), series(n, func(i int) int { return n*world*(world-1)/2 + world*i })
			sum, reduced, first, part := mine(), mine(), mine(), make([]int64, n)
			all, gathered := make([]int64, n*world), make([]int64, n*world)
			err := comm.Do(ctx,
				collective.AllReduce(device.Of(sum), device.Of(sum), collective.Sum),
				collective.AllGather(device.Of(all), device.Of(mine())),
				collective.Reduce(device.Of(reduced), device.Of(reduced), collective.Sum, 0),
				collective.Gather(device.Of(gathered), device.Of(mine()), 0),
				collective.Broadcast(device.Of(first), 0),
				collective.Scatter(device.Of(part), device.Of(whole), 0))
			if err != nil {
				return err
			}
			right := []bool{
				slices.Equal(sum, sums), slices.Equal(all, whole), me != 0 || slices.Equal(reduced, sums), me != 0 || slices.Equal(gathered, whole),
				slices.Equal(first, whole[:n]), slices.Equal(part, mine()),
			}
			if i := slices.Index(right, false); i >= 0 {
				return fmt.Errorf("operation %d is wrong for %d elements", i, n)
			}
		}
		return nil
	})
}

func TestAStarsBarrierWaitsForTheLastRank(t *testing.T) {
	var arrived [6]atomic.Int32 // by world
	eachStar(t, func(ctx context.Context, comm *collective.Comm) error {
		if comm.Rank() == comm.World()-1 {
			time.Sleep(30 * time.Millisecond)
		}
		count := &arrived[comm.World()]
		count.Add(1)
		err := comm.Do(ctx, collective.Barrier())
		if n := int(count.Load()); err == nil && n%comm.World() != 0 {
			return fmt.Errorf("left when %d had arrived", n%comm.World())
		}
		return err
	})
}

func TestAStarRefusesWhatItCannotRoute(t *testing.T) {
	eachStar(t, func(ctx context.Context, comm *collective.Comm) error {
		if b := device.Of(make([]int32, comm.World())); comm.Rank() == 2 {
			for _, op := range []collective.Op{
				collective.Send(b, 1), collective.Recv(b, 1), collective.Broadcast(b, 1), collective.ReduceScatter(b.Slice(2, 3), b, collective.Sum),
			} {
				if err := comm.Do(ctx, op); !errors.Is(err, collective.ErrInvalid) {
					return fmt.Errorf("%v gave %s", op.Call(), fmt.Sprint(err))
				}
			}
		}
		return comm.Do(ctx, collective.Barrier())
	})
}

func TestAStarsSpokesHoldTwoDescriptorsAndHearWhoWasKilled(t *testing.T) {
	ranks, _ := harness.StartRanks(t, make([]*harness.Host, 5), func(t *testing.T, r harness.Rank) {
		sockets := func() (n int) {
			fds, err := os.ReadDir("/proc/self/fd")
			must(t, err)
			for _, fd := range fds {
				if target, _ := os.Readlink("/proc/self/fd/" + fd.Name()); strings.HasPrefix(target, "socket:") {
					n++
				}
			}
			return n
		}
		before := sockets()
		comm := join(t, r, host.Config{Hosts: strings.Split("aabbc", ""), Star: true})
		defer comm.Close()
		must(t, comm.Do(t.Context(), collective.Barrier()))
		if n := sockets() - before; r.ID != 0 && n != 2 {
			t.Errorf("%d sockets", n)
		}
		must(t, comm.Do(t.Context(), collective.Barrier()))
		fmt.Println("running")
		var err error
		for op := sum(8); err == nil; {
			err = comm.Do(t.Context(), op)
		}
		must(t, wantPeer(err, 2, true))
	})
	for _, p := range ranks {
		p.AwaitOutput("running")
	}
	harness.Kill(t, ranks[2].PID())
	for _, rank := range []int{0, 1, 3, 4} {
		ranks[rank].WantExit(0)
	}
}
