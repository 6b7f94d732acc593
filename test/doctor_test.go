package test

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/drover-ml/drover/internal/cudatest"
	"github.com/drover-ml/drover/internal/doctor"
	"github.com/drover-ml/drover/test/harness"
)

// examined runs the doctor, and checks what holds for every examination.
func examined(t *testing.T, c harness.Cmd) doctor.Result {
	t.Helper()
	c.Args = append([]string{"doctor", "-json"}, c.Args...)
	p := harness.Start(t, c)
	code := p.Wait()
	var result doctor.Result
	if err := json.Unmarshal([]byte(p.Stdout()), &result); err != nil || result.OK != (code == 0) {
		t.Fatalf("status %d, ok %t, %v", code, result.OK, err)
	}
	for _, f := range result.Findings {
		if (f.Level == doctor.Problem || f.Level == doctor.Warning) && f.Remedy == "" {
			t.Errorf("no remedy for %+v", f)
		}
	}
	return result
}

func wantFinding(t *testing.T, r doctor.Result, topic string, level doctor.Level, text string) {
	t.Helper()
	if !slices.ContainsFunc(r.Findings, func(f doctor.Finding) bool {
		return f.Topic == topic && f.Level == level && strings.Contains(f.Text+f.Remedy, text)
	}) {
		t.Errorf("no %s about %s that says %q", level, topic, text)
	}
}

func TestDoctorPassesASoundCPU(t *testing.T) {
	p := harness.Start(t, harness.Cmd{Args: []string{"doctor"}, Env: []string{"CUDA_VISIBLE_DEVICES="}})
	p.WantExit(0).WantOutput("right on the CPU", "all-reduce over 2 ranks is right", "This machine can train on its CPU")
}

func TestDoctorFindsLoopbackDown(t *testing.T) {
	host := harness.NewHost(t)
	host.Run("ip", "link", "set", "lo", "down")
	result := examined(t, harness.Cmd{Host: host, Env: []string{"CUDA_VISIBLE_DEVICES="}})
	wantFinding(t, result, "interfaces", doctor.Problem, "ip link set lo up")
	if result.OK {
		t.Error("the machine passed")
	}
}

func TestDoctorOutlivesLibrariesThatCrashOrHang(t *testing.T) {
	dir := t.TempDir()
	for name, onLoad := range map[string]string{"libnccl.so.2": "abort()", "libnvrtc.so.12": "for (;;) pause()"} {
		build := exec.Command(harness.Tool(t, "gcc"), "-shared", "-fPIC", "-x", "c", "-o", filepath.Join(dir, name), "-")
		build.Stdin = strings.NewReader("#include <stdlib.h>\n#include <unistd.h>\n__attribute__((constructor)) void f(void) { " + onLoad + "; }")
		if output, err := build.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
	}
	result := examined(t, harness.Cmd{Args: []string{"-timeout", "4s"}, Env: []string{"CUDA_VISIBLE_DEVICES=", "DROVER_LIBRARY_PATH=" + dir}})
	wantFinding(t, result, "NCCL", doctor.Warning, "while loading it, the test process")
	wantFinding(t, result, "NVRTC", doctor.Warning, "did not answer within 4s")
}

func TestGPUDoctor(t *testing.T) {
	cudatest.Need(t)
	result := examined(t, harness.Cmd{})
	t.Logf("%+v", result)
	for topic, text := range map[string]string{
		"driver": "for CUDA", "CUDA driver": "libcuda", "NVRTC": "libnvrtc", "cuBLASLt": "libcublasLt", "NCCL": "libnccl",
		"kernels": "right on GPU", "collective": "(nccl)",
	} {
		wantFinding(t, result, topic, doctor.Fine, text)
	}
	if !result.OK || result.GPUs == 0 {
		t.Errorf("ok %t with %d GPUs", result.OK, result.GPUs)
	}
	wantFinding(t, examined(t, harness.Cmd{Env: []string{"CUDA_VISIBLE_DEVICES=99"}}), "GPUs", doctor.Problem, "there is no GPU 99")
}
