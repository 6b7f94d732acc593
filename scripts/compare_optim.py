#!/usr/bin/env python3
"""Times Drover's optimizer step on the CPU beside timm's Lamb and PyTorch's fused AdamW and SGD.

usage: compare_optim.py [LAUNCHER]     needs torch and timm, idle cores and 8 GB of memory

Both sides take GPT-2 124M's shapes in fp32, with weight decay on the matrices, and use every core.
LAMB includes clipping by the gradient's norm on both sides; the other two have none.
The sides take turns, since a machine's speed drifts, and each one's median round counts.
"""

import json
import os
import statistics
import subprocess
import sys
import timeit

import torch
from timm.optim import Lamb

WIDTH, LAYERS, VOCAB, POSITIONS = 768, 12, 50304, 1024
ROUNDS = 11


def groups() -> list[dict]:
    fans = [(1, 3), (1, 1), (1, 4), (4, 1)] * LAYERS
    matrices = [(VOCAB, WIDTH), (POSITIONS, WIDTH)] + [(rows * WIDTH, columns * WIDTH) for rows, columns in fans]
    vectors = [(columns * WIDTH,) for _, columns in fans] + [(WIDTH,)] * (4 * LAYERS + 2)
    result = []
    for shapes, decay in ((matrices, 0.01), (vectors, 0.0)):
        params = [torch.empty(shape).normal_(std=0.02).requires_grad_() for shape in shapes]
        for param in params:
            param.grad = torch.empty_like(param).normal_(std=0.001)
        result.append({"params": params, "weight_decay": decay})
    return result


def main() -> None:
    launcher = sys.argv[1] if len(sys.argv) > 1 else "launcher"
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    peers = [
        ("lamb", 1, "timm Lamb", lambda: Lamb(groups(), lr=1e-3, max_grad_norm=1.0)),
        ("adamw", 0, "PyTorch fused AdamW", lambda: torch.optim.AdamW(groups(), lr=1e-3, fused=True)),
        ("sgd", 0, "PyTorch fused SGD", lambda: torch.optim.SGD(groups(), lr=1e-3, momentum=0.9, fused=True)),
    ]
    for rule, clip, name, make in peers:
        flags = f"bench optim -device cpu -shapes gpt2-124m -rule {rule} -clip {clip} -json"
        optimizer = make()
        rounds = []
        for _ in range(ROUNDS):
            result = json.loads(subprocess.check_output([launcher, *flags.split()]))
            if sum(p.numel() for group in optimizer.param_groups for p in group["params"]) != result["params"]:
                sys.exit("the two sides have different shapes")
            rounds.append(
                (result["ms"], 1e3 * statistics.median(timeit.repeat(optimizer.step, number=1, repeat=7)[2:]))
            )
        del optimizer
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"{rule:6} Drover {ours:7.1f} ms   {name:20} {theirs:7.1f} ms   {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
