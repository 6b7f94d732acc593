package cuda

// #include "args.h"
import "C"

import (
	"errors"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/internal/check"
)

var (
	updateUnit = unit{file: "update.cu"}
	lambUnit   = unit{file: "lamb.cu"}
)

// update takes at most five launches, whatever the number of tensors. Those that
// LAMB adapts and this rank owns whole go to lamb.cu, and all others to update.cu.
type update struct {
	tables
	begin, lamb, sweep, sharedNorms, finish kernel
	lambBlocks, chunks, slots               int
	args                                    C.update_args
}

// NewUpdate implements kernels.Optimizer.
func (s *Set) NewUpdate(spec kernels.UpdateSpec) (kernels.Update, error) {
	if err := errors.Join(check.Update(spec), check.OptimizerSpace(device.GPU, spec)); err != nil {
		return nil, err
	}
	segments := make([]C.update_segment, len(spec.Segments))
	slots := make([]C.update_slot, spec.SharedNorms.Len()/2)
	var plain, shared []C.update_chunk
	var whole []tensor
	for i, seg := range spec.Segments {
		segments[i] = describe(seg)
		n := seg.Weight.Len()
		switch {
		case seg.Shared:
			first := len(shared)
			shared = appendChunks(shared, i, n, seg.Slot)
			slots[seg.Slot] = C.update_slot{first: C.int(first), count: C.int(len(shared) - first)}
		case spec.Rule == kernels.LAMB && seg.Adapt && n > 0:
			whole = append(whole, tensor{segment: i, n: n})
		default:
			plain = appendChunks(plain, i, n, -1)
		}
	}

	u := &update{tables: tables{set: s}, chunks: len(plain) + len(shared), slots: len(slots)}
	t, p, groups := &u.tables, spec.Policy, check.Groups(spec)
	u.args = C.update_args{
		policy: C.drover_policy{
			grad_scale: C.double(p.GradScale), clip: C.double(p.Clip), warmup: C.longlong(p.Warmup), decay_end: C.longlong(p.DecayEnd),
			decay: C.longlong(p.Decay), final: C.double(p.Final), growth_interval: C.longlong(p.GrowthInterval),
		},
		rule: C.int(spec.Rule), groups: spec.Groups.Ptr(), group_count: C.int(groups), coefs: reserve[C.drover_coef](t, groups),
		state: spec.State.Ptr(), sum_squares: optional(spec.SumSquares), shared_norms: optional(spec.SharedNorms), ratios: optional(spec.Ratios),
		segments: upload(t, segments), chunks: upload(t, append(plain, shared...)), slots: upload(t, slots),
		shared_first: C.int(len(plain)), shared_count: C.int(len(shared)), partials: reserve[[2]float32](t, len(shared)),
	}
	sweep := "adam"
	if spec.Rule == kernels.SGD {
		sweep = "sgd"
	}
	u.begin, u.sweep = u.kernel(updateUnit, "begin", 256, 0), u.kernel(updateUnit, sweep, C.CHUNK_THREADS, 0)
	u.sharedNorms, u.finish = u.kernel(updateUnit, "shared_norms", 256, 0), u.kernel(updateUnit, "finish", C.CHUNK_THREADS, 0)
	if len(whole) > 0 {
		u.prepareLAMB(whole)
	}
	if err := u.ready(); err != nil {
		return nil, err
	}
	return u, nil
}

// registerPlaces is how many chunks fit beside a thread's working registers; one more spills.
const registerPlaces = 6

const placeBytes = 4 * C.CHUNK

// sharedPlaces returns how many chunks fit in a block's shared memory, beside its Norms.
func sharedPlaces(limits cuda.Limits) int { return (limits.SharedBytes - 2048) / placeBytes }

func (u *update) prepareLAMB(whole []tensor) {
	shared := sharedPlaces(u.set.limits)
	u.lamb = u.kernel(lambUnit, "lamb", C.CHUNK_THREADS, shared*placeBytes)
	plan := schedule(whole, u.set.limits.Multiprocessors, registerPlaces+shared)
	u.lambBlocks = len(plan.starts)
	u.args.ops, u.args.starts = upload(&u.tables, plan.ops), upload(&u.tables, plan.starts)
	u.args.published = reserve[[2]uint64](&u.tables, plan.parts)
}

func describe(seg kernels.Segment) C.update_segment {
	w, rounded := seg.Weight, device.Buffer{}
	if seg.Master.Len() > 0 {
		w, rounded = seg.Master, seg.Weight
	}
	d := C.update_segment{
		g: seg.Grad.Ptr(), w: w.Ptr(), m: optional(seg.M), v: optional(seg.V), copy: optional(rounded), n: C.i64(w.Len()), group: C.int(seg.Group),
		g_type: C.uchar(seg.Grad.Type()), w_type: C.uchar(w.Type()), copy_type: C.uchar(rounded.Type()), aligned: 1,
	}
	for _, b := range [...]device.Buffer{seg.Grad, w, seg.M, seg.V, rounded} {
		if b.Len() > 0 && uintptr(b.Ptr())%uintptr(4*b.Type().Size()) != 0 {
			d.aligned = 0
		}
	}
	return d
}

// appendChunks gives even an empty segment a chunk, which writes its ratio.
func appendChunks(chunks []C.update_chunk, segment, n, slot int) []C.update_chunk {
	for index := range max(1, ceilDiv(n, C.CHUNK)) {
		chunks = append(chunks, C.update_chunk{segment: C.int(segment), index: C.int(index), slot: C.int(slot)})
	}
	return chunks
}

func (u *update) Apply() {
	u.args.epoch++
	u.launch(u.begin, cuda.Grid{X: 1, Threads: 256})
	u.launch(u.lamb, cuda.Grid{X: u.lambBlocks, Threads: C.CHUNK_THREADS, Cooperative: true})
	u.launch(u.sweep, cuda.Grid{X: u.chunks, Threads: C.CHUNK_THREADS})
	u.launch(u.sharedNorms, cuda.Grid{X: u.slots, Threads: 256})
}

func (u *update) Finish() {
	u.launch(u.finish, cuda.Grid{X: int(u.args.shared_count), Threads: C.CHUNK_THREADS})
}

func (u *update) launch(k kernel, grid cuda.Grid) { cuda.Launch(u.set.stream, k.Kernel, grid, &u.args) }
