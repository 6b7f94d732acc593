package harness

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// leftoverGrace is how long a family has to end once its test is over.
var leftoverGrace = 10 * time.Second

const maxLoggedBytes = 16 << 10

// PIDs returns the living processes of the family: the one that was started, those
// that inherited its environment, and their descendants. Orphans are among them.
func (p *Process) PIDs() []int {
	var family []int
	children := map[int][]int{}
	for _, pid := range everyPID() {
		state, parent := status(pid)
		if !living(state) {
			continue
		}
		children[parent] = append(children[parent], pid)
		environ, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
		if bytes.Contains(environ, []byte(p.mark)) || pid == p.PID() && !p.Exited() {
			family = append(family, pid)
		}
	}
	for i := 0; i < len(family); i++ {
		for _, child := range children[family[i]] {
			if !slices.Contains(family, child) {
				family = append(family, child)
			}
		}
	}
	return family
}

// AwaitGone fails the test unless the whole family ends within limit.
func (p *Process) AwaitGone(limit time.Duration) {
	p.t.Helper()
	if left := awaitNone(limit, p.PIDs); left != "" {
		p.t.Errorf("%s left processes behind for %s:%s", p.name, limit, left)
	}
}

func (p *Process) cleanUp(service bool) {
	if !service && !p.t.Failed() && !p.t.Skipped() {
		p.AwaitGone(leftoverGrace)
	}
	killAll(p.PIDs)
	if p.t.Failed() {
		p.t.Logf("%s\n--- stdout\n%s--- stderr\n%s", p.name, abridged(p.Stdout()), abridged(p.Stderr()))
	}
}

func abridged(text string) string {
	if len(text) <= maxLoggedBytes {
		return text
	}
	return text[:maxLoggedBytes/2] + "\n[...]\n" + text[len(text)-maxLoggedBytes/2:]
}

// awaitNone waits for list to be empty, and otherwise describes what is in it.
func awaitNone(limit time.Duration, list func() []int) (left string) {
	var pids []int
	poll(limit, func() bool {
		pids = list()
		return len(pids) == 0
	})
	for _, pid := range pids {
		left += fmt.Sprintf("\n  %d %s", pid, strings.ReplaceAll(contents(fmt.Sprintf("/proc/%d/cmdline", pid)), "\x00", " "))
	}
	return left
}

// killAll goes round until list is empty, since a launcher replaces what is killed.
func killAll(list func() []int) {
	poll(Patience, func() bool {
		pids := list()
		for _, pid := range pids {
			_ = syscall.Kill(pid, syscall.SIGKILL)
		}
		return len(pids) == 0
	})
}

func everyPID() []int {
	entries, _ := os.ReadDir("/proc")
	var pids []int
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// status returns a process's state, such as "R" or "T", or "" if there is none.
func status(pid int) (state string, parent int) {
	stat := contents(fmt.Sprintf("/proc/%d/stat", pid))
	_, _ = fmt.Sscan(stat[strings.LastIndexByte(stat, ')')+1:], &state, &parent)
	if state == "Z" { // The first thread can end well before the last one closes the files.
		if threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid)); len(threads) > 1 {
			state = "R"
		}
	}
	return state, parent
}

func living(state string) bool { return state != "" && state != "Z" && state != "X" }

// Alive reports whether pid has yet to end. A zombie has ended.
func Alive(pid int) bool {
	state, _ := status(pid)
	return living(state)
}
