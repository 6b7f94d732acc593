package payload

import (
	"context"
	"errors"
	"fmt"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// Send sends a tensor to another rank, which calls Recv. It may wait for that
// call, so ranks that send to each other use Exchange.
//
// A tensor in the Comm's own memory space travels from where it lies: over NCCL,
// GPU data never visits the host. A tensor that is refused with
// collective.ErrInvalid has sent nothing. Any other failure, at either end,
// leaves part of a frame under way, and so aborts the group.
func (c *Codec) Send(ctx context.Context, comm *collective.Comm, to int, t Tensor) error {
	if err := checkPeer(comm, to); err != nil {
		return err
	}
	_, err := c.transfer(ctx, comm, []int{to}, []Tensor{t}, nil)
	return err
}

// Recv receives the next tensor from another rank, into memory of the Codec's
// device, which the caller frees.
func (c *Codec) Recv(ctx context.Context, comm *collective.Comm, from int) (Tensor, error) {
	if err := checkPeer(comm, from); err != nil {
		return Tensor{}, err
	}
	in, err := c.transfer(ctx, comm, nil, nil, []int{from})
	if err != nil {
		return Tensor{}, err
	}
	return in[0], nil
}

// Exchange sends out[r] to rank r, and returns at index r what rank r sent here.
// Every rank calls it. A rank for which there is nothing gets a tensor with no
// rows. The caller frees all that it receives, this rank's copy of its own
// tensor included.
func (c *Codec) Exchange(ctx context.Context, comm *collective.Comm, out []Tensor) ([]Tensor, error) {
	if len(out) != comm.World() {
		return nil, invalid(fmt.Errorf("%d tensors for %d ranks", len(out), comm.World()))
	}
	ranks := make([]int, len(out))
	for i := range ranks {
		ranks[i] = i
	}
	return c.transfer(ctx, comm, ranks, out, ranks)
}

func invalid(err error) error { return fmt.Errorf("payload: %w call: %w", collective.ErrInvalid, err) }

func checkPeer(comm *collective.Comm, peer int) error {
	if peer < 0 || peer >= comm.World() || peer == comm.Rank() {
		return invalid(fmt.Errorf("rank %d has no peer %d in a group of %d", comm.Rank(), peer, comm.World()))
	}
	return nil
}

// transfer is the sends and receives of one call.
type transfer struct {
	*Codec
	comm     *collective.Comm
	to, from []int
	// Each of these has one entry for each of to.
	heads, descriptions, data []device.Buffer
	in                        []Tensor
}

func (c *Codec) transfer(ctx context.Context, comm *collective.Comm, to []int, out []Tensor, from []int) ([]Tensor, error) {
	if comm.Device().Space() == device.GPU && comm.Device() != c.dev {
		return nil, invalid(errors.New("a Comm on a GPU needs a Codec made with that GPU"))
	}
	x := transfer{Codec: c, comm: comm, to: to, from: from, in: make([]Tensor, len(from))}
	for i := range out {
		front, err := describe(&out[i])
		if err == nil {
			err = c.reaches(out[i].Data)
		}
		if err != nil {
			return nil, invalid(err)
		}
		x.heads = append(x.heads, device.Of(front[:headerBytes]))
		x.descriptions = append(x.descriptions, device.Of(front[headerBytes:]))
		x.data = append(x.data, out[i].Data)
	}
	if err := x.run(ctx); err != nil {
		err = fmt.Errorf("payload: %w", err)
		comm.Abort(err)
		for _, t := range x.in {
			err = errors.Join(err, c.free(t.Data))
		}
		return nil, err
	}
	return x.in, nil
}

// run moves the frames in three rounds, since a receiver must know a message's
// length: the headers, the descriptions, and the data.
func (x *transfer) run(ctx context.Context) (err error) {
	if x.stream != nil {
		if err := x.stream.Sync(ctx); err != nil {
			return err
		}
	}
	blame := func(i int, err error) error {
		return fmt.Errorf("rank %d: from rank %d: %w", x.comm.Rank(), x.from[i], err)
	}
	next := make([]device.Buffer, len(x.from))
	for i := range next {
		next[i] = onHeap(device.Byte, headerBytes)
	}
	if err := x.round(ctx, x.heads, next); err != nil {
		return err
	}

	headers := make([]header, len(x.from))
	for i := range next {
		if headers[i], err = parseHeader(device.Elements[byte](next[i]), x.limits); err != nil {
			return blame(i, err)
		}
		next[i] = onHeap(device.Byte, headers[i].descriptionBytes())
	}
	if err := x.round(ctx, x.descriptions, next); err != nil {
		return err
	}

	for i, h := range headers {
		if x.in[i], err = parseDescription(h, device.Elements[byte](next[i])); err != nil {
			return blame(i, err)
		}
		if x.in[i].Data, err = x.alloc(h.dtype, h.elements()); err != nil {
			return blame(i, err)
		}
		next[i] = x.in[i].Data
	}
	return x.round(ctx, x.data, next)
}

// round sends and receives all at once, so that no order of ranks can deadlock.
// A buffer that the transport cannot reach has a stand-in that it can.
func (x *transfer) round(ctx context.Context, sends, recvs []device.Buffer) (err error) {
	commOnGPU := x.comm.Device().Space() == device.GPU
	var borrowed []device.Buffer
	defer func() {
		for _, b := range borrowed {
			err = errors.Join(err, x.free(b))
		}
	}()
	reachable := func(b device.Buffer) (device.Buffer, error) {
		switch {
		case b.Len() == 0 || (b.Space() == device.GPU) == commOnGPU:
			return b.As(device.Byte), nil
		case !commOnGPU:
			return onHeap(device.Byte, b.Bytes()), nil
		}
		standIn, err := x.dev.Alloc(device.Byte, b.Bytes())
		borrowed = append(borrowed, standIn)
		return standIn, err
	}

	ops := make([]collective.Op, 0, len(sends)+len(recvs))
	for i, b := range sends {
		wire, err := reachable(b)
		if err == nil {
			err = x.move(ctx, wire, b)
		}
		if err != nil {
			return err
		}
		ops = append(ops, collective.Send(wire, x.to[i]))
	}
	for i, b := range recvs {
		wire, err := reachable(b)
		if err != nil {
			return err
		}
		ops = append(ops, collective.Recv(wire, x.from[i]))
	}
	if err := x.comm.Do(ctx, ops...); err != nil {
		return err
	}
	for i, b := range recvs {
		if err := x.move(ctx, b, ops[len(sends)+i].Dst); err != nil {
			return err
		}
	}
	return nil
}

// move copies between a buffer and its stand-in, if it has one.
func (c *Codec) move(ctx context.Context, dst, src device.Buffer) error {
	switch {
	case dst.Space() == src.Space():
		return nil
	case dst.Space() == device.GPU:
		rest := device.Elements[byte](src)
		return c.fill(ctx, dst, func(b []byte) error {
			rest = rest[copy(b, rest):]
			return nil
		})
	default:
		rest := device.Elements[byte](dst)
		return c.drain(ctx, src, func(b []byte) error {
			rest = rest[copy(rest, b):]
			return nil
		})
	}
}
