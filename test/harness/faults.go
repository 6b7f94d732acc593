package harness

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

// send refuses the ids that stand for many processes, which is what the zero of a
// missing event would be.
func send(t testing.TB, pid int, sig syscall.Signal) {
	t.Helper()
	if pid <= 1 {
		t.Fatalf("%d is not the id of a test's process", pid)
	}
	if err := syscall.Kill(pid, sig); err != nil && !errors.Is(err, syscall.ESRCH) {
		t.Fatalf("signal process %d: %v", pid, err)
	}
}

// Kill sends SIGKILL and waits for the process to end. It may have ended already.
func Kill(t testing.TB, pid int) {
	t.Helper()
	send(t, pid, syscall.SIGKILL)
	Eventually(t, fmt.Sprintf("process %d to end", pid), func() bool { return !Alive(pid) })
}

// Freeze sends SIGSTOP and waits for the process to stop or end.
func Freeze(t testing.TB, pid int) {
	t.Helper()
	send(t, pid, syscall.SIGSTOP)
	Eventually(t, fmt.Sprintf("process %d to stop", pid), func() bool {
		state, _ := status(pid)
		return state == "T" || !living(state)
	})
}

// Thaw undoes Freeze.
func Thaw(t testing.TB, pid int) {
	t.Helper()
	send(t, pid, syscall.SIGCONT)
}

// Delay holds a process still for d.
func Delay(t testing.TB, pid int, d time.Duration) {
	t.Helper()
	Freeze(t, pid)
	time.Sleep(d)
	Thaw(t, pid)
}

// A Disk is a small file system that no other test or program sees.
type Disk struct {
	// Dir is its top, for the test and for all that it starts. The path leads through
	// /proc, and is lost if its symbolic links are resolved.
	Dir string
	t   testing.TB
}

// SmallDisk makes an empty disk of that size. It needs namespaces.
func SmallDisk(t testing.TB, bytes int) *Disk {
	t.Helper()
	return &Disk{Dir: NewHost(t).Tmpfs(t.TempDir(), bytes), t: t}
}

func (d *Disk) ballast() string { return filepath.Join(d.Dir, ".ballast") }

// Fill uses up the space that is left.
func (d *Disk) Fill() {
	d.t.Helper()
	file := open(d.t, d.ballast(), os.O_WRONLY|os.O_CREATE|os.O_APPEND)
	defer file.Close()
	for block := make([]byte, 64<<10); ; {
		if _, err := file.Write(block); errors.Is(err, syscall.ENOSPC) {
			return
		} else if err != nil {
			d.t.Fatal(err)
		}
	}
}

// Free undoes Fill.
func (d *Disk) Free() {
	d.t.Helper()
	if err := os.Remove(d.ballast()); err != nil {
		d.t.Fatal(err)
	}
}
