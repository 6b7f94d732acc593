// Package kerneltest is the contract that every back end's kernels pass.
//
// Each result is compared with a float64 reference, element by element. It may
// be off by its one rounding to the output's type, and by a slack that the
// reference derives from the magnitudes that went into that element. Each call
// is made on aligned and on misaligned views, twice for the same bits, between
// guard bands that read as NaN, and must leave its inputs alone.
//
// On a GPU, or with DROVER_TEST_LARGE=1, cases of real models' sizes are added.
package kerneltest

import (
	"bytes"
	"context"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

var floatTypes = []device.DType{device.Float32, device.BFloat16, device.Float16}

const (
	guardBytes = 512
	poison     = 0xff // a NaN in every type of float, and −1 as an int32
)

// backEnd is what is under test.
type backEnd struct {
	dev device.Device
	set kernels.Set
}

// sizes returns the cases to run: the small ones, and the large ones where they are quick.
func sizes[T any](b backEnd, small, large []T) []T {
	if b.dev.Space() == device.GPU || os.Getenv("DROVER_TEST_LARGE") == "1" {
		return append(small, large...)
	}
	return small
}

// trial is one call of a kernel, with its operands and what is expected of them.
type trial struct {
	*testing.T
	backEnd
	dtype    device.DType
	random   *rand.Rand // seeded by the test's name
	operands []*operand
}

// each runs a subtest for every case in every type.
func each[T any](t *testing.T, b backEnd, kernel string, cases []T, test func(*trial, T)) {
	t.Run(kernel, func(t *testing.T) {
		for _, size := range cases {
			for _, dtype := range floatTypes {
				name := fmt.Sprintf("%v/%+v", dtype, size)
				t.Run(name, func(t *testing.T) {
					seed := fnv.New64a()
					seed.Write([]byte(kernel + name))
					test(&trial{T: t, backEnd: b, dtype: dtype, random: rand.New(rand.NewPCG(seed.Sum64(), 0))}, size)
				})
			}
		}
	})
}

// run makes the call, which reads its operands' Buffer anew each time, and checks all of them.
func (t *trial) run(call func()) {
	t.Helper()
	t.runShifted("aligned", func(int) int { return 0 }, call)
	t.runShifted("misaligned", func(int) int { return 1 }, call)
	// A kernel that looks at the alignment of only some operands passes both of those.
	odd := t.random.IntN(len(t.operands))
	t.runShifted(t.operands[odd].name+" misaligned", func(i int) int {
		if i == odd {
			return 3
		}
		return 0
	}, call)
}

// runShifted places operand i shift(i) elements past an aligned address.
func (t *trial) runShifted(layout string, shift func(i int) int, call func()) {
	t.Helper()
	s := t.dev.Stream()
	n := len(t.operands)
	whole, before, after, again := make([]device.Buffer, n), make([][]byte, n), make([][]byte, n), make([][]byte, n)
	start := func(i int) int { return guardBytes + shift(i)*t.operands[i].host.Type().Size() }
	for i, o := range t.operands {
		end := start(i) + o.host.Bytes()
		before[i] = bytes.Repeat([]byte{poison}, end+guardBytes)
		copy(before[i][start(i):], device.Elements[byte](o.host))
		after[i], again[i] = make([]byte, len(before[i])), make([]byte, len(before[i]))
		var err error
		if whole[i], err = t.dev.Alloc(device.Byte, len(before[i])); err != nil {
			t.Fatal(err)
		}
		defer func() {
			if err := t.dev.Free(whole[i], s); err != nil {
				t.Error(err)
			}
		}()
		o.Buffer = whole[i].Slice(start(i), end).As(o.host.Type())
	}
	for _, results := range [][][]byte{after, again} {
		for i := range whole {
			s.Copy(whole[i], device.Of(before[i]))
		}
		call()
		for i := range whole {
			s.Copy(device.Of(results[i]), whole[i])
		}
		if err := settle(t.Context(), s); err != nil {
			t.Fatalf("%s: %v", layout, err)
		}
	}
	for i, o := range t.operands {
		lo, hi := start(i), start(i)+o.host.Bytes()
		switch {
		case !bytes.Equal(after[i][:lo], before[i][:lo]):
			t.Errorf("%s: memory before %s was written", layout, o.name)
		case !bytes.Equal(after[i][hi:], before[i][hi:]):
			t.Errorf("%s: memory after %s was written", layout, o.name)
		case !bytes.Equal(after[i], again[i]):
			t.Errorf("%s: %s differs between two runs", layout, o.name)
		case o.want == nil && !bytes.Equal(after[i], before[i]):
			t.Errorf("%s: the input %s was changed", layout, o.name)
		case o.want != nil:
			if err := o.compare(decode(device.Of(after[i][lo:hi]).As(o.host.Type()))); err != nil {
				t.Errorf("%s: %s: %v", layout, o.name, err)
			}
		}
	}
	if t.Failed() {
		t.FailNow()
	}
}

// settle waits for a stream, long enough for a GPU to compile its kernels under a sanitizer.
func settle(ctx context.Context, s device.Stream) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	return s.Sync(ctx)
}

// inParallel calls f for each of 0 to n − 1.
func inParallel(n int, f func(i int)) {
	var group sync.WaitGroup
	threads := min(n, runtime.GOMAXPROCS(0))
	for first := range threads {
		group.Go(func() {
			for i := first; i < n; i += threads {
				f(i)
			}
		})
	}
	group.Wait()
}
