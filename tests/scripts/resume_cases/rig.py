"""What the cases share: a tiny model, a record of its batches, a digest, and faults at a given step."""

import hashlib
import io
import json
import os
import signal
import sys
import threading
from pathlib import Path

import lightning.pytorch as L
import torch
from torch import nn

# OUT is a fresh folder; FAULTS is like "term@8,kill@20" (optimizer steps), sent by rank 0 to itself
OUT, RANK = Path(os.environ["OUT"]), int(os.environ.get("RANK", 0))
OUT.mkdir(parents=True, exist_ok=True)
MODE = sys.argv[1:]


def fault(place):
    for each in filter(None, os.environ.get("FAULTS", "").split(",")):
        how, at = each.split("@")
        if RANK == 0 and at == str(place) and not (OUT / each).exists():
            (OUT / each).touch()
            for thread in threading.enumerate():  # so that it is known from which checkpoint the run goes on
                if how == "kill" and thread.name == "checkpoint writer":
                    thread.join()
            os.kill(os.getpid(), {"term": signal.SIGTERM, "kill": signal.SIGKILL}[how])


def note(name, value):
    with io.FileIO(OUT / f"{name}-{RANK}.txt", "a") as file:  # a resume would take back what goes through `open`
        file.write(f"{json.dumps(value)}\n".encode())


def finish(model, **more):
    raw = b"".join(t.detach().cpu().numpy().tobytes() for t in model.state_dict().values())
    (OUT / f"digest-{RANK}.txt").write_text(hashlib.sha256(raw).hexdigest()[:12] + (f" {more}" if more else ""))


def features(ids):
    x = torch.sin(ids.float()[:, None] * torch.arange(1, 9) * 0.37)
    return x, x.sum(1, keepdim=True).tanh()


class Net(L.LightningModule):
    """A batch is a tensor of sample ids."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(16, 1)

    def loss(self, ids):
        x, y = features(ids["id"] if isinstance(ids, dict) else ids)
        return nn.functional.mse_loss(self.head(self.backbone(x)), y)

    def training_step(self, ids, index):
        note("batches", [self.current_epoch, index, (ids["id"] if isinstance(ids, dict) else ids).tolist()])
        fault(self.global_step + 1)
        return self.loss(ids)

    def validation_step(self, ids, index):
        self.log("val_loss", self.loss(ids), sync_dist=True, batch_size=4)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": OUT}
    return L.Trainer(**{**quiet, **options})
