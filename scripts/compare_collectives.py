#!/usr/bin/env python3
"""Times Drover's host collectives beside Open MPI's and Gloo's, on this machine's CPU.

usage: compare_collectives.py [LAUNCHER [RANKS]]     needs mpicc, mpirun, torch and idle cores

All three follow the rules of `launcher bench collective`: fp32, a barrier before each call, the
slowest rank's median, all-reduce and all-gather in place. They take turns for three rounds, and the
best of each counts. RANKS is 2 by default, and must be a power of two.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

OPS = ["all_reduce", "reduce_scatter", "all_gather"]
SIZES = [4 << 10, 1 << 20, 64 << 20]
ROUNDS = 3

MPI_PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void call(const char *op, float *whole, float *part, int each, int world) {
  if (!strcmp(op, "all_reduce")) MPI_Allreduce(MPI_IN_PLACE, whole, each * world, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  else if (!strcmp(op, "all_gather")) MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, whole, each, MPI_FLOAT, MPI_COMM_WORLD);
  else MPI_Reduce_scatter_block(whole, part, each, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

// Arguments come in threes: operation, bytes, runs.
int main(int argc, char **argv) {
  int me, world;
  MPI_Init(NULL, NULL);
  MPI_Comm_size(MPI_COMM_WORLD, &world);
  MPI_Comm_rank(MPI_COMM_WORLD, &me);
  for (char **arg = argv + 1; arg < argv + argc; arg += 3) {
    int bytes = atoi(arg[1]), runs = atoi(arg[2]), each = bytes / 4 / world;
    float *whole = malloc(bytes), *part = malloc(bytes);
    double sorted[runs];
    for (int i = 0; i < bytes / 4; i++) whole[i] = part[i] = 1;
    for (int run = -3; run < runs; run++) {
      MPI_Barrier(MPI_COMM_WORLD);
      double before = MPI_Wtime();
      call(arg[0], whole, part, each, world);
      double ms = (MPI_Wtime() - before) * 1e3;
      int at = run;
      for (; at > 0 && sorted[at - 1] > ms; at--) sorted[at] = sorted[at - 1];
      if (at >= 0) sorted[at] = ms;
    }
    MPI_Allreduce(MPI_IN_PLACE, &sorted[runs / 2], 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (me == 0) printf("{\"op\": \"%s\", \"bytes\": %d, \"ms\": %g}\n", arg[0], bytes, sorted[runs / 2]);
    free(whole), free(part);
  }
  MPI_Finalize();
}
"""


def cases() -> list[tuple[str, int, int]]:
    return [(op, size, 101 if size <= 1 << 20 else 9) for op in OPS for size in SIZES]


def gloo_rank() -> None:
    import torch
    import torch.distributed as dist

    warnings.simplefilter("ignore", FutureWarning)  # newer releases rename two of the calls
    dist.init_process_group("gloo")
    for op, size, runs in cases():
        whole = torch.ones(size // 4)
        mine = whole.chunk(dist.get_world_size())[dist.get_rank()]
        call, operands = {
            "all_reduce": (dist.all_reduce, [whole]),
            "reduce_scatter": (dist.reduce_scatter_tensor, [mine.clone(), whole]),
            "all_gather": (dist.all_gather_into_tensor, [whole, mine]),
        }[op]
        seconds = []
        for _ in range(3 + runs):
            dist.barrier()
            before = time.perf_counter()
            call(*operands)
            seconds.append(time.perf_counter() - before)
        ms = torch.tensor(statistics.median(seconds[3:]) * 1e3)
        dist.all_reduce(ms, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            print(json.dumps({"op": op, "bytes": size, "ms": ms.item()}), flush=True)
    dist.destroy_process_group()


def main() -> None:
    launcher = sys.argv[1] if len(sys.argv) > 1 else "launcher"
    ranks = sys.argv[2] if len(sys.argv) > 2 else "2"
    env = dict(
        os.environ,
        GLOO_SOCKET_IFNAME="lo",
        OMPI_ALLOW_RUN_AS_ROOT="1",
        OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    )
    with tempfile.TemporaryDirectory() as work:
        program = os.path.join(work, "mpi")
        subprocess.run(
            ["mpicc", "-O2", "-o", program, "-x", "c", "-"],
            input=MPI_PROGRAM,
            text=True,
            check=True,
        )
        commands = {
            "Drover": [
                launcher,
                *f"bench collective -device cpu -json -np {ranks} -ops {','.join(OPS)}".split(),
            ],
            "Open MPI": [
                "mpirun",
                "--oversubscribe",
                "-np",
                ranks,
                program,
                *(str(x) for case in cases() for x in case),
            ],
            "Gloo": [
                launcher,
                "-np",
                ranks,
                "-max-restarts",
                "0",
                "--",
                sys.executable,
                os.path.abspath(__file__),
                "gloo",
            ],
        }
        best: dict[tuple[str, str, int], float] = {}
        for name, command in list(commands.items()) * ROUNDS:
            for line in subprocess.check_output(command, env=env, text=True).splitlines():
                if '{"op"' in line:
                    result = json.loads(line[line.index("{") :])
                    key = name, result["op"], result["bytes"]
                    best[key] = min(result["ms"], best.get(key, result["ms"]))

    print(f"| {ranks} ranks, ms | Bytes | " + " | ".join(commands) + " |\n|---|---|---|---|---|")
    for op, size, _ in cases():
        print(f"| {op} | {size:,} | " + " | ".join(f"{best[name, op, size]:.3g}" for name in commands) + " |")
    for peer in ("Open MPI", "Gloo"):
        ratios = [best[peer, op, size] / best["Drover", op, size] for op, size, _ in cases()]
        mean, worst = statistics.geometric_mean(ratios), min(ratios)
        print(f"\nDrover's speed is {mean:.2f} times {peer}'s in geometric mean, and {worst:.2f} times at worst.")


if __name__ == "__main__":
    gloo_rank() if sys.argv[1:] == ["gloo"] else main()
