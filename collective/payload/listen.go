package payload

import (
	"cmp"
	"context"
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// ListenOptions configures Listen.
type ListenOptions struct {
	// ReusePort sets SO_REUSEPORT: the listeners that all ask for it share one
	// address, and the kernel deals the connections among them. It is off by
	// default, because two jobs on one port would then take each other's frames
	// where the second should fail to start.
	ReusePort bool
}

// Listen listens on a TCP address, for connections to Read frames from. Frames
// are neither encrypted nor authenticated.
func Listen(ctx context.Context, address string, o ListenOptions) (net.Listener, error) {
	var config net.ListenConfig
	if o.ReusePort {
		config.Control = func(_, _ string, conn syscall.RawConn) error {
			var set error
			err := conn.Control(func(fd uintptr) { set = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
			return cmp.Or(err, set)
		}
	}
	return config.Listen(ctx, "tcp", address)
}
