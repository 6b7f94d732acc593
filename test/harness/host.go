package harness

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
)

// A Host has its own network, mounts and host name, where the test may make
// namespaces. Elsewhere it is only a loopback address, and the methods that need
// more skip the test.
//
// The namespaces have no names. Each is kept by a process that ends when the test
// binary does, so not even a crash leaves one behind.
type Host struct {
	Name string
	Addr string // an IPv4 address

	t       testing.TB
	keeper  int      // 0 without namespaces
	network *Network // nil for a host that stands alone
	port    string   // its cable's end in the switch
}

// namespaceTrouble says why this machine allows no namespaces, or is nil. Without
// root they are made inside a user namespace.
var namespaceTrouble = sync.OnceValue(func() error {
	if os.Getenv("DROVER_TEST_NAMESPACES") == "0" {
		return fmt.Errorf("DROVER_TEST_NAMESPACES is 0")
	}
	script := "nsenter --version && env -C / true && ip link add name one type veth peer name two && ip link add name sw type bridge"
	trial := exec.Command("unshare", append(unshareFlags(true), "sh", "-c", script)...)
	trial.Env = adminEnv()
	if output, err := trial.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %s", err, bytes.TrimSpace(output))
	}
	return nil
})

func rootless() bool { return os.Geteuid() != 0 }

func unshareFlags(outermost bool) []string {
	flags := []string{"--net", "--mount", "--uts"}
	if outermost && rootless() {
		flags = append(flags, "--user", "--map-root-user")
	}
	return flags
}

func adminEnv() []string { return append(os.Environ(), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin") }

// NeedNamespaces skips the test where hosts cannot have namespaces.
func NeedNamespaces(t testing.TB) {
	t.Helper()
	if err := namespaceTrouble(); err != nil {
		Missing(t, "this test needs namespaces, util-linux and iproute2 (%v)", err)
	}
}

// NewHost makes a host that has only loopback. It needs namespaces.
func NewHost(t testing.TB) *Host {
	t.Helper()
	NeedNamespaces(t)
	return newHost(t, nil, "alone", "127.0.0.1")
}

// newHost makes namespaces from within those of parent, which may be nil.
func newHost(t testing.TB, parent *Host, name, addr string) *Host {
	t.Helper()
	const script = `echo "$0" >/proc/sys/kernel/hostname || hostname "$0"; ip link set lo up && echo ready && exec cat`
	keeper := parent.command("/", "unshare", append(unshareFlags(parent == nil), "sh", "-c", script, name)...)
	var complaints bytes.Buffer
	keeper.Env, keeper.Stderr = adminEnv(), &complaints
	leash, err := keeper.StdinPipe()
	if err != nil {
		t.Fatal(err)
	}
	said, err := keeper.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if err := keeper.Start(); err != nil {
		t.Fatal(err)
	}
	if _, err := bufio.NewReader(said).ReadString('\n'); err != nil {
		t.Fatalf("make host %s: %v: %s", name, keeper.Wait(), &complaints)
	}
	h := &Host{Name: name, Addr: addr, t: t, keeper: keeper.Process.Pid}
	t.Cleanup(func() {
		if !t.Failed() && !t.Skipped() {
			if left := awaitNone(leftoverGrace, h.PIDs); left != "" {
				t.Errorf("processes were left behind on %s:%s", name, left)
			}
		}
		killAll(h.PIDs)
		leash.Close()
		_ = keeper.Wait()
	})
	return h
}

// command returns a command that runs in dir on h, which may be nil. nsenter and env
// replace themselves with the program, so its process id is the command's.
func (h *Host) command(dir, path string, args ...string) *exec.Cmd {
	cmd := exec.Command(path, args...)
	if h != nil && h.keeper != 0 {
		enter := []string{"--target", strconv.Itoa(h.keeper), "--net", "--mount", "--uts"}
		if rootless() {
			enter = append(enter, "--user", "--preserve-credentials")
		}
		cmd = exec.Command("nsenter", slices.Concat(enter, []string{"env", "-C", dir, path}, args)...)
	}
	cmd.Dir = dir
	return cmd
}

// Run runs a short command on the host as its administrator, such as "ip link ...",
// and returns its output. It needs namespaces.
func (h *Host) Run(path string, args ...string) string {
	h.t.Helper()
	NeedNamespaces(h.t)
	cmd := h.command("/", path, args...)
	cmd.Env = adminEnv()
	output, err := cmd.CombinedOutput()
	if err != nil {
		h.t.Fatalf("%s: %s %s: %v: %s", h.Name, path, strings.Join(args, " "), err, output)
	}
	return string(output)
}

// PIDs returns the processes on the host, however they were started. It returns none
// without namespaces.
func (h *Host) PIDs() []int {
	namespace := func(pid int) string {
		link, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/net", pid))
		return link
	}
	own := namespace(h.keeper)
	if own == "" || own == namespace(os.Getpid()) {
		return nil
	}
	return slices.DeleteFunc(everyPID(), func(pid int) bool { return pid == h.keeper || namespace(pid) != own })
}

// Private gives the host an empty folder of its own at dir, as if it shared no disk
// there, and returns where the test finds what is in it. It needs namespaces.
func (h *Host) Private(dir string) string {
	h.t.Helper()
	backing := h.t.TempDir()
	h.Run("mkdir", "-p", dir)
	h.Run("mount", "--bind", backing, dir)
	return backing
}

// Tmpfs is Private with a limit to the folder's size, such as for a tiny /dev/shm.
func (h *Host) Tmpfs(dir string, bytes int) string {
	h.t.Helper()
	h.Run("mkdir", "-p", dir)
	h.Run("mount", "-t", "tmpfs", "-o", fmt.Sprintf("size=%d", max(bytes, 1)), "tmpfs", dir) // Zero would mean no limit.
	return fmt.Sprintf("/proc/%d/root%s", h.keeper, dir)
}
