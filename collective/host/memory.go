package host

import (
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/sys/unix"
)

// Two ranks share an anonymous file, which one makes and passes to the other over
// their socket. It has no name, so it vanishes with them however they end, and
// the size of /dev/shm does not matter. Its pages are allocated and its size is
// sealed before it is mapped, so touching it cannot raise SIGBUS.

var errNoMemory = errors.New("no shared memory")

// offerMemory makes the memory for two rings. After an error that wraps
// errNoMemory, both ends know that there is none, and the socket is still good.
func offerMemory(conn *net.UnixConn, ringBytes int) ([]byte, error) {
	size := ringsHeaderBytes + 2*ringBytes
	var mem, rights []byte
	fd, lack := unix.MemfdCreate("drover", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if lack == nil {
		defer unix.Close(fd)
		for lack = unix.EINTR; errors.Is(lack, unix.EINTR); {
			lack = unix.Fallocate(fd, 0, 0, int64(size))
		}
	}
	if lack == nil {
		_, lack = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW)
	}
	if lack == nil {
		mem, lack = mapShared(fd, size)
	}
	if lack == nil {
		rights = unix.UnixRights(fd)
	}
	taken := []byte{0}
	_, _, err := conn.WriteMsgUnix(taken, rights, nil)
	if err == nil {
		_, err = io.ReadFull(conn, taken)
	}
	if err == nil && taken[0] == 1 {
		return mem, nil
	}
	unmap(mem)
	switch {
	case err != nil:
		return nil, err
	case lack != nil:
		return nil, fmt.Errorf("%w: a file of %d bytes in memory: %w; check ulimit -f, the memory limit and the seccomp profile", errNoMemory, size, lack)
	}
	return nil, fmt.Errorf("%w: the other rank could not map it", errNoMemory)
}

// acceptMemory is the other end of offerMemory.
func acceptMemory(conn *net.UnixConn) ([]byte, error) {
	taken, rights := []byte{0}, make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := conn.ReadMsgUnix(taken, rights)
	if err != nil {
		return nil, err
	}
	mem, lack := mapOffered(rights[:n])
	if lack == nil {
		taken[0] = 1
	}
	if _, err := conn.Write(taken); err != nil {
		unmap(mem)
		return nil, err
	}
	if lack != nil {
		return nil, fmt.Errorf("%w: %w", errNoMemory, lack)
	}
	return mem, nil
}

func mapOffered(rights []byte) ([]byte, error) {
	messages, err := unix.ParseSocketControlMessage(rights)
	if err != nil || len(messages) != 1 {
		return nil, errors.New("the other rank could not make any")
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	for _, fd := range fds {
		defer unix.Close(fd)
	}
	if err != nil || len(fds) != 1 {
		return nil, errors.New("the other rank did not send one file")
	}
	var info unix.Stat_t
	if err := unix.Fstat(fds[0], &info); err != nil {
		return nil, err
	}
	if ring := (info.Size - ringsHeaderBytes) / 2; ring < minRingBytes || ring > maxRingBytes || ring&(ring-1) != 0 {
		return nil, fmt.Errorf("%d bytes is not the size of two rings", info.Size)
	}
	return mapShared(fds[0], int(info.Size))
}

func mapShared(fd, size int) ([]byte, error) {
	mem, err := unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err == nil {
		_ = unix.Madvise(mem, unix.MADV_DONTFORK) // at worst a forked data loader holds the pages a little longer
	}
	return mem, err
}

func unmap(mem []byte) {
	if mem != nil {
		_ = unix.Munmap(mem) // fails only for memory that Mmap did not return
	}
}
