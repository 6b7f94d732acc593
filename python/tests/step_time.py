"""step_time.py LAUNCHER [SHAPES]: times optimizer.step() on one rank, beside `launcher bench optim`.

It fails if a step on a GPU, timed from an idle device until that is idle again, takes over 10% longer.
"""

import json
import statistics
import subprocess
import sys
import time

import torch

import drover

MODELS = {"small": (4, 128, 256, 64), "gpt2-124m": (12, 768, 50304, 1024), "bert-large": (24, 1024, 30528, 512)}
launcher, name = sys.argv[1], sys.argv[2] if sys.argv[2:] else "bert-large"
layers, d, vocab, positions = MODELS[name]
layer = [(d,), (d,), (d, 3 * d), (3 * d,), (d, d), (d,), (d,), (d,), (d, 4 * d), (4 * d,), (4 * d, d), (d,)]
shapes = [(vocab, d), (positions, d), *layer * layers, (d,), (d,)]
job = drover.init()
on_gpu = job.device.type == "cuda"
wait = torch.cuda.synchronize if on_gpu else lambda: None
slow = False

for precision, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
    command = [launcher, "bench", "optim", "-shapes", name, "-rule", "lamb", "-precision", precision, "-json"]
    bench = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    params = [torch.randn(shape, device=job.device).mul(0.02).to(dtype).requires_grad_() for shape in shapes]
    grads = [torch.randn_like(p).mul(0.001) for p in params]
    assert sum(p.numel() for p in params) == bench["params"]
    vectors = {"params": [p for p in params if p.dim() == 1], "weight_decay": 0}
    optimizer = drover.Lamb([{"params": [p for p in params if p.dim() == 2]}, vectors])
    whole, host = [], []
    for step in range(35):
        optimizer.zero_grad()
        torch.autograd.backward(params, grads)
        optimizer.param_groups[0]["lr"] = 1e-3 * 0.99**step
        wait()
        start = time.perf_counter()
        optimizer.step()
        host.append(time.perf_counter() - start)
        wait()
        whole.append(time.perf_counter() - start)
    assert optimizer.report().applied == 35, "a skipped step would be very fast"
    optimizer.close()
    ms, host_ms = (statistics.median(times[5:]) * 1e3 for times in (whole, host))
    ratio = ms / bench["ms"]
    print(
        f"{name} {precision}: step() {ms:.3f} ms ({host_ms:.3f} in the call), bench {bench['ms']:.3f} ms: {ratio:.3f}"
    )
    slow |= on_gpu and ratio > 1.1
sys.exit("step() is over 10% slower than the benchmark" if slow else 0)
