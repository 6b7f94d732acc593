package test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/drover-ml/drover/internal/metrics"
	"github.com/drover-ml/drover/test/harness"
)

const installModule = "github.com/drover-ml/drover"

// installer runs commands in an empty folder outside the checkout.
type installer struct {
	t   *testing.T
	dir string
	env []string
}

func newInstaller(t *testing.T) *installer {
	t.Helper()
	if os.Getenv("DROVER_REQUIRE_TOOLS") != "1" {
		t.Skip("installing compiles Drover afresh; set DROVER_REQUIRE_TOOLS=1 to test it")
	}
	return &installer{t: t, dir: t.TempDir(), env: []string{"CUDA_VISIBLE_DEVICES="}}
}

func (i installer) in(dir string) *installer {
	i.dir = dir
	return &i
}

// run returns a command's standard output, and leaves it time to compile.
func (i *installer) run(path string, args ...string) string {
	i.t.Helper()
	if !strings.Contains(path, "/") {
		path = harness.Tool(i.t, path)
	}
	p := harness.Start(i.t, harness.Cmd{Path: path, Args: args, Dir: i.dir, Env: i.env})
	if code := p.WaitFor(15 * time.Minute); code != 0 {
		i.t.Fatalf("%s %v ended with status %d", path, args, code)
	}
	return strings.TrimSpace(p.Stdout())
}

// trains takes a launcher through a newcomer's first job.
func (i *installer) trains(launcher string) {
	i.t.Helper()
	i.run(launcher, "init")
	i.run(launcher, "-np", "2", "train.yaml", "out=first", "steps=30", "schedule.warmup=5", "eval.windows=8")
	if losses := harness.Watch(i.t, filepath.Join(i.dir, "first")).Losses(); len(losses) != 30 || !(losses[29] < losses[0]-0.5) {
		i.t.Errorf("the losses are %v", losses)
	}
	i.run(launcher, "report", "first")
}

// commitCheckout makes a repository of the files in the checkout, committed or not.
// The same files give the same commit, and so a version that Go has compiled before.
func (i *installer) commitCheckout() (url, commit string) {
	i.t.Helper()
	repo, date := filepath.Join(i.t.TempDir(), "drover.git"), "2026-01-01T00:00:00Z"
	i.run("git", "init", "--quiet", "--bare", repo)
	git := i.in(harness.Root(i.t))
	git.env = slices.Concat(i.env, []string{"GIT_DIR=" + repo, "GIT_WORK_TREE=" + git.dir, "GIT_AUTHOR_DATE=" + date, "GIT_COMMITTER_DATE=" + date})
	git.run("git", "add", "--all")
	git.run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--quiet", "--message=The checkout")
	return "file://" + repo, git.run("git", "rev-parse", "HEAD")
}

// The commands are those of docs/install.md.
func TestInstallFromAGitURL(t *testing.T) {
	i := newInstaller(t)
	home, downloads := t.TempDir(), filepath.Join(i.run("go", "env", "GOMODCACHE"), "cache", "download")
	i.env = append(i.env,
		"GIT_CONFIG_GLOBAL="+filepath.Join(home, "gitconfig"), "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file",
		"GOPRIVATE="+installModule, "GOBIN="+filepath.Join(home, "bin"), "GOWORK=off",
		// Nothing reaches the network or stays in the user's module cache, which serves the dependencies.
		"GOMODCACHE="+filepath.Join(home, "mod"), "GOPROXY=file://"+downloads, "GONOPROXY="+installModule, "GOSUMDB=off",
		"GOFLAGS=-modcacherw -trimpath")
	url, commit := i.commitCheckout()
	i.run("git", "config", "--global", "url."+url+".insteadOf", "https://"+installModule)

	i.run("go", "install", installModule+"/launcher@latest")
	launcher := filepath.Join(home, "bin", "launcher")
	if version := i.run(launcher, "version"); !strings.Contains(version, "commit "+commit[:12]) {
		t.Errorf("the launcher of commit %s says %q", commit, version)
	}
	i.trains(launcher)

	needFashionMNIST(t)
	own := i.in(copyExample(t, "classifier").dir)
	own.run("go", "mod", "init", "example.com/trainer")
	own.run("go", "get", installModule+"/worker@latest")
	own.run("go", "build")
	own.run(launcher, "-np", "2", "--", "./trainer", "train.yaml", "steps=100")
	if last := harness.Last[metrics.Eval](harness.Watch(t, filepath.Join(own.dir, "runs", "classifier"))); !(last.Metrics["accuracy"] > 0.7) {
		t.Errorf("the classifier ended with %+v", last)
	}
}
