"""step_time.py LAUNCHER [SHAPES]: times optimizer.step() on one GPU, beside `launcher bench optim`.

The benchmark keeps work queued on the device, and so does training. A step is timed that way, and fails if it takes
over 10% longer, or if the host needs longer for it than the device. Two more times are from an idle device until that
is idle again, and so include the Python before the first kernel: in a loop of steps alone, and right after backward,
when the host's caches are cold.
"""

import json
import statistics
import subprocess
import sys
import time

import torch

import drover

MODELS = {"small": (4, 128, 256, 64), "gpt2-124m": (12, 768, 50304, 1024), "bert-large": (24, 1024, 30528, 512)}
WARMUPS, RUNS = 5, 30
launcher, name = sys.argv[1], sys.argv[2] if sys.argv[2:] else "bert-large"
layers, d, vocab, positions = MODELS[name]
layer = [(d,), (d,), (d, 3 * d), (3 * d,), (d, d), (d,), (d,), (d,), (d, 4 * d), (4 * d,), (4 * d, d), (d,)]
shapes = [(vocab, d), (positions, d), *layer * layers, (d,), (d,)]
job = drover.init(device="cuda")
square = torch.ones(16384, 16384, dtype=torch.bfloat16, device=job.device)


def timed(optimizer, params, grads, *, backward, busy):
    """Returns the median ms of a step on the device's clock, and of the call on the host's."""
    device, host = [], []
    for step in range(WARMUPS + RUNS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if backward:
            optimizer.zero_grad()
            torch.autograd.backward(params, grads)
        optimizer.param_groups[0]["lr"] = 1e-3 * 0.99**step
        torch.cuda.synchronize()
        if busy:
            square @ square  # stands for the end of backward
        start.record()
        called = time.perf_counter()
        optimizer.step()
        host.append((time.perf_counter() - called) * 1e3)
        end.record()
        end.synchronize()
        device.append(start.elapsed_time(end))
    return statistics.median(device[WARMUPS:]), statistics.median(host[WARMUPS:])


slow = False
for precision, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
    command = [launcher, "bench", "optim", "-shapes", name, "-rule", "lamb", "-precision", precision, "-json"]
    bench = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    params = [torch.randn(shape, device=job.device).mul(0.02).to(dtype).requires_grad_() for shape in shapes]
    grads = [torch.randn_like(p).mul(0.001) for p in params]
    assert sum(p.numel() for p in params) == bench["params"]
    vectors = {"params": [p for p in params if p.dim() == 1], "weight_decay": 0}
    optimizer = drover.Lamb([{"params": [p for p in params if p.dim() == 2]}, vectors])
    ways = {"queued": (True, True), "idle, after backward": (True, False), "idle, steps alone": (False, False)}
    for way, (backward, busy) in ways.items():
        ms, host_ms = timed(optimizer, params, grads, backward=backward, busy=busy)
        ratio = ms / bench["ms"]
        print(
            f"{name} {precision}, {way}: step() {ms:.3f} ms, host {host_ms:.3f}, bench {bench['ms']:.3f}: {ratio:.3f}"
        )
        slow |= busy and (ratio > 1.1 or host_ms > ms)
    assert optimizer.report().applied == len(ways) * (WARMUPS + RUNS), "a skipped step would be very fast"
    optimizer.close()
sys.exit("step() is over 10% slower than the benchmark, or the host cannot keep up with it" if slow else 0)
