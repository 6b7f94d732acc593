package test

import (
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/drover-ml/drover/internal/observe/events"
	"github.com/drover-ml/drover/test/harness"
)

// mirrored is a job with a mirror, which it reaches through a proxy of its own.
type mirrored struct {
	*training
	s3     *harness.S3
	proxy  *harness.Proxy
	prefix string
	env    []string
}

var mirrorCount atomic.Int64

func newMirrored(t *testing.T, s3 *harness.S3) *mirrored {
	prefix := fmt.Sprintf("my jobs/é%d/", mirrorCount.Add(1))
	j := &mirrored{s3: s3, proxy: s3.Proxy(t), prefix: prefix}
	j.training = newTraining(t, "checkpoint.every=5", "eval.every=0", "eval.windows=4", "checkpoint.mirror="+j.address())
	return j
}

func (j *mirrored) address() string { return "s3://" + harness.S3Bucket + "/" + j.prefix }

func (j *mirrored) command(c harness.Cmd) *harness.Process {
	c.Dir, c.Env = j.dir, slices.Concat(j.proxy.Env, j.env, c.Env)
	return harness.Start(j.t, c)
}

// run starts the launcher. flags are separated by spaces.
func (j *mirrored) run(flags string, overrides ...string) *harness.Process {
	return j.command(harness.Cmd{Args: slices.Concat(strings.Fields(flags), []string{"train.yaml"}, j.overrides, overrides)})
}

// loseDisk leaves the job as a new machine would find it.
func (j *mirrored) loseDisk() {
	if err := os.RemoveAll(j.Out); err != nil {
		j.t.Fatal(err)
	}
	j.Run = harness.Watch(j.t, j.Out)
}

var stepInKey = regexp.MustCompile(`/step-(\d+)-`)

func stepOfKey(key string) (step int) {
	if found := stepInKey.FindStringSubmatch(key); found != nil {
		step, _ = strconv.Atoi(found[1])
	}
	return step
}

// stored returns the steps that have a file whose name ends so.
func (j *mirrored) stored(name string) (steps []int) {
	for _, key := range j.s3.Keys(j.t, j.prefix) {
		if step := stepOfKey(key); step > 0 && strings.HasSuffix(key, name) {
			steps = append(steps, step)
		}
	}
	slices.Sort(steps)
	return slices.Compact(steps)
}

// wantStored checks that these steps are whole, and that nothing is left of any other.
func (j *mirrored) wantStored(want ...int) {
	j.t.Helper()
	if whole, all := j.stored("manifest.json"), j.stored(""); !slices.Equal(whole, want) || !slices.Equal(all, want) {
		j.t.Errorf("the mirror has the manifests of %v and files of %v, want %v", whole, all, want)
	}
}

func (j *mirrored) damage(step int, name string) {
	for _, key := range j.s3.Keys(j.t, j.prefix) {
		if stepOfKey(key) == step && strings.HasSuffix(key, name) {
			j.s3.FlipBit(j.t, key)
		}
	}
}

func (j *mirrored) wantResumedFrom(step int64) {
	j.t.Helper()
	if got := harness.Last[events.Start](j.Run).ResumedFrom; got != step {
		j.t.Errorf("the job resumed from step %d, want %d", got, step)
	}
}

// holdUploads stops the uploads of matching keys until release is closed, or their sender has gone.
func (j *mirrored) holdUploads(match func(key string) bool) (held *atomic.Int64, release chan struct{}) {
	held, release = new(atomic.Int64), make(chan struct{})
	j.proxy.Set(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Method != http.MethodPut || !match(r.URL.Path) {
			return false
		}
		held.Add(1)
		select {
		case <-release:
			return false
		case <-r.Context().Done():
			return true
		}
	})
	return held, release
}

// storeIsDown answers as a careless server might, with the request's credentials.
func storeIsDown(w http.ResponseWriter, r *http.Request) bool {
	http.Error(w, "<Error><Code>ServiceUnavailable</Code><Message>down, "+r.Header.Get("Authorization")+"</Message></Error>", http.StatusServiceUnavailable)
	return true
}

func (j *mirrored) wantNoSecret(processes ...*harness.Process) {
	j.t.Helper()
	texts := map[string]string{}
	for i, p := range processes {
		texts[fmt.Sprint("output ", i)] = p.Output()
	}
	_ = filepath.WalkDir(j.Out, func(path string, _ fs.DirEntry, _ error) error {
		data, _ := os.ReadFile(path) // A folder has none.
		texts[path] = string(data)
		return nil
	})
	for name, text := range texts {
		if strings.Contains(text, harness.S3Secret) || strings.Contains(text, harness.S3Key) {
			j.t.Errorf("%s holds a credential", name)
		}
	}
}

func TestMirror(t *testing.T) {
	t.Parallel()
	s3 := harness.StartS3(t)
	undisturbed := trained(t, 2, "eval.every=0", "eval.windows=4")
	for name, test := range map[string]func(*mirrored, *training){
		"killed in mid-upload, and out deleted": mirrorKilledInUpload,
		"a slow store":                          mirrorSlow,
		"a store that is down":                  mirrorDown,
		"a store that lists wrong sizes":        mirrorWrongSizes,
		"an upload in parts":                    mirrorInParts,
		"a lost host":                           func(j *mirrored, _ *training) { j.loseHost("") },
		"a program's lost host":                 func(j *mirrored, _ *training) { j.loseHost(j.asProgram()) },
		"a program's disk that is behind":       mirrorAheadOfProgram,
		"a restart from memory":                 mirrorNotAwaitedBesideMemory,
		"a damaged disk":                        mirrorReplacesDamage,
		"a writer that is out of date":          mirrorStaleWriter,
		"a loop in C":                           mirrorOwnLoop,
		"a stop":                                mirrorStop,
		"a job that gives up":                   mirrorGivesUp,
		"damaged copies":                        mirrorDamaged,
		"going back":                            mirrorGoingBack,
		"another run":                           mirrorOtherRun,
		"wrong settings":                        mirrorSettings,
		"over ssh":                              mirrorOverSSH,
		"with no launcher":                      mirrorNoLauncher,
		"as it was first stored":                mirrorStoredOpens,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newMirrored(t, s3), undisturbed)
		})
	}
}

func mirrorKilledInUpload(j *mirrored, undisturbed *training) {
	j.run("-np 2", "steps=10").WantExit(0)
	held, _ := j.holdUploads(func(key string) bool { return stepOfKey(key) > 10 && strings.HasSuffix(key, "shard-00001.bin") })
	p := j.run("-np 2")
	harness.Eventually(j.t, "an upload to be half done", func() bool { return held.Load() > 0 })
	j.kill(p)
	if whole, begun := j.stored("manifest.json"), j.stored("shard-00000.bin"); slices.Max(whole) != 10 || slices.Max(begun) <= 10 {
		j.t.Fatalf("at the kill, steps %v were whole and %v begun", whole, begun)
	}
	j.proxy.Set(nil)
	j.loseDisk()
	p = j.run("-np 2", "checkpoint.every=7").WantExit(0).WantOutput("step 10 has been fetched")
	j.wantResumedFrom(10)
	j.hasWeightsOf(undisturbed)
	j.wantStored(28, 30)
	j.wantNoSecret(p)

	j.loseDisk()
	j.run("-np 3").WantExit(0) // It is finished, and only writes its results again.
	j.hasWeightsOf(undisturbed)
}

func (j *mirrored) kill(p *harness.Process) {
	pids := p.PIDs()
	p.SignalAll(syscall.SIGSTOP) // Or the launcher would start its ranks again.
	for _, pid := range pids {
		harness.Kill(j.t, pid)
	}
	p.SignalAll(syscall.SIGKILL)
	p.Wait()
}

func mirrorInParts(j *mirrored, _ *training) {
	j.overrides = append(j.overrides, "model.layers=1", "model.width=256", "data.batch=1", "steps=1")
	var stuck atomic.Bool
	j.proxy.Set(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.URL.Query().Get("partNumber") != "2" {
			return false
		}
		stuck.Store(true)
		<-r.Context().Done()
		return true
	})
	p := j.run("-np 1")
	harness.Eventually(j.t, "the second part", stuck.Load)
	j.kill(p)
	if n := j.s3.Unfinished(j.t, j.prefix); n != 1 {
		j.t.Fatalf("the kill left %d unfinished uploads", n)
	}
	j.proxy.Set(nil)
	j.run("-np 1").WantExit(0)
	if n := j.s3.Unfinished(j.t, j.prefix); n != 0 {
		j.t.Errorf("%d unfinished uploads are left", n)
	}

	// On the way back, the network cuts a part short once and garbles it once.
	want := j.Done().WeightsSHA256
	var reads atomic.Int64
	j.proxy.Set(func(w http.ResponseWriter, r *http.Request) bool {
		const part = 8 << 20
		if r.Header.Get("Range") != fmt.Sprint("bytes=0-", part-1) || reads.Add(1) > 2 {
			return false
		}
		w.Header().Set("Content-Length", fmt.Sprint(part))
		w.Header().Set("Last-Modified", "Mon, 02 Jan 2006 15:04:05 GMT")
		w.WriteHeader(http.StatusPartialContent)
		_, _ = w.Write(make([]byte, part/2*reads.Load()))
		return true
	})
	j.loseDisk()
	j.run("-np 1").WantExit(0).WantOutput("step 1 has been fetched")
	if got := j.Done().WeightsSHA256; got != want || reads.Load() != 3 {
		j.t.Errorf("after %d reads the weights are %s, want 3 and %s", reads.Load(), got, want)
	}
}

// loseHost loses the only host that has the checkpoints, when the mirror is behind it.
func (j *mirrored) loseHost(program string) {
	j.env = []string{clusterSecret}
	j.overrides = append(j.overrides, "checkpoint.memory=false")
	flags := "-nnodes 3 -min-np 2 -join " + harness.FreeAddr(j.t, "127.0.0.1") + program
	first := j.run(flags, "steps=100000")
	clusterAwaitListening(j.t, first)
	second, third := j.run(flags, "steps=100000", "out=second"), j.run(flags, "steps=100000", "out=third")
	harness.Await[events.Checkpoint](j.Run, first, nil)
	harness.Eventually(j.t, "an upload", func() bool { return len(j.stored("manifest.json")) > 0 })
	held, _ := j.holdUploads(func(key string) bool { return strings.HasSuffix(key, "manifest.json") })
	harness.Eventually(j.t, "an upload to stick", func() bool { return held.Load() > 0 })
	stored := int64(slices.Max(j.stored("manifest.json")))
	harness.Await(j.Run, first, func(e events.Checkpoint) bool { return e.Step > stored+50 })
	j.kill(first)
	j.proxy.Set(nil)

	harness.Eventually(j.t, "the others to go on", func() bool {
		return strings.Contains(second.Output()+third.Output(), fmt.Sprintf("resuming from step %d\n", stored)) || second.Exited()
	})
	second.Signal(syscall.SIGTERM)
	second.WantExit(143)
	third.WantExit(143)
}

func mirrorStaleWriter(j *mirrored, _ *training) {
	j.run("-np 1", "steps=5").WantExit(0)
	held, release := j.holdUploads(func(string) bool { return true })
	stale := j.run("-np 1", "checkpoint.keep=1")
	harness.Eventually(j.t, "an upload to stick", func() bool { return held.Load() > 0 })

	next := *j
	next.proxy = j.s3.Proxy(j.t)
	next.run("-np 1", "out=next", "steps=6", "optimizer.lr=0.01").WantExit(0)
	theirs := j.s3.Keys(j.t, j.prefix)
	close(release)
	stale.WantExit(1).WantOutput("a later branch")
	j.wantKeys(theirs)
	next.run("-np 1", "out=last", "steps=6", "optimizer.lr=0.01").WantExit(0).WantOutput("step 6 has been fetched")
}

func (j *mirrored) wantKeys(want []string) {
	j.t.Helper()
	if now := j.s3.Keys(j.t, j.prefix); slices.ContainsFunc(want, func(key string) bool { return !slices.Contains(now, key) }) {
		j.t.Errorf("of %v, the mirror now has %v", want, now)
	}
}

func mirrorSlow(j *mirrored, _ *training) {
	j.env = []string{"DROVER_MIRROR_TIMEOUT=10m"}
	var first atomic.Int64
	_, release := j.holdUploads(func(key string) bool {
		first.CompareAndSwap(0, int64(stepOfKey(key)))
		return stepOfKey(key) > 0
	})
	p := j.run("-np 2", "checkpoint.every=1", "checkpoint.keep_every=12", "steps=100000")
	harness.Eventually(j.t, "an upload", func() bool { return first.Load() > 0 })
	harness.Await(j.Run, p, func(e events.Checkpoint) bool { return e.Step >= first.Load()+26 })
	p.Signal(syscall.SIGTERM)
	p.AwaitOutput("waiting for the checkpoint")
	onDisk := func() bool {
		_, err := os.Stat(j.folderOf(int(first.Load())))
		return err == nil
	}
	if !onDisk() {
		j.t.Error("the checkpoint was deleted under its upload")
	}
	close(release)
	p.WantExit(143).WantOutput("slower than checkpoints are written")
	last := int(harness.Last[events.Checkpoint](j.Run).Step)
	want := []int{int(harness.All[events.Checkpoint](j.Run)[last-2].Step), last}
	for step := 12; step < last-1; step += 12 {
		want = append(want, step)
	}
	slices.Sort(want)
	j.wantStored(want...)
	if onDisk() != slices.Contains(want, int(first.Load())) {
		j.t.Error("the checkpoint was not deleted after its upload")
	}
}

func mirrorDown(j *mirrored, undisturbed *training) {
	j.run("-np 2", "steps=10").WantExit(0)
	j.proxy.Set(storeIsDown)
	j.env = []string{"DROVER_MIRROR_TIMEOUT=1s"}
	down := j.run("-np 2").WantExit(1).WantOutput("goes on with what its hosts have", "step 30", "has not reached the mirror")
	j.wantResumedFrom(10)
	j.wantNoSecret(down)
	if n := len(harness.All[events.Start](j.Run)); n != 2 || j.Done().Step != 10 {
		j.t.Errorf("%d starts, want 2, and the job is done at step %d", n, j.Done().Step)
	}

	j.wantNoSecret(j.run("-np 1", "out=empty").WantExit(1).WantOutput("does not start afresh"))
	j.env = nil
	j.proxy.Set(func(w http.ResponseWriter, _ *http.Request) bool {
		fmt.Fprint(w, "<html></html>")
		return true
	})
	j.run("-np 1", "out=empty").WantExit(2).WantOutput("not that of S3")

	var requests atomic.Int64
	j.proxy.Set(func(w http.ResponseWriter, r *http.Request) bool {
		return r.Method == http.MethodPut && requests.Add(1) <= 4 && storeIsDown(w, r)
	})
	j.run("-np 2").WantExit(0).WantOutput("has caught up")
	j.hasWeightsOf(undisturbed)
	if got := j.stored("manifest.json"); !slices.Contains(got, 25) || !slices.Contains(got, 30) {
		j.t.Errorf("the mirror has %v", got)
	}
}

func mirrorWrongSizes(j *mirrored, _ *training) {
	j.run("-np 1", "steps=5").WantExit(0)
	j.env = []string{"DROVER_MIRROR_TIMEOUT=5s"}
	shardSize := regexp.MustCompile(`(?s)(\.bin</Key>.*?<Size>)`)
	j.proxy.Set(func(w http.ResponseWriter, r *http.Request) bool {
		if !r.URL.Query().Has("list-type") {
			// The server has every file already, and a write to it may stall for longer than the timeout.
			return r.Method == http.MethodPut
		}
		_, _ = w.Write(shardSize.ReplaceAll(j.proxy.Answer(r), []byte("${1}1")))
		return true
	})
	j.run("-np 1", "steps=5").WantExit(1).WantOutput("has not reached the mirror", "does not list what it has just accepted")
}

func mirrorStop(j *mirrored, _ *training) {
	j.env = []string{"DROVER_MIRROR_TIMEOUT=1s"}
	p := j.run("-np 2", "steps=100000", "checkpoint.every=0")
	j.AwaitStep(p, 2)
	j.holdUploads(func(string) bool { return true })
	p.Signal(syscall.SIGTERM)
	p.WantExit(1).WantOutput("has not reached the mirror")
}

func mirrorDamaged(j *mirrored, undisturbed *training) {
	j.run("-np 2").WantExit(0)
	j.damage(30, "shard-00001.bin")
	j.loseDisk()
	j.run("-np 2").WantExit(0).WantOutput("does not match its checksum", "going back to that of step 25")
	j.hasWeightsOf(undisturbed)

	j.loseDisk()
	j.run("-np 1").WantExit(0).WantOutput("step 30 has been fetched") // The step was stored anew.
	j.hasWeightsOf(undisturbed)

	j.damage(30, "manifest.json")
	j.damage(25, "shard-00000.bin")
	j.loseDisk()
	j.run("-np 1").WantExit(2).WantOutput("no checkpoint in the mirror", "is valid")
}

func mirrorGoingBack(j *mirrored, _ *training) {
	j.run("-np 1", "checkpoint.keep_every=10").WantExit(0)
	j.run("-np 1 -resume-from 7", "out=other").WantExit(2).WantOutput("[10 20 25 30]")
	j.run("-np 2 -resume-from 10", "out=other", "steps=12", "optimizer.lr=0.01").WantExit(0)
	j.wantStored(10, 12, 20, 25, 30)

	// The first disk still has step 30, of the branch that the run has left.
	j.run("-np 1", "steps=13", "optimizer.lr=0.01").WantExit(0).WantOutput("step 30 is set aside")
	j.wantResumedFrom(12)
}

func mirrorOtherRun(j *mirrored, _ *training) {
	j.run("-np 1", "steps=5").WantExit(0)
	theirs := j.s3.Keys(j.t, j.prefix)
	j.run("-np 1", "out=wide", "model.width=64").WantExit(2).WantOutput("model.width was 32")
	j.run("-np 1", "out=other", "steps=2", "checkpoint.mirror=").WantExit(0)
	j.run("-np 1", "out=other").WantExit(2).WantOutput("holds another run")

	// A job that cannot look at its start saves beside it.
	j.proxy.Set(func(w http.ResponseWriter, r *http.Request) bool {
		return strings.HasSuffix(r.URL.Query().Get("prefix"), "run-") && storeIsDown(w, r)
	})
	j.env = []string{"DROVER_MIRROR_TIMEOUT=10s"}
	j.run("-np 1", "out=other", "checkpoint.keep=1").WantExit(0)
	j.wantStored(5, 30)
	j.wantKeys(theirs)
	j.proxy.Set(nil)
	j.run("-np 1", "out=third").WantExit(2).WantOutput("several runs")
}

func mirrorSettings(j *mirrored, _ *training) {
	withKeys := "s3://" + harness.S3Key + ":" + harness.S3Secret + "@bucket/x"
	for _, override := range []string{"checkpoint.mirror=" + withKeys, "checkpoint.miror=" + withKeys, "checkpoint.mirror=s3://bucket?secret=" + harness.S3Secret} {
		j.wantNoSecret(j.run("", override).WantExit(2))
	}
	for says, env := range map[string][]string{
		"there are no credentials": {"AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY="},
		"set both":                 {"AWS_ACCESS_KEY_ID="},
		"no credentials":           {strings.Replace(j.proxy.Env[0], "//", "//me:"+harness.S3Secret+"@", 1)},
	} {
		j.env = env
		j.wantNoSecret(j.run("").WantExit(2).WantOutput(says))
	}
	if n := j.proxy.Requests.Load(); n > 0 {
		j.t.Errorf("%d requests were made", n)
	}
	j.env = []string{"AWS_SECRET_ACCESS_KEY=wrong"}
	j.wantNoSecret(j.run("-np 1").WantExit(2).WantOutput("check the credentials"))

	file := harness.WriteFile(j.t, filepath.Join(j.dir, "keys"), "[work]\naws_access_key_id = "+harness.S3Key+"\naws_secret_access_key = "+harness.S3Secret+"\n")
	j.env = []string{"AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_PROFILE=work", "AWS_SHARED_CREDENTIALS_FILE=" + file}
	j.run("-np 1", "checkpoint.mirror=s3://absent/x").WantExit(2).WantOutput("has no bucket absent")
	j.run("-np 1", "steps=1").WantExit(0)
	j.wantStored(1)
}

// mirrorOverSSH has an ssh that runs the command here, with as bare an environment as sshd gives.
func mirrorOverSSH(j *mirrored, _ *training) {
	script := "#!/bin/sh\necho \"$@\" >>" + filepath.Join(j.dir, "lines") + "\nfor last; do :; done\n" +
		"exec env -i PATH=\"$PATH\" HOME=" + j.dir + " $(env | grep ^DROVER_) sh -c \"$last\"\n"
	ssh := harness.WriteFile(j.t, filepath.Join(j.dir, "ssh"), script)
	p := j.command(harness.Cmd{Args: slices.Concat([]string{"-ssh", "sh " + ssh, "-H", "alpha:1", "train.yaml"}, j.overrides, []string{"steps=2"})})
	j.wantNoSecret(p.WantExit(0))
	j.wantStored(2)
	if strings.Contains(readText(j.t, j.dir, "lines"), harness.S3Secret) {
		j.t.Error("the secret is on ssh's command line")
	}
}

// mirrorNoLauncher starts ranks as mpirun would.
func mirrorNoLauncher(j *mirrored, undisturbed *training) {
	mpirun := harness.Tool(j.t, "mpirun")
	for _, steps := range []string{"steps=20", "steps=30"} {
		j.loseDisk()
		args := []string{"--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo", "--mca", "plm", "isolated",
			"-np", "2", harness.Launcher(j.t), "worker", "train.yaml"}
		j.command(harness.Cmd{Path: mpirun, Args: slices.Concat(args, j.overrides, []string{steps})}).WantExit(0)
	}
	j.wantResumedFrom(20)
	j.hasWeightsOf(undisturbed)
}

func mirrorOwnLoop(j *mirrored, _ *training) {
	program := capiCompile(j.t, "test/testdata/mirror.c")
	run := func(np, steps string) *harness.Process {
		j.loseDisk()
		return j.command(harness.Cmd{Args: []string{"-np", np, "-out", "out", "--", program, j.address(), steps}})
	}
	run("2", "3").WantExit(0)
	run("1", "5").WantExit(0).WantOutput("step 3 has been fetched", "the weight is -5")
	j.wantStored(4, 5)
	j.proxy.Set(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method == http.MethodPut {
			w.WriteHeader(http.StatusForbidden)
		}
		return r.Method == http.MethodPut
	})
	run("2", "6").WantExit(1).WantOutput("has not reached the mirror")
}
