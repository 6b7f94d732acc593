package pool

import (
	"errors"
	"fmt"
)

// Misuses of a pool, for errors.Is.
var (
	ErrOverrun = errors.New("a write ran past the end of a buffer")
	ErrBadFree = errors.New("bad free")
	ErrClosed  = errors.New("the device is closed")
)

// OutOfMemoryError is a request that the pool could not meet.
type OutOfMemoryError struct {
	Name  string
	Asked int
	Stats Stats
	Cause error // from Grow
}

func (e *OutOfMemoryError) Error() string {
	waiting := ""
	if e.Stats.Waiting > 0 {
		waiting = fmt.Sprintf(", %s freed but still in use by a stream", size(e.Stats.Waiting))
	}
	return fmt.Sprintf("out of %s: asked for %s with %s in use%s, %s reserved, and a largest free block of %s: %v",
		e.Name, size(e.Asked), size(e.Stats.InUse), waiting, size(e.Stats.Reserved), size(e.Stats.LargestFree), e.Cause)
}

func (e *OutOfMemoryError) Unwrap() error { return e.Cause }

func size(bytes int) string {
	for i, unit := range []string{"TiB", "GiB", "MiB", "KiB"} {
		if one := 1 << (40 - 10*i); bytes >= one {
			return fmt.Sprintf("%.2f %s", float64(bytes)/float64(one), unit)
		}
	}
	return fmt.Sprintf("%d B", bytes)
}
