package collective_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"unsafe"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/device"
)

func TestBadCallsAreRefusedBeforeAnythingIsSent(t *testing.T) {
	type ops = []collective.Op
	const sum = collective.Sum
	mem := device.Of(make([]float32, 100))
	at := func(lo, n int) device.Buffer { return mem.Slice(lo, lo+n) }
	cases := []struct {
		want string
		ops  ops
	}{
		{"one of the constructors", ops{{}}},
		{"Reduction(9) is not a reduction", ops{collective.AllReduce(mem, mem, 9)}},
		{"no rank 3 in a group of 3", ops{collective.Broadcast(mem, 3)}},
		{"no rank -1 in a group of 3", ops{collective.Recv(mem, -1)}},
		{"dst has 4 elements but src has 5", ops{collective.AllReduce(at(0, 4), at(4, 5), sum)}},
		{"dst has 0 elements but src has 5", ops{collective.Reduce(device.Buffer{}, at(4, 5), sum, 1)}},
		{"dst is int32 but src is fp32", ops{collective.AllReduce(at(0, 4).As(device.Int32), at(4, 4), sum)}},
		{"src has 7 elements, but 3 ranks with a dst of 2 need 6", ops{collective.ReduceScatter(at(0, 2), at(2, 7), sum)}},
		{"src has 7 elements, but 3 ranks", ops{collective.Scatter(at(0, 2), at(2, 7), 1)}},
		{"dst has 2 elements, but 3 ranks with a src of 2 need 6", ops{collective.AllGather(at(0, 2), at(2, 2))}},
		{"dst has 2 elements, but 3 ranks", ops{collective.Gather(at(0, 2), at(2, 2), 1)}},
		{"src overlaps dst without being its part 1", ops{collective.AllGather(at(0, 6), at(0, 2))}},
		{"dst overlaps src without being its part 1", ops{collective.ReduceScatter(at(5, 2), at(0, 6), sum)}},
		{"overlaps src without being the same", ops{collective.AllReduce(at(0, 4), at(3, 4), sum)}},
		{"4 elements do not divide among 3 ranks", ops{collective.AllToAll(at(0, 4), at(4, 4))}},
		{"no form in place", ops{collective.AllToAll(at(0, 6), at(0, 6))}},
		{"dst must be src", ops{{Kind: collective.KindBroadcast, Dst: at(0, 4), Src: at(4, 4)}}},
		{"the host transport works on host memory", ops{collective.Send(device.At(mem.Ptr(), device.Float32, 4, device.GPU), 0)}},
		{"unknown type DType(77)", ops{collective.Send(device.At(mem.Ptr(), 77, 4, device.Host), 0)}},
		{"at address 0x0", ops{collective.Recv(device.At(nil, device.Byte, 4, device.Host), 0)}},
		{"not aligned for fp32", ops{collective.Send(device.At(unsafe.Add(mem.Ptr(), 1), device.Float32, 4, device.Host), 0)}},
		{"a send to oneself", ops{collective.Send(mem, 1)}},
		{"a send to oneself", ops{collective.Send(at(0, 2), 1), collective.Recv(at(2, 3), 1)}},
		{"a send to oneself", ops{collective.Send(at(0, 2), 1), collective.Barrier(), collective.Recv(at(2, 2), 1)}},
	}
	commtest.Run(t, 3, func(ctx context.Context, r *commtest.Rank) error {
		for _, c := range cases {
			if r.ID != 1 {
				break
			}
			call := append(ops{collective.Send(mem, 0)}, c.ops...) // rank 0's barrier would trip over it
			_, started := r.Comm.Start(ctx, call...)
			for _, err := range []error{started, r.Comm.Do(ctx, call...), r.Comm.Enqueue(ctx, r.Device.Stream(), call...)} {
				if !errors.Is(err, collective.ErrInvalid) || !strings.Contains(fmt.Sprint(err), c.want) {
					t.Errorf("got %q, want an ErrInvalid with %q", fmt.Sprint(err), c.want)
				}
			}
		}
		if _, err := r.Comm.Split(ctx, 1<<40, 0); !errors.Is(err, collective.ErrInvalid) {
			t.Errorf("a color of 41 bits gave %v", err)
		}
		return r.Comm.Do(ctx, collective.Barrier())
	})
}
