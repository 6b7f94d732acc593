package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/drover-ml/drover/internal/config/job"
	"github.com/drover-ml/drover/internal/config/recipe"
	"github.com/drover-ml/drover/internal/exit"
	"github.com/drover-ml/drover/internal/launch/cluster"
	"github.com/drover-ml/drover/internal/member/rendezvous"
	"github.com/drover-ml/drover/internal/member/session"
	"github.com/drover-ml/drover/internal/model"
	"github.com/drover-ml/drover/internal/units"
	"github.com/drover-ml/drover/worker"
)

const maxBenchSteps = 1_000_000

func init() {
	register(command{
		name:  "bench train",
		usage: "[-np N] [-steps N] [-json] train.yaml [key=value ...]",
		summary: "time whole steps of a config, on random tokens\n" +
			"Real ranks run the step that training runs, after a warm-up. It reads no data or weights, and writes nothing.\n" +
			"The memory is the most that a rank allocated on its device.",
		examples: `launcher bench train -np 8 train.yaml
launcher bench train -steps 3 -json train.yaml shard=weights data.batch=512
# across hosts
launcher -H a:8,b:8 -- launcher bench train train.yaml`,
		run: benchTrain,
	})
}

func benchTrain(ctx context.Context, flags *flag.FlagSet, args []string) error {
	np := flags.Int("np", 0, "start `N` ranks (default: one for each visible GPU, or 1)")
	share := flags.Bool("share-gpus", false, "allow more ranks than GPUs; they take turns, so the time says little")
	steps := flags.Int("steps", 10, "time `N` steps")
	asJSON := flags.Bool("json", false, "print one JSON object")
	words, err := parse(flags, args)
	switch {
	case err != nil:
		return err
	case len(words) == 0:
		return exit.Usagef("the config is missing: launcher bench train [flags] train.yaml")
	case givenFlags(flags)["np"] && (*np < 1 || *np > rendezvous.MaxWorld):
		return exit.Usagef("-np %d: want from 1 to %d ranks", *np, rendezvous.MaxWorld)
	case *steps < 1 || *steps > maxBenchSteps:
		return exit.Usagef("-steps %d: want from 1 to %d", *steps, maxBenchSteps)
	}
	cfg, err := benchConfig(words)
	if err != nil {
		return session.Refuse(ctx, "", exit.Usage(err))
	}
	if !session.Launched() {
		return startBenchRanks(ctx, cfg, cluster.Self{Args: append([]string{"bench", "train"}, args...), NP: *np, ShareGPUs: *share})
	}
	return worker.Bench(ctx, model.NewRandomTrainer(ctx, os.Stderr), cfg, *steps, func(t recipe.Timing) error {
		if *asJSON {
			return json.NewEncoder(os.Stdout).Encode(t)
		}
		_, err := fmt.Print(describeTiming(t))
		return err
	})
}

// benchConfig returns the config that a launcher has handed to this rank, or else loads one.
func benchConfig(words []string) (*job.Config, error) {
	if handed, err := session.JobConfig(); err != nil {
		return nil, err
	} else if handed != nil {
		return job.Decode(handed)
	}
	return loadWithoutData(words)
}

// loadWithoutData loads a file and its overrides, which need name no data.
func loadWithoutData(words []string) (*job.Config, error) {
	cfg, err := job.Load(words[0], words[1:], job.Options{})
	if fault, ok := errors.AsType[*job.Error](err); ok && fault.Key == "data.train" {
		return job.Load(words[0], append(words[1:], "data.train="+os.DevNull), job.Options{})
	}
	return cfg, err
}

// startBenchRanks first finds the model, so that the ranks neither repeat a fault nor each ask the hub.
func startBenchRanks(ctx context.Context, cfg *job.Config, ranks cluster.Self) (err error) {
	for _, warning := range cfg.Warnings {
		fmt.Fprintln(os.Stderr, "warning:", warning)
	}
	given := cfg.Encode()
	if err := model.NewRandomTrainer(ctx, os.Stderr).Resolve(cfg); err != nil {
		return exit.Usage(err)
	}
	if ranks.Config, err = withRevisions(given, cfg); err != nil {
		return err
	}
	ranks.Device, ranks.Order = cfg.Device, cudaOrder
	return cluster.RunSelf(ctx, ranks)
}

func describeTiming(t recipe.Timing) string {
	mfu := ""
	if t.MFU > 0 {
		mfu = fmt.Sprintf(", MFU %.1f%%", 100*t.MFU)
	}
	return fmt.Sprintf("%s parameters in %s, %s on %s\n", units.Count(float64(t.Params)), t.Precision, units.Plural(t.Ranks, "rank"), t.Device) +
		fmt.Sprintf("shard: %s, offload: %s, recompute: %t, micro_batch: %d\n", t.Shard, t.Offload, t.Recompute, t.MicroBatch) +
		fmt.Sprintf("%s of %d tokens, %.1f ms each\n", units.Plural(t.Steps, "step"), t.StepTokens, t.StepMS) +
		fmt.Sprintf("%.0f tokens/s%s, at most %s on a rank\n", t.TokensPerS, mfu, units.Bytes(float64(t.PeakBytes)))
}
