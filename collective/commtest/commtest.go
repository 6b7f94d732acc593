// Package commtest holds the contract that every transport of package
// collective passes, and runs groups of ranks for other packages' tests.
package commtest

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/host"
	"github.com/drover-ml/drover/device/cpu"
)

// runTimeout turns a hang into an error that says who waited for whom.
const runTimeout = 2 * time.Minute

// Rank is one member of a group that Run has formed.
type Rank struct {
	ID, World int
	Device    *cpu.Device
	Comm      *collective.Comm
	// Exchange serves further groups, or whatever else needs one.
	Exchange func(ctx context.Context, tag string, mine []byte) ([][]byte, error)
}

// Run calls f on each of world ranks, as goroutines that talk through real shared
// memory. An error on one aborts the group, and ends the test.
func Run(t testing.TB, world int, f func(ctx context.Context, r *Rank) error) {
	t.Helper()
	RunOn(t, make([]string, world), f)
}

// RunOn is Run with the name of each rank's host. Ranks with different names
// talk over TCP on loopback.
func RunOn(t testing.TB, hosts []string, f func(ctx context.Context, r *Rank) error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), runTimeout)
	defer cancel()
	meeting := NewMeeting(len(hosts))
	errs := make([]error, len(hosts))
	var ranks sync.WaitGroup
	for id := range hosts {
		ranks.Go(func() {
			r := &Rank{ID: id, World: len(hosts), Device: cpu.Open(), Exchange: meeting.Exchange(id)}
			defer r.Device.Close()
			errs[id] = errors.New("its goroutine exited") // stays if f calls t.Fatal
			errs[id] = r.run(ctx, hosts, f)
		})
	}
	ranks.Wait()
	for id, err := range errs {
		if err != nil {
			t.Errorf("rank %d of %d: %v", id, len(hosts), err)
		}
	}
	if errors.Join(errs...) != nil {
		t.FailNow()
	}
}

func (r *Rank) run(ctx context.Context, hosts []string, f func(context.Context, *Rank) error) error {
	transport, err := host.Connect(ctx, host.Config{
		Rank: r.ID, World: r.World, Hosts: hosts, Secret: []byte("commtest"), Exchange: r.Exchange, Tag: "commtest",
	})
	if err != nil {
		return err
	}
	if r.Comm, err = collective.New(r.Device, transport); err != nil {
		return err
	}
	defer r.Comm.Close()
	if err = f(ctx, r); err != nil {
		r.Comm.Abort(err)
	}
	return err
}
