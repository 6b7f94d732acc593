package supervise

import (
	"io"
	"os/exec"
	"testing"
)

func TestAKilledProcessIsAwaitedUntilItHasGivenBackItsMemory(t *testing.T) {
	// It fills a buffer of 1 GiB, and then waits to write it.
	child := exec.Command("dd", "if=/dev/zero", "bs=1G", "count=1", "iflag=fullblock")
	output, err := child.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = child.Wait() }()
	_, err = io.ReadFull(output, make([]byte, 1))
	_ = child.Process.Kill()
	if err != nil {
		t.Fatal(err)
	}
	AwaitKilled(t.Context(), func(text string) { t.Log(text) })
	if state := readStat(child.Process.Pid).state; state != 'Z' {
		t.Errorf("the wait ended with the process in state %c", state)
	}
	if findKilled() == child.Process.Pid {
		t.Error("a process that has ended is awaited until its parent collects it")
	}
}
