package payload

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"os"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/drover-ml/drover/device"
)

// golden is what testdata/v1.frames holds. That file was made from the tables
// of docs/payloads.md, not by this package, and never changes.
var golden = []Tensor{
	{Name: "dense", Shape: []int{2, 3}, Data: device.Of([]float32{1, 2, 3, 4, 5, -0.5})},
	{Name: "ragged", Layout: Ragged, Shape: []int{5}, Data: device.Of([]int32{7, 8, 9, 10, 11}), Offsets: [][]int64{{0, 2, 3}, {0, 2, 2, 5}}},
	{Name: "sparse", Layout: SparseRows, Shape: []int{3, 1}, Data: device.Of([]float64{0.25, 0.5, 0.75}), Rows: []int64{9, 2, 9}, Height: 10},
}

// samples adds every type, and the edges of every layout.
func samples() []Tensor {
	all := append(slices.Clone(golden),
		Tensor{Name: "scalar", Data: patterned(device.Int64, 1)},
		Tensor{Name: "empty", Shape: []int{3, 0, 1 << 40}},
		Tensor{Name: "no rows", Layout: SparseRows, Shape: []int{0, 8}, Height: 1 << 40},
		Tensor{Name: "no sequences", Layout: Ragged, Shape: []int{0}, Offsets: [][]int64{{0}}},
		Tensor{Name: strings.Repeat("n", math.MaxUint16), Shape: slices.Repeat([]int{1}, 255), Data: patterned(device.Byte, 1)},
	)
	for t := device.Float32; t.Valid(); t++ {
		all = append(all, Tensor{Shape: []int{1021}, Data: patterned(t, 1021)})
	}
	return all
}

func patterned(t device.DType, n int) device.Buffer {
	b := onHeap(t, n)
	raw := device.Elements[byte](b)
	for i := range raw {
		raw[i] = byte(i + i/251)
	}
	return b
}

// differ compares two tensors in host memory.
func differ(got, want Tensor) error {
	a, b := got.Data, want.Data
	got.Data, want.Data = device.Buffer{}, device.Buffer{}
	if !reflect.DeepEqual(got, want) || a.Type() != b.Type() || !bytes.Equal(device.Elements[byte](a), device.Elements[byte](b)) {
		return fmt.Errorf("got %.40v with %v, want %.40v with %v, and the same bytes", got, a, want, b)
	}
	return nil
}

func encode(t testing.TB, tensors ...Tensor) []byte {
	t.Helper()
	var b bytes.Buffer
	for _, tensor := range tensors {
		if err := Write(&b, tensor); err != nil {
			t.Fatal(err)
		}
	}
	return b.Bytes()
}

func readAll(t *testing.T, r io.Reader, want []Tensor) {
	t.Helper()
	for _, want := range want {
		got, err := Read(r, Limits{})
		if err == nil {
			err = differ(got, want)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	if _, err := Read(r, Limits{}); err != io.EOF { //nolint:errorlint // callers may compare it
		t.Fatalf("after the last frame: %v, want io.EOF", err)
	}
}

func TestVersion1NeverChanges(t *testing.T) {
	stored, err := os.ReadFile("testdata/v1.frames")
	if err != nil {
		t.Fatal(err)
	}
	readAll(t, bytes.NewReader(stored), golden)
	if got := encode(t, golden...); !bytes.Equal(got, stored) {
		t.Errorf("wrote\n%x\nwant\n%x", got, stored)
	}
}

func TestFramesSurviveAStreamThatDribbles(t *testing.T) {
	readAll(t, iotest.DataErrReader(iotest.OneByteReader(bytes.NewReader(encode(t, samples()...)))), samples())
}

// spy records the slices that pass through it.
type spy struct {
	bytes.Buffer
	seen []*byte
}

func (s *spy) Write(b []byte) (int, error) {
	s.seen = append(s.seen, &b[0])
	return s.Buffer.Write(b)
}

func (s *spy) Read(b []byte) (int, error) {
	s.seen = append(s.seen, &b[0])
	return s.Buffer.Read(b)
}

func TestHostMemoryIsNotCopied(t *testing.T) {
	var s spy
	if err := Write(&s, golden[0]); err != nil {
		t.Fatal(err)
	}
	got, err := Read(&s, Limits{})
	if err != nil {
		t.Fatal(err)
	}
	for _, data := range []device.Buffer{golden[0].Data, got.Data} {
		if !slices.Contains(s.seen, (*byte)(data.Ptr())) {
			t.Errorf("the stream never saw %p", data.Ptr())
		}
	}
}

func TestEveryFlippedBitAndEveryCutIsNoticed(t *testing.T) {
	for _, tensor := range golden {
		frame := encode(t, tensor)
		for bit := range 8 * len(frame) {
			damaged := slices.Clone(frame)
			damaged[bit/8] ^= 1 << (bit % 8)
			if _, err := Read(bytes.NewReader(damaged), Limits{}); !errors.Is(err, ErrMalformed) {
				t.Fatalf("%s with bit %d flipped: %v", tensor.Name, bit, err)
			}
		}
		for n := 1; n < len(frame); n++ {
			if _, err := Read(bytes.NewReader(frame[:n]), Limits{}); !errors.Is(err, io.ErrUnexpectedEOF) {
				t.Fatalf("%s cut to %d bytes: %v", tensor.Name, n, err)
			}
		}
	}
}

// reseal mends the checksums of a frame that has been edited, as far as its
// header lets them be found.
func reseal(frame []byte) []byte {
	frame = slices.Clone(frame)
	rest := frame
	seal := func(n int) bool {
		if n+checksumBytes > len(rest) {
			return false
		}
		order.PutUint32(rest[n:], crc32.Checksum(rest[:n], castagnoli))
		rest = rest[n+checksumBytes:]
		return true
	}
	if seal(headerBytes - checksumBytes) {
		if h, err := parseHeader(frame[:headerBytes], Limits{}); err == nil && seal(h.descriptionBytes()-checksumBytes) {
			seal(h.dataBytes)
		}
	}
	return frame
}

func TestLimitsAreCheckedBeforeAllocating(t *testing.T) {
	frame := encode(t, golden[2]) // 3 indices and 24 bytes
	claim := func(at int, n uint64) []byte {
		b := slices.Clone(frame)
		order.PutUint64(b[at:], n)
		return reseal(b)
	}
	for _, c := range []struct {
		frame  []byte
		limits Limits
		want   error
	}{
		{frame, Limits{DataBytes: 24, Indices: 3}, nil},
		{frame, Limits{DataBytes: 23}, ErrTooLarge},
		{frame, Limits{Indices: 2}, ErrTooLarge},
		{frame, Limits{DataBytes: -1}, ErrTooLarge},
		{claim(12, 1<<24+1), Limits{}, ErrTooLarge},
		{claim(28, 1<<30+8), Limits{}, ErrTooLarge},
		{claim(12, 1<<61), Limits{Indices: math.MaxInt}, ErrTooLarge},
		{claim(28, math.MaxUint64), Limits{DataBytes: math.MaxInt}, ErrTooLarge},
		{claim(28, 1<<30), Limits{}, ErrMalformed}, // within the limit, but not the shape
	} {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Read(bytes.NewReader(c.frame), c.limits)
		runtime.ReadMemStats(&after)
		if took := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, c.want) || took > 1<<20 {
			t.Errorf("%+v: got %v after allocating %d bytes, want %v", c.limits, err, took, c.want)
		}
	}
}

func TestALaterVersionIsNamed(t *testing.T) {
	frame := encode(t, golden[0])
	frame[4] = 2
	if _, err := Read(bytes.NewReader(frame), Limits{}); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("got %v", err)
	}
}

func TestAnUnsoundTensorWritesNothing(t *testing.T) {
	two := device.Of([]float32{1, 2})
	for _, c := range []struct {
		want   string
		tensor Tensor
	}{
		{"does not describe 2 elements", Tensor{Shape: []int{3}, Data: two}},
		{"does not describe 2 elements", Tensor{Shape: []int{-1, -2}, Data: two}},
		{"does not describe 0 elements", Tensor{Shape: []int{1 << 32, 1 << 32}}},
		{"unknown layout", Tensor{Layout: 3, Shape: []int{2}, Data: two}},
		{"unknown element type", Tensor{Data: device.At(nil, 99, 0, device.Host)}},
		{"a name of 65536 bytes", Tensor{Name: strings.Repeat("n", 1<<16), Shape: []int{2}, Data: two}},
		{"not Ragged", Tensor{Shape: []int{2}, Data: two, Offsets: [][]int64{{0, 2}}}},
		{"not SparseRows", Tensor{Shape: []int{2}, Data: two, Height: 4}},
		{"needs a dimension", Tensor{Layout: Ragged, Data: two.Slice(0, 1)}},
		{"needs a level", Tensor{Layout: Ragged, Shape: []int{2}, Data: two}},
		{"level 0 must run from 0 to 2", Tensor{Layout: Ragged, Shape: []int{2}, Data: two, Offsets: [][]int64{{0, 3, 2}}}},
		{"level 0 must run from 0 to 1", Tensor{Layout: Ragged, Shape: []int{2}, Data: two, Offsets: [][]int64{{0, 2}, {0, 2}}}},
		{"1 row numbers for 2 rows", Tensor{Layout: SparseRows, Shape: []int{2}, Data: two, Rows: []int64{0}, Height: 4}},
		{"row 4 is outside", Tensor{Layout: SparseRows, Shape: []int{2}, Data: two, Rows: []int64{0, 4}, Height: 4}},
		{"needs a Codec made with that GPU", Tensor{Shape: []int{2}, Data: device.At(two.Ptr(), device.Float32, 2, device.GPU)}},
	} {
		var b bytes.Buffer
		if err := Write(&b, c.tensor); err == nil || !strings.Contains(err.Error(), c.want) || b.Len() > 0 {
			t.Errorf("got %.200v and %d bytes, want %q and none", err, b.Len(), c.want)
		}
	}
}

// A frame that is accepted is the one encoding of its tensor. Each input is also
// tried with its checksums mended, or the fuzzer would never get past them.
func FuzzRead(f *testing.F) {
	for _, tensor := range samples()[:7] {
		f.Add(encode(f, tensor))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		limits := Limits{DataBytes: 1 << 12, Indices: 1 << 8}
		for _, frame := range [][]byte{input, reseal(input)} {
			r := bytes.NewReader(frame)
			got, err := Read(r, limits)
			switch {
			case errors.Is(err, ErrMalformed), errors.Is(err, ErrTooLarge), errors.Is(err, io.ErrUnexpectedEOF):
			case err != nil:
				if len(frame) > 0 {
					t.Fatalf("an error of no known kind: %v", err)
				}
			case got.Data.Bytes() > limits.DataBytes || len(got.Rows) > limits.Indices:
				t.Fatalf("%v and %d rows are beyond the limits", got.Data, len(got.Rows))
			case !bytes.Equal(encode(t, got), frame[:len(frame)-r.Len()]):
				t.Fatalf("%+v is written differently", got)
			}
		}
	})
}
