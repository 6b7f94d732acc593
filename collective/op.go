package collective

import (
	"fmt"

	"github.com/drover-ml/drover/device"
)

// Kind says what an Op does.
type Kind uint8

// The kinds of operation. Each has a constructor that describes it.
const (
	KindAllReduce Kind = iota + 1
	KindReduce
	KindReduceScatter
	KindAllGather
	KindBroadcast
	KindGather
	KindScatter
	KindAllToAll
	KindBarrier
	KindSend
	KindRecv
)

var kindNames = [...]string{
	KindAllReduce: "all_reduce", KindReduce: "reduce", KindReduceScatter: "reduce_scatter",
	KindAllGather: "all_gather", KindBroadcast: "broadcast", KindGather: "gather", KindScatter: "scatter",
	KindAllToAll: "all_to_all", KindBarrier: "barrier", KindSend: "send", KindRecv: "recv",
}

// String returns the kind's name in snake case.
func (k Kind) String() string {
	if !k.valid() {
		return fmt.Sprintf("Kind(%d)", uint8(k))
	}
	return kindNames[k]
}

// PointToPoint reports whether k involves two ranks rather than the whole group.
func (k Kind) PointToPoint() bool { return k == KindSend || k == KindRecv }

func (k Kind) valid() bool { return k > 0 && int(k) < len(kindNames) }

func (k Kind) reduces() bool {
	return k == KindAllReduce || k == KindReduce || k == KindReduceScatter
}

func (k Kind) rooted() bool {
	return k == KindReduce || k == KindBroadcast || k == KindGather || k == KindScatter
}

// Reduction says how the ranks' elements are combined.
type Reduction uint8

// The reductions. Integers wrap round, bytes are unsigned, and an integer
// average is the sum divided by the world, rounded towards zero.
const (
	Sum Reduction = iota
	Product
	Max
	Min
	Average
)

func (r Reduction) String() string {
	if r > Average {
		return fmt.Sprintf("Reduction(%d)", uint8(r))
	}
	return [...]string{"sum", "product", "max", "min", "average"}[r]
}

// Op is one rank's side of an operation. Make one with the constructors.
//
// Dst and Src have one type. They may overlap only in the way that the
// constructor calls in place. Part r of a buffer is the r-th of as many equal
// slices as there are ranks.
type Op struct {
	Kind      Kind
	Dst, Src  device.Buffer
	Reduction Reduction
	Peer      int // the root, or the other end of a Send or Recv
}

// AllReduce leaves the reduction of every rank's src in every rank's dst.
// In place, dst is src.
func AllReduce(dst, src device.Buffer, r Reduction) Op {
	return Op{Kind: KindAllReduce, Dst: dst, Src: src, Reduction: r}
}

// Reduce leaves the reduction of every rank's src in root's dst. The other
// ranks' dst is ignored. In place, dst is src.
func Reduce(dst, src device.Buffer, r Reduction, root int) Op {
	return Op{Kind: KindReduce, Dst: dst, Src: src, Reduction: r, Peer: root}
}

// ReduceScatter leaves the reduction of part r of every rank's src in rank r's
// dst. In place, dst is the rank's own part of src.
func ReduceScatter(dst, src device.Buffer, r Reduction) Op {
	return Op{Kind: KindReduceScatter, Dst: dst, Src: src, Reduction: r}
}

// AllGather leaves rank r's src in part r of every rank's dst. In place, src is
// the rank's own part of dst.
func AllGather(dst, src device.Buffer) Op {
	return Op{Kind: KindAllGather, Dst: dst, Src: src}
}

// Broadcast copies root's buf over every other rank's.
func Broadcast(buf device.Buffer, root int) Op {
	return Op{Kind: KindBroadcast, Dst: buf, Src: buf, Peer: root}
}

// Gather leaves rank r's src in part r of root's dst. The other ranks' dst is
// ignored. In place, root's src is its own part of dst.
func Gather(dst, src device.Buffer, root int) Op {
	return Op{Kind: KindGather, Dst: dst, Src: src, Peer: root}
}

// Scatter leaves part r of root's src in rank r's dst. The other ranks' src is
// ignored. In place, root's dst is its own part of src.
func Scatter(dst, src device.Buffer, root int) Op {
	return Op{Kind: KindScatter, Dst: dst, Src: src, Peer: root}
}

// AllToAll leaves part j of rank i's src in part i of rank j's dst. It has no
// form in place.
func AllToAll(dst, src device.Buffer) Op {
	return Op{Kind: KindAllToAll, Dst: dst, Src: src}
}

// Barrier ends on no rank before it has begun on all.
func Barrier() Op { return Op{Kind: KindBarrier} }

// Send sends src to a rank, whose Recv has the same type and length. Messages
// between two ranks arrive in order. A Send may wait for its Recv, so ranks that
// send to each other put the Send and the Recv in one call. A rank that sends to
// itself must do so too.
func Send(src device.Buffer, to int) Op { return Op{Kind: KindSend, Src: src, Peer: to} }

// Recv receives the next message from a rank.
func Recv(dst device.Buffer, from int) Op { return Op{Kind: KindRecv, Dst: dst, Peer: from} }

// Call returns what the other ranks must agree with.
func (op Op) Call() Call {
	c := Call{Kind: op.Kind}
	b := op.Src
	switch op.Kind {
	case KindBarrier:
		return c
	case KindScatter, KindRecv:
		b = op.Dst
	}
	if b.Len() > 0 {
		c.Type, c.Len = b.Type(), b.Len()
	}
	if op.Kind.reduces() {
		c.Reduction = op.Reduction
	}
	if op.Kind.rooted() || op.Kind.PointToPoint() {
		c.Peer = op.Peer
	}
	return c
}

// Call is an Op without its memory.
type Call struct {
	Kind      Kind         `json:"kind"`
	Type      device.DType `json:"type,omitempty"`
	Reduction Reduction    `json:"reduction,omitempty"`
	Len       int          `json:"len,omitempty"` // of Src; of Dst for Scatter and Recv
	Peer      int          `json:"peer,omitempty"`
}

// String returns text such as "all_reduce(1024 fp32, sum)".
func (c Call) String() string {
	if c.Kind == KindBarrier {
		return "barrier()"
	}
	args := "empty"
	if c.Len > 0 {
		args = fmt.Sprintf("%d %v", c.Len, c.Type)
	}
	if c.Kind.reduces() {
		args += ", " + c.Reduction.String()
	}
	switch {
	case c.Kind.rooted():
		args += fmt.Sprintf(", root %d", c.Peer)
	case c.Kind == KindSend:
		args += fmt.Sprintf(", to %d", c.Peer)
	case c.Kind == KindRecv:
		args += fmt.Sprintf(", from %d", c.Peer)
	}
	return fmt.Sprintf("%v(%s)", c.Kind, args)
}
