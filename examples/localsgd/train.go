package main

import (
	"errors"
	"fmt"
	"net"

	"github.com/drover-ml/drover/collective"
	"github.com/drover-ml/drover/collective/payload"
	"github.com/drover-ml/drover/device"
	"github.com/drover-ml/drover/optim"
	"github.com/drover-ml/drover/worker"
)

const steps, averageEvery, lr = 200, 10, 1.0

func train(g *worker.Group, feeder string) error {
	conn, err := net.DialTimeout("tcp", feeder, patience)
	if err != nil {
		return worker.Fatal(fmt.Errorf("%w; start \"localsgd feed\" first", err))
	}
	defer conn.Close()
	if err := send(conn, payload.Tensor{Data: device.Of([]int64{int64(g.Rank())})}); err != nil {
		return err
	}
	heldOut, err := receive(conn)
	if err != nil {
		return err
	}
	m, err := newModel(g.Device(), len(heldOut))
	if err != nil {
		return err
	}
	ctx := g.Context()
	opt, err := optim.NewList(ctx, g.Device(), g.Kernels(), []optim.Param{m.table, m.bias}, optim.Config{
		Rule: optim.SGD, Groups: []optim.Group{{LR: lr, Momentum: 0.9, Nesterov: true, WeightDecay: 1e-5}},
	})
	if err != nil {
		return err
	}
	defer opt.Close()

	batch, err := receive(conn)
	if err != nil {
		return err
	}
	for step := 1; step <= steps; step++ {
		loss, _ := m.run(batch)
		if err := opt.Step(ctx); err != nil {
			return err
		}
		report, err := opt.Report(ctx, 0)
		if err != nil {
			return err
		}
		if err := g.Log(worker.Progress{Step: step, Loss: loss, LR: lr, GradNorm: report.GradNorm}); err != nil {
			return err
		}
		if step%averageEvery == 0 {
			batch, err = averageAndReceive(g, m, conn)
		} else {
			batch, err = receive(conn)
		}
		if err != nil {
			return err
		}
	}
	loss, accuracy := m.run(heldOut)
	fmt.Printf("held-out loss %v, accuracy %.3f\n", loss, accuracy)
	return g.LogEval(steps, loss, map[string]float64{"accuracy": accuracy})
}

// averageAndReceive reads the next batch while the weights travel. Each rank keeps its own momentum.
func averageAndReceive(g *worker.Group, m *model, conn net.Conn) (lines, error) {
	averaging, err := g.Comm().Start(g.Context(),
		collective.AllReduce(m.table.Weight, m.table.Weight, collective.Average),
		collective.AllReduce(m.bias.Weight, m.bias.Weight, collective.Average))
	if err != nil {
		return nil, err
	}
	batch, err := receive(conn)
	return batch, errors.Join(err, averaging.Wait(g.Context()))
}
