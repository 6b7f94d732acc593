"""A small model with the awkward kinds of parameter, its data, and a reference in one process."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import drover

BATCH = 12  # divides among 1, 2 and 3 ranks, and again into micro-batches of 2
WORDS = 11


class Net(nn.Module):
    def __init__(self, seed, rare=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, 16)
        self.conv = nn.Conv2d(3, 16, 3).to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.transposed = nn.Parameter(torch.randn(37, 16).mul(0.2).t())
        self.strided = nn.Parameter(torch.randn(37, 32).mul(0.2)[:, ::2])
        self.norm = nn.LayerNorm(16)
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.unused = nn.Linear(5, 5)
        self.first_rows = nn.Parameter(torch.randn(16))  # used by two samples, and so by rank 0 alone
        self.rare = nn.Parameter(torch.randn(16)) if rare else None  # used in every third step
        self.head = nn.Linear(16, WORDS)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.randn(16))

    def forward(self, images, words, rows, step):
        x = torch.tanh(self.conv(images)).mean((2, 3)) + self.embed(words) + self.offset
        x = self.norm(torch.tanh(self.frozen(x) @ self.transposed) @ self.strided) * self.scalar
        if rows[0] < 2:
            x = x + (torch.tensor(rows, device=x.device) < 2)[:, None] * self.first_rows
        if self.rare is not None and step % 3 == 0:
            x = x + self.rare
        return self.head(x)

    def groups(self):
        """Matrices are decayed; the rest is not, and has a rate of its own."""
        params = list(self.parameters())
        vectors = {"params": [p for p in params if p.dim() < 2], "weight_decay": 0.0, "lr": 0.005}
        return [{"params": [p for p in params if p.dim() >= 2]}, vectors]


def loss_of(model, step, rows=range(BATCH)):
    """The mean loss of some samples of a step's batch."""
    generator = torch.Generator().manual_seed(step)
    images = torch.randn(BATCH, 3, 5, 5, generator=generator)
    words = torch.randint(WORDS, (BATCH,), generator=generator)
    rows, like = list(rows), model.embed.weight
    images, words = images[rows].to(like.device, like.dtype), words[rows].to(like.device)
    return F.cross_entropy(model(images, words, rows, step).float(), (words * 3 + 1) % WORDS)


def share(job):
    n = BATCH // job.world
    return range(job.rank * n, (job.rank + 1) * n)


def pair(job, **options):
    """A model whose weights differ by rank, and a reference with rank 0's."""
    return Net(job.rank, **options).to(job.device), copy.deepcopy(Net(0, **options)).to(job.device)


def distance(model, reference):
    """The largest relative distance of any tensor."""
    theirs = reference.state_dict()
    return max(
        float((mine - theirs[name]).double().norm() / theirs[name].double().norm())
        for name, mine in model.state_dict().items()
        if mine.numel()
    )


def follow(job, rule, steps=50, **options):
    """Trains under Drover and in one process, and returns the largest relative distances of loss and weights."""
    # timm keeps one clock for a whole group, where torch.optim and Drover keep one for each parameter.
    model, reference = pair(job, rare=rule != "Lamb")
    settings = {"lr": 0.02, "weight_decay": 0.1}
    if rule == "Lamb":
        from timm.optim import Lamb as Theirs
    else:
        Theirs = getattr(torch.optim, rule)
    if rule == "SGD":
        settings |= {"momentum": 0.9, "nesterov": True}
    theirs = Theirs(reference.groups(), **settings)
    ours = getattr(drover, rule)(model.groups(), model=model, bucket_bytes=2048, **settings, **options)
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, steps) for o in (ours, theirs)]
    start, worst = copy.deepcopy(reference), 0.0
    for step in range(1, steps + 1):
        losses = loss_of(model, step, share(job)), loss_of(reference, step)
        for loss, optimizer, schedule in zip(losses, (ours, theirs), schedules, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        worst = max(worst, abs(job.all_reduce(losses[0], "mean").item() / losses[1].item() - 1))
    ours.close()
    assert distance(start, reference) > 0.1, "the reference has hardly moved"
    return worst, distance(model, reference)
