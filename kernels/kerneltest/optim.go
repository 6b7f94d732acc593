package kerneltest

import (
	"fmt"
	"math"
	"testing"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/kernels"
)

// Optimizer holds a back end's Norm and Update to a float64 reference. On a GPU
// it adds tensors too large for the chip, and one of more than 2³¹ elements,
// which -short leaves out.
func Optimizer(t *testing.T, dev device.Device, set kernels.Optimizer) {
	t.Run("norm", func(t *testing.T) { optimNorms(t, dev, set) })
	t.Run("bad specs", func(t *testing.T) { optimBadSpecs(t, dev, set) })
	for _, rule := range []kernels.Rule{kernels.LAMB, kernels.AdamW, kernels.SGD} {
		t.Run([]string{"lamb", "adamw", "sgd"}[rule], func(t *testing.T) {
			for _, c := range optimCases(rule, optimLarge(dev)) {
				t.Run(c.name, func(t *testing.T) {
					if c.run(t, dev, set, true) != c.run(t, dev, set, false) {
						t.Error("the same steps gave different bits the second time")
					}
				})
			}
			t.Run("one long tensor", func(t *testing.T) { optimLong(t, dev, set, rule) })
		})
	}
}

func optimLarge(dev device.Device) bool { return dev.Space() == device.GPU && !testing.Short() }

// optimTypes is the types of a segment.
type optimTypes struct {
	grad, weight device.DType
	master       bool
}

func (p optimTypes) String() string {
	if p.master {
		return fmt.Sprintf("%v gradient, %v weight with master", p.grad, p.weight)
	}
	return fmt.Sprintf("%v gradient, %v weight", p.grad, p.weight)
}

var (
	optimFloats = []device.DType{device.Float32, device.BFloat16, device.Float16}
	optimPlain  = optimTypes{device.Float32, device.Float32, false}
	optimMixed  = optimTypes{device.BFloat16, device.BFloat16, true}
)

func optimAllTypes() []optimTypes {
	var all []optimTypes
	for _, grad := range optimFloats {
		for _, weight := range optimFloats {
			all = append(all, optimTypes{grad, weight, false})
			if weight.Half() {
				all = append(all, optimTypes{grad, weight, true})
			}
		}
	}
	return all
}

// optimGroups has each of SGD's options on and off, and differs in every number.
func optimGroups() []kernels.Group {
	return []kernels.Group{
		{LR: 0.1, WeightDecay: 0.1, Beta1: 0.9, Beta2: 0.99, Eps: 1e-6, Momentum: 0.9},
		{LR: 0.05, Beta1: 0.8, Beta2: 0.999, Eps: 1e-8, Momentum: 0.8, Dampening: 0.5},
		{LR: 0.2, WeightDecay: 0.3, Beta1: 0.5, Beta2: 0.9, Eps: 1e-2, Momentum: 0.7, Nesterov: 1},
		{LR: 0.15, WeightDecay: 0.2, Beta1: 0, Beta2: 0, Eps: 1e-3, Momentum: 0.6, Dampening: 0.1, DecayAfterMomentum: 1},
		{LR: 0.07, WeightDecay: 0.4, Beta1: 0.95, Beta2: 0.95, Eps: 1e-6, Momentum: 0.5, Nesterov: 1, DecayAfterMomentum: 1},
		{LR: 0.12, WeightDecay: 0.05, Beta1: 0.7, Beta2: 0.98, Eps: 1e-5, Dampening: 0.5, Nesterov: 1},
	}
}

// optimTensors deals groups, adaptation, sharing and misalignment among tensors of
// the given lengths, with periods that bring about every combination.
func optimTensors(types []optimTypes, groups int, lengths ...int) []optimTensor {
	tensors := make([]optimTensor, len(lengths))
	for i, n := range lengths {
		tensors[i] = optimTensor{
			optimTypes: types[i%len(types)], len: n, group: i % groups,
			adapt: i%7 != 3, shared: i%11%4 == 1, misaligned: i%13%3 == 2,
		}
	}
	return tensors
}

func optimRepeat(count int, lengths ...int) []int {
	all := make([]int, count)
	for i := range all {
		all[i] = lengths[i%len(lengths)]
	}
	return all
}

func optimCases(rule kernels.Rule, large bool) []optimCase {
	groups, all := optimGroups(), optimAllTypes()
	odd := []int{1, 0, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 63, 64, 65, 127, 255, 256, 1021, 1024, 4096, 4099, 8191, 8192, 8193, 20011, 0, 5, 33}
	some := optimTensors(all, len(groups), optimRepeat(60, 1, 70, 0, 1021, 4096, 9, 256)...)
	plain := kernels.Policy{GradScale: 1}
	nan, inf := float32(math.NaN()), float32(math.Inf(1))

	var cases []optimCase
	for _, types := range all {
		cases = append(cases, optimCase{
			name: types.String(), steps: 3, policy: kernels.Policy{GradScale: 0.25, Clip: 1},
			tensors: optimTensors([]optimTypes{types}, len(groups), odd...),
		})
	}
	many := make([]kernels.Group, 1000)
	for i := range many {
		many[i] = groups[i%len(groups)]
		many[i].LR *= 1 + float64(i)/1000
	}
	tiny := 100_000
	if testing.Short() {
		tiny = 5_000
	}
	cases = append(cases,
		optimCase{name: "all types at once", steps: 2, policy: plain, tensors: optimTensors(all, len(groups), append(optimRepeat(105, odd[:22]...), 300_007, 131_072)...)},
		optimCase{name: "no segments", steps: 2, policy: plain},
		optimCase{name: "only empty segments", steps: 2, policy: plain, tensors: optimTensors(all, len(groups), 0, 0, 0)},
		optimCase{name: "nothing optional", steps: 2, policy: kernels.Policy{GradScale: 2}, tensors: some, bare: true},
		optimCase{name: "a clip that is not reached", steps: 2, policy: kernels.Policy{GradScale: 1, Clip: 1e6}, tensors: some},
		optimCase{name: "zero norms", steps: 2, policy: plain, tensors: []optimTensor{
			{optimTypes: optimPlain, len: 300, adapt: true, zeroWeight: true},
			{optimTypes: optimMixed, len: 300, adapt: true, zeroGrad: true, group: 1},
			{optimTypes: optimMixed, len: 300, adapt: true, zeroGrad: true, zeroWeight: true},
		}},
		optimCase{name: "cosine schedule", steps: 7, tensors: some,
			policy: kernels.Policy{GradScale: 1, Warmup: 2, DecayEnd: 6, Decay: kernels.Cosine, Final: 0.1}},
		optimCase{name: "linear schedule", steps: 5, tensors: some,
			policy: kernels.Policy{GradScale: 1, Warmup: 1, DecayEnd: 4, Decay: kernels.Linear, Final: 0.25}},
		optimCase{name: "skips and a dynamic loss scale", steps: 9, tensors: some, lossScale: 1024,
			policy: kernels.Policy{GradScale: 0.5, Clip: 2, Warmup: 4, GrowthInterval: 2},
			poison: map[int]float32{0: inf, 2: nan, 3: -inf, 7: nan}},
		optimCase{name: "skips and a fixed loss scale", steps: 3, tensors: some, lossScale: 8, policy: plain, poison: map[int]float32{1: nan}},
		optimCase{name: "groups that change and sit out", steps: 5, policy: plain, tensors: some,
			regroup: func(step int, groups []kernels.Group) {
				for i := range groups {
					g := &groups[i]
					g.LR *= 0.9
					g.Missed += g.Idle
					g.Idle = int64((step + i) % 3 / 2)
				}
			}},
		optimCase{name: "a group for each tensor", steps: 2, policy: plain, groups: many,
			tensors: optimTensors(all, len(many), optimRepeat(len(many), 40, 3, 129)...)},
		optimCase{name: "many tiny tensors", steps: 2, policy: kernels.Policy{GradScale: 1, Clip: 1},
			tensors: optimTensors([]optimTypes{optimMixed, optimPlain}, len(groups), optimRepeat(tiny, 1, 4, 3, 0, 8, 2, 5)...)},
	)
	if large {
		cases = append(cases, optimCase{name: "large tensors", steps: 2, policy: kernels.Policy{GradScale: 1, Clip: 1}, tensors: []optimTensor{
			{optimTypes: optimMixed, len: 20_000_003, adapt: true},
			{optimTypes: optimMixed, len: 1024, group: 1},
			{optimTypes: optimMixed, len: 4 << 20, adapt: true},
			{optimTypes: optimMixed, len: 3 << 20, adapt: true, shared: true, group: 2},
			{optimTypes: optimMixed, len: 3072, adapt: true, group: 1},
			{optimTypes: optimMixed, len: 1 << 20, adapt: true},
			{optimTypes: optimPlain, len: 7_500_001, adapt: true, group: 4},
			{optimTypes: optimMixed, len: 2_000_003, adapt: true, misaligned: true},
			{optimTypes: optimMixed, len: 1_000_001, adapt: true, shared: true, misaligned: true},
			{optimTypes: optimTypes{device.Float32, device.Float16, true}, len: 2_359_296, group: 5},
			{optimTypes: optimTypes{device.Float16, device.Float16, false}, len: 1_769_472, adapt: true, group: 3},
		}})
	}
	for i := range cases {
		cases[i].rule = rule
		if cases[i].groups == nil {
			cases[i].groups = groups
		}
	}
	return cases
}

func optimBadSpecs(t *testing.T, dev device.Device, set kernels.Optimizer) {
	c := optimCase{rule: kernels.LAMB, policy: kernels.Policy{GradScale: 1}, groups: optimGroups(), tensors: []optimTensor{
		{optimTypes: optimMixed, len: 8, adapt: true, shared: true},
		{optimTypes: optimPlain, len: 8, adapt: true, shared: true},
	}}
	mem, _, spec := c.lay(t, dev)
	for name, spoil := range map[string]func(s *kernels.UpdateSpec){
		"an unknown rule":          func(s *kernels.UpdateSpec) { s.Rule = 9 },
		"a negative clip":          func(s *kernels.UpdateSpec) { s.Policy.Clip = -1 },
		"no state":                 func(s *kernels.UpdateSpec) { s.State = device.Buffer{} },
		"part of a group":          func(s *kernels.UpdateSpec) { s.Groups = s.Groups.Slice(0, 9) },
		"too few ratios":           func(s *kernels.UpdateSpec) { s.Ratios = s.Ratios.Slice(0, 1) },
		"a group that is missing":  func(s *kernels.UpdateSpec) { s.Segments[1].Group = 6 },
		"a short gradient":         func(s *kernels.UpdateSpec) { s.Segments[1].Grad = s.Segments[1].Grad.Slice(0, 7) },
		"an integer gradient":      func(s *kernels.UpdateSpec) { s.Segments[1].Grad = s.Segments[1].Grad.As(device.Int32) },
		"no second moment":         func(s *kernels.UpdateSpec) { s.Segments[0].V = device.Buffer{} },
		"a master of an fp32":      func(s *kernels.UpdateSpec) { s.Segments[1].Master = s.Segments[0].Master },
		"a slot beyond the norms":  func(s *kernels.UpdateSpec) { s.Segments[0].Slot = 99 },
		"two segments in one slot": func(s *kernels.UpdateSpec) { s.Segments[0].Slot = s.Segments[1].Slot },
	} {
		bad := spec
		bad.Segments = append([]kernels.Segment(nil), spec.Segments...)
		spoil(&bad)
		if _, err := set.NewUpdate(bad); err == nil {
			t.Errorf("a spec with %s was accepted", name)
		}
	}
	if _, err := set.NewNorm([]device.Buffer{spec.SharedNorms}); err == nil {
		t.Error("a norm of fp64 was accepted")
	}
	mem.free(t)
}
