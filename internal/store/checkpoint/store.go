package checkpoint

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math"
	"slices"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/store/rundir"
)

// Config describes a job's checkpoints to one of its ranks.
type Config struct {
	// Out is the job's folder, as this rank would name it.
	Out      string
	Identity Identity
	// Lease is rank 0's on Out. The Store takes it, unless the caller has.
	Lease *rundir.Lease
	// ReadOnly, on rank 0, says that Out is a running job's. Its checkpoints may be loaded,
	// and it keeps its lease.
	ReadOnly bool
	// Job is that of every Resume.
	Job string
	// Departs, if set, reports whether the job would train otherwise than the one
	// that saved a checkpoint. Going on from there then starts a branch. Without it, each
	// Job starts one when it first saves.
	Departs func(*Manifest) bool
	// LastStep, if set, is where the job ends. It takes its results from a checkpoint on disk.
	LastStep int
	// Device holds the state.
	Device device.Device
	// Threads is how many cores may read and checksum it. 0 is 1.
	Threads int
	// Comm joins the ranks on host memory. It is the Store's alone: checkpoints
	// are written while training goes on. A launcher whose ranks have ended has none,
	// and its Store serves only a Mirror's uploads.
	Comm *collective.Comm
	// Healthy returns the failure, if there is one, of the Comm that trains. An
	// aborted NCCL call leaves its stream with no error and half the data.
	Healthy func() error
	// Warn is for what all ranks have in common, and is called on rank 0. Note is for this rank's own.
	Warn, Note func(string)
	// Progress is called as blocks are read and written, from any goroutine.
	Progress func()
}

// Piece is a range of one slot of one tensor.
type Piece struct {
	Tensor int // an index of Identity.Tensors
	Slot   string
	First  int
	Data   device.Buffer // of the tensor's type, in the device's memory or the host's
	// Narrow says that Data is bf16 instead, though the tensor is fp32.
	Narrow bool
	// Offloaded says that Data is in the host's memory, and is to be saved from there with no copy.
	Offloaded bool
}

// Store is one rank's way to a job's checkpoints. Every rank makes the same
// calls on it, and all get the same verdict.
type Store struct {
	Config
	folder folder
	writer writer
	peers  peers
	// remote lists the ranks that do not see rank 0's folder. Their shards
	// travel to and from rank 0.
	remote []int
	// steward is set on one remote rank for each disk. It speaks for that disk, and keeps
	// its folder to the run's lineage.
	steward bool

	lineage *Lineage // nil until Load, or the first commit
	parent  int      // on rank 0, the step that was last loaded or saved

	// hasParts says that this rank's disk holds some that Load could not use. continuesParts, on
	// rank 0, says that a job which starts afresh would come to their state, and so is their run.
	hasParts, continuesParts bool
}

// NewStore takes the folder over from any earlier group, and finds out which ranks
// share rank 0's disk.
func NewStore(ctx context.Context, cfg Config) (*Store, error) {
	if err := cfg.Identity.Check(); err != nil {
		return nil, Refusal{err}
	}
	s := &Store{Config: cfg, folder: folderOf(cfg.Out), peers: peers{cfg.Comm}}
	s.writer = writer{s.folder, s.Lease, s.Warn, s.Progress}
	if s.Comm == nil {
		return s, s.followFolder()
	}
	var names []byte
	var failure error
	if s.leads() {
		names, failure = fmt.Append(nil, s.Lease.Token(), " ", probePrefix+newID(), " ", s.ReadOnly), s.Lease.Take()
	}
	names, err := s.peers.announce(ctx, names, diskError(failure))
	if err != nil {
		return nil, err
	}
	var token, probe string
	if _, err := fmt.Sscan(string(names), &token, &probe, &s.ReadOnly); err != nil {
		return nil, fmt.Errorf("rank 0's lease: %w", err)
	}
	if err := s.compareTensors(ctx); err != nil {
		return nil, err
	}
	if s.leads() {
		if failure = s.takeOver(); failure == nil {
			failure = s.writer.probe(probe)
		}
		defer func() { _ = s.writer.remove(probe) }() // The next job sweeps one that is left.
	} else {
		s.writer.lease, s.writer.warn = rundir.JoinLease(s.Out, token), s.Note
	}
	if _, err := s.peers.announce(ctx, nil, diskError(failure)); err != nil {
		return nil, err
	}
	return s, s.findRemote(ctx, probe)
}

// followFolder stands in for Load. It revokes no lease: another launcher may be writing its part of a state.
func (s *Store) followFolder() (err error) {
	if s.lineage, err = s.folder.lineage(); err != nil {
		return err
	} else if s.lineage == nil {
		return fmt.Errorf("%s names no run", s.folder)
	}
	s.parent, err = s.folder.newestOwn(s.lineage, math.MaxInt)
	return cmp.Or(err, s.Lease.Take())
}

// takeOver shuts earlier groups out. Every rank must have answered since the lease was taken.
func (s *Store) takeOver() error {
	if s.ReadOnly {
		return nil
	}
	if err := s.Lease.RevokeOthers(); err != nil {
		return err
	}
	return s.writer.sweep()
}

// compareTensors refuses ranks whose pieces would be filed under the wrong tensors.
func (s *Store) compareTensors(ctx context.Context) error {
	list, _ := json.Marshal(s.Identity.Tensors) // it has only strings and numbers
	mine := sha256.Sum256(list)
	first, err := s.peers.announce(ctx, mine[:], nil)
	if err != nil {
		return err
	}
	if !bytes.Equal(first, mine[:]) {
		err = Refusal{fmt.Errorf("rank %d has other tensors to save than rank 0; every rank must give the same names, shapes and types", s.Comm.Rank())}
	}
	return s.peers.agree(ctx, err)
}

// Remote returns the ranks whose shards travel to and from rank 0's host.
func (s *Store) Remote() []int { return s.remote }

func (s *Store) leads() bool { return s.Comm == nil || s.Comm.Rank() == 0 }

func (s *Store) isRemote() bool { return slices.Contains(s.remote, s.Comm.Rank()) }

func (s *Store) checkPieces(pieces []Piece) error {
	for _, p := range pieces {
		stored := p.Data.Type()
		if p.Narrow && stored == device.BFloat16 {
			stored = device.Float32
		}
		if p.Tensor < 0 || p.Tensor >= len(s.Identity.Tensors) || p.First < 0 ||
			p.Data.Len() > s.Identity.Tensors[p.Tensor].Len()-p.First || (p.Data.Len() > 0 && stored != s.Identity.Tensors[p.Tensor].Type) {
			return fmt.Errorf("%v at element %d of tensor %d is not a range of the state", p.Data, p.First, p.Tensor)
		}
	}
	return nil
}
