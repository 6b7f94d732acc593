package cluster

import (
	"context"
	"net/netip"
	"syscall"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/backend"
	"github.com/drover-ml/drover/internal/launch/supervise"
	"github.com/drover-ml/drover/internal/member/control"
	"github.com/drover-ml/drover/internal/member/rendezvous"
	"github.com/drover-ml/drover/internal/member/vault"
	"github.com/drover-ml/drover/internal/nvidia/gpus"
)

// system is what a host needs from outside this process. Tests put a simulation in its
// place, and take the clock from testing/synctest.
type system struct {
	listen      func(rendezvous.NodeConfig) (transport, error)
	startRanks  func(supervise.Config) (rankSet, error)
	watchGPUs   func([]gpus.GPU) gpuWatcher
	openVault   func() (*vault.Vault, error)
	hostMemory  func() (device.Memory, error)
	awaitKilled func(_ context.Context, say func(string))
}

// gpuWatcher is a gpus.Watcher.
type gpuWatcher interface {
	BeginProblems() (wait func() []string)
	Condemned() map[string]string
	Usage() []gpus.Usage
	Close()
}

// transport is a rendezvous.Node.
type transport interface {
	Addr() netip.AddrPort
	Join(context.Context, netip.AddrPort) error
	Send(context.Context, netip.AddrPort, rendezvous.Message) error
	Close()
}

// rankSet is a supervise.Ranks.
type rankSet interface {
	Poll() supervise.Snapshot
	Changed() <-chan struct{}
	Settled() bool
	Progress() (_ supervise.Progress, step int64)
	PIDs() []int
	SetSeed(control.Seed)
	Checkpoint() bool
	Stop(syscall.Signal)
	Signal(syscall.Signal)
	Halt() error
}

var realSystem = system{
	listen:      func(config rendezvous.NodeConfig) (transport, error) { return rendezvous.Listen(config) },
	startRanks:  func(config supervise.Config) (rankSet, error) { return supervise.Start(config) },
	watchGPUs:   func(gs []gpus.GPU) gpuWatcher { return gpus.Watch(gs) },
	openVault:   vault.Open,
	hostMemory:  backend.HostMemory,
	awaitKilled: supervise.AwaitKilled,
}
