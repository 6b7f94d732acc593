// Package paced writes large files at the pace of the disk.
//
// A writer that fills the page cache and syncs once at the end seems to stand
// still for as long as the disk needs for all of it, which a watchdog takes for a hang.
package paced

import "io"

// syncBytes is the most that waits for the disk, beyond one write.
const syncBytes = 32 << 20

// File is what a Writer needs of an *os.File.
type File interface {
	io.Writer
	Sync() error
}

// Writer syncs its File as it goes. The caller still syncs it at the end.
type Writer struct {
	File     File
	unsynced int
}

func (w *Writer) Write(p []byte) (int, error) {
	n, err := w.File.Write(p)
	if w.unsynced += n; err == nil && w.unsynced >= syncBytes {
		w.unsynced, err = 0, w.File.Sync()
	}
	return n, err
}
