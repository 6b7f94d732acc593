package units

import (
	"math"
	"testing"
)

func TestQuantitiesRoundIntoTheNextUnit(t *testing.T) {
	for _, test := range [][2]string{
		{Count(0), "0"}, {Count(7), "7"}, {Count(2.5), "2.50"}, {Count(999.6), "1.00k"}, {Count(99_960), "100k"},
		{Count(124_475_904), "124M"}, {Count(1_557_686_400), "1.56B"}, {Count(math.NaN()), "?"},
		{Bytes(512), "512 B"}, {Bytes(1536), "1.50 KiB"}, {Bytes(80 << 30), "80.0 GiB"},
		{Seconds(0.42), "0.4s"}, {Seconds(9.96), "10s"}, {Seconds(59.7), "1m00s"}, {Seconds(7815), "2h10m"},
		{Seconds(273_600), "3d04h"}, {Seconds(-1), "?"}, {Seconds(math.NaN()), "?"},
		{Plural(1, "rank"), "1 rank"}, {Plural(0, "rank"), "0 ranks"},
		{Ranks([]int{3}), "rank 3"}, {Ranks([]int{0, 1}), "ranks 0, 1"}, {Ranks([]int{0, 1, 2, 5, 7, 8, 9}), "ranks 0-2, 5, 7-9"},
	} {
		if test[0] != test[1] {
			t.Errorf("got %q, want %q", test[0], test[1])
		}
	}
}
