package cpu_test

import (
	"strings"
	"testing"

	"github.com/drover-ml/drover/device"
	host "github.com/drover-ml/drover/device/cpu"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/cpu"
	"github.com/drover-ml/drover/kernels/kerneltest"
)

var _ kernels.Set = (*cpu.Set)(nil)

func open(t testing.TB, threads int) (*host.Device, *cpu.Set) {
	t.Helper()
	dev := host.Open()
	t.Cleanup(func() {
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	})
	set, err := cpu.New(dev, threads)
	if err != nil && strings.Contains(err.Error(), "this CPU runs only") {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { set.Close() })
	return dev, set
}

// eachISA runs a test with every instruction set that this CPU has.
func eachISA(t *testing.T, test func(t *testing.T)) {
	for _, isa := range []string{"avx512", "avx2", "portable"} {
		t.Run(isa, func(t *testing.T) {
			t.Setenv("DROVER_CPU_ISA", isa)
			test(t)
		})
	}
}

func TestArrays(t *testing.T) {
	eachISA(t, func(t *testing.T) {
		dev, set := open(t, 2)
		kerneltest.Arrays(t, dev, set)
	})
}

func TestModel(t *testing.T) {
	eachISA(t, func(t *testing.T) {
		dev, set := open(t, 2)
		kerneltest.Model(t, dev, set)
	})
}

func TestRefusals(t *testing.T) {
	kerneltest.Refusals(t, func(t *testing.T) (device.Device, kernels.Set) { return open(t, 1) })
}
