package commtest_test

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/collective/host"
	"github.com/drover-ml/drover/device/cpu"
)

// A transport is held to the contract on every rank of a group.
func ExampleContract() {
	const world = 2
	meeting := commtest.NewMeeting(world)
	ranks, ctx := errgroup.WithContext(context.Background())
	for rank := range world {
		ranks.Go(func() error {
			transport, err := host.Connect(ctx, host.Config{Rank: rank, World: world, Secret: []byte("a secret of this job alone"), Exchange: meeting.Exchange(rank)})
			if err != nil {
				return err
			}
			dev := cpu.Open()
			defer dev.Close()
			comm, err := collective.New(dev, transport)
			if err != nil {
				return err
			}
			defer comm.Close()
			return commtest.Contract(ctx, comm)
		})
	}
	fmt.Println(ranks.Wait())
	// Output: <nil>
}
