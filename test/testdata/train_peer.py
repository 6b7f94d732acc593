"""Trains transformers' GPT-2 on one sequence with PyTorch's and timm's optimizers, and prints how it went, as JSON.

Usage: train_peer.py START TEXT RULE=OUT...

START holds the first weights, and each OUT those that Drover reached with a rule.
The settings are those of peer_test.go.
"""

import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from timm.optim import Lamb
from transformers import GPT2LMHeadModel

STEPS, WARMUP, FINAL, LR, DECAY, CLIP = 20, 4, 0.1, 0.01, 0.1, 1.5
ADAM = {"betas": (0.9, 0.99), "eps": 1e-6}
RULES = {
    "lamb": lambda groups: Lamb(groups, max_grad_norm=None, **ADAM),
    "adamw": lambda groups: torch.optim.AdamW(groups, **ADAM),
    "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9, dampening=0.2),
}


def rate(step):
    if step <= WARMUP:
        return step / WARMUP
    return FINAL + (1 - FINAL) * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def train(start, tokens, rule, out):
    model = GPT2LMHeadModel.from_pretrained(start).double()
    first = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer = RULES[rule](
        [
            {
                "params": [p for p in model.parameters() if p.dim() == 2],
                "weight_decay": DECAY,
            },
            {
                "params": [p for p in model.parameters() if p.dim() == 1],
                "weight_decay": 0,
            },
        ]
    )
    losses, norms = [], []
    for step in range(1, STEPS + 1):
        for group in optimizer.param_groups:
            group["lr"] = LR * rate(step)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP).item())
        optimizer.step()
    drover = load_file(Path(out, "model.safetensors"))
    # How far each of Drover's tensors is from this one, as a share of the way that it has come.
    errors = {
        name: ((drover[name] - p).norm() / (p - first[name]).norm()).item() for name, p in model.named_parameters()
    }
    return {"losses": losses, "norms": norms, "errors": errors}


start, text, *runs = sys.argv[1:]
torch.set_num_threads(1)
tokens = torch.tensor(list(text.encode()))
print(json.dumps({rule: train(start, tokens, rule, out) for rule, out in (run.split("=", 1) for run in runs)}))
