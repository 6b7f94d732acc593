package plan

import (
	"strings"
	"testing"

	"github.com/drover-ml/drover/device"
)

func TestValidateNamesTheFault(t *testing.T) {
	for want, build := range map[string]func(g *Graph, x *Node){
		"cannot turn int32[8] into int32[3 3]": func(g *Graph, x *Node) { g.Reshape(x, 3, 3) },
		"cannot turn int32[2] into int32[0]":   func(g *Graph, x *Node) { g.ReduceScatter(g.Slice(x, Shape{2}, Start{}), Sum, 0, four) },
		"rank 3 takes [6:9]":                   func(g *Graph, x *Node) { g.Slice(x, Shape{3}, Start{ranked, 2}) },
		"starts for 2 ranks of 4":              func(g *Graph, x *Node) { g.Slice(x, Shape{1}, Start{[]int{0, 1}, 1}) },
		"0 starts for 1 dimensions":            func(g *Graph, x *Node) { g.Slice(x, Shape{1}) },
		"do not divide 4 ranks":                func(g *Graph, x *Node) { g.AllReduce(x, Sum, Groups{{0, 1, 2}}) },
		"differ in size":                       func(g *Graph, x *Node) { g.AllReduce(x, Sum, Groups{{0, 1}, {2}}) },
		"each of 4 ranks once":                 func(g *Graph, x *Node) { g.AllReduce(x, Sum, Groups{{0, 1}, {1, 2}}) },
		`"mean" is no reduction`:               func(g *Graph, x *Node) { g.AllReduce(x, "mean", four) },
		"channel 1 is not its own":             func(g *Graph, x *Node) { g.AllReduce(g.AllReduce(x, Sum, four), Sum, four).Channel = 1 },
		"does not come before it":              func(g *Graph, _ *Node) { g.Reshape(&Node{Shape: Shape{1}}, 1) },
		"after a node of part 1":               func(g *Graph, x *Node) { x.Part = 1; g.Reshape(x, 8) },
		"is not in the graph":                  func(g *Graph, _ *Node) { g.Output(&Node{}) },
		"int32[-1] is no tensor":               func(g *Graph, _ *Node) { g.Input("y", device.Int32, -1) },
	} {
		g := &Graph{World: 4}
		build(g, g.Input("x", device.Int32, 8))
		if err := g.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAnUpdateThatCannotBeInPlaceIsRefused(t *testing.T) {
	for name, build := range map[string]func(g *Graph, x *Node){
		"the old value is an output":   func(g *Graph, x *Node) { g.Output(g.Update(x), x) },
		"its part computes an operand": func(g *Graph, x *Node) { g.Output(g.Update(g.AllReduce(x, Sum, four))) },
		"its part reads the old value": func(g *Graph, x *Node) { g.Output(g.AllGather(x, 0, four), g.Update(x)) },
	} {
		g := &Graph{World: 4}
		build(g, g.Input("x", device.Int32, 8))
		if _, err := compile(g, 0); err == nil {
			t.Errorf("%s: it compiled", name)
		}
	}
}
