// Package units writes quantities for people to read.
package units

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// Count writes n to three figures: 950, 12.3k, 124M, 1.56B.
func Count(n float64) string { return scaled(n, 1000, "", "k", "M", "B", "T") }

// Bytes writes n to three figures: 512 B, 1.50 GiB.
func Bytes(n float64) string { return scaled(n, 1024, " B", " KiB", " MiB", " GiB", " TiB", " PiB") }

func scaled(n, base float64, suffixes ...string) string {
	if math.IsNaN(n) || math.IsInf(n, 0) {
		return "?"
	}
	i := 0
	for ; math.Abs(n) >= 999.5 && i < len(suffixes)-1; i++ {
		n /= base
	}
	decimals := 2
	if math.Abs(n) >= 99.95 || i == 0 && n == math.Trunc(n) {
		decimals = 0
	} else if math.Abs(n) >= 9.995 {
		decimals = 1
	}
	return strconv.FormatFloat(n, 'f', decimals, 64) + suffixes[i]
}

// Seconds writes a span of time in its two largest units: 0.4s, 42s, 3m05s, 2h10m, 3d04h.
func Seconds(seconds float64) string {
	const minute, hour, day = 60, 3600, 86400
	if !(seconds >= 0 && seconds < 1e12) {
		return "?"
	}
	switch s := int64(math.Round(seconds)); {
	case seconds < 9.95:
		return fmt.Sprintf("%.1fs", seconds)
	case s < minute:
		return fmt.Sprintf("%ds", s)
	case s < hour:
		return fmt.Sprintf("%dm%02ds", s/minute, s%minute)
	case s < day:
		return fmt.Sprintf("%dh%02dm", s/hour, s%hour/minute)
	default:
		return fmt.Sprintf("%dd%02dh", s/day, s%day/hour)
	}
}

// Plural writes n and its noun: 1 rank, 2 ranks.
func Plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return strconv.Itoa(n) + " " + noun + "s"
}

// Ranks writes sorted ranks as "rank 3" or "ranks 0-2, 5".
func Ranks(ranks []int) string {
	if len(ranks) == 1 {
		return fmt.Sprintf("rank %d", ranks[0])
	}
	var runs []string
	for len(ranks) > 0 {
		n := 1
		for n < len(ranks) && ranks[n] == ranks[0]+n {
			n++
		}
		if n > 2 {
			runs = append(runs, fmt.Sprintf("%d-%d", ranks[0], ranks[n-1]))
		} else {
			n, runs = 1, append(runs, fmt.Sprint(ranks[0]))
		}
		ranks = ranks[n:]
	}
	return "ranks " + strings.Join(runs, ", ")
}
