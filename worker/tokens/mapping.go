package tokens

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"runtime/debug"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// maxMappings is far below the limits on a process's mappings and open files.
	maxMappings = 256
	// A read maps the cached pages around it too, and they count as the
	// process's memory. They are let go once they may add up to residentBytes.
	faultAroundBytes = 64 << 10
	residentBytes    = 32 << 20
)

// mapping is a file in memory. The descriptor stays open to ask for its size.
type mapping struct {
	file *file
	fd   int
	data []byte
}

// mappings holds the files that were mapped last.
type mappings struct {
	mu      sync.Mutex
	slots   [maxMappings]mapping
	byFile  map[*file]*mapping
	oldest  int
	mapped  int // bytes
	touched int // bytes, at most, since pages were last let go
	closed  bool
}

// read fills dst from a file's tokens.
func (ms *mappings) read(f *file, at int64, dst []int32) error {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	if ms.closed {
		return fs.ErrClosed
	}
	var err error
	// A file that was replaced, as by rsync, is read from its new copy.
	for range 2 {
		m := ms.byFile[f]
		fresh := m == nil
		if fresh {
			if m, err = ms.open(f); err != nil {
				break
			}
		}
		// The size is asked afterwards: the last page of a file cut short reads as zeros.
		faulted := !decode(dst, m.data[f.byteOf(at):], f.width)
		if err = checkFile(m.fd, f, fresh); err == nil && !faulted {
			ms.account(len(dst) * int(f.width))
			return nil
		} else if err == nil {
			err = unix.EIO
		}
		err = errors.Join(err, ms.release(m))
	}
	return fmt.Errorf("%s: read offset %d (byte %d): %w; data must stay as it is while a job runs", f.path, at, f.byteOf(at), err)
}

// decode reports false if the kernel could not supply src, which would
// otherwise end the process with SIGBUS.
func decode(dst []int32, src []byte, width int64) (ok bool) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if r := recover(); r != nil {
			if _, fault := r.(interface{ Addr() uintptr }); !fault {
				panic(r)
			}
		}
	}()
	switch width {
	case 1:
		for i := range dst {
			dst[i] = int32(src[i])
		}
	case 2:
		for i := range dst {
			dst[i] = int32(binary.LittleEndian.Uint16(src[2*i:]))
		}
	default:
		for i := range dst {
			dst[i] = int32(binary.LittleEndian.Uint32(src[4*i:]))
		}
	}
	return true
}

// checkFile makes sure that all of f's tokens are still there. It may have grown.
func checkFile(fd int, f *file, fresh bool) error {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if stat.Nlink == 0 && !fresh { // some FUSE file systems count no links at all
		return errors.New("the file was removed")
	}
	if want := f.byteOf(f.count); stat.Size < want {
		return fmt.Errorf("the file was cut from %d bytes to %d", want, stat.Size)
	}
	return nil
}

func (ms *mappings) open(f *file) (*mapping, error) {
	m := &ms.slots[ms.oldest]
	if err := ms.release(m); err != nil {
		return nil, err
	}
	// O_NONBLOCK, in case a pipe has taken the file's place.
	fd, err := unix.Open(f.path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	data, err := unix.Mmap(fd, 0, int(f.byteOf(f.count)), unix.PROT_READ, unix.MAP_PRIVATE)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("map it: %w", err), unix.Close(fd))
	}
	// Reading ahead of a random window would only waste the disk's time. Like
	// all the advice here, it changes no result if it is refused.
	_ = unix.Madvise(data, unix.MADV_RANDOM)
	_ = unix.Madvise(data, unix.MADV_NOHUGEPAGE)
	if ms.byFile == nil {
		ms.byFile = map[*file]*mapping{}
	}
	*m, ms.byFile[f] = mapping{f, fd, data}, m
	ms.oldest, ms.mapped = (ms.oldest+1)%maxMappings, ms.mapped+len(data)
	return m, nil
}

func (ms *mappings) account(bytes int) {
	if ms.touched += bytes + faultAroundBytes; min(ms.touched, ms.mapped) <= residentBytes {
		return
	}
	ms.touched = 0
	for _, m := range ms.byFile {
		_ = unix.Madvise(m.data, unix.MADV_DONTNEED) // the pages stay in the system's cache
	}
}

func (ms *mappings) release(m *mapping) error {
	if m.file == nil {
		return nil
	}
	delete(ms.byFile, m.file)
	ms.mapped -= len(m.data)
	err := errors.Join(unix.Munmap(m.data), unix.Close(m.fd))
	*m = mapping{}
	return err
}

func (ms *mappings) close() (err error) {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	ms.closed = true
	for _, m := range ms.byFile {
		err = errors.Join(err, ms.release(m))
	}
	return err
}
