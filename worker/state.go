package worker

import (
	"encoding"
	"fmt"
	"maps"
	"slices"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/store/checkpoint"
	"github.com/drover-ml/drover/internal/units"
	"github.com/drover-ml/drover/optim"
)

// State names all that a job needs to carry on. A checkpoint holds the whole of
// it, from one step, or does not exist. Every rank gives the same names.
type State struct {
	// Optimizers are saved with their weights. That of [Optimizer.Checkpoints] is named "".
	Optimizers map[string]*Optimizer
	// Tensors are arrays of any size that no optimizer trains, such as an average of the weights.
	Tensors map[string]*Tensor
	// Shared blobs are saved from rank 0, and loaded on every rank.
	Shared map[string]Blob
	// PerRank blobs are each rank's own, such as its random generator. On another
	// number of ranks, each is given what the rank of its number saved. A new rank's
	// stay as they are, those of ranks that are gone are left out, and the job warns.
	PerRank map[string]Blob
}

// Tensor is an array in a State. Like a weight it must be the same on every rank,
// since each saves only a part. It is loaded in place.
type Tensor struct {
	Shape []int
	Type  device.DType
	// Data is in the device's memory or the host's, and stays until the Checkpoints are closed.
	Data device.Buffer
	// Shard, if set, says that the tensor is divided among the ranks, and that Data is only this run of it.
	Shard *optim.Range
}

// Blob is state of up to 1 GiB that turns itself into bytes and back, as a
// math/rand/v2 generator does. If a checkpoint lacks it, it stays as it is, and the job warns.
type Blob interface {
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

func (s State) clone() State {
	return State{maps.Clone(s.Optimizers), maps.Clone(s.Tensors), maps.Clone(s.Shared), maps.Clone(s.PerRank)}
}

func sortedNames[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

// checkNames checks what can be known before the tensors have memory.
func (s State) checkNames() error {
	for _, blobs := range []map[string]Blob{s.Shared, s.PerRank} {
		for name, blob := range blobs {
			if name == "" || blob == nil {
				return fmt.Errorf("the state's blob %q has no name, or is nil", name)
			}
		}
	}
	for name, t := range s.Tensors {
		if t == nil {
			return fmt.Errorf("the state's tensor %q is nil", name)
		}
	}
	return checkpoint.Identity{Tensors: s.describeTensors()}.Check()
}

func (s State) check(g *Group) error {
	if err := s.checkNames(); err != nil {
		return err
	}
	for name, o := range s.Optimizers {
		if !slices.Contains(g.optimizers, o) {
			return fmt.Errorf("the state's optimizer %q is nil, closed, or of another group", name)
		}
	}
	for _, want := range s.describeTensors() {
		data, elements := s.Tensors[want.Name].Data, want.Len()
		if shard := s.Tensors[want.Name].Shard; shard != nil {
			if err := shard.Check(elements); err != nil {
				return fmt.Errorf("the state's tensor %q: %w", want.Name, err)
			}
			elements = shard.Len
		}
		if data.Len() != elements || data.Len() > 0 && data.Type() != want.Type {
			return fmt.Errorf("the state's tensor %q is %v %v, and its data is %v", want.Name, want.Type, want.Shape, data)
		}
		if data.Space() == device.GPU && g.Device().Space() != device.GPU {
			return fmt.Errorf("the state's tensor %q is on a GPU, and the job is on CPUs", want.Name)
		}
	}
	return nil
}

// describe lists every tensor, in the order that pieces counts them.
func (s State) describe() (all []checkpoint.Tensor) {
	for _, name := range sortedNames(s.Optimizers) {
		o := s.Optimizers[name]
		all = append(all, describeTrained(name, o.tensors, &o.config)...)
	}
	return append(all, s.describeTensors()...)
}

func describeTrained(optimizer string, tensors []optim.Tensor, config *optim.Config) []checkpoint.Tensor {
	described := make([]checkpoint.Tensor, len(tensors))
	for i, t := range tensors {
		described[i] = checkpoint.Tensor{Name: t.Name, Shape: append([]int{}, t.Shape...), Optimizer: optimizer, Rule: config.RuleOf(t.Group).String()}
	}
	return described
}

func (s State) describeTensors() (described []checkpoint.Tensor) {
	for _, name := range sortedNames(s.Tensors) {
		t := s.Tensors[name]
		described = append(described, checkpoint.Tensor{Name: name, Shape: append([]int{}, t.Shape...), Type: t.Type})
	}
	return described
}

// held returns all that this rank holds, to load into.
func (s State) held() []checkpoint.Piece { return s.pieces((*Optimizer).Pieces, 1, 0) }

// share returns what this rank is to save.
func (s State) share(g *Group) []checkpoint.Piece {
	return s.pieces((*Optimizer).Share, g.World(), g.Rank())
}

// pieces returns some of each optimizer's state, and the i-th of n parts of each tensor.
func (s State) pieces(some func(*Optimizer) []optim.Piece, n, i int) (pieces []checkpoint.Piece) {
	tensors := 0
	for _, name := range sortedNames(s.Optimizers) {
		o := s.Optimizers[name]
		for _, p := range some(o) {
			slot := p.Slot.String()
			if p.Slot == optim.Master {
				slot = checkpoint.Weight
			}
			pieces = append(pieces, checkpoint.Piece{
				Tensor: tensors + p.Tensor, Slot: slot, First: p.First, Data: p.Data,
				Narrow: p.Data.Type() == device.BFloat16, Offloaded: p.Offloaded,
			})
		}
		tensors += len(o.tensors)
	}
	for at, name := range sortedNames(s.Tensors) {
		if first, data := s.Tensors[name].run(n, i); data.Len() > 0 {
			pieces = append(pieces, checkpoint.Piece{Tensor: tensors + at, Slot: checkpoint.Weight, First: first, Data: data})
		}
	}
	return pieces
}

// marshal returns copies of this rank's blobs. own is the shared one with no name.
func (s State) marshal(rank int, own []byte) (blobs checkpoint.Blobs, err error) {
	if blobs.PerRank, err = marshalAll(s.PerRank); err != nil || rank != 0 {
		return blobs, err
	}
	if blobs.Shared, err = marshalAll(s.Shared); err == nil && len(own) > 0 {
		blobs.Shared[""] = slices.Clone(own)
	}
	return blobs, err
}

func marshalAll(blobs map[string]Blob) (map[string][]byte, error) {
	all := map[string][]byte{}
	for _, name := range sortedNames(blobs) {
		data, err := blobs[name].MarshalBinary()
		if err != nil {
			return nil, fmt.Errorf("save the blob %q: %w", name, err)
		}
		all[name] = slices.Clone(data) // its owner may reuse the buffer while this is written
	}
	return all, nil
}

// unmarshal gives the blobs what a checkpoint has for this rank.
func (s State) unmarshal(g *Group, from *checkpoint.Loaded) error {
	if len(s.PerRank) > 0 && from.World != g.World() {
		g.warn(fmt.Sprintf("step %d was saved by %s and there are now %d: each rank's own state is loaded by its number, so that of %s is new or left out",
			from.Step, units.Plural(from.World, "rank"), g.World(), units.Plural(max(from.World-g.World(), g.World()-from.World), "rank")))
	}
	if err := unmarshalAll(g, from.Step, s.Shared, from.Blobs.Shared); err != nil {
		return err
	}
	return unmarshalAll(g, from.Step, s.PerRank, from.Blobs.PerRank)
}

func unmarshalAll(g *Group, step int, blobs map[string]Blob, saved map[string][]byte) error {
	for _, name := range sortedNames(blobs) {
		if data, ok := saved[name]; !ok {
			g.warn(fmt.Sprintf("the checkpoint of step %d has no state named %q, so that starts afresh", step, name))
		} else if err := blobs[name].UnmarshalBinary(data); err != nil {
			return exit.Usagef("the state named %q in the checkpoint of step %d: %w", name, step, err)
		}
	}
	for _, name := range sortedNames(saved) {
		if name != "" && blobs[name] == nil {
			g.warn(fmt.Sprintf("the checkpoint of step %d has state named %q, which the program no longer keeps", step, name))
		}
	}
	return nil
}
