package host

import (
	"encoding/binary"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
)

// header is a Call on the wire: kind, type, reduction, a zero, then the peer and
// the length in 32 and 64 bits, little-endian. It is only ever compared with the
// receiver's own call and shown in errors, so nothing is sized by it.
type header [16]byte

func encodeHeader(c collective.Call) header {
	h := header{byte(c.Kind), byte(c.Type), byte(c.Reduction)}
	binary.LittleEndian.PutUint32(h[4:], uint32(c.Peer))
	binary.LittleEndian.PutUint64(h[8:], uint64(c.Len))
	return h
}

func (h *header) call() collective.Call {
	return collective.Call{
		Kind: collective.Kind(h[0]), Type: device.DType(h[1]), Reduction: collective.Reduction(h[2]),
		Peer: int(binary.LittleEndian.Uint32(h[4:])), Len: int(binary.LittleEndian.Uint64(h[8:])),
	}
}
