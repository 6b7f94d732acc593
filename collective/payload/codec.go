package payload

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/drover-ml/drover/device"
)

// Options configures a Codec. The zero value works.
type Options struct {
	Limits Limits
	// Stream is where a tensor is read and written, after the work already
	// queued there. The default is the device's main stream.
	Stream device.Stream
	// StagingBytes is the size of each of the two pinned buffers between a GPU
	// and the host, by default 4 MiB. They are allocated when first needed.
	StagingBytes int
}

// Codec moves the tensors of one device. Each call returns once its tensors
// have left or arrived. One goroutine at a time may use it.
type Codec struct {
	dev          device.Device
	stream       device.Stream
	limits       Limits
	stagingBytes int
	// While the host works on one stage, the GPU copies to or from the other.
	stages [2]stage
}

type stage struct {
	pinned device.Buffer
	copied device.Event // the last copy to or from pinned
}

// NewCodec returns a Codec that receives into memory from dev.Alloc, or into
// the Go heap if dev is nil.
func NewCodec(dev device.Device, o Options) *Codec {
	if o.Stream == nil && dev != nil {
		o.Stream = dev.Stream()
	}
	return &Codec{dev: dev, stream: o.Stream, limits: o.Limits, stagingBytes: cmp.Or(max(o.StagingBytes, 0), 4<<20)}
}

// Close releases the staging memory. Tensors that were received stay valid.
func (c *Codec) Close() error {
	var errs []error
	for _, s := range c.stages {
		errs = append(errs, c.free(s.pinned))
		if s.copied != nil {
			errs = append(errs, s.copied.Close())
		}
	}
	c.stages = [2]stage{}
	return errors.Join(errs...)
}

func (c *Codec) onGPU() bool { return c.dev != nil && c.dev.Space() == device.GPU }

func (c *Codec) reaches(b device.Buffer) error {
	if b.Space() == device.GPU && b.Len() > 0 && !c.onGPU() {
		return fmt.Errorf("%v needs a Codec made with that GPU", b)
	}
	return nil
}

func (c *Codec) alloc(t device.DType, n int) (device.Buffer, error) {
	if c.dev != nil {
		return c.dev.Alloc(t, n)
	}
	return onHeap(t, n), nil
}

// onHeap returns n elements of Go memory, aligned for any type.
func onHeap(t device.DType, n int) device.Buffer {
	return device.Of(make([]int64, (n*t.Size()+7)/8)).As(t).Slice(0, n)
}

func (c *Codec) free(b device.Buffer) error {
	if c.dev == nil || b.Len() == 0 {
		return nil
	}
	return c.dev.Free(b, c.stream)
}

func (c *Codec) makeStages() (err error) {
	for i := range c.stages {
		s := &c.stages[i]
		if err == nil && s.pinned.Len() == 0 {
			s.pinned, err = c.dev.AllocPinned(device.Byte, c.stagingBytes)
		}
		if err == nil && s.copied == nil {
			s.copied, err = c.dev.NewEvent()
		}
	}
	return err
}

// chunk returns the i-th stage's worth of b's bytes, and the stage it goes through.
func (c *Codec) chunk(b device.Buffer, i int) (part, pinned device.Buffer, copied device.Event) {
	lo := i * c.stagingBytes
	part = b.As(device.Byte).Slice(lo, min(lo+c.stagingBytes, b.Bytes()))
	return part, c.stages[i%2].pinned.Slice(0, part.Len()), c.stages[i%2].copied
}

func (c *Codec) chunks(b device.Buffer) int { return (b.Bytes() + c.stagingBytes - 1) / c.stagingBytes }

// drain hands the bytes of src to take, in order.
func (c *Codec) drain(ctx context.Context, src device.Buffer, take func([]byte) error) error {
	if src.Len() == 0 {
		return nil
	}
	if src.Space() != device.GPU {
		if c.stream != nil {
			if err := c.stream.Sync(ctx); err != nil {
				return err
			}
		}
		return take(device.Elements[byte](src))
	}
	if err := c.makeStages(); err != nil {
		return err
	}
	fetch := func(i int) {
		part, pinned, copied := c.chunk(src, i)
		c.stream.Copy(pinned, part)
		c.stream.Record(copied)
	}
	fetch(0)
	for i, n := 0, c.chunks(src); i < n; i++ {
		if i+1 < n {
			fetch(i + 1)
		}
		_, pinned, copied := c.chunk(src, i)
		if err := copied.Sync(ctx); err != nil {
			return err
		}
		if err := take(device.Elements[byte](pinned)); err != nil {
			return err
		}
	}
	return c.stream.Err()
}

// fill sets the bytes of dst, in order, to what give writes.
func (c *Codec) fill(ctx context.Context, dst device.Buffer, give func([]byte) error) error {
	if dst.Len() == 0 {
		return nil
	}
	if dst.Space() != device.GPU {
		return give(device.Elements[byte](dst))
	}
	if err := c.makeStages(); err != nil {
		return err
	}
	for i := range c.chunks(dst) {
		part, pinned, copied := c.chunk(dst, i)
		if err := copied.Sync(ctx); err != nil {
			return err
		}
		if err := give(device.Elements[byte](pinned)); err != nil {
			return err
		}
		c.stream.Copy(part, pinned)
		c.stream.Record(copied)
	}
	return c.stream.Sync(ctx)
}
