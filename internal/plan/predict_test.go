package plan

import (
	"testing"
	"time"
)

// Each expected time follows from its comment. A step has two buckets of 4,000
// bytes; forward takes 10 s and backward 20 s, half of each on either bucket.
func TestPredict(t *testing.T) {
	const s = time.Second
	for _, c := range []struct {
		name                  string
		world, shards, micros int
		links                 Links
		communication, bare   time.Duration
	}{
		{"one rank", 1, 1, 1, Links{Local: 1}, 0, 0},
		// Each collective takes 2 s. The last reduction and the first gather show.
		{"a fast link", 2, 2, 1, Links{Local: 1000}, 8 * s, 4 * s},
		// Each takes 20 s. Reductions run from 10 s to 50 s; the second gather
		// ends at 40 s and was wanted at 5 s.
		{"a slow link", 2, 2, 1, Links{Local: 100}, 80 * s, 65 * s},
		// Backward takes 2 s: reductions run from 1 s to 5 s, and the second
		// gather ends at 4 s for 0.5 s.
		{"ten micro-batches", 2, 2, 10, Links{Local: 1000}, 8 * s, 6500 * time.Millisecond},
		{"no sharding", 2, 1, 1, Links{Local: 1000}, 8 * s, 4 * s},
		{"latency alone", 4, 4, 1, Links{Latency: s}, 12 * s, 6 * s},
		// One ring takes 3,000 bytes off each host, in 3 s.
		{"full across hosts", 4, 4, 1, Links{RanksPerHost: 2, Local: 2000, Network: 1000}, 12 * s, 6 * s},
		// 1 s to scatter or gather in a host; two rings take 2,000 bytes each off it.
		{"hybrid", 4, 2, 1, Links{RanksPerHost: 2, Local: 2000, Network: 1000}, 12 * s, 6 * s},
		{"hybrid on a slower network", 4, 2, 1, Links{RanksPerHost: 2, Local: 2000, Network: 500}, 20 * s, 10 * s},
	} {
		step := Step{World: c.world, Shards: c.shards, Buckets: []Bucket{{Len: 1000}, {Len: 1000}}}
		g, err := step.Graph()
		if err != nil {
			t.Fatal(err)
		}
		got := step.Predict(Rewrite(g), Work{Compute: 30 * s, Update: 4 * s, MicroBatches: c.micros, Needed: []float64{0.5, 0}}, c.links)
		want := Prediction{Compute: 30*s + 4*s/time.Duration(c.shards), Communication: c.communication, Exposed: c.bare}
		if got != want {
			t.Errorf("%s: got %+v, want %+v", c.name, got, want)
		}
	}
}
