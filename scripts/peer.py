"""What the scripts that time Drover beside PyTorch on a GPU have in common."""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
WARM_UP = 3
DEADLINE_S = 600


@dataclass(frozen=True)
class Bench:
    """One run of a script. A tiny one is on the CPU, and shows only that the script works."""

    launcher: str
    tiny: bool
    steps: int

    @property
    def device(self) -> str:
        return "cpu" if self.tiny else "cuda"

    def drover(self, *words: object) -> dict[str, Any]:
        """Runs `launcher bench`. Shows the command, for a profiler, and its answer, in case PyTorch then fails."""
        command = [self.launcher, "bench", *map(str, words)]
        print("$", *command, file=sys.stderr, flush=True)
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=DEADLINE_S)
        print(done.stdout.decode(), end="", file=sys.stderr, flush=True)
        result: dict[str, Any] = json.loads(done.stdout)
        return result

    def drover_train(self, example: str, settings: Mapping[str, object]) -> dict[str, Any]:
        overrides = [f"{key}={value}" for key, value in {**settings, "device": self.device}.items()]
        return self.drover("train", "-np", 1, "-steps", self.steps, "-json", EXAMPLES / f"{example}.yaml", *overrides)

    def attention(self) -> AbstractContextManager[object]:
        """Allows only cuDNN's attention, so that PyTorch fails rather than take a slower one."""
        return sdpa_kernel(SDPBackend.MATH if self.tiny else SDPBackend.CUDNN_ATTENTION)

    def now(self) -> float:
        """Returns the time in seconds, once the device is idle."""
        if not self.tiny:
            torch.cuda.synchronize()
        return time.perf_counter()

    def median_ms(self, work: Callable[[], object]) -> float:
        """Times work as `launcher bench` does: between events, with each run queued while the last one runs."""
        ends: list[Any] = []
        for _ in range(WARM_UP + self.steps):
            work()
            if self.tiny:
                ends.append(self.now())
            else:
                ends.append(torch.cuda.Event(enable_timing=True))
                ends[-1].record()
        self.now()
        pairs = zip(ends[WARM_UP - 1 : -1], ends[WARM_UP:], strict=True)
        return float(statistics.median(1e3 * (b - a) if self.tiny else a.elapsed_time(b) for a, b in pairs))

    def compare_training(self, name: str, ours: Mapping[str, Any], model: nn.Module, ids: Tensor) -> None:
        """Trains a model that returns its loss with clipping and fused AdamW, and prints both speeds."""
        inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
        params = list(model.parameters())
        same("parameters", ours["params"], sum(p.numel() for p in params))
        same("tokens a step", ours["step_tokens"], inputs.numel())
        optimizer = torch.optim.AdamW(params, lr=1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
        began = 0.0
        for step in range(WARM_UP + self.steps):
            if step == WARM_UP:
                began = self.now()
            with self.attention():
                loss = model(inputs, targets)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        theirs = self.steps * inputs.numel() / (self.now() - began)
        if not norm.isfinite():
            raise RuntimeError("PyTorch's gradients are not finite, so its time means nothing")
        peak = "" if self.tiny else f" in {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
        print(
            f"{name:16} Drover {ours['tokens_per_s']:9,.0f} tokens/s in {ours['peak_bytes'] / 2**30:.1f} GiB "
            f"(micro_batch {ours['micro_batch']}, recompute {ours['recompute']})   "
            f"compiled PyTorch {theirs:9,.0f} tokens/s{peak}   {ours['tokens_per_s'] / theirs:.2f}x",
            flush=True,
        )


def same(what: str, ours: object, theirs: object) -> None:
    if ours != theirs:
        raise RuntimeError(f"the two sides differ in their {what}: Drover has {ours}, and PyTorch {theirs}")


def main(
    about: str | None, cases: Collection[str], tiny_cases: Collection[str], run: Callable[[Bench, str], None]
) -> None:
    """Runs the cases that the command line names. One that fails does not cost the others their turn."""
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(cases)}")
    parser.add_argument("--launcher", default="launcher")
    parser.add_argument("--steps", type=int, default=15, help="how many are timed on each side")
    parser.add_argument("--tiny", action="store_true", help="try the script on the CPU, at a size that says nothing")
    args = parser.parse_intermixed_args()
    known = tiny_cases if args.tiny else cases
    if unknown := [name for name in args.cases if name not in known]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(known)}")
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if not args.tiny and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; --tiny tries the script without one")
    bench, failed = Bench(args.launcher, args.tiny, args.steps), []
    print(f"PyTorch {torch.__version__} on {'the CPU' if args.tiny else torch.cuda.get_device_name()}", flush=True)
    for name in args.cases or known:
        torch.manual_seed(0)
        try:
            run(bench, name)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        # Drover chooses its micro-batch by the memory that is free.
        torch.compiler.reset()
        gc.collect()
        if not args.tiny:
            # A workspace that was cut from freed logits would keep their gigabytes reserved.
            torch._C._cuda_clearCublasWorkspaces()  # type: ignore[attr-defined]
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")
