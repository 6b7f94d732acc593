package plan

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/device"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the seed of the first random graph")
	graphs    = flag.Uint64("graphs", 40, "random graphs to execute for each world size")
)

// generator makes graphs that are rich in the rewrite's pattern and in near
// misses of it.
type generator struct {
	*rand.Rand
	g *Graph
}

func randomGraph(world int, seed uint64) *Graph {
	r := generator{rand.New(rand.NewPCG(seed, 0)), &Graph{World: world}}
	for range 1 + r.IntN(2) {
		shape := make(Shape, 1+r.IntN(3))
		for d := range shape {
			shape[d] = pick(r, 1, 2, 3, world, 2*world, 2*world+1)
		}
		r.g.Input("x", device.Int32, shape...)
	}
	for range 1 + r.IntN(5) {
		if n := r.grow(pick(r, r.g.Nodes...)); r.IntN(4) > 0 {
			r.g.Output(n)
		}
		if r.IntN(3) == 0 {
			r.g.NextPart()
		}
	}
	r.g.Output(pick(r, r.g.Nodes...))
	return r.g
}

func pick[T any](r generator, from ...T) T { return from[r.IntN(len(from))] }

func (r generator) grow(x *Node) *Node {
	groups, dim, reduction := r.groups(), r.IntN(len(x.Shape)), pick(r, Sum, Sum, Min, Max)
	switch choice := r.IntN(10); {
	case choice == 0:
		return r.reshape(x)
	case choice == 1:
		return r.anySlice(x)
	case choice == 2 && x.Shape[dim]%groups.Size() == 0:
		return r.g.ReduceScatter(x, reduction, dim, groups)
	case choice == 3 && x.Shape.Len() < 200:
		return r.g.AllGather(x, dim, groups)
	case choice == 4:
		return r.g.AllGather(r.piece(x, dim, groups), dim, groups)
	}
	x = r.g.AllReduce(x, reduction, groups)
	if r.IntN(3) == 0 {
		x = r.reshape(x)
	}
	switch r.IntN(8) {
	case 0:
		return r.anySlice(x)
	case 1:
		groups = r.groups()
	}
	dim = slices.Index(x.Shape, max(pick(r, x.Shape...), pick(r, x.Shape...)))
	x = r.piece(x, dim, groups)
	if other := r.IntN(len(x.Shape)); other != dim && x.Shape[other] > 1 && r.IntN(4) == 0 {
		x.Shape[other]--
	}
	return x
}

func (r generator) groups() Groups {
	size := 1 + r.IntN(r.g.World)
	for r.g.World%size != 0 {
		size++
	}
	rows, _ := grid(r.g.World, size)
	if r.IntN(3) > 0 {
		return rows
	}
	return slices.Collect(slices.Chunk(r.Perm(r.g.World), size))
}

// piece slices out each member's piece.
func (r generator) piece(x *Node, dim int, groups Groups) *Node {
	n := x.Shape[dim] / groups.Size()
	starts := make([]Start, len(x.Shape))
	starts[dim] = Start{make([]int, r.g.World), n}
	for _, ranks := range groups {
		for member, rank := range ranks {
			starts[dim].ByRank[rank] = member
		}
	}
	return r.g.Slice(x, x.Shape.with(dim, n), starts...)
}

func (r generator) anySlice(x *Node) *Node {
	shape, starts := slices.Clone(x.Shape), make([]Start, len(x.Shape))
	for d, n := range x.Shape {
		if n > 0 && r.IntN(3) > 0 {
			shape[d], starts[d].Scale = 1+r.IntN(n), 1
			for range r.g.World {
				starts[d].ByRank = append(starts[d].ByRank, r.IntN(n-shape[d]+1))
			}
		}
	}
	return r.g.Slice(x, shape, starts...)
}

func (r generator) reshape(x *Node) *Node {
	var shape Shape
	left := x.Shape.Len()
	for range r.IntN(3) {
		if d := pick(r, 1, 2, 3, r.g.World); left%d == 0 {
			shape, left = append(shape, d), left/d
		}
	}
	return r.g.Reshape(x, slices.Insert(shape, r.IntN(len(shape)+1), left)...)
}

func TestRandomGraphsKeepTheirMeaning(t *testing.T) {
	fired, spared := 0, 0
	for seed := *firstSeed; seed < *firstSeed+20**graphs; seed++ {
		g := randomGraph(2+int(seed%5), seed)
		after := Rewrite(g)
		for _, g := range []*Graph{g, after} {
			if err := g.Validate(); err != nil {
				t.Fatalf("-seed %d: %v in\n%v", seed, err, g)
			}
		}
		inputs := randomInputs(g, seed)
		switch {
		case !reflect.DeepEqual(interpret(g, inputs), interpret(after, inputs)):
			t.Fatalf("-seed %d: the outputs of\n%v\ndiffer from those of\n%v", seed, g, after)
		case after.Sent() > g.Sent():
			t.Fatalf("-seed %d:\n%v\nsends less than\n%v", seed, g, after)
		case len(after.live().Nodes) != len(after.Nodes):
			t.Fatalf("-seed %d: something is dead in\n%v", seed, after)
		case Rewrite(after).String() != after.String():
			t.Fatalf("-seed %d: a second rewrite finds more in\n%v", seed, after)
		}
		fired += count(g.live(), AllReduce) - count(after, AllReduce)
		spared += count(after, AllReduce)
	}
	if least := int(4 * *graphs); fired < least || spared < least {
		t.Errorf("%d all-reduces were rewritten and %d left; the generator should give %d of each", fired, spared, least)
	}
}

func TestRandomGraphsExecuteAlikeBeforeAndAfter(t *testing.T) {
	n := *graphs
	if testing.Short() {
		n /= 4
	}
	for _, world := range []int{1, 2, 3, 4, 6} {
		t.Run(fmt.Sprintf("%d ranks", world), func(t *testing.T) {
			commtest.Run(t, world, func(ctx context.Context, r *commtest.Rank) error {
				for seed := *firstSeed; seed < *firstSeed+n; seed++ {
					g := randomGraph(world, seed)
					inputs := randomInputs(g, seed)
					want := interpret(g, inputs)
					for _, g := range []*Graph{g, Rewrite(g)} {
						if err := execute(ctx, r.Comm, g, inputs, want); err != nil {
							return fmt.Errorf("-seed %d: %w", seed, err)
						}
					}
				}
				return nil
			})
		})
	}
}
