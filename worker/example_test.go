package worker_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/optim"
	"github.com/drover-ml/drover/worker"
)

// mean learns one number: the mean of the samples 0, 1, ... cycle−1, 0, 1, ...
type mean struct {
	settings struct{ Cycle int64 }
	rank     *worker.Rank
}

func (m *mean) Declare(j *worker.Job) (worker.Spec, error) {
	m.settings.Cycle = 10 // the default
	return worker.Spec{Tensors: []optim.Tensor{{Name: "mean"}}, CPUOnly: true}, j.Section("samples", &m.settings)
}

func (m *mean) Init(tensor, first int, dst []float32) error { return nil } // zeros

func (m *mean) Open(r *worker.Rank) error {
	m.rank = r
	return nil
}

func (m *mean) Gradients(b *worker.Batch) error {
	w, grad := device.Elements[float32](m.rank.Weight(0)), device.Elements[float32](m.rank.Grad(0))
	grad[0] = 0
	for i := range int64(b.Samples) {
		miss := w[0] - float32((b.First+i)%m.settings.Cycle)
		device.Elements[float64](b.Loss)[0] += float64(miss * miss)
		grad[0] += 2 * miss * b.Scale
	}
	return nil
}

// A whole trainer. Build it, and run it alone or as
//
//	launcher -np 4 -- ./trainer train.yaml samples.cycle=7
func ExampleMain() {
	worker.Main(new(mean))
}

// A loop of one's own, which minimises ½(w − 3)². It is run twice, and the
// second run carries on from the first one's checkpoint.
func ExampleJoin() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	train := func(g *worker.Group, steps int) error {
		opt, err := g.NewOptimizer([]optim.Tensor{{Name: "w"}}, optim.Config{Rule: optim.SGD, Groups: []optim.Group{{LR: 0.5}}})
		if err != nil {
			return err
		}
		checkpoints, err := opt.Checkpoints(worker.CheckpointOptions{Out: filepath.Join(dir, "out"), Keep: 2})
		if err != nil {
			return err
		}
		step, state, err := checkpoints.Load()
		if err != nil {
			return err
		}
		w, grad := device.Elements[float32](opt.Weight(0)), device.Elements[float32](opt.Grad(0))
		fmt.Printf("from step %d with %q: w = %v\n", step, state, w[0])
		for ; step < steps && err == nil; step++ {
			opt.Need(0)
			grad[0] = w[0] - 3
			opt.Ready(0)
			err = opt.Step(g.Context())
		}
		return errors.Join(err, checkpoints.Save(step, []byte("my own state")))
	}

	for _, steps := range []int{2, 4} {
		g, err := worker.Join(context.Background(), worker.Options{Device: "cpu", Embedded: true})
		if err == nil {
			err = g.Close(train(g, steps))
		}
		if err != nil {
			worker.Exit(err)
		}
	}
	// Output:
	// from step 0 with "": w = 0
	// from step 2 with "my own state": w = 2.25
}
