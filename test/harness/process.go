package harness

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// Cmd says what to run.
type Cmd struct {
	Path  string // by default, the launcher
	Args  []string
	Dir   string   // by default, an empty folder of its own
	Env   []string // NAME=VALUE, added to the test's
	Stdin string
	Host  *Host // by default, the test's own
	// Service is for a program that never ends by itself, such as sshd. It is killed
	// with all that it started when the test ends, and that is no failure.
	Service bool
}

// A Process is a started Cmd and all that it starts in turn. Its methods must be
// called on the test's goroutine.
type Process struct {
	t              testing.TB
	name           string
	cmd            *exec.Cmd
	mark           string // in the environment of the whole family
	stdout, stderr string // files, so that an orphan can neither block a wait nor die of SIGPIPE
	exited         chan struct{}
}

// Launch starts the launcher with args.
func Launch(t testing.TB, args ...string) *Process {
	t.Helper()
	return Start(t, Cmd{Args: args})
}

// Start starts c in a process group of its own. Its output is logged if the test fails.
func Start(t testing.TB, c Cmd) *Process {
	t.Helper()
	if c.Path == "" {
		c.Path = Launcher(t)
	}
	if c.Dir == "" {
		c.Dir = t.TempDir()
	}
	logs := t.TempDir()
	p := &Process{
		t:      t,
		name:   strings.Join(append([]string{filepath.Base(c.Path)}, c.Args...), " "),
		mark:   "DROVER_TEST_FAMILY_" + rand.Text() + "=1",
		stdout: filepath.Join(logs, "stdout"),
		stderr: filepath.Join(logs, "stderr"),
		exited: make(chan struct{}),
	}
	p.cmd = c.Host.command(c.Dir, c.Path, c.Args...)
	p.cmd.Env = append(append(p.cmd.Environ(), c.Env...), p.mark)
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	stdin := open(t, WriteFile(t, filepath.Join(logs, "stdin"), c.Stdin), os.O_RDONLY)
	stdout := open(t, p.stdout, os.O_WRONLY|os.O_CREATE|os.O_APPEND)
	stderr := open(t, p.stderr, os.O_WRONLY|os.O_CREATE|os.O_APPEND)
	p.cmd.Stdin, p.cmd.Stdout, p.cmd.Stderr = stdin, stdout, stderr
	err := startOnLastingThread(p.cmd)
	for _, file := range []*os.File{stdin, stdout, stderr} {
		file.Close()
	}
	if err != nil {
		t.Fatalf("start %s: %v", p.name, err)
	}
	go func() {
		_ = p.cmd.Wait() // The status is in ProcessState.
		close(p.exited)
	}()
	t.Cleanup(func() { p.cleanUp(c.Service) })
	return p
}

func open(t testing.TB, path string, mode int) *os.File {
	t.Helper()
	file, err := os.OpenFile(path, mode, 0o666)
	if err != nil {
		t.Fatal(err)
	}
	return file
}

// lastingThread runs functions on a thread that ends only with the test binary,
// which is then when Pdeathsig fires.
var lastingThread = sync.OnceValue(func() chan<- func() {
	calls := make(chan func())
	go func() {
		runtime.LockOSThread()
		for call := range calls {
			call()
		}
	}()
	return calls
})

func startOnLastingThread(cmd *exec.Cmd) error {
	started := make(chan error)
	lastingThread() <- func() { started <- cmd.Start() }
	return <-started
}

// PID returns the id of the process that was started.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Exited reports whether that process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Wait returns the exit status, or minus the signal's number if one killed the
// process: dying of SIGTERM is not the same as exiting with 143.
func (p *Process) Wait() int {
	p.t.Helper()
	return p.WaitFor(Patience)
}

// WaitFor is Wait with a limit of its own.
func (p *Process) WaitFor(limit time.Duration) int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(limit):
		p.SignalAll(syscall.SIGQUIT) // Go programs answer with their stacks.
		poll(2*time.Second, p.Exited)
		p.t.Fatalf("%s did not end within %s", p.name, limit)
	}
	if status := p.cmd.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return -int(status.Signal())
	}
	return p.cmd.ProcessState.ExitCode()
}

// WantExit waits, and ends the test unless the exit status is code.
func (p *Process) WantExit(code int) *Process {
	p.t.Helper()
	if got := p.Wait(); got != code {
		p.t.Fatalf("%s ended with status %d, want %d", p.name, got, code)
	}
	return p
}

// Stdout returns the standard output so far.
func (p *Process) Stdout() string { return contents(p.stdout) }

// Stderr returns the standard error so far.
func (p *Process) Stderr() string { return contents(p.stderr) }

// Output returns Stdout and then Stderr.
func (p *Process) Output() string { return p.Stdout() + p.Stderr() }

func contents(path string) string {
	text, _ := os.ReadFile(path)
	return string(text)
}

// WantOutput fails the test for each of texts that the output so far lacks.
func (p *Process) WantOutput(texts ...string) *Process {
	p.t.Helper()
	output := p.Output()
	for _, text := range texts {
		if !strings.Contains(output, text) {
			p.t.Errorf("%s did not say %q", p.name, text)
		}
	}
	return p
}

// AwaitOutput waits until the output holds text.
func (p *Process) AwaitOutput(text string) {
	p.t.Helper()
	p.await(p.t, "the output "+text, func() bool { return strings.Contains(p.Output(), text) })
}

// await is Eventually, cut short if p ends first. p may be nil.
func (p *Process) await(t testing.TB, what string, ok func() bool) {
	t.Helper()
	var found bool
	Eventually(t, what, func() bool {
		over := p != nil && p.Exited()
		found = ok()
		return found || over
	})
	if !found {
		t.Fatalf("%s ended with status %d before %s", p.name, p.Wait(), what)
	}
}

// Signal sends sig to the process that was started, unless it has ended.
func (p *Process) Signal(sig syscall.Signal) { _ = p.cmd.Process.Signal(sig) }

// SignalAll sends sig to the whole family, as a scheduler does.
func (p *Process) SignalAll(sig syscall.Signal) {
	for _, pid := range p.PIDs() {
		_ = syscall.Kill(pid, sig)
	}
}
