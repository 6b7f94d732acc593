package host

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// alarm is a descriptor that becomes readable when a context ends, so that a call
// can sleep in poll for as long as it takes. It goes on watching a context after
// the call, since setting it allocates and the next call likely has the same one.
// So it may also go off for a call that is over.
type alarm struct {
	file     *os.File // guards fd against a write after close
	fd       int
	watching <-chan struct{}
	stop     func() bool
	count    [8]byte
}

func (a *alarm) set(ctx context.Context) error {
	if a.file == nil {
		fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
		if err != nil {
			return fmt.Errorf("make an eventfd: %w", err)
		}
		a.file, a.fd = os.NewFile(uintptr(fd), "alarm"), fd
	}
	if ctx.Done() == a.watching {
		return nil
	}
	if a.stop != nil {
		a.stop()
	}
	file := a.file
	a.watching = ctx.Done()
	a.stop = context.AfterFunc(ctx, func() {
		_, _ = file.Write(binary.NativeEndian.AppendUint64(nil, 1)) // once it is closed, nobody sleeps
	})
	return nil
}

// silence is for an alarm that poll has found readable.
func (a *alarm) silence() { _, _ = a.file.Read(a.count[:]) }

func (a *alarm) close() {
	if a.stop != nil {
		a.stop()
	}
	if a.file != nil {
		a.file.Close()
	}
}
