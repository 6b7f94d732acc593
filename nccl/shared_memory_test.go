package nccl

import (
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestSharedMemoryIsAvoidedWhereItIsTooSmallForAHostsRanks(t *testing.T) {
	const dir = "/dev/shm"
	var fs unix.Statfs_t
	if err := unix.Statfs(dir, &fs); err != nil || fs.Blocks == 0 {
		t.Skipf("%s has no size: %v", dir, err)
	}
	fit := int(fs.Blocks * uint64(fs.Bsize) / sharedBytesPerRank)
	hosts := func(n int) []string { return append([]string{"other"}, slices.Repeat([]string{"this"}, n)...) }
	for name, c := range map[string]struct {
		cfg           Config
		before, after string
		warns         bool
	}{
		"enough":                {cfg: Config{Rank: 1, Hosts: hosts(max(fit, 1))}},
		"the host's first rank": {cfg: Config{Rank: 1, Hosts: hosts(max(fit+1, 2))}, after: "1", warns: true},
		"its second":            {cfg: Config{Rank: 2, Hosts: hosts(fit + 2)}, after: "1"},
		"another host":          {cfg: Config{Rank: 0, Hosts: hosts(fit + 2)}},
		"one GPU":               {cfg: Config{Rank: 1, Hosts: hosts(fit + 2), ShareGPU: true}},
		"the user's choice":     {cfg: Config{Rank: 1, Hosts: hosts(fit + 2)}, before: "0", after: "0"},
	} {
		t.Setenv("NCCL_SHM_DISABLE", c.before)
		said := ""
		c.cfg.Warn = func(text string) { said = text }
		err := avoidSmallSharedMemory(c.cfg, dir)
		if got := os.Getenv("NCCL_SHM_DISABLE"); err != nil || got != c.after || strings.Contains(said, "--shm-size") != c.warns {
			t.Errorf("%s: the variable is %q, the warning %q, and the error %v", name, got, said, err)
		}
	}
}
