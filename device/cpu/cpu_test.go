package cpu

import (
	"errors"
	"math"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/internal/pool"
)

func open(t *testing.T) *Device {
	d := Open()
	t.Cleanup(func() { check(t, d.Close()) })
	return d
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func floats(t *testing.T, d *Device, n int) device.Buffer {
	t.Helper()
	b, err := d.Alloc(device.Float32, n)
	check(t, err)
	return b
}

func TestAllocIsZeroedAlignedAndCounted(t *testing.T) {
	d := open(t)
	for _, n := range []int{0, 1021, 1, 1021} {
		b := floats(t, d, n)
		values := device.Elements[float32](b)
		if b.Len() != n || uintptr(b.Ptr())%256 != 0 || !slices.Equal(values, make([]float32, n)) {
			t.Errorf("%v at %p is not %d aligned zeros", b, b.Ptr(), n)
		}
		for i := range values {
			values[i] = 1
		}
		check(t, d.Free(b))
	}
	floats(t, d, 10)
	m, err := d.Memory()
	if err != nil || m.InUse != 40 || m.Peak != 4084 || m.Available <= 0 || m.Available > m.Total {
		t.Errorf("got %+v, %v", m, err)
	}
}

func TestImpossibleRequestsAreErrors(t *testing.T) {
	d := open(t)
	m, err := d.Memory()
	check(t, err)
	if _, err = d.Alloc(device.Byte, m.Total+1); err == nil || !strings.Contains(err.Error(), "out of host memory") {
		t.Errorf("more than there is: got %v", err)
	}
	for _, n := range []int{-1, math.MaxInt / 2} {
		if _, err := d.Alloc(device.Float64, n); err == nil {
			t.Errorf("allocated %d elements", n)
		}
	}
}

func TestFreeReportsMisuse(t *testing.T) {
	d := open(t)
	b := floats(t, d, 3)
	d.Stream().Zero(device.At(b.Ptr(), device.Float32, 4, device.Host))
	if err := d.Free(b); !errors.Is(err, pool.ErrOverrun) {
		t.Errorf("after an overrun: got %v", err)
	}
	if err := d.Free(b); !errors.Is(err, pool.ErrBadFree) {
		t.Errorf("a second time: got %v", err)
	}
}

func TestFreedMemoryWaitsForItsUsers(t *testing.T) {
	d := open(t)
	s, release := blocked(t, d)
	b := floats(t, d, 100)
	check(t, d.Free(b, d.Stream(), s))
	if floats(t, d, 100).Ptr() == b.Ptr() {
		t.Fatal("memory was reused under a busy stream")
	}
	release()
	check(t, s.Sync(t.Context()))
	if floats(t, d, 100).Ptr() != b.Ptr() {
		t.Error("memory was not reused after its stream had run")
	}
}

func TestHostMemoryHonoursControlGroups(t *testing.T) {
	const mib = 1 << 20
	for name, c := range map[string]struct {
		files map[string]string
		want  hostMemory
	}{
		"no groups": {nil, hostMemory{1000 * mib, 800 * mib}},
		"version 2, limited by a parent, with cached files": {map[string]string{
			"proc/self/cgroup":                  "0::/job/step\n",
			"sys/fs/cgroup/job/step/memory.max": "max\n",
			"sys/fs/cgroup/job/memory.max":      "104857600\n",
			"sys/fs/cgroup/job/memory.current":  "94371840\n",
			"sys/fs/cgroup/job/memory.stat":     "anon 1\nactive_file 10485760\ninactive_file 20971520\n",
		}, hostMemory{100 * mib, 40 * mib}},
		"version 1, in a container": {map[string]string{
			"proc/self/cgroup":                           "5:cpu,cpuacct:/x\n4:memory:/docker/abc\n0::/\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "209715200\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "52428800\n",
			"sys/fs/cgroup/memory/memory.stat":           "inactive_file 1\ntotal_inactive_file 10485760\n",
		}, hostMemory{200 * mib, 160 * mib}},
		"version 1, unlimited": {map[string]string{
			"proc/self/cgroup":                           "4:memory:/\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
		}, hostMemory{1000 * mib, 800 * mib}},
	} {
		root := fstest.MapFS{"proc/meminfo": {Data: []byte("MemTotal: 1024000 kB\nMemFree: 1 kB\nMemAvailable:  819200 kB\n")}}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if got, err := readHostMemory(root); err != nil || got != c.want {
			t.Errorf("%s: got %+v, %v; want %+v", name, got, err, c.want)
		}
	}
}
