package plan

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/device"
)

var (
	four   = Groups{{0, 1, 2, 3}}
	pairs  = Groups{{0, 1}, {2, 3}}
	ranked = []int{0, 1, 2, 3}
)

func reduced(g *Graph, groups Groups, shape ...int) *Node {
	return g.AllReduce(g.Input("x", device.Int32, shape...), Sum, groups)
}

// Each case is for four ranks. One without want must be left as it is.
var rewriteCases = []struct {
	name  string
	build func(g *Graph)
	want  []Op
}{
	{"a slice at my offset", func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 8), Shape{2}, Start{ranked, 2}))
	}, []Op{Input, ReduceScatter}},
	{"offsets as a plain table", func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 8), Shape{2}, Start{[]int{0, 2, 4, 6}, 1}))
	}, []Op{Input, ReduceScatter}},
	{"a later dimension", func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 3, 8, 2), Shape{3, 2, 2}, Start{}, Start{ranked, 2}, Start{}))
	}, []Op{Input, ReduceScatter}},
	{"a maximum", func(g *Graph) {
		g.Output(g.Slice(g.AllReduce(g.Input("x", device.Int32, 8), Max, four), Shape{2}, Start{ranked, 2}))
	}, []Op{Input, ReduceScatter}},
	{"subgroups", func(g *Graph) {
		g.Output(g.Slice(reduced(g, pairs, 6), Shape{3}, Start{[]int{0, 1, 0, 1}, 3}))
	}, []Op{Input, ReduceScatter}},
	{"groups out of rank order", func(g *Graph) {
		g.Output(g.Slice(reduced(g, Groups{{3, 0}, {1, 2}}, 6), Shape{3}, Start{[]int{1, 0, 1, 0}, 3}))
	}, []Op{Input, ReduceScatter}},
	{"a reshape between", func(g *Graph) {
		g.Output(g.Slice(g.Reshape(reduced(g, four, 2, 3, 8), 6, 8), Shape{6, 2}, Start{}, Start{ranked, 2}))
	}, []Op{Input, Reshape, ReduceScatter}},
	{"a reshape that makes the split dimension", func(g *Graph) {
		g.Output(g.Slice(g.Reshape(reduced(g, four, 24), 3, 4, 2), Shape{3, 1, 2}, Start{}, Start{ranked, 1}, Start{}))
	}, []Op{Input, Reshape, ReduceScatter}},
	{"a length that does not divide", func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 11), Shape{2}, Start{ranked, 2}))
	}, []Op{Input, Slice, ReduceScatter}},
	{"a reshape, and a later dimension that does not divide", func(g *Graph) {
		g.Output(g.Slice(g.Reshape(reduced(g, four, 27), 3, 9), Shape{3, 2}, Start{}, Start{ranked, 2}))
	}, []Op{Input, Reshape, Slice, ReduceScatter}},
	{"another user that is dead", func(g *Graph) {
		x := reduced(g, four, 8)
		g.AllGather(g.Reshape(x, 2, 4), 0, pairs)
		g.Output(g.Slice(x, Shape{2}, Start{ranked, 2}))
	}, []Op{Input, ReduceScatter}},
	{"another user of the operand", func(g *Graph) {
		x := reduced(g, four, 8)
		g.Output(g.Slice(x, Shape{2}, Start{ranked, 2}), x.Args[0])
	}, []Op{Input, ReduceScatter}},
	{"a slice in a later part", func(g *Graph) {
		x := reduced(g, four, 8)
		g.NextPart()
		g.Output(g.AllGather(g.Slice(x, Shape{2}, Start{ranked, 2}), 0, four))
	}, []Op{Input, ReduceScatter, AllGather}},
	{"two in a chain", func(g *Graph) {
		x := g.Slice(reduced(g, pairs, 8), Shape{4}, Start{[]int{0, 1, 0, 1}, 4})
		g.Output(g.Slice(g.AllReduce(x, Sum, Groups{{0, 2}, {1, 3}}), Shape{2}, Start{[]int{0, 0, 1, 1}, 2}))
	}, []Op{Input, ReduceScatter, ReduceScatter}},

	{name: "the all-reduce is an output", build: func(g *Graph) {
		x := reduced(g, four, 8)
		g.Output(g.Slice(x, Shape{2}, Start{ranked, 2}), x)
	}},
	{name: "the all-reduce has another user", build: func(g *Graph) {
		x := reduced(g, four, 8)
		g.Output(g.Slice(x, Shape{2}, Start{ranked, 2}), g.Slice(x, Shape{1}, Start{}))
	}},
	{name: "the reshape has another user", build: func(g *Graph) {
		x := g.Reshape(reduced(g, four, 2, 4), 8)
		g.Output(g.Slice(x, Shape{2}, Start{ranked, 2}), x)
	}},
	{name: "two split dimensions", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 4, 4), Shape{2, 2}, Start{[]int{0, 0, 1, 1}, 2}, Start{[]int{0, 1, 0, 1}, 2}))
	}},
	{name: "one split dimension and one trimmed", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 3, 8), Shape{2, 2}, Start{}, Start{ranked, 2}))
	}},
	{name: "no split dimension", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 8), Shape{8}, Start{}))
	}},
	{name: "offsets in reverse", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 8), Shape{2}, Start{[]int{3, 2, 1, 0}, 2}))
	}},
	{name: "the same offset everywhere", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 8), Shape{2}, Start{}))
	}},
	{name: "offsets that are shifted", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 9), Shape{2}, Start{[]int{1, 3, 5, 7}, 1}))
	}},
	{name: "offsets by rank where the group is out of order", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, Groups{{1, 0, 2, 3}}, 8), Shape{2}, Start{ranked, 2}))
	}},
	{name: "offsets that only the first group follows", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, pairs, 8), Shape{4}, Start{[]int{0, 1, 1, 0}, 4}))
	}},
	{name: "pieces for the world, but a sum over pairs", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, pairs, 8), Shape{2}, Start{ranked, 2}))
	}},
	{name: "pieces that overlap", build: func(g *Graph) {
		g.Output(g.Slice(reduced(g, four, 10), Shape{3}, Start{ranked, 2}))
	}},
	{name: "a gather between", build: func(g *Graph) {
		g.Output(g.Slice(g.AllGather(reduced(g, four, 4), 0, pairs), Shape{2}, Start{ranked, 2}))
	}},
}

func TestRewrite(t *testing.T) {
	for _, c := range rewriteCases {
		t.Run(c.name, func(t *testing.T) {
			g := &Graph{World: 4}
			c.build(g)
			before := g.String()
			after := Rewrite(g)
			if err := after.Validate(); err != nil {
				t.Fatal(err)
			}
			if g.String() != before {
				t.Errorf("Rewrite changed its argument to\n%v", g)
			}
			if c.want == nil && after.String() != before || c.want != nil && !slices.Equal(ops(after), c.want) {
				t.Fatalf("\n%v\nbecame\n%v", before, after)
			}
			for _, n := range after.Nodes {
				if n.Op == ReduceScatter && slices.ContainsFunc(g.Nodes, func(old *Node) bool { return old.Channel == n.Channel }) {
					t.Errorf("%v reuses channel %d", n, n.Channel)
				}
			}

			inputs := randomInputs(g, 0)
			want := interpret(g, inputs)
			commtest.Run(t, 4, func(ctx context.Context, r *commtest.Rank) error {
				if err := execute(ctx, r.Comm, g, inputs, want); err != nil {
					return fmt.Errorf("before: %w", err)
				}
				return execute(ctx, r.Comm, after, inputs, want)
			})
		})
	}
}

func TestRewriteLeavesASumThatAnUpdateReads(t *testing.T) {
	g := &Graph{World: 4}
	x := reduced(g, four, 8)
	g.NextPart()
	g.Output(g.Slice(g.Update(x), Shape{2}, Start{ranked, 2}))
	if after := Rewrite(g); after.String() != g.String() {
		t.Errorf("\n%v\nbecame\n%v", g, after)
	}
}
