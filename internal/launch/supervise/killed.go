package supervise

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/drover-ml/drover/internal/awake"
)

// noticeKilled is how long AwaitKilled waits before it says so.
const noticeKilled = time.Second

// AwaitKilled waits for this user's processes that have been killed and have not yet ended, as
// a job's that is started again at once. Until then their memory, a GPU's too, counts as taken.
func AwaitKilled(ctx context.Context, say func(string)) {
	var clock awake.Clock
	for said := false; ; {
		pid := findKilled()
		switch waited := clock.Now(); {
		case pid == 0:
			return
		case waited > killTimeout:
			say(fmt.Sprintf("pid %d has not ended within %s, so the job starts without the memory that it holds", pid, killTimeout))
			return
		case waited > noticeKilled && !said:
			say(fmt.Sprintf("waiting for pid %d, which has been killed, to give back its memory", pid))
			said = true
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(awake.Tick):
		}
	}
}

// findKilled returns such a process, or 0.
func findKilled() int {
	for _, pid := range pids() {
		s := readStatus(pid)
		ended := s.field("State") == "Z" && s.field("Threads") == "1" // Its last thread may not be its first.
		if s.hasSignal("ShdPnd", syscall.SIGKILL) && !ended && s.field("Uid") == strconv.Itoa(os.Getuid()) {
			return pid
		}
	}
	return 0
}
