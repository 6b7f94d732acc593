package cuda

import (
	"unsafe"

	"github.com/drover-ml/drover/device"
)

// tables is the device memory of a prepared Norm or Update. The first failure
// sticks, so that preparing reads as a list of what is needed.
type tables struct {
	set     *Set
	buffers []device.Buffer
	sources []device.Buffer // host memory that the stream has yet to copy
	err     error
}

// reserve returns zeroed device memory for n of T.
func reserve[T any](t *tables, n int) unsafe.Pointer {
	if t.err != nil {
		return nil
	}
	var b device.Buffer
	b, t.err = t.set.dev.Alloc(device.Byte, n*int(unsafe.Sizeof(*new(T))))
	t.buffers = append(t.buffers, b)
	return b.Ptr()
}

// upload returns a device copy of rows, which is there once ready has returned.
func upload[T any](t *tables, rows []T) unsafe.Pointer {
	p := reserve[T](t, len(rows))
	if t.err == nil {
		dst := t.buffers[len(t.buffers)-1]
		src := device.At(unsafe.Pointer(unsafe.SliceData(rows)), device.Byte, dst.Len(), device.Host)
		t.sources = append(t.sources, src)
		t.set.stream.Copy(dst, src)
	}
	return p
}

func (t *tables) kernel(u unit, name string, threads, sharedBytes int) (k kernel) {
	if t.err == nil {
		k, t.err = t.set.find(u, name, threads, sharedBytes)
	}
	return k
}

// ready waits for the uploads. If anything has failed, it frees the memory.
func (t *tables) ready() error {
	ctx, cancel := setUpContext()
	defer cancel()
	if err := t.set.stream.Sync(ctx); t.err == nil {
		t.err = err
	}
	t.sources = nil
	if t.err != nil {
		_ = t.Close() // the first failure is the one to report
	}
	return t.err
}

// Close frees the memory once the work now queued has run.
func (t *tables) Close() error {
	all := make([]*device.Buffer, len(t.buffers))
	for i := range all {
		all[i] = &t.buffers[i]
	}
	return t.set.free(all...)
}
