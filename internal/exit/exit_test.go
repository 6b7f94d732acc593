package exit_test

import (
	"errors"
	"fmt"
	"io"
	"syscall"
	"testing"

	"github.com/drover-ml/drover/internal/exit"
)

func TestAMarkSurvivesWrapping(t *testing.T) {
	for name, test := range map[string]struct {
		err         error
		code        int
		restartable bool
	}{
		"nil":          {nil, 0, false},
		"marked nil":   {exit.Usage(nil), 0, false},
		"unmarked":     {io.EOF, 1, true},
		"usage":        {fmt.Errorf("rank 1: %w", exit.Usage(io.EOF)), 2, false},
		"fatal":        {errors.Join(io.EOF, exit.Fatalf("step %d", 3)), 1, false},
		"signal":       {fmt.Errorf("rank 1: %w", exit.Signal(syscall.SIGTERM)), 143, false},
		"marked twice": {exit.Fatal(exit.Usage(io.EOF)), 1, false},
	} {
		if code, restartable := exit.Code(test.err), exit.Restartable(test.err); code != test.code || restartable != test.restartable {
			t.Errorf("%s: status %d, restartable %t", name, code, restartable)
		}
		if sig, ok := exit.Signaled(test.err); ok != (name == "signal") || ok && sig != syscall.SIGTERM {
			t.Errorf("%s: signal %d, %t", name, sig, ok)
		}
	}
}

func TestAMarkKeepsTheMessageAndTheCause(t *testing.T) {
	if err := exit.Usagef("read: %w", io.EOF); !errors.Is(err, io.EOF) || err.Error() != "read: EOF" {
		t.Errorf("got %v", err)
	}
	if got := exit.Signal(syscall.SIGINT).Error(); got != "stopped by SIGINT" {
		t.Errorf("got %q", got)
	}
}
