package kerneltest

import (
	"bytes"
	"testing"
	"unsafe"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// optimLong takes one step on a tensor that repeats a pattern, so that the
// reference is needed for one period only. On a GPU the tensor has more than 2³¹
// elements. The period is a prime, so an index that wraps round lands on
// another value.
func optimLong(t *testing.T, dev device.Device, set kernels.Optimizer, rule kernels.Rule) {
	period, periods := 10_007, 430 // beyond what a CPU keeps in its cache
	if optimLarge(dev) {
		period, periods = 1_000_003, 2150
		if memory, err := dev.Memory(); err != nil || memory.Available < 17*period*periods {
			t.Skipf("needs %d GB of the GPU's memory, which has %+v (%v)", 17*period*periods/1e9, memory, err)
		}
	}
	c := optimCase{
		rule: rule, policy: kernels.Policy{GradScale: 1}, groups: optimGroups(),
		tensors: []optimTensor{{optimTypes: optimMixed, len: period, adapt: true}},
	}
	mem, views, spec := c.lay(t, dev)
	defer mem.free(t)
	c.prepare(mem, views, 0, &optimNoise{state: 4})
	mem.upload(t)

	short, long := spec.Segments[0], &spec.Segments[0]
	for _, b := range []*device.Buffer{&long.Grad, &long.Weight, &long.Master, &long.M, &long.V} {
		if b.Len() > 0 {
			*b = optimRepeated(t, dev, *b, periods)
		}
	}
	norm, err := set.NewNorm([]device.Buffer{long.Grad})
	if err != nil {
		t.Fatal(err)
	}
	defer norm.Close()
	update, err := set.NewUpdate(spec)
	if err != nil {
		t.Fatal(err)
	}
	defer update.Close()
	norm.SumSquares(spec.SumSquares)
	update.Apply()

	// Whole periods have the trust ratio of one.
	var values optimValues
	values.load(views.segments[0], mem.mirror)
	after := mem.download(t)
	sumSquares := device.Elements[float64](views.sumSquares.in(device.Of(after)))[0]
	if err := optimCheckSum(sumSquares, float64(periods)*optimSumSquares(values.g)); err != nil {
		t.Fatal(err)
	}
	state := kernels.State{LossScale: 1}
	scale := optimBegin(&state, c.policy, sumSquares)
	reference := optimRuleAt(rule, c.groups[0], state, scale)
	ratio, _ := values.ratio(&reference, short, nil)

	// Every buffer is checked at the ends, and where 32 bits of bytes or elements run out.
	for _, at := range []int{0, 1 << 29, 1 << 30, 1 << 31, period*periods - 1} {
		if at = at / period * period; at >= period*periods {
			continue
		}
		for _, pair := range [][2]device.Buffer{{short.Weight, long.Weight}, {short.Master, long.Master}, {short.M, long.M}, {short.V, long.V}} {
			if pair[0].Len() > 0 {
				dev.Stream().Copy(pair[0], pair[1].Slice(at, at+period))
			}
		}
		if err := values.compare(&reference, ratio, views.segments[0], mem.download(t)); err != nil {
			t.Fatalf("from element %d: %v", at, err)
		}
	}
	optimCheckPeriodic(t, dev, long.Weight, period)
}

// optimRepeated returns a buffer that holds a pattern many times over.
func optimRepeated(t *testing.T, dev device.Device, pattern device.Buffer, times int) device.Buffer {
	b, err := dev.Alloc(pattern.Type(), pattern.Len()*times)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := dev.Free(b, dev.Stream()); err != nil {
			t.Error(err)
		}
	})
	dev.Stream().Copy(b.Slice(0, pattern.Len()), pattern)
	for done := pattern.Len(); done < b.Len(); done *= 2 {
		n := min(done, b.Len()-done)
		dev.Stream().Copy(b.Slice(done, done+n), b.Slice(0, n))
	}
	return b
}

// optimCheckPeriodic checks that every period of a half-precision buffer is the
// first. A kernel may compute two parts of a tensor in ways that round
// differently, so a few elements may differ.
func optimCheckPeriodic(t *testing.T, dev device.Device, b device.Buffer, period int) {
	staged, err := dev.AllocPinned(b.Type(), period)
	if err != nil {
		t.Fatal(err)
	}
	defer func() {
		if err := dev.Free(staged); err != nil {
			t.Error(err)
		}
	}()
	optimCopy(t, dev, staged, b.Slice(0, period))
	first := bytes.Clone(device.Elements[byte](staged))
	want, got := unsafe.Slice((*uint16)(unsafe.Pointer(&first[0])), period), unsafe.Slice((*uint16)(staged.Ptr()), period)
	for at := period; at < b.Len(); at += period {
		optimCopy(t, dev, staged, b.Slice(at, at+period))
		if bytes.Equal(first, device.Elements[byte](staged)) {
			continue
		}
		differ := 0
		for i := range want {
			if got[i] != want[i] {
				differ++
			}
		}
		if differ > period/10_000 {
			t.Fatalf("%d of the %d weights from element %d differ from the first period's", differ, period, at)
		}
	}
}
