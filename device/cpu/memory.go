package cpu

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/drover-ml/drover/device/internal/pool"
)

func newPool() *pool.Pool {
	mapped := 0
	return pool.New(pool.Config{
		Name:        "host memory",
		GrowsZeroed: true,
		Grow: func(bytes int) (unsafe.Pointer, error) {
			// Linux grants memory that it does not have, and kills the process that
			// touches it. Refusing here gives an error with numbers instead.
			if host, err := readHostMemory(os.DirFS("/")); err == nil {
				if room := min(host.available, host.total-mapped); bytes > room {
					return nil, fmt.Errorf("the system has %d MiB to spare of the %d MiB that this process may use", max(room, 0)>>20, host.total>>20)
				}
			}
			p, err := unix.MmapPtr(-1, 0, nil, uintptr(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
			if err != nil {
				return nil, err
			}
			mapped += bytes
			// Huge pages spare a pass over a large buffer most of its TLB misses.
			// A kernel without them refuses the advice, which changes only speed.
			_ = unix.Madvise(unsafe.Slice((*byte)(p), bytes), unix.MADV_HUGEPAGE)
			return p, nil
		},
		Release: func(p unsafe.Pointer, bytes int) error {
			mapped -= bytes
			return unix.MunmapPtr(p, uintptr(bytes))
		},
		Fill: func(p unsafe.Pointer, value byte, bytes int) error {
			mem := unsafe.Slice((*byte)(p), bytes)
			if value == 0 {
				clear(mem)
				return nil
			}
			for i := range mem {
				mem[i] = value
			}
			return nil
		},
		Read: func(dst []byte, p unsafe.Pointer) error {
			copy(dst, unsafe.Slice((*byte)(p), len(dst)))
			return nil
		},
	})
}

// hostMemory is what the process may use, in bytes.
type hostMemory struct{ total, available int }

// cgroupFiles names the memory accounts of one version of control groups.
type cgroupFiles struct {
	mount, limit, usage, statPrefix string
}

var (
	cgroupV1 = cgroupFiles{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}
	cgroupV2 = cgroupFiles{"sys/fs/cgroup", "memory.max", "memory.current", ""}
)

// readHostMemory takes the tightest of the machine's memory and the limits of
// every control group that holds the process: a container's, a Slurm job's.
func readHostMemory(root fs.FS) (hostMemory, error) {
	info, err := fs.ReadFile(root, "proc/meminfo")
	if err != nil {
		return hostMemory{}, fmt.Errorf("read the host's memory: %w", err)
	}
	m := hostMemory{total: field(info, "MemTotal:") << 10, available: field(info, "MemAvailable:") << 10}
	if m.total == 0 || m.available == 0 {
		return hostMemory{}, fmt.Errorf("/proc/meminfo does not give MemTotal and MemAvailable")
	}
	groups, _ := fs.ReadFile(root, "proc/self/cgroup") // no file, no limits
	for line := range strings.Lines(string(groups)) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
		switch {
		case len(parts) != 3:
		case parts[1] == "":
			m.limit(root, cgroupV2, parts[2])
		case slices.Contains(strings.Split(parts[1], ","), "memory"):
			m.limit(root, cgroupV1, parts[2])
		}
	}
	return m, nil
}

// limit applies the limits of a group and its ancestors. A container may see
// its own group at the mount's root, with the folders of its path missing.
func (m *hostMemory) limit(root fs.FS, files cgroupFiles, group string) {
	for group = path.Join("/", group); ; group = path.Dir(group) {
		dir := path.Join(files.mount, group)
		if limit, ok := number(root, path.Join(dir, files.limit)); ok {
			used, _ := number(root, path.Join(dir, files.usage))
			// Cached files, such as mapped training data, are evicted on demand.
			stat, _ := fs.ReadFile(root, path.Join(dir, "memory.stat"))
			used -= field(stat, files.statPrefix+"inactive_file") + field(stat, files.statPrefix+"active_file")
			m.total = min(m.total, limit)
			m.available = min(m.available, max(0, limit-max(0, used)))
		}
		if group == "/" {
			return
		}
	}
}

func number(root fs.FS, name string) (int, bool) {
	text, _ := fs.ReadFile(root, name)
	n, err := strconv.Atoi(strings.TrimSpace(string(text)))
	return n, err == nil
}

// field returns the number after a name at the start of a line, or 0.
func field(text []byte, name string) int {
	for line := range strings.Lines(string(text)) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == name {
			n, _ := strconv.Atoi(words[1])
			return n
		}
	}
	return 0
}
