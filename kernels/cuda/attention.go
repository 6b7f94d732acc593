package cuda

// #include "args.h"
import "C"

import (
	"fmt"
	"log/slog"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/device/cuda"
	"github.com/drover-ml/drover/kernels"
	"github.com/drover-ml/drover/kernels/internal/check"
)

const (
	tileTokens = 64  // and the width of a panel
	widestHead = 128 // that attention.cu takes
	stages     = 2   // of tiles in shared memory; a third costs a block on each multiprocessor
)

// pass is a kernel that both attention files have.
type pass struct {
	name, macro string
	owned       int // matrices of which a block keeps its own tiles
	// groups of four warps share a block's tiles, and blocks should fit on a
	// multiprocessor together, which limits the registers of a thread.
	groups, blocks int
}

var (
	forward         = pass{"forward", "FORWARD", 1, 1, 5}
	backwardQueries = pass{"backward_queries", "QUERY", 2, 1, 4}
	backwardKeys    = pass{"backward_keys", "KEY", 2, 1, 3}
)

// sharedBytes returns the size of Place in attention.cu, with room to align it.
func (p pass) sharedBytes(headWidth int) int {
	tileBytes := ceilDiv(headWidth, tileTokens) * tileTokens * tileTokens * 2
	return p.owned*p.groups*tileBytes + stages*(2*tileBytes+1024) + 1024
}

func attentionDefines(u unit) string {
	defines := fmt.Sprintf("HEAD=%d STAGES=%d", u.width, stages)
	for _, p := range []pass{forward, backwardQueries, backwardKeys} {
		if u.width > tileTokens {
			p.blocks = 1 // twice the sums need all the registers there are
		}
		defines += fmt.Sprintf(" %s_GROUPS=%d %[1]s_BLOCKS=%[3]d", p.macro, p.groups, p.blocks)
	}
	if u.portable {
		defines += " PORTABLE"
	}
	return defines
}

// Attention implements kernels.Model.
func (s *Set) Attention(a kernels.Attention) {
	if s.admit(check.Attention(a), a.Out) {
		args := attentionArgs(a)
		s.attend(s.attentionUnit(a), forward, &args)
	}
}

// AttentionBackward implements kernels.Model.
func (s *Set) AttentionBackward(a kernels.AttentionBackward) {
	if !s.admit(check.AttentionBackward(a), a.Out) {
		return
	}
	u, args := s.attentionUnit(a.Attention, a.DQKV, a.DOut), attentionArgs(a.Attention)
	args.dqkv, args.dout, args.delta = a.DQKV.Ptr(), a.DOut.Ptr(), s.floats(a.LogSumExp.Len())
	s.attend(u, backwardQueries, &args)
	s.attend(u, backwardKeys, &args)
}

func attentionArgs(a kernels.Attention) C.attention_args {
	return C.attention_args{
		qkv: a.QKV.Ptr(), out: a.Out.Ptr(), lse: a.LogSumExp.Ptr(), batch: C.i64(a.Batch), context: C.int(a.Context), heads: C.int(a.Heads),
	}
}

func (s *Set) attentionUnit(a kernels.Attention, gradients ...device.Buffer) unit {
	aligned := rowsUnit("", a.HeadWidth, a.Out, a.QKV).lanes > 1 && rowsUnit("", a.HeadWidth, a.Out, gradients...).lanes > 1
	if aligned && a.Out.Type().Half() && a.HeadWidth <= widestHead {
		return unit{file: "attention.cu", dtype: a.Out.Type(), width: a.HeadWidth, portable: s.portable}
	}
	if a.Out.Type().Half() && !s.warnedOfPlain {
		s.warnedOfPlain = true
		slog.Warn("attention cannot use the tensor cores, and is many times slower; it needs aligned heads whose width is a multiple of 8, up to 128",
			"head_width", a.HeadWidth)
	}
	return unit{file: "attention_plain.cu", dtype: a.Out.Type(), width: a.HeadWidth}
}

func (s *Set) attend(u unit, p pass, args *C.attention_args) {
	heads, context := int(args.batch)*int(args.heads), int(args.context)
	if u.file == "attention_plain.cu" {
		launch(s, u, p.name, cuda.Grid{X: ceilDiv(heads*context, 4), Threads: 128}, args)
		return
	}
	grid := cuda.Grid{X: heads * ceilDiv(context, p.groups*tileTokens), Threads: 128 * p.groups}
	cuda.Launch(s.stream, s.kernel(u, p.name, grid.Threads, p.sharedBytes(u.width)).Kernel, grid, args)
}
