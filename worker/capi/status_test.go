package main

import (
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/internal/exit"
)

// The numbers are those of drover.h, which a test file cannot include.
func TestEachKindOfErrorHasItsStatus(t *testing.T) {
	cause := errors.New("cause")
	for want, err := range map[status]error{
		0: nil,
		1: refuse(cause),
		2: exit.Usage(cause),
		3: exit.Fatal(cause),
		4: cause,
		5: fmt.Errorf("optimizer: %w", &collective.PeerError{Rank: 1}),
		6: exit.Signal(syscall.SIGTERM),
	} {
		if got := enter(func() error { return err }); got != want {
			t.Errorf("%v has status %d, want %d", err, got, want)
		}
	}
}

func TestAPanicBecomesAStatusAndLeavesTheGroupUnlocked(t *testing.T) {
	g := new(group) // It has no worker.Group, so every use of one panics.
	id := newHandle(g)
	for range 2 {
		if got := goAlive(id); got != 8 {
			t.Fatalf("the status is %d", got)
		}
	}
	if !strings.Contains(g.failure.Error(), "goAlive") {
		t.Errorf("the failure has no stack: %v", g.failure)
	}
}
