package kerneltest_test

import (
	"testing"

	host "github.com/drover-ml/drover/device/cpu"
	"github.com/drover-ml/drover/kernels/cpu"
	"github.com/drover-ml/drover/kernels/kerneltest"
)

// The body of a back end's test.
func Example() {
	_ = func(t *testing.T) {
		dev := host.Open()
		defer dev.Close()
		set, err := cpu.New(dev, 0)
		if err != nil {
			t.Fatal(err)
		}
		defer set.Close()
		kerneltest.Arrays(t, dev, set)
		kerneltest.Model(t, dev, set)
		kerneltest.Optimizer(t, dev, set)
	}
}
