package kerneltest

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"slices"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// optimCase is some steps of one Update. The reference starts each step from what
// the back end left of the last, so its tolerances need not grow.
type optimCase struct {
	name      string
	rule      kernels.Rule
	policy    kernels.Policy
	groups    []kernels.Group
	tensors   []optimTensor
	steps     int
	lossScale float32
	bare      bool                                   // no SumSquares, SharedNorms or Ratios
	poison    map[int]float32                        // by step: the value of one gradient
	regroup   func(step int, groups []kernels.Group) // edits the groups before a step
}

type optimTensor struct {
	optimTypes
	len, group                int
	adapt, shared, misaligned bool
	zeroWeight, zeroGrad      bool
}

// optimViews is where a case's buffers lie.
type optimViews struct {
	segments                                 []optimSegment
	groups, state, sumSquares, norms, ratios optimView
}

type optimSegment struct{ grad, weight, master, m, v optimView }

// updated returns the buffer that the rule works on.
func (s optimSegment) updated() optimView {
	if s.master.len > 0 {
		return s.master
	}
	return s.weight
}

// lay allocates a case's buffers, and leaves their first values in the mirror.
func (c *optimCase) lay(t *testing.T, dev device.Device) (*optimMemory, optimViews, kernels.UpdateSpec) {
	mem := &optimMemory{dev: dev}
	spec := kernels.UpdateSpec{Rule: c.rule, Policy: c.policy, Segments: make([]kernels.Segment, len(c.tensors))}
	views := optimViews{segments: make([]optimSegment, len(c.tensors))}
	slots := 1 // slot 0 is for a tensor of which this rank has no part
	for i, x := range c.tensors {
		reserve := func(present bool, t device.DType, skew int) optimView {
			if !present {
				return optimView{}
			}
			if !x.misaligned {
				skew = 0
			}
			return mem.reserve(t, x.len, skew%4)
		}
		views.segments[i] = optimSegment{
			grad:   reserve(true, x.grad, i+1),
			weight: reserve(true, x.weight, i/2),
			master: reserve(x.master, device.Float32, i/3),
			m:      reserve(c.rule != kernels.SGD || c.groups[x.group].Momentum != 0, device.Float32, i),
			v:      reserve(c.rule != kernels.SGD, device.Float32, i/5),
		}
		spec.Segments[i] = kernels.Segment{Group: x.group, Adapt: x.adapt}
		if x.shared && x.adapt && c.rule == kernels.LAMB && !c.bare {
			spec.Segments[i].Shared, spec.Segments[i].Slot = true, slots
			slots++
		}
	}
	state := []kernels.State{{LossScale: max(c.lossScale, 1)}}
	views.groups = mem.reserve(device.Byte, kernels.Raw(c.groups).Len(), 0)
	views.state = mem.reserve(device.Byte, kernels.Raw(state).Len(), 0)
	if !c.bare {
		views.sumSquares = mem.reserve(device.Float64, 1, 0)
		views.ratios = mem.reserve(device.Float32, len(c.tensors), 0)
	}
	if slots > 1 {
		views.norms = mem.reserve(device.Float64, 2*slots, 1)
	}
	mem.allocate(t)

	copy(optimStructs[kernels.Group](views.groups, mem.mirror), c.groups)
	copy(optimStructs[kernels.State](views.state, mem.mirror), state)
	spec.Groups, spec.State = mem.buffer(views.groups), mem.buffer(views.state)
	spec.SumSquares, spec.SharedNorms, spec.Ratios = mem.buffer(views.sumSquares), mem.buffer(views.norms), mem.buffer(views.ratios)
	noise := optimNoise{state: 1}
	for i, v := range views.segments {
		s := &spec.Segments[i]
		s.Grad, s.Weight, s.Master, s.M, s.V = mem.buffer(v.grad), mem.buffer(v.weight), mem.buffer(v.master), mem.buffer(v.m), mem.buffer(v.v)
		size := float32(1+i%5) / 2
		if c.tensors[i].zeroWeight {
			size = 0
		}
		noise.fill(mem.host(v.updated()), size)
		clear(device.Elements[byte](mem.host(v.m)))
		clear(device.Elements[byte](mem.host(v.v)))
	}
	return mem, views, spec
}

// run takes the steps, checking each if asked, and returns a checksum of all memory.
func (c *optimCase) run(t *testing.T, dev device.Device, set kernels.Optimizer, check bool) uint32 {
	mem, views, spec := c.lay(t, dev)
	defer mem.free(t)
	update, err := set.NewUpdate(spec)
	if err != nil {
		t.Fatal(err)
	}
	defer update.Close()
	var grads []device.Buffer
	for _, s := range spec.Segments {
		grads = append(grads, s.Grad)
	}
	norm, err := set.NewNorm(grads)
	if err != nil {
		t.Fatal(err)
	}
	defer norm.Close()

	noise := optimNoise{state: 2}
	for step := range c.steps {
		c.prepare(mem, views, step, &noise)
		mem.upload(t)
		if !c.bare {
			norm.SumSquares(spec.SumSquares)
		}
		update.Apply()
		own := make([]float64, views.norms.len)
		if len(own) > 0 {
			optimCopy(t, dev, device.Of(own), spec.SharedNorms)
			total := slices.Clone(own)
			for i := range total {
				total[i] += optimOthersNorm(i)
			}
			optimCopy(t, dev, spec.SharedNorms, device.Of(total))
			update.Finish()
		}
		after := mem.download(t)
		if !check {
			mem.mirror = after
			continue
		}
		written, err := c.check(spec, views, mem.mirror, after, own)
		if err != nil {
			t.Fatalf("step %d: %v", step+1, err)
		}
		mem.adopt(t, after, written)
	}
	return crc32.ChecksumIEEE(mem.mirror)
}

// optimOthersNorm stands for the other ranks' part of element i of the shared norms.
func optimOthersNorm(i int) float64 { return float64(1 + i%5) }

// prepare writes a step's gradients and groups into the mirror.
func (c *optimCase) prepare(mem *optimMemory, views optimViews, step int, noise *optimNoise) {
	lossScale := optimStructs[kernels.State](views.state, mem.mirror)[0].LossScale
	for i, v := range views.segments {
		size := lossScale * float32(1+i%3)
		if c.tensors[i].zeroGrad {
			size = 0
		}
		noise.fill(mem.host(v.grad), size)
	}
	if value, ok := c.poison[step]; ok {
		i := 5 * step
		for views.segments[i].grad.len == 0 {
			i++
		}
		grad := mem.host(views.segments[i].grad)
		device.Encode(grad.Slice(grad.Len()-1, grad.Len()), []float32{value})
	}
	if c.regroup != nil {
		c.regroup(step, optimStructs[kernels.Group](views.groups, mem.mirror))
	}
}

// check compares a step with the reference, and returns what it was free to change.
func (c *optimCase) check(spec kernels.UpdateSpec, views optimViews, before, after []byte, ownNorms []float64) ([]optimView, error) {
	var sumSquares float64
	var values optimValues
	if !c.bare {
		want := 0.0
		for _, v := range views.segments {
			values.g = v.grad.floats(values.g, before)
			want += optimSumSquares(values.g)
		}
		sumSquares = device.Elements[float64](views.sumSquares.in(device.Of(after)))[0]
		if err := optimCheckSum(sumSquares, want); err != nil {
			return nil, err
		}
	}
	want, got := optimStructs[kernels.State](views.state, before)[0], optimStructs[kernels.State](views.state, after)[0]
	scale := optimBegin(&want, c.policy, sumSquares)
	exact := got
	exact.GradNorm, exact.Rate = 0, want.Rate
	wantNorm := want.GradNorm
	want.GradNorm = 0
	if exact != want || !optimNear(got.Rate, want.Rate, 1e-12) || optimCheckSum(got.GradNorm, wantNorm) != nil {
		return nil, fmt.Errorf("the state is %+v, want %+v with a norm of %v", got, want, wantNorm)
	}
	written := []optimView{views.state, views.sumSquares, views.norms}
	if want.Skipped == 1 {
		return written, nil
	}
	if len(ownNorms) > 0 && (ownNorms[0] != 0 || ownNorms[1] != 0) {
		return nil, fmt.Errorf("the norms of a tensor with no segment are %v, want 0", ownNorms[:2])
	}

	groups, ratios := optimStructs[kernels.Group](views.groups, before), views.ratios.floats(nil, after)
	for i, v := range views.segments {
		s := spec.Segments[i]
		rule := optimRuleAt(c.rule, groups[s.Group], want, scale)
		values.load(v, before)
		ratio, err := values.ratio(&rule, s, ownNorms)
		if err == nil && !c.bare && !optimNear(ratios[i], ratio, (optimSumTolerance+values.ratioSlack)*ratio) {
			err = fmt.Errorf("the trust ratio is %v, want %v", ratios[i], ratio)
		}
		if err == nil {
			err = values.compare(&rule, ratio, v, after)
		}
		if err != nil {
			x := c.tensors[i]
			return nil, fmt.Errorf("segment %d (%d elements, %v, group %d, adapt %v, shared %v, misaligned %v): %w",
				i, x.len, x.optimTypes, x.group, s.Adapt, s.Shared, x.misaligned, err)
		}
		written = append(written, v.weight, v.master, v.m, v.v)
	}
	return append(written, views.ratios), nil
}

func optimSumSquares(values []float32) float64 {
	sum := 0.0
	for _, x := range values {
		sum += float64(x) * float64(x)
	}
	return sum
}

// optimCheckSum takes any non-finite sum for any other.
func optimCheckSum(got, want float64) error {
	finite := func(x float64) bool { return !math.IsNaN(x) && !math.IsInf(x, 0) }
	if finite(got) != finite(want) || (finite(want) && !optimNear(got, want, optimSumTolerance*want)) {
		return fmt.Errorf("the sum of squares is %v, want %v", got, want)
	}
	return nil
}

// optimValues is a segment before a step, and room to decode it after.
type optimValues struct {
	g, w, m, v, gotW, gotM, gotV []float32
	// ratioSlack is the relative error that rounding u may leave in the trust
	// ratio. It matters only in a tiny tensor whose u nearly cancels.
	ratioSlack float64
}

func (x *optimValues) load(s optimSegment, memory []byte) {
	x.g, x.w = s.grad.floats(x.g, memory), s.updated().floats(x.w, memory)
	x.m, x.v = s.m.floats(x.m, memory), s.v.floats(x.v, memory)
}

func (x *optimValues) element(rule *optimRule, i int) optimElement {
	var m, v float32
	if len(x.m) > 0 {
		m = x.m[i]
	}
	if len(x.v) > 0 {
		v = x.v[i]
	}
	return rule.element(x.g[i], x.w[i], m, v)
}

// ratio returns a segment's trust ratio, and checks its part of the shared norms.
func (x *optimValues) ratio(rule *optimRule, s kernels.Segment, ownNorms []float64) (float64, error) {
	x.ratioSlack = 0
	if rule.rule != kernels.LAMB || !s.Adapt {
		return 1, nil
	}
	ww, uu, uuError := optimSumSquares(x.w), 0.0, 0.0
	for i := range x.w {
		e := x.element(rule, i)
		uu += e.u * e.u
		uuError += 2 * math.Abs(e.u) * e.uSize * optimElementTolerance
	}
	if s.Shared {
		own := ownNorms[2*s.Slot:]
		if !optimNear(own[0], ww, optimSumTolerance*ww) || !optimNear(own[1], uu, optimSumTolerance*uu+uuError) {
			return 0, fmt.Errorf("its part of the shared norms is %v, want [%v %v]", own[:2], ww, uu)
		}
		ww, uu = ww+optimOthersNorm(2*s.Slot), uu+optimOthersNorm(2*s.Slot+1)
	}
	if uu > 0 {
		x.ratioSlack = uuError / uu / 2
	}
	return optimTrust(ww, uu), nil
}

// compare checks every element of a segment after a step.
func (x *optimValues) compare(rule *optimRule, ratio float64, s optimSegment, after []byte) error {
	x.gotW, x.gotM, x.gotV = s.updated().floats(x.gotW, after), s.m.floats(x.gotM, after), s.v.floats(x.gotV, after)
	for i := range x.w {
		e := x.element(rule, i)
		if len(x.m) > 0 && !optimNear(x.gotM[i], e.m, optimElementTolerance*e.mSize) {
			return fmt.Errorf("m[%d] went from %v to %v, want %v", i, x.m[i], x.gotM[i], e.m)
		}
		if len(x.v) > 0 && !optimNear(x.gotV[i], e.v, optimElementTolerance*e.v) {
			return fmt.Errorf("v[%d] went from %v to %v, want %v", i, x.v[i], x.gotV[i], e.v)
		}
		w, tolerance := rule.move(x.w[i], e, ratio, s.updated().dtype)
		if !optimNear(x.gotW[i], w, tolerance+x.ratioSlack*math.Abs(w-float64(x.w[i]))) {
			return fmt.Errorf("w[%d] went from %v to %v, want %v", i, x.w[i], x.gotW[i], w)
		}
	}
	if s.master.len > 0 {
		rounded := make([]byte, 2*len(x.gotW))
		device.Encode(device.Of(rounded).As(s.weight.dtype), x.gotW)
		if !bytes.Equal(rounded, device.Elements[byte](s.weight.in(device.Of(after)))) {
			return errors.New("the weight is not its master, rounded")
		}
	}
	return nil
}
