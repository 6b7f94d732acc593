package commtest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"
)

// Meeting lets ranks in one process exchange values, as they would through gossip.
type Meeting struct {
	world  int
	mu     sync.Mutex
	rounds map[string]*round
}

type round struct {
	values  [][]byte
	arrived int
	whole   chan struct{}
}

// NewMeeting returns a meeting of world ranks.
func NewMeeting(world int) *Meeting { return &Meeting{world: world, rounds: map[string]*round{}} }

// Exchange returns a rank's function for a transport's Config.
func (m *Meeting) Exchange(rank int) func(ctx context.Context, tag string, mine []byte) ([][]byte, error) {
	return func(ctx context.Context, tag string, mine []byte) ([][]byte, error) {
		m.mu.Lock()
		r := m.rounds[tag]
		if r == nil {
			r = &round{values: make([][]byte, m.world), whole: make(chan struct{})}
			m.rounds[tag] = r
		}
		r.values[rank] = mine
		if r.arrived++; r.arrived == m.world {
			close(r.whole)
			delete(m.rounds, tag)
		}
		m.mu.Unlock()
		select {
		case <-r.whole:
			return r.values, nil
		case <-ctx.Done():
			return nil, fmt.Errorf("exchange %q: %w", tag, context.Cause(ctx))
		}
	}
}

// ExchangeIn returns a rank's function for a transport's Config, for processes
// that share a folder. Each tag serves once.
func ExchangeIn(dir string, rank, world int) func(ctx context.Context, tag string, mine []byte) ([][]byte, error) {
	return func(ctx context.Context, tag string, mine []byte) ([][]byte, error) {
		file := func(rank int) string { return filepath.Join(dir, fmt.Sprintf("%x-%d", tag, rank)) }
		if err := os.WriteFile(file(rank)+".new", mine, 0o600); err != nil {
			return nil, err
		}
		if err := os.Rename(file(rank)+".new", file(rank)); err != nil {
			return nil, err
		}
		var all [][]byte
		for len(all) < world {
			value, err := os.ReadFile(file(len(all)))
			switch {
			case err == nil:
				all = append(all, value)
			case !errors.Is(err, fs.ErrNotExist):
				return nil, err
			case ctx.Err() != nil:
				return nil, fmt.Errorf("exchange %q: waiting for rank %d: %w", tag, len(all), context.Cause(ctx))
			default:
				time.Sleep(2 * time.Millisecond)
			}
		}
		return all, nil
	}
}
