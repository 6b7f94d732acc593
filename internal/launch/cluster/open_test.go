package cluster

import (
	"context"
	"testing"

	"github.com/drover-ml/drover/internal/observe/events"
)

type lastShown struct {
	Console
	event events.Event
}

func (c *lastShown) Show(event events.Event) { c.event = event }

func TestTheWaitForKilledProcessesIsNoWarningToBeHeldBack(t *testing.T) {
	console := new(lastShown)
	h := host{Local: Local{Console: console}, system: system{awaitKilled: func(_ context.Context, say func(string)) { say("waiting") }}}
	if h.awaitKilled(t.Context()); console.event != noteOf("waiting") {
		t.Errorf("the console got %#v", console.event)
	}
}
