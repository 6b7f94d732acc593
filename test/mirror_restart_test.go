package test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/drover-ml/drover/internal/observe/events"
	"github.com/drover-ml/drover/test/harness"
)

func (j *mirrored) folderOf(step int) string {
	return j.path("checkpoints", fmt.Sprintf("step-%09d", step))
}

// removeAfter deletes the disk's checkpoints beyond a step.
func (j *mirrored) removeAfter(step int) {
	folders, _ := filepath.Glob(j.path("checkpoints", "step-*"))
	for _, folder := range folders {
		if folder <= j.folderOf(step) {
			continue
		}
		if err := os.RemoveAll(folder); err != nil {
			j.t.Fatal(err)
		}
	}
}

// asProgram ends the launcher's flags, so that it knows as little of the trainer as of a user's.
func (j *mirrored) asProgram() string { return " -- " + harness.Launcher(j.t) + " worker" }

func mirrorReplacesDamage(j *mirrored, undisturbed *training) {
	damageDisk := func() { flipBit(j.t, filepath.Join(j.folderOf(30), "shard-00001.bin"), 1000) }
	j.run("-np 2").WantExit(0)
	damageDisk()
	j.run("-np 2").WantExit(0).WantOutput("takes its place", "step 30 has been fetched")
	j.hasWeightsOf(undisturbed)
	if n := len(harness.All[events.Start](j.Run)); n != 1 {
		j.t.Errorf("it trained %d times", n)
	}

	// Only the mirror's older checkpoint is left.
	damageDisk()
	j.damage(30, "shard-00000.bin")
	if err := os.RemoveAll(j.folderOf(25)); err != nil {
		j.t.Fatal(err)
	}
	j.run("-np 2").WantExit(0).WantOutput("step 25 has been fetched", "going back to that of step 25")
	j.hasWeightsOf(undisturbed)
}

func mirrorNotAwaitedBesideMemory(j *mirrored, _ *training) {
	j.env = []string{"DROVER_MIRROR_TIMEOUT=1h"}
	p := j.run("-np 2", "steps=100000", alwaysInMemory, neverOnDisk)
	j.AwaitStep(p, 2)
	j.proxy.Set(storeIsDown)
	p.Signal(syscall.SIGUSR1)
	saved := harness.Await[events.Checkpoint](j.Run, p, nil).Step
	j.AwaitStep(p, max(saved, harness.Last[events.Step](j.Run).Step)+5)
	j.removeAfter(0)
	harness.Kill(j.t, j.PID(1))
	if start := harness.Await[events.Start](j.Run, p, nil); start.Source != events.FromMemory {
		j.t.Errorf("it restarted with %+v", start)
	}
	j.kill(p)
}

// mirrorAheadOfProgram leaves a disk as that of a host which had rank 0 long ago.
func mirrorAheadOfProgram(j *mirrored, _ *training) {
	p := j.run("-np 1"+j.asProgram(), "steps=100000", "checkpoint.keep_every=5", "checkpoint.memory=false")
	j.AwaitStep(p, 1)
	harness.Eventually(j.t, "two uploads", func() bool { return len(j.stored("manifest.json")) > 1 })
	rank := j.PID(0)
	harness.Freeze(j.t, rank)
	stored := slices.Max(j.stored("manifest.json"))
	j.removeAfter(5)
	harness.Kill(j.t, rank)
	if from := harness.Await[events.Start](j.Run, p, nil).ResumedFrom; from < int64(stored) {
		j.t.Errorf("it resumed from step %d, and the mirror has step %d", from, stored)
	}
	j.kill(p)
}

func mirrorGivesUp(j *mirrored, _ *training) {
	fail := func(flags, memory string) *harness.Process {
		j.loseDisk()
		p := j.run("-np 2 -max-restarts 0"+flags, "steps=100000", neverOnDisk, memory)
		j.AwaitStep(p, harness.Await[events.Start](j.Run, p, nil).ResumedFrom+4)
		return p
	}
	wantUploaded := func(p *harness.Process) {
		p.WantExit(1)
		if saved, stored := int(harness.Last[events.Checkpoint](j.Run).Step), j.stored("manifest.json"); !slices.Contains(stored, saved) {
			j.t.Errorf("the job saved step %d, and the mirror has %v", saved, stored)
		}
	}
	// Only the launcher ever has this checkpoint.
	p := fail("", alwaysInMemory)
	harness.Kill(j.t, j.PID(1))
	wantUploaded(p)

	// The upload of this one dies with its rank.
	held, release := j.holdUploads(func(key string) bool { return stepOfKey(key) > 0 })
	p = fail("", "checkpoint.memory=false")
	p.Signal(syscall.SIGUSR1)
	harness.Eventually(j.t, "an upload to stick", func() bool { return held.Load() > 0 })
	harness.Kill(j.t, j.PID(0))
	p.AwaitOutput("rank 0 failed")
	close(release)
	wantUploaded(p)

	p = fail(j.asProgram(), alwaysInMemory)
	harness.Kill(j.t, j.PID(1))
	p.WantExit(1).WantOutput("the mirror may lack the last checkpoint")
}
