package collective_test

import (
	"context"
	"fmt"
	"log"

	"golang.org/x/sync/errgroup"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/collective/host"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cpu"
)

// Three ranks add up their vectors. Here they are goroutines; in a job each is a
// process, and package worker hands it a Comm.
func Example() {
	const world = 3
	meeting := commtest.NewMeeting(world)
	ranks, ctx := errgroup.WithContext(context.Background())
	for rank := range world {
		ranks.Go(func() error {
			transport, err := host.Connect(ctx, host.Config{Rank: rank, World: world, Secret: []byte("ours"), Exchange: meeting.Exchange(rank)})
			if err != nil {
				return err
			}
			comm, err := collective.New(cpu.Open(), transport)
			if err != nil {
				return err
			}
			defer comm.Close()

			values := []float32{1, float32(rank)}
			sum, err := comm.Start(ctx, collective.AllReduce(device.Of(values), device.Of(values), collective.Sum))
			if err != nil {
				return err
			}
			// Other work can go here.
			if err := sum.Wait(ctx); err != nil {
				return err
			}
			fmt.Println(values)
			return nil
		})
	}
	if err := ranks.Wait(); err != nil {
		log.Fatal(err)
	}
	// Output:
	// [3 3]
	// [3 3]
	// [3 3]
}

func ExampleCompare() {
	sum := func(n int) collective.Call {
		return collective.Call{Kind: collective.KindAllReduce, Type: device.BFloat16, Len: n}
	}
	fmt.Println(collective.Compare(map[int]collective.History{
		0: {Calls: []collective.Call{sum(8), sum(512)}},
		1: {Calls: []collective.Call{sum(8), sum(512)}},
		2: {Calls: []collective.Call{sum(8), {Kind: collective.KindBarrier}}},
	}))
	// Output: ranks made different calls: ranks 0, 1 called all_reduce(512 bf16, sum); rank 2 called barrier()
}
