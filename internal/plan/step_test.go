package plan

import (
	"testing"

	"github.com/drover-ml/drover/device"
)

func TestTheGraphsOfAStep(t *testing.T) {
	for shards, want := range map[int]string{
		1: `%0 = input(grads 0) fp32[64]
%1 = all_reduce(%0) fp32[64] sum over {0-3}, channel 1
%2 = input(totals) fp64[3]
%3 = all_reduce(%2) fp64[3] sum over {0-3}, channel 2
%4 = input(norms) fp64[0]
%5 = input(weights 0) bf16[64]
%6 = update(%5, %1, %3, %4) bf16[64]`,
		2: `%0 = input(grads 0) fp32[64]
%1 = reduce_scatter(%0) fp32[32] sum over {0,1} {2,3}, channel 5
%2 = all_reduce(%1) fp32[32] sum over {0,2} {1,3}, channel 2
%3 = input(totals) fp64[3]
%4 = all_reduce(%3) fp64[3] sum over {0-3}, channel 3
%5 = input(norms) fp64[0]
%6 = input(weights 0) bf16[64]
%7 = slice(%6) bf16[32] at [32*(rank%2)]
%8 = update(%7, %2, %4, %5) bf16[32]
%9 = all_gather(%8) bf16[64] over {0,1} {2,3}, channel 4`,
		4: `%0 = input(grads 0) fp32[64]
%1 = reduce_scatter(%0) fp32[16] sum over {0-3}, channel 4
%2 = input(totals) fp64[3]
%3 = all_reduce(%2) fp64[3] sum over {0-3}, channel 2
%4 = input(norms) fp64[0]
%5 = input(weights 0) bf16[64]
%6 = slice(%5) bf16[16] at [16*rank]
%7 = update(%6, %1, %3, %4) bf16[16]
%8 = all_gather(%7) bf16[64] over {0-3}, channel 3`,
	} {
		plain, err := Step{World: 4, Shards: shards, Totals: 3, Buckets: []Bucket{{Len: 64, Grad: device.Float32, Weight: device.BFloat16}}}.Graph()
		if err != nil {
			t.Fatal(err)
		}
		if count(plain, ReduceScatter) != 0 {
			t.Errorf("%d shards: the plain graph is not plain:\n%v", shards, plain)
		}
		if got := Rewrite(plain).String(); got != want {
			t.Errorf("%d shards: got\n%s\nwant\n%s", shards, got, want)
		}
	}
}

func TestAStepNeedsNoCopyAndNoScratch(t *testing.T) {
	for _, shards := range []int{1, 2, 3, 6} {
		plain, err := testStep(6, shards).Graph()
		if err != nil {
			t.Fatal(err)
		}
		g := Rewrite(plain)
		for rank := range 6 {
			p, err := compile(g, rank)
			if err != nil {
				t.Fatal(err)
			}
			// A copy always goes to scratch.
			if len(p.stores) != len(g.Inputs()) {
				t.Errorf("%d shards: rank %d has %d stores for %d inputs", shards, rank, len(p.stores), len(g.Inputs()))
			}
		}
	}
}

func TestAStepThatDoesNotDivideIsRefused(t *testing.T) {
	for _, s := range []Step{{}, {World: 4}, {World: 4, Shards: 3}, {World: 2, Shards: 2, Buckets: []Bucket{{Len: 3}}}} {
		if _, err := s.Graph(); err == nil {
			t.Errorf("%+v has a graph", s)
		}
	}
}

func TestSentMatchesTheClosedForms(t *testing.T) {
	const b = 4096 * 4
	for shards, want := range map[int][2]int{ // before and after the rewrite
		1: {2 * b * 7 / 8, 2 * b * 7 / 8},
		8: {3 * b * 7 / 8, 2 * b * 7 / 8},
		4: {3*b*3/4 + b/4, 2*b*3/4 + b/4},
	} {
		g, err := Step{World: 8, Shards: shards, Buckets: []Bucket{{Len: 4096}}}.Graph()
		if err != nil {
			t.Fatal(err)
		}
		if got := [2]int{g.Sent(), Rewrite(g).Sent()}; got != want {
			t.Errorf("%d shards: each rank sends %v, want %v", shards, got, want)
		}
	}
}
