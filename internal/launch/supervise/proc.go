package supervise

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
)

// flagExiting is the kernel's PF_EXITING.
const flagExiting = 0x4

// stat is part of /proc/PID/stat. It is zero for a process that cannot be read.
type stat struct {
	state         byte
	parent, group int
	flags         int
}

func readStat(pid int) stat {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The name before them may hold anything, spaces and brackets included.
	fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:]))
	if len(fields) < 7 {
		return stat{}
	}
	number := func(i int) int {
		n, _ := strconv.Atoi(fields[i])
		return n
	}
	return stat{state: fields[0][0], parent: number(1), group: number(2), flags: number(6)}
}

func (s stat) stopped() bool { return s.state == 'T' || s.state == 't' }
func (s stat) exiting() bool { return s.flags&flagExiting != 0 }

// status is the text of /proc/PID/status. It is empty for a process that cannot be read.
type status string

func readStatus(pid int) status {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	return status(text)
}

// field returns the first word of a field's value.
func (s status) field(name string) (word string) {
	_, rest, _ := strings.Cut(string(s), "\n"+name+":")
	_, _ = fmt.Sscan(rest, &word) // It stays empty if there is none.
	return word
}

func (s status) hasSignal(set string, sig syscall.Signal) bool {
	mask, err := strconv.ParseUint(s.field(set), 16, 64)
	return err == nil && mask&(1<<(sig-1)) != 0
}

// catches reports whether the process has a handler for sig.
func catches(pid int, sig syscall.Signal) bool { return readStatus(pid).hasSignal("SigCgt", sig) }

// hasEnv reports whether the process was started with the entry in its environment.
func hasEnv(pid int, entry string) bool {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	for e := range bytes.SplitSeq(text, []byte{0}) {
		if string(e) == entry {
			return true
		}
	}
	return false
}

func pids() (all []int) {
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			all = append(all, pid)
		}
	}
	return all
}

// living returns every process that has not begun to die.
func living() map[int]stat {
	all := map[int]stat{}
	for _, pid := range pids() {
		if s := readStat(pid); s.state != 0 && !s.exiting() {
			all[pid] = s
		}
	}
	return all
}
