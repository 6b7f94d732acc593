package worker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/internal/checkpoint"
	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/job"
	"github.com/drover-ml/drover/internal/recipe"
	"github.com/drover-ml/drover/internal/session"
	"github.com/drover-ml/drover/optim"
)

// Main trains a model as one rank of a job, and exits. The program's arguments
// are a config file and any number of key=value overrides.
func Main(m Model) { Exit(Run(context.Background(), m, os.Args[1:])) }

// Exit prints err, if there is one, and ends the process with the status that
// the launcher expects for it: 0 for nil, 2 for bad usage, config or data,
// 128 + signal for a job that was asked to stop, and otherwise 1.
func Exit(err error) {
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", filepath.Base(os.Args[0]), err)
	}
	os.Exit(exit.Code(err))
}

// Run is Main for a program that has flags of its own. It returns an error for
// [Exit]. Ending ctx ends the job at once, with no checkpoint.
func Run(ctx context.Context, m Model, args []string) error {
	return run(ctx, m, args, new(trainer))
}

func run(ctx context.Context, m Model, args []string, t *trainer) error {
	release := sync.OnceFunc(func() { closeModel(m) })
	defer release()
	cfg, handed, err := readConfig(args)
	if err != nil {
		return exit.Usage(err)
	}
	d, err := declare(m, cfg)
	if err != nil {
		return err
	}
	if handed { // the launcher has shown them
		cfg.Warnings = nil
	}
	g, err := Join(ctx, Options{Out: cfg.Out, Device: d.device(), Identity: d.terms(), Stops: true})
	if err != nil {
		return err
	}
	t.declared, t.group = d, g
	err = t.close(t.run())
	release() // while its device is still open
	return g.Close(err)
}

// Check is for a launcher, before it starts any rank. It finds what Run would
// refuse in the config, the model's data and the checkpoints in out, without a
// device and without changing anything. config is the job as the launcher hands
// it to its ranks, and resumeFrom is a step to go back to, or 0.
//
// It returns the settings in which all hosts must agree, and any warnings.
func Check(m Model, config []byte, resumeFrom int) (identity map[string]string, warnings []string, err error) {
	defer closeModel(m)
	cfg, err := job.Decode(config)
	if err != nil {
		return nil, nil, exit.Usage(err)
	}
	d, err := declare(m, cfg)
	if err != nil {
		return nil, nil, err
	}
	return d.terms(), cfg.Warnings, exit.Usage(checkpoint.Check(cfg.Out, d.identity(), resumeFrom))
}

func closeModel(m Model) {
	if c, ok := m.(io.Closer); ok {
		_ = c.Close() // the job's outcome is settled, and its results are durable
	}
}

func readConfig(args []string) (cfg *job.Config, handed bool, err error) {
	config, err := session.JobConfig()
	switch {
	case err != nil:
		return nil, false, err
	case config != nil:
		cfg, err = job.Decode(config)
		return cfg, true, err
	case len(args) == 0 || strings.HasPrefix(args[0], "-"):
		return nil, false, errors.New("the arguments are train.yaml [key=value ...]; flags such as -np are the launcher's: launcher -np 2 -- PROGRAM train.yaml")
	}
	cfg, err = job.Load(args[0], args[1:], job.Options{Custom: true})
	return cfg, false, err
}

// declared is a model and its job, checked as far as they can be with no device.
type declared struct {
	model Model
	spec  Spec
	cfg   *job.Config
}

func declare(m Model, cfg *job.Config) (*declared, error) {
	spec, err := m.Declare(&Job{cfg})
	if err != nil {
		return nil, exit.Usage(cfg.Locate(err))
	}
	if spec.Tokens == 0 {
		spec.Tokens = 1
	}
	d := &declared{model: m, spec: spec, cfg: cfg}
	return d, exit.Usage(d.check())
}

func (d *declared) check() error {
	if err := d.cfg.CheckSections(); err != nil {
		return err
	}
	s := &d.spec
	_, evaluates := d.model.(Evaluator)
	switch {
	case len(s.Tensors) == 0:
		return errors.New("the model declares no tensors")
	case s.Tokens < 0 || s.EvalSamples < 0:
		return fmt.Errorf("the model declares %d tokens and %d validation samples; neither may be negative", s.Tokens, s.EvalSamples)
	case s.EvalSamples > 0 && !evaluates:
		return fmt.Errorf("the model declares %d validation samples, but has no method Evaluate(*worker.Batch) error", s.EvalSamples)
	case len(slices.Compact(slices.Sorted(slices.Values(s.Metrics)))) < len(s.Metrics):
		return fmt.Errorf("the model's metrics %q repeat a name", s.Metrics)
	case s.CPUOnly && d.cfg.Device == "cuda":
		return d.cfg.Errorf("device", "this model computes only on a CPU; set cpu or auto")
	}
	for name := range s.Files {
		if name != filepath.Base(name) || !filepath.IsLocal(name) || slices.Contains(reservedFiles, name) {
			return fmt.Errorf("the model cannot have a file named %q in out", name)
		}
	}
	if err := checkState(d.model); err != nil {
		return err
	}
	if err := d.identity().Check(); err != nil {
		return err
	}
	tensors, config, err := recipe.Optimizer(d.cfg, s.Tensors, device.Float32, 1)
	if err != nil {
		return err
	}
	config.Sharding = optim.ShardFull // whether the ranks fall into groups shows once they have met
	_, err = optim.NewLayout(tensors, config, 1)
	return err
}

func (d *declared) device() string {
	if d.spec.CPUOnly {
		return "cpu"
	}
	return d.cfg.Device
}

// terms returns what every rank of the job must agree on.
func (d *declared) terms() map[string]string {
	terms := d.cfg.Identity()
	if d.spec.Data != "" {
		terms["the data's fingerprint"] = d.spec.Data
	}
	return terms
}

func (d *declared) identity() checkpoint.Identity {
	return identityOf(d.spec.Identity, d.cfg.Optimizer.Name, d.spec.Tensors)
}
