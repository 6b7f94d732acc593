"""resumable.py OUT STEPS [PAUSE]: a job with all that a checkpoint must hold, which ends by comparing itself with
the same training in one process. In step PAUSE of its first start it waits until OUT/go exists."""

import sys
import time
from pathlib import Path

import torch
from model import Net, distance, loss_of, share

import drover

out, last, pause = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0
torch.backends.cudnn.allow_tf32 = False


def train(model, optimizer, schedule, step, rows):
    optimizer.zero_grad()
    loss = loss_of(model, step, rows)
    loss.backward()
    optimizer.step()
    schedule.step()
    model.offset.mul_(0.99)
    return loss


job = drover.init(out)
first = not (out / "checkpoints").exists() or not any((out / "checkpoints").glob("step-*"))
model = Net(job.rank if first else 99).to(job.device)  # Nothing of a resumed model may come from its seed.
optimizer = drover.AdamW(model.groups(), lr=0.02, model=model)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
own = {"seen": []}
for step in drover.Checkpoints(optimizer, model, {"schedule": schedule, "own": own}, every=5).steps(last):
    if step == pause and not (out / "go").exists():
        print("paused", flush=True)
        deadline = time.monotonic() + 120
        while not (out / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
    loss = train(model, optimizer, schedule, step, share(job))
    own["seen"].append(step)
    job.log(step, job.all_reduce(loss, "mean"), grad_norm=optimizer.report().grad_norm)

reference = Net(0).to(job.device)
optimizer = torch.optim.AdamW(reference.groups(), lr=0.02)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
for step in range(1, last + 1):
    train(reference, optimizer, schedule, step, range(12))
assert own["seen"] == list(range(1, last + 1)), own
off = distance(model, reference)
assert off < 1e-4, off
print(f"rank {job.rank} of {job.world} on {job.device} is within {off:.1e} of torch.optim")
