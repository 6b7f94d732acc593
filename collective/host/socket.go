package host

import (
	"errors"
	"net"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// stageBytes is small enough to stay in cache between the kernel's copy and the
// reduction that reads it.
const stageBytes = 128 << 10

// socket is a pipe over a stream socket. Data goes straight from and to the
// caller's buffers, except what is to be reduced.
type socket struct {
	fd         int
	stage      []byte
	start, end int // of what has arrived in stage
}

// detach takes a connection's descriptor away from Go's poller, which would
// otherwise wake a thread for each packet.
func detach(conn net.Conn) (int, error) {
	defer conn.Close()
	raw, err := conn.(syscall.Conn).SyscallConn()
	if err != nil {
		return 0, err
	}
	var fd int
	controlErr := raw.Control(func(old uintptr) { fd, err = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) })
	return fd, errors.Join(controlErr, err)
}

func setOption(raw syscall.RawConn, level, option, value int) error {
	var err error
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, value) })
	return errors.Join(controlErr, err)
}

// send never blocks, and never raises SIGPIPE, which a C host program may not expect.
func send(fd int, p []byte, flags int) (int, error) {
	for {
		n, _, errno := unix.Syscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(&p[0])), uintptr(len(p)),
			uintptr(flags|unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT), 0, 0)
		switch errno {
		case 0:
			return int(n), nil
		case unix.EAGAIN:
			return 0, nil
		case unix.EINTR:
		default:
			return 0, errno
		}
	}
}

// receive never blocks.
func receive(fd int, p []byte) (int, error) {
	n, err := unix.Read(fd, p)
	switch {
	case err == nil && n == 0:
		return 0, errHungUp
	case errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EINTR):
		return 0, nil
	}
	return max(n, 0), err
}

func (s *socket) write(p []byte, more bool) (int, error) {
	if more {
		return send(s.fd, p, unix.MSG_MORE)
	}
	return send(s.fd, p, 0)
}

func (s *socket) read(p []byte) (int, error) { return receive(s.fd, p) }

func (s *socket) peek(rest int) ([]byte, error) {
	if s.stage == nil {
		s.stage = make([]byte, stageBytes)
	}
	if have := s.end - s.start; have < min(rest, lineBytes) {
		s.start, s.end = 0, copy(s.stage, s.stage[s.start:s.end])
		n, err := receive(s.fd, s.stage[s.end:min(rest, stageBytes)])
		if s.end += n; err != nil {
			return nil, err
		}
	}
	have := s.end - s.start
	if have < rest {
		have &^= lineBytes - 1
	}
	return s.stage[s.start : s.start+have], nil
}

func (s *socket) skip(n int) { s.start += n }

func (s *socket) arm(reading, writing bool) (events int16) {
	if reading {
		events |= unix.POLLIN
	}
	if writing {
		events |= unix.POLLOUT
	}
	return events
}

func (s *socket) disarm(int16) {}

func (s *socket) descriptor() int { return s.fd }

func (s *socket) shared() bool { return false }

func (s *socket) onCore(uint32) bool { return false }

func (s *socket) close() { unix.Close(s.fd) }
