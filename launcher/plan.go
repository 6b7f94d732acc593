package main

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"os"
	"time"

	"github.com/drover-ml/drover/internal/backend"
	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/model"
	"github.com/drover-ml/drover/internal/nvidia/gpus"
	"github.com/drover-ml/drover/launcher/internal/forecast"
)

func init() {
	register(command{
		name:  "plan",
		usage: "[-np N] [-json] train.yaml [key=value ...]",
		summary: "predict how a job will fit in memory, and what a step will send\n" +
			"It starts no job, reads no data and needs no GPU. Given -compute and a link's speed, it also predicts a step's time.",
		examples: `launcher plan -np 8 train.yaml
# 128 hosts of 8 GPUs, from a machine that has none
launcher plan -np 1024 -ranks-per-host 8 train.yaml device=cuda sharding=hybrid
# will it fit, and how?
launcher plan -np 4 -gpu-memory 44GiB -host-memory 256GiB train.yaml device=cuda
# a prediction, from the time that one GPU took for a rank's share of the batch
launcher plan -np 16 -ranks-per-host 8 -compute 68ms -link 370GB/s -network 400Gbit/s train.yaml device=cuda`,
		run: runPlan,
	})
}

func runPlan(ctx context.Context, flags *flag.FlagSet, args []string) error {
	var o forecast.Options
	flags.IntVar(&o.World, "np", 0, "plan for `N` ranks (default: one for each visible GPU, or 1)")
	flags.IntVar(&o.Links.RanksPerHost, "ranks-per-host", 0, "put `N` ranks on each host (default: all on one)")
	flags.IntVar(&o.RanksPerGPU, "ranks-per-gpu", 1, "put `N` ranks on each GPU, as -share-gpus would")
	flags.Var(&o.GPUMemory, "gpu-memory", "the `size` of a GPU's memory, such as 79.1GiB (default: this machine's GPUs, or an H100)")
	flags.Var(&o.HostMemory, "host-memory", "the `size` of a host's memory (default: this machine's if the ranks could run here, or enough)")
	asJSON := flags.Bool("json", false, "print one JSON object")
	all := flags.Bool("all", false, "list every bucket, and its part of the graph")
	flags.DurationVar(&o.Compute, "compute", 0, "predict from this measured `time` of forward and backward on one rank's share of the batch")
	flags.DurationVar(&o.Update, "update", 0, "the optimizer's `time` for the whole model on one rank, if -compute leaves it out")
	flags.Var((*forecast.Speed)(&o.Links.Local), "link", "the `speed` at which a rank sends to others on its host, such as 370GB/s")
	flags.Var((*forecast.Speed)(&o.Links.Network), "network", "the `speed` at which a host sends to other hosts, such as 400Gbit/s")
	flags.DurationVar(&o.Links.Latency, "latency", 5*time.Microsecond, "the `time` of one hop round a ring of ranks")
	words, err := parse(flags, args)
	if err != nil {
		return err
	}
	if len(words) == 0 {
		return exit.Usagef("the config is missing: launcher plan [flags] train.yaml")
	}
	cfg, err := loadWithoutData(words)
	if err != nil {
		return exit.Usage(err)
	}
	for _, warning := range cfg.Warnings {
		fmt.Fprintln(os.Stderr, "warning:", warning)
	}

	worldGiven := false
	flags.Visit(func(f *flag.Flag) { worldGiven = worldGiven || f.Name == "np" })
	var visible []gpus.GPU
	if forOthers := worldGiven && o.GPUMemory > 0; cfg.Device != "cpu" && !forOthers {
		// Under "auto", having no GPU is no error. Nor is a sick one, where the plan is for other machines.
		if visible, err = gpus.Choose(ctx, "auto", cudaOrder); err != nil && (cfg.Device == "auto" || !worldGiven) {
			return err
		}
	}
	o.OnGPU = cfg.Device == "cuda" || len(visible) > 0 || cfg.Device == "auto" && o.GPUMemory > 0
	if !worldGiven {
		o.World = cmp.Or(len(visible), 1) * max(o.RanksPerGPU, 1)
	}
	if err := assumeThisMachine(ctx, &o, visible); err != nil {
		return err
	}

	m, err := model.Resolve(ctx, cfg, os.Stderr)
	if err != nil {
		return exit.Usage(err)
	}
	f, err := forecast.New(cfg, m, o)
	if err != nil {
		return exit.Usage(err)
	}
	if *asJSON {
		return f.WriteJSON(os.Stdout)
	}
	return f.WriteText(os.Stdout, *all)
}

// assumeThisMachine fills in the memory that no flag gives.
func assumeThisMachine(ctx context.Context, o *forecast.Options, visible []gpus.GPU) error {
	here := !o.OnGPU || o.GPUMemory == 0 && cmp.Or(o.Links.RanksPerHost, o.World) <= len(visible)*o.RanksPerGPU
	if here && o.HostMemory == 0 {
		host, err := backend.HostMemory()
		if err != nil {
			return err
		}
		o.HostMemory, o.HostInUse = forecast.Bytes(host.Total), host.Total-host.Available
	}
	if o.GPUMemory > 0 {
		return nil
	}
	for _, gpu := range visible {
		usable, err := gpu.UsableBytes(ctx)
		if err != nil {
			return err
		}
		if bytes := forecast.Bytes(usable); bytes > 0 {
			o.GPUMemory = min(cmp.Or(o.GPUMemory, bytes), bytes)
		}
	}
	return nil
}
