package harness

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const (
	testVariable = "DROVER_TEST_RANK_OF"
	dirVariable  = "DROVER_TEST_RANK_DIR"
)

// Rank is one process's place in a group that Ranks started.
type Rank struct {
	ID, World int
	Dir       string // a folder that the whole group and the test share
}

// Ranks runs body in n processes, and fails the test as soon as one fails. It
// returns their shared folder.
//
// Each process is this test binary, running this test alone up to the call, with
// RANK, WORLD_SIZE and LOCAL_RANK set as torchrun sets them. So a test or subtest
// makes one such call, and what comes before it runs in every process.
func Ranks(t *testing.T, n int, body func(t *testing.T, r Rank)) string {
	t.Helper()
	processes, dir := StartRanks(t, make([]*Host, n), body)
	failed := func(p *Process) bool { return p.Exited() && p.Wait() != 0 }
	Eventually(t, "the ranks to end", func() bool {
		return slices.ContainsFunc(processes, failed) || !slices.ContainsFunc(processes, func(p *Process) bool { return !p.Exited() })
	})
	if rank := slices.IndexFunc(processes, failed); rank >= 0 {
		t.Fatalf("rank %d of %d ended with status %d", rank, n, processes[rank].Wait())
	}
	return dir
}

// StartRanks is Ranks for a test that injects faults: it puts a rank on each of hosts
// (nil is the test's own), and returns their processes without waiting.
func StartRanks(t *testing.T, hosts []*Host, body func(t *testing.T, r Rank)) (_ []*Process, dir string) {
	t.Helper()
	if IsRank() {
		if os.Getenv(testVariable) == t.Name() {
			id, _ := strconv.Atoi(os.Getenv("RANK"))
			body(t, Rank{ID: id, World: len(hosts), Dir: os.Getenv(dirVariable)})
		}
		t.SkipNow() // The rest of the test is the parent's. A failure stays one.
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	var pattern []string
	for level := range strings.SplitSeq(t.Name(), "/") {
		pattern = append(pattern, "^"+regexp.QuoteMeta(level)+"$")
	}
	dir = t.TempDir()
	var processes []*Process
	onHost := map[*Host]int{}
	for id, host := range hosts {
		processes = append(processes, Start(t, Cmd{
			Path: self,
			Args: []string{"-test.run=" + strings.Join(pattern, "/"), fmt.Sprintf("-test.short=%t", testing.Short())},
			Dir:  startDir,
			Host: host,
			Env: []string{
				testVariable + "=" + t.Name(), dirVariable + "=" + dir, "TMPDIR=" + t.TempDir(),
				fmt.Sprintf("RANK=%d", id), fmt.Sprintf("WORLD_SIZE=%d", len(hosts)), fmt.Sprintf("LOCAL_RANK=%d", onHost[host]),
			},
		}))
		processes[id].name = fmt.Sprintf("rank %d", id)
		onHost[host]++
	}
	return processes, dir
}

// IsRank reports whether this process was started by Ranks or StartRanks.
func IsRank() bool { return os.Getenv(testVariable) != "" }
