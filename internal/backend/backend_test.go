package backend

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/commtest"
	"github.com/drover-ml/drover/device"
)

func TestAGPUThatCannotBeUsedIsAnErrorAndNotTheCPU(t *testing.T) {
	const uuid = "GPU-00000000-0000-0000-0000-000000000000"
	b, err := Open(uuid, 1)
	if b != nil || !errors.Is(err, ErrUnusable) || !strings.Contains(err.Error(), uuid) || !strings.Contains(err.Error(), "device=cpu") {
		t.Errorf("got %v, %v", b, err)
	}
}

type member struct {
	rank    int
	meeting *commtest.Meeting
}

func (m member) Rank() int       { return m.rank }
func (m member) World() int      { return 2 }
func (m member) Secret() []byte  { return []byte("thirty-two bytes of test secret.") }
func (m member) Addr() string    { return "127.0.0.1" }
func (m member) Hosts() []string { return []string{"a", "a"} }
func (m member) GPU() string     { return "" }
func (m member) ShareGPU() bool  { return false }
func (m member) Threads() int    { return 1 }

func (m member) Exchange(ctx context.Context, tag string, mine []byte) ([][]byte, error) {
	return m.meeting.Exchange(m.rank)(ctx, tag, mine)
}

func TestASideCommWorksWhileTrainingIsBlockedAndEndsWithIt(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	meeting, lost := commtest.NewMeeting(2), errors.New("a host was lost")
	groups, sides := make([]*Group, 2), make([]*collective.Comm, 2)
	var blocked *collective.Handle
	var ranks errgroup.Group
	for rank := range groups {
		ranks.Go(func() (err error) {
			if groups[rank], err = Connect(ctx, member{rank, meeting}, func(string) {}); err != nil {
				return err
			}
			t.Cleanup(func() { groups[rank].Close() })
			if sides[rank], err = groups[rank].Side(ctx, "side"); err != nil {
				return err
			}
			if rank == 0 { // rank 1 never joins this
				if blocked, err = groups[rank].Comm.Start(t.Context(), collective.Barrier()); err != nil {
					return err
				}
			}
			sum := []int64{int64(rank + 1)}
			if err := sides[rank].Do(ctx, collective.AllReduce(device.Of(sum), device.Of(sum), collective.Sum)); err != nil || sum[0] != 3 {
				return fmt.Errorf("the sum is %d: %w", sum[0], err)
			}
			return nil
		})
	}
	if err := ranks.Wait(); err != nil {
		t.Fatal(err)
	}
	cancel(lost)
	// Either rank may be the first to abort, and so tell the other.
	for _, err := range []error{blocked.Wait(t.Context()), sides[1].Do(t.Context(), collective.Barrier())} {
		if err == nil || !strings.Contains(err.Error(), lost.Error()) {
			t.Errorf("got %v, want the cause", err)
		}
	}
}
