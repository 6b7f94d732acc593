package nccl

import (
	"context"
	"fmt"
	"testing"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/collective/host"
	"github.com/drover-ml/drover/device"
)

// lowering gives a real host transport only what NCCL would be given.
type lowering struct {
	collective.Transport
	token device.Buffer
}

func (l lowering) Enqueue(ctx context.Context, s device.Stream, ops []collective.Op) error {
	var lowered []collective.Op
	for _, op := range ops {
		lowered = lower(lowered, op, l.Rank(), l.World(), l.token)
	}
	for _, op := range lowered {
		if op.Call().Len == 0 || op.Kind != collective.KindAllReduce && functions[op.Kind] == functions[collective.KindAllReduce] {
			return fmt.Errorf("NCCL cannot be given %v", op.Call())
		}
	}
	return l.Transport.Enqueue(ctx, s, lowered)
}

func TestLoweredOperationsKeepTheContract(t *testing.T) {
	for _, world := range []int{1, 3} {
		commtest.Run(t, world, func(ctx context.Context, r *commtest.Rank) error {
			transport, err := host.Connect(ctx, host.Config{Rank: r.ID, World: world, Secret: []byte("secret"), Exchange: r.Exchange})
			if err != nil {
				return err
			}
			comm, err := collective.New(r.Device, lowering{transport, device.Of([]byte{0})})
			if err != nil {
				return err
			}
			defer comm.Close()
			return commtest.Contract(ctx, comm)
		})
	}
}
