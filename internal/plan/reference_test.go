package plan

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// The tests hold graphs of int32, whose sums are exact in any order, against an
// interpreter that works an element at a time and shares no code with compile.

// tensors is one node's value on every rank.
type tensors [][]int32

func randomInputs(g *Graph, seed uint64) []tensors {
	random := rand.New(rand.NewPCG(seed, 1))
	var inputs []tensors
	for _, n := range g.Inputs() {
		values := make(tensors, g.World)
		for rank := range values {
			for range n.Shape.Len() {
				values[rank] = append(values[rank], random.Int32N(2001)-1000)
			}
		}
		inputs = append(inputs, values)
	}
	return inputs
}

// interpret returns the graph's outputs.
func interpret(g *Graph, inputs []tensors) []tensors {
	values := map[*Node]tensors{}
	for _, n := range g.Nodes {
		if n.Op == Input {
			values[n], inputs = inputs[0], inputs[1:]
			continue
		}
		values[n] = make(tensors, g.World)
		for rank := range g.World {
			for i := range n.Shape.Len() {
				values[n][rank] = append(values[n][rank], element(n, values[n.Args[0]], rank, i))
			}
		}
	}
	var outputs []tensors
	for _, n := range g.Outputs {
		outputs = append(outputs, values[n])
	}
	return outputs
}

// element returns element i of n on a rank, given its operand x.
func element(n *Node, x tensors, rank, i int) int32 {
	if n.Op == Reshape {
		return x[rank][i]
	}
	index := make([]int, len(n.Shape))
	for d := range slices.Backward(index) {
		index[d], i = i%n.Shape[d], i/n.Shape[d]
	}
	from := n.Args[0].Shape
	at := func(rank int) int32 {
		flat := 0
		for d, j := range index {
			flat = flat*from[d] + j
		}
		return x[rank][flat]
	}
	if n.Op == Slice {
		for d, start := range n.Starts {
			if start.ByRank != nil {
				index[d] += start.Scale * start.ByRank[rank]
			}
		}
		return at(rank)
	}

	group := n.Groups[slices.IndexFunc(n.Groups, func(ranks []int) bool { return slices.Contains(ranks, rank) })]
	switch n.Op {
	case AllGather:
		owner := group[index[n.Dim]/from[n.Dim]]
		index[n.Dim] %= from[n.Dim]
		return at(owner)
	case ReduceScatter:
		index[n.Dim] += slices.Index(group, rank) * n.Shape[n.Dim]
	}
	result := at(group[0])
	for _, peer := range group[1:] {
		result = map[Reduction]int32{Sum: result + at(peer), Min: min(result, at(peer)), Max: max(result, at(peer))}[n.Reduction]
	}
	return result
}

// execute runs g on one rank through an Executor, and compares the outputs.
func execute(ctx context.Context, comm *collective.Comm, g *Graph, inputs, want []tensors) error {
	dev := comm.Device()
	x, err := NewExecutor(ctx, dev, comm, g)
	if err != nil {
		return err
	}
	stream, err := dev.NewStream()
	if err != nil {
		return err
	}
	defer stream.Close()
	for i, n := range g.Inputs() {
		b, err := dev.Alloc(device.Int32, n.Shape.Len())
		if err != nil {
			return err
		}
		defer func() { _ = dev.Free(b, stream) }()
		stream.Copy(b, device.Of(inputs[i][comm.Rank()]))
		if err := x.Bind(n, b); err != nil {
			return err
		}
	}
	for part := range g.Nodes[len(g.Nodes)-1].Part + 1 {
		if err := x.Run(ctx, stream, part); err != nil {
			return err
		}
	}
	for i, n := range g.Outputs {
		got := make([]int32, n.Shape.Len())
		stream.Copy(device.Of(got), x.View(n))
		if err := stream.Sync(ctx); err != nil {
			return err
		}
		if !slices.Equal(got, want[i][comm.Rank()]) {
			return fmt.Errorf("output %d is %v, want %v, in\n%v", i, got, want[i][comm.Rank()], g)
		}
	}
	return x.Close()
}

func count(g *Graph, op Op) int {
	n := 0
	for _, node := range g.Nodes {
		if node.Op == op {
			n++
		}
	}
	return n
}

func ops(g *Graph) []Op {
	var list []Op
	for _, n := range g.Nodes {
		list = append(list, n.Op)
	}
	return list
}
