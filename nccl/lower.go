package nccl

import (
	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// lower appends the equal of a valid op in the seven operations that every
// supported NCCL has, none of them empty. token is a byte that barriers may use.
func lower(out []collective.Op, op collective.Op, rank, world int, token device.Buffer) []collective.Op {
	if op.Kind == collective.KindBarrier {
		return append(out, collective.AllReduce(token, token, collective.Sum))
	}
	n, root := op.Call().Len, op.Peer == rank
	if n == 0 {
		return out
	}
	switch op.Kind {
	case collective.KindReduce:
		if !root {
			op.Dst = op.Src // never written, but NCCL may check the address
		}
	case collective.KindGather:
		if !root {
			return append(out, collective.Send(op.Src, op.Peer))
		}
		for peer := range world {
			if part := op.Dst.Slice(peer*n, (peer+1)*n); peer == rank {
				out = toSelf(out, part, op.Src, rank)
			} else {
				out = append(out, collective.Recv(part, peer))
			}
		}
		return out
	case collective.KindScatter:
		if !root {
			return append(out, collective.Recv(op.Dst, op.Peer))
		}
		for peer := range world {
			if part := op.Src.Slice(peer*n, (peer+1)*n); peer == rank {
				out = toSelf(out, op.Dst, part, rank)
			} else {
				out = append(out, collective.Send(part, peer))
			}
		}
		return out
	case collective.KindAllToAll:
		for peer := range world {
			lo, hi := peer*(n/world), (peer+1)*(n/world)
			out = append(out, collective.Send(op.Src.Slice(lo, hi), peer), collective.Recv(op.Dst.Slice(lo, hi), peer))
		}
		return out
	}
	return append(out, op)
}

func toSelf(out []collective.Op, dst, src device.Buffer, rank int) []collective.Op {
	if dst.Ptr() == src.Ptr() {
		return out
	}
	return append(out, collective.Send(src, rank), collective.Recv(dst, rank))
}
