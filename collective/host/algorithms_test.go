package host_test

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/device"
)

// eachLayout runs f on groups in which each letter is the host of a rank.
func eachLayout(t *testing.T, layouts string, f func(ctx context.Context, r *commtest.Rank, hosts []string) error) {
	t.Helper()
	for layout := range strings.FieldsSeq(layouts) {
		t.Run(layout, func(t *testing.T) {
			hosts := strings.Split(layout, "")
			commtest.RunOn(t, hosts, func(ctx context.Context, r *commtest.Rank) error { return f(ctx, r, hosts) })
		})
	}
}

// noise is element i of a rank's input: numbers whose sum depends on the order.
func noise(rank, i int) float32 {
	hash := uint32(i+1) * uint32(2*rank+1) * 2654435761
	return math.Float32frombits(hash&0x83ffffff | 0x3c000000)
}

func noises(rank, n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = noise(rank, i)
	}
	return values
}

// promisedSums adds by rank inside each host, and then host by host.
func promisedSums(hosts []string, n int) []float32 {
	total := make([]float32, n)
	for first, host := range hosts {
		if slices.Index(hosts, host) != first {
			continue
		}
		partial := make([]float32, n)
		for rank := range hosts {
			for i := 0; i < n && hosts[rank] == host; i++ {
				partial[i] += noise(rank, i)
			}
		}
		for i := range total {
			total[i] += partial[i]
		}
	}
	return total
}

func TestEveryReductionAddsInThePromisedOrder(t *testing.T) {
	eachLayout(t, "aaaa abcd abba aabbbcc", func(ctx context.Context, r *commtest.Rank, hosts []string) error {
		for _, n := range []int{3, 10007} { // one step, and two
			src, want := device.Of(noises(r.ID, n*r.World)), promisedSums(hosts, n*r.World)
			all, rooted, part := make([]float32, len(want)), make([]float32, len(want)), make([]float32, n)
			err := r.Comm.Do(ctx,
				collective.AllReduce(device.Of(all), src, collective.Sum),
				collective.Reduce(device.Of(rooted), src, collective.Sum, 2),
				collective.ReduceScatter(device.Of(part), src, collective.Sum))
			if err != nil {
				return err
			}
			if !slices.Equal(all, want) || r.ID == 2 && !slices.Equal(rooted, want) || !slices.Equal(part, want[r.ID*n:][:n]) {
				return fmt.Errorf("a sum of %d elements a rank has other bits", n)
			}
		}
		return nil
	})
}

func TestBuffersOfSeveralBlocks(t *testing.T) {
	if testing.Short() {
		t.Skip("moves some hundred megabytes")
	}
	const total = 4300002 // over 16 MiB; 2 and 3 divide it, but into no whole number of lines
	eachLayout(t, "ab aaa aba", func(ctx context.Context, r *commtest.Rank, hosts []string) error {
		want, n := promisedSums(hosts, total), total/r.World
		for _, ops := range []func(whole, mine device.Buffer) []collective.Op{
			func(whole, _ device.Buffer) []collective.Op {
				return []collective.Op{collective.AllReduce(whole, whole, collective.Sum)}
			},
			func(whole, mine device.Buffer) []collective.Op {
				return []collective.Op{collective.ReduceScatter(mine, whole, collective.Sum), collective.AllGather(whole, mine)}
			},
			func(whole, _ device.Buffer) []collective.Op {
				return []collective.Op{collective.Reduce(whole, whole, collective.Sum, 1), collective.Broadcast(whole, 1)}
			},
		} {
			values := noises(r.ID, total)
			call := ops(device.Of(values), device.Of(values[r.ID*n:][:n]))
			if err := r.Comm.Do(ctx, call...); err != nil {
				return err
			}
			if !slices.Equal(values, want) {
				return fmt.Errorf("%v left a wrong sum", call[0].Kind)
			}
		}
		return nil
	})
}

// Messages of random lengths leave the rings at every offset, and senders run ahead.
func TestRandomTraffic(t *testing.T) {
	eachLayout(t, "aaa abb", func(ctx context.Context, r *commtest.Rank, _ []string) error {
		random := rand.New(rand.NewPCG(7, 7))
		for round := range 400 {
			n, from, to := random.IntN(1<<random.IntN(18)), random.IntN(r.World), random.IntN(r.World)
			want := make([]byte, n)
			for i := range want {
				want[i] = byte(i*7 + round)
			}
			got := make([]byte, n)
			if r.ID == from {
				copy(got, want)
			}
			op := collective.AllReduce(device.Of(got), device.Of(got), collective.Sum)
			switch {
			case from == to:
			case r.ID == from:
				op = collective.Send(device.Of(got), to)
			case r.ID == to:
				op = collective.Recv(device.Of(got), from)
			default:
				continue
			}
			if err := r.Comm.Do(ctx, op); err != nil {
				return err
			}
			if !slices.Equal(got, want) {
				return fmt.Errorf("round %d: %v left wrong bytes", round, op.Call())
			}
		}
		return nil
	})
}

func TestRanksMayGroupMessagesDifferently(t *testing.T) {
	eachLayout(t, "aa ab", func(ctx context.Context, r *commtest.Rank, _ []string) error {
		const n = 1 << 20 // more than a pipe holds
		out, in, peer := device.Of(noises(r.ID, n)), make([]float32, n), 1-r.ID
		calls := [][]collective.Op{{collective.Recv(device.Of(in), peer), collective.Send(out, peer)}}
		if r.ID == 1 {
			calls = [][]collective.Op{calls[0][:1], calls[0][1:]}
		}
		for _, ops := range calls {
			if err := r.Comm.Do(ctx, ops...); err != nil {
				return err
			}
		}
		if !slices.Equal(in, noises(peer, n)) {
			return fmt.Errorf("received something else than rank %d sent", peer)
		}
		return nil
	})
}

func reduceOne(ctx context.Context, r *commtest.Rank, t device.DType, reduction collective.Reduction, x, want float32) error {
	b, got := device.Of(make([]byte, t.Size())).As(t), []float32{x}
	device.Encode(b, got)
	if err := r.Comm.Do(ctx, collective.AllReduce(b, b, reduction)); err != nil {
		return err
	}
	if device.Decode(got, b); got[0] != want {
		return fmt.Errorf("the %v in %v is %v, want %v", reduction, t, got[0], want)
	}
	return nil
}

func TestHalfPrecisionIsSummedInFP32(t *testing.T) {
	eachLayout(t, "aaaaa abcde", func(ctx context.Context, r *commtest.Rank, _ []string) error {
		return reduceOne(ctx, r, device.BFloat16, collective.Sum, []float32{256, 1, 1, 1, 1}[r.ID], 260)
	})
}

func TestAnAverageInFP16DoesNotOverflow(t *testing.T) {
	eachLayout(t, "aaaa aaab", func(ctx context.Context, r *commtest.Rank, _ []string) error {
		return reduceOne(ctx, r, device.Float16, collective.Average, 49152, 49152)
	})
}
