package payload

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/drover-ml/drover/device"
)

// Write writes a tensor in host or pinned memory as one frame. The data goes to
// w as it lies, in one call.
func Write(w io.Writer, t Tensor) error {
	return NewCodec(nil, Options{}).Write(context.Background(), w, t)
}

// Read reads one frame, and not a byte more, into memory of the Go heap. It
// returns io.EOF itself only if r ends before the frame begins.
func Read(r io.Reader, limits Limits) (Tensor, error) {
	return NewCodec(nil, Options{Limits: limits}).Read(context.Background(), r)
}

// Write is the package's Write for a tensor in any memory that the Codec's
// device reaches. ctx bounds the waits for the device; w needs its own deadline.
func (c *Codec) Write(ctx context.Context, w io.Writer, t Tensor) error {
	front, err := describe(&t)
	if err == nil {
		err = c.reaches(t.Data)
	}
	if err == nil {
		err = c.write(ctx, w, front, t.Data)
	}
	if err != nil {
		return fmt.Errorf("payload: write: %w", err)
	}
	return nil
}

func (c *Codec) write(ctx context.Context, w io.Writer, front []byte, data device.Buffer) error {
	if _, err := w.Write(front); err != nil {
		return err
	}
	var sum uint32
	err := c.drain(ctx, data, func(b []byte) error {
		sum = crc32.Update(sum, castagnoli, b)
		_, err := w.Write(b)
		return err
	})
	if err != nil {
		return err
	}
	_, err = w.Write(order.AppendUint32(nil, sum))
	return err
}

// Read is the package's Read into memory of the Codec's device, which the
// caller frees. ctx bounds the waits for the device; r needs its own deadline.
func (c *Codec) Read(ctx context.Context, r io.Reader) (Tensor, error) {
	var head [headerBytes]byte
	_, err := io.ReadFull(r, head[:])
	if errors.Is(err, io.EOF) {
		return Tensor{}, io.EOF
	}
	var t Tensor
	if err == nil {
		t, err = c.read(ctx, r, head[:])
	}
	if err != nil {
		return Tensor{}, fmt.Errorf("payload: read: %w", err)
	}
	return t, nil
}

func (c *Codec) read(ctx context.Context, r io.Reader, head []byte) (Tensor, error) {
	h, err := parseHeader(head, c.limits)
	if err != nil {
		return Tensor{}, err
	}
	description := make([]byte, h.descriptionBytes())
	if err := readRest(r, description); err != nil {
		return Tensor{}, err
	}
	t, err := parseDescription(h, description)
	if err != nil {
		return Tensor{}, err
	}
	if t.Data, err = c.alloc(h.dtype, h.elements()); err != nil {
		return Tensor{}, err
	}

	var sum uint32
	err = c.fill(ctx, t.Data, func(b []byte) error {
		err := readRest(r, b)
		sum = crc32.Update(sum, castagnoli, b)
		return err
	})
	var trailer [checksumBytes]byte
	if err == nil {
		err = readRest(r, trailer[:])
	}
	if err == nil && order.Uint32(trailer[:]) != sum {
		err = malformed("the data of tensor %.80q fails its checksum", t.Name)
	}
	if err != nil {
		return Tensor{}, errors.Join(err, c.free(t.Data))
	}
	return t, nil
}

// readRest fills b from inside a frame, where no end is expected.
func readRest(r io.Reader, b []byte) error {
	_, err := io.ReadFull(r, b)
	if errors.Is(err, io.EOF) {
		return io.ErrUnexpectedEOF
	}
	return err
}
