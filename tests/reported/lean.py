"""What the cases without Lightning share: faults at a given step, a digest, and a tiny model with its data."""

import hashlib
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

OUT, RANK, MODE = Path(os.environ["OUT"]), int(os.environ.get("RANK", 0)), sys.argv[1:]


def fault(place):
    for each in filter(None, os.environ.get("FAULTS", "").split(",")):
        how, at = each.split("@")
        if RANK == 0 and at == str(place) and not (OUT / each).exists():
            (OUT / each).touch()
            os.kill(os.getpid(), {"term": signal.SIGTERM, "kill": signal.SIGKILL}[how])


def bits(weights):
    tensors = (weights.state_dict() if isinstance(weights, nn.Module) else weights).values()
    return hashlib.sha256(b"".join(t.detach().double().numpy().tobytes() for t in tensors)).hexdigest()[:12]


def finish(model, **more):
    """One line for each thing, and for each item of a list, so that `diff` shows what differs."""
    lines = [f"weights {bits(model)}"]
    for name, value in more.items():
        lines += [f"{name} {each}" for each in (value if isinstance(value, list) else [value])]
    (OUT / f"digest-{RANK}.txt").write_text("\n".join(lines) + "\n")


def features(ids):
    x = torch.sin(ids.float()[:, None] * torch.arange(1, 9) * 0.37)
    return x, x.sum(1, keepdim=True).tanh()


def mlp(inputs=8, outputs=1, dropout=0.1):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, outputs))
