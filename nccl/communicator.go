package nccl

// #include "library.h"
import "C"

import (
	"unsafe"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
)

// uniqueID names a group that is about to form. It holds the address of a socket
// in the process that made it.
type uniqueID [C.sizeof_drover_nccl_id]byte

var functions = [...]C.int{
	collective.KindAllReduce: C.DROVER_ALL_REDUCE, collective.KindReduce: C.DROVER_REDUCE,
	collective.KindReduceScatter: C.DROVER_REDUCE_SCATTER, collective.KindAllGather: C.DROVER_ALL_GATHER,
	collective.KindBroadcast: C.DROVER_BROADCAST, collective.KindSend: C.DROVER_SEND, collective.KindRecv: C.DROVER_RECV,
}

var dtypes = [...]C.int{
	device.Float32: C.ncclFloat32, device.BFloat16: C.ncclBfloat16, device.Float16: C.ncclFloat16, device.Float64: C.ncclFloat64,
	device.Int32: C.ncclInt32, device.Int64: C.ncclInt64, device.Byte: C.ncclUint8,
}

var reductions = [...]C.int{
	collective.Sum: C.ncclSum, collective.Product: C.ncclProd, collective.Max: C.ncclMax, collective.Min: C.ncclMin,
	collective.Average: C.ncclAvg,
}

// communicator is an ncclComm_t, in NCCL's blocking mode. The other mode starts
// a thread for every group of calls, and still has to be waited for.
type communicator struct {
	dev         *cuda.Device
	handle      unsafe.Pointer
	rank, world int
	calls       []C.drover_nccl_call
}

func newID(dev *cuda.Device) (*uniqueID, error) {
	id := new(uniqueID)
	return id, dev.Do(func() error {
		return check("make the group's ID", C.drover_nccl_new_id((*C.drover_nccl_id)(unsafe.Pointer(id))))
	})
}

// join blocks until every rank has joined.
func join(dev *cuda.Device, id *uniqueID, rank, world int) (*communicator, error) {
	return form(dev, "join the group", func() C.drover_nccl_member {
		return C.drover_nccl_join(*(*C.drover_nccl_id)(unsafe.Pointer(id)), C.int(rank), C.int(world))
	})
}

// split blocks until every rank has called it. It returns nil for a negative color.
func (c *communicator) split(color, key int) (*communicator, error) {
	return form(c.dev, "split the group", func() C.drover_nccl_member {
		return C.drover_nccl_split(c.handle, C.int(color), C.int(key))
	})
}

func form(dev *cuda.Device, what string, call func() C.drover_nccl_member) (c *communicator, err error) {
	err = dev.Do(func() error {
		m := call()
		if m.status == C.ncclSuccess && m.comm != nil {
			c = &communicator{dev: dev, handle: m.comm, rank: int(m.rank), world: int(m.world)}
		}
		return check(what, m.status)
	})
	return c, err
}

// launch puts operations that lower has returned on a stream, as one group. The
// first use of a route blocks until the ranks along it have connected.
func (c *communicator) launch(ops []collective.Op, s *cuda.Stream) error {
	if len(ops) == 0 {
		return nil
	}
	c.calls = c.calls[:0]
	for i := range ops {
		op := &ops[i]
		counted := op.Src
		if op.Kind == collective.KindReduceScatter || op.Kind == collective.KindRecv {
			counted = op.Dst
		}
		c.calls = append(c.calls, C.drover_nccl_call{
			src: C.uintptr_t(uintptr(op.Src.Ptr())), dst: C.uintptr_t(uintptr(op.Dst.Ptr())), n: C.size_t(counted.Len()),
			function: functions[op.Kind], dtype: dtypes[counted.Type()], op: reductions[op.Call().Reduction], peer: C.int(op.Peer),
		})
	}
	return c.dev.Do(func() error {
		return check("launch a collective", C.drover_nccl_group(&c.calls[0], C.size_t(len(c.calls)), c.handle, s.Handle()))
	})
}

// failure returns what NCCL's own threads have run into.
func (c *communicator) failure() error {
	return check("a collective failed", C.drover_nccl_async_error(c.handle))
}

// abort ends the kernels in flight as if they had succeeded, and frees the communicator.
func (c *communicator) abort() error {
	return c.dev.Do(func() error { return check("abort the group", C.drover_nccl_abort(c.handle)) })
}

// destroy lets what has been sent drain, and frees the communicator.
func (c *communicator) destroy() error {
	return c.dev.Do(func() error { return check("leave the group", C.drover_nccl_destroy(c.handle)) })
}
