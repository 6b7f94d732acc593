package commtest

import (
	"context"
	"fmt"
	"math"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

var (
	kinds = []collective.Kind{
		collective.KindAllReduce, collective.KindReduce, collective.KindReduceScatter, collective.KindAllGather, collective.KindBroadcast,
		collective.KindGather, collective.KindScatter, collective.KindAllToAll, collective.KindSend,
	}
	dtypes     = []device.DType{device.Float32, device.BFloat16, device.Float16, device.Float64, device.Int32, device.Int64, device.Byte}
	reductions = []collective.Reduction{collective.Sum, collective.Product, collective.Max, collective.Min, collective.Average}
)

// longLen returns a prime number of fp32. For few ranks it overflows a ring in
// shared memory; for more, that would be slow and show nothing new.
func longLen(world int) int {
	if world <= 3 {
		return 140009
	}
	return 20011
}

// trial is one operation to check. KindSend stands for passing messages round a ring.
type trial struct {
	kind      collective.Kind
	dtype     device.DType
	reduction collective.Reduction
	n         int // elements in the smaller buffer; for all-to-all, in a part
	root      int
	inPlace   bool
}

func (t trial) reduces() bool {
	return t.kind == collective.KindAllReduce || t.kind == collective.KindReduce || t.kind == collective.KindReduceScatter
}

// trials returns every operation on the d-th type: empty, and with every
// reduction at a prime length. Unless calls are slow, each has several lengths.
func trials(d, world int, slow bool) (list []trial) {
	for k, kind := range kinds {
		list = append(list, trial{kind: kind})
		for r, reduction := range reductions {
			switch t := (trial{kind: kind, reduction: reduction}); {
			case !t.reduces() && reduction != collective.Sum:
			case slow:
				t.n, t.inPlace = 251, (d+k+r)%2 == 0
				list = append(list, t)
			default:
				for i, n := range []int{1, 1021, 7, 521} {
					t.n, t.inPlace = n, i < 2
					list = append(list, t)
				}
			}
		}
	}
	for i := range list {
		list[i].dtype, list[i].root = dtypes[d], (d+i)%world
	}
	return list
}

func checkOperations(ctx context.Context, comm *collective.Comm) error {
	for d := range dtypes {
		b := newBatch(comm)
		for _, t := range trials(d, comm.World(), slow(comm)) {
			b.add(t)
		}
		if err := b.run(ctx, manners[d%len(manners)]); err != nil {
			return err
		}
	}
	for k, kind := range kinds {
		b := newBatch(comm)
		b.add(trial{kind: kind, n: longLen(comm.World()), root: k % comm.World(), inPlace: (k+comm.World())%2 == 0})
		if err := b.run(ctx, asOneCall); err != nil {
			return err
		}
	}
	return nil
}

// value is element i of a rank's input. Values are small whole numbers, so that a
// reduction is exact in any order, times a factor that only the right type holds.
func (t trial) value(rank, i int) float64 {
	hash := uint32(i+1) * uint32(2*rank+1) * 2654435761
	hash = (hash ^ hash>>15) * 2246822519 >> 8
	switch {
	case t.reduces() && t.reduction == collective.Product && t.dtype == device.Byte:
		return float64(1 + hash%3)
	case t.reduces() && t.reduction == collective.Product:
		return [...]float64{1, -1, 2, -2}[hash%4]
	case t.dtype == device.Byte:
		return float64(hash % 256)
	}
	x := float64(hash%31) - 15
	switch t.dtype {
	case device.Float32, device.Int32:
		return x * (1<<12 + 1)
	case device.Float64, device.Int64:
		return x * (1<<40 + 1)
	}
	return x
}

// reduced is the reduction of element i over all ranks.
func (t trial) reduced(world, i int) float64 {
	x := t.value(0, i)
	for rank := 1; rank < world; rank++ {
		switch y := t.value(rank, i); t.reduction {
		case collective.Product:
			x *= y
		case collective.Max:
			x = max(x, y)
		case collective.Min:
			x = min(x, y)
		default:
			x += y
		}
	}
	if t.dtype == device.Byte {
		x = math.Mod(x, 256)
	}
	if t.reduction == collective.Average {
		x /= float64(world) // storing an integer truncates
	}
	return x
}

// tolerance is 0 but for an average of floats that does not divide by a power of
// two. NCCL then scales each term by a rounded 1/world, and rounds each sum: at
// most world+1 errors of half a last place of the largest value.
func (t trial) tolerance(world int) float64 {
	if !t.reduces() || t.reduction != collective.Average || world&(world-1) == 0 {
		return 0
	}
	halfPlace := map[device.DType]float64{
		device.BFloat16: 0x1p-8, device.Float16: 0x1p-11, device.Float32: 0x1p-24 * (1<<12 + 1), device.Float64: 0x1p-53 * (1<<40 + 1),
	}
	return float64(world+1) * 15 * halfPlace[t.dtype]
}

// add lays out a trial's buffers, and notes what they must hold afterwards.
func (b *batch) add(t trial) {
	me, world, n := b.comm.Rank(), b.comm.World(), t.n
	b.label = fmt.Sprintf("%+v", struct {
		Kind      collective.Kind
		Type      device.DType
		Reduction collective.Reduction
		Len, Root int
		InPlace   bool
	}{t.kind, t.dtype, t.reduction, n, t.root, t.inPlace})
	mine := func(i int) float64 { return t.value(me, i) }

	srcLen, dstLen := n, n
	var want func(i int) float64
	switch t.kind {
	case collective.KindAllReduce, collective.KindReduce:
		want = func(i int) float64 { return t.reduced(world, i) }
	case collective.KindReduceScatter:
		srcLen, want = n*world, func(i int) float64 { return t.reduced(world, me*n+i) }
	case collective.KindAllGather, collective.KindGather:
		dstLen, want = n*world, func(i int) float64 { return t.value(i/n, i%n) }
	case collective.KindBroadcast:
		t.inPlace, want = true, func(i int) float64 { return t.value(t.root, i) }
	case collective.KindScatter:
		srcLen, want = n*world, func(i int) float64 { return t.value(t.root, me*n+i) }
	case collective.KindAllToAll:
		srcLen, dstLen = n*world, n*world
		t.inPlace, want = false, func(i int) float64 { return t.value(i/n, me*n+i%n) }
	case collective.KindSend:
		t.inPlace, want = false, func(i int) float64 { return t.value((me+world-1)%world, i) }
	}

	var dst, src region
	switch {
	case me != t.root && (t.kind == collective.KindReduce || t.kind == collective.KindGather):
		src = b.reserve(t.dtype, srcLen)
	case me != t.root && t.kind == collective.KindScatter:
		dst = b.reserve(t.dtype, dstLen)
	case !t.inPlace:
		src, dst = b.reserve(t.dtype, srcLen), b.reserve(t.dtype, dstLen)
	case srcLen > dstLen:
		src = b.reserve(t.dtype, srcLen)
		dst = src.slice(me*n, n)
	case srcLen < dstLen:
		dst = b.reserve(t.dtype, dstLen)
		src = dst.slice(me*n, n)
	default:
		src = b.reserve(t.dtype, n)
		dst = src
	}
	b.fill(src, mine)
	b.expect(dst, want, t.tolerance(world))
	b.calls = append(b.calls, func(arena device.Buffer) []collective.Op {
		d, s := dst.in(arena), src.in(arena)
		if t.kind != collective.KindSend {
			return []collective.Op{{Kind: t.kind, Dst: d, Src: s, Reduction: t.reduction, Peer: t.root}}
		}
		// Two messages of different lengths, which must not swap.
		next, previous := (me+1)%world, (me+world-1)%world
		return []collective.Op{
			collective.Recv(d.Slice(0, n/3), previous), collective.Send(s.Slice(0, n/3), next),
			collective.Send(s.Slice(n/3, n), next), collective.Recv(d.Slice(n/3, n), previous),
		}
	})
}
