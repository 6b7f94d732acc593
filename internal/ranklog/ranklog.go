// Package ranklog names and opens the log that a run keeps for each rank.
package ranklog

import (
	"fmt"
	"os"
	"path/filepath"
)

// Path is the log of rank in the run's folder.
func Path(out string, rank int) string {
	return filepath.Join(out, "logs", fmt.Sprintf("rank-%d.log", rank))
}

// Open opens a rank's log to add to it. Restarts share one.
func Open(out string, rank int) (*os.File, error) {
	path := Path(out, rank)
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
}
