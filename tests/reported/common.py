"""What these cases add to the rig: shards, a digest that works under ZeRO-3, and stops as Slurm delivers them."""

import contextlib
import hashlib
import io
import os
import signal
import tarfile
import time

import torch
from rig import MODE, OUT, RANK, Net, fault

WORLD = int(os.environ.get("WORLD_SIZE", 1))


def strike(place):
    """Beside the rig's faults: `term@job7` signals the node's task, and `preempt@job7` asks `on_slurm` for a
    preemption.
    """
    fault(place)
    faults = os.environ.get("FAULTS", "").split(",")
    for each in {f"term@job{place}", f"preempt@job{place}"} & set(faults):
        if RANK == 0 and not (OUT / each).exists():
            (OUT / each).touch()
            if each.startswith("term"):
                os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(0 if "hurried" in MODE else 1 if each.startswith("term") else 2)


class Model(Net):
    def loss(self, ids):
        x = torch.sin(ids.float()[:, None] * torch.arange(1, 9) * 0.37)
        return torch.nn.functional.mse_loss(self(x.to(self.head.weight.dtype)).float(), x.sum(1, keepdim=True).tanh())

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, ids, index):
        strike(self.global_step + 1)
        loss = self.loss(ids)
        self.log("loss", loss, batch_size=len(ids))
        return loss

    def test_step(self, ids, index):
        strike("test")
        self.log("test_loss", self.loss(ids), sync_dist=True, batch_size=len(ids))
        self.log("tested", float(len(ids)), sync_dist=True, reduce_fx="sum", batch_size=1)


def loader(count, start=0, **options):
    return torch.utils.data.DataLoader(torch.arange(start, start + count), 4, **options)


def weights(model):
    parts, whole = [each for each in model.parameters() if hasattr(each, "ds_id")], contextlib.nullcontext()
    if parts:
        import deepspeed

        whole = deepspeed.zero.GatheredParameters(parts)
    with whole:
        raw = b"".join(each.detach().float().numpy().tobytes() for each in model.state_dict().values())
    return hashlib.sha256(raw).hexdigest()[:8]


def result(**values):
    (OUT / f"digest-{RANK}.txt").write_text(str(values))


def shards(name, sizes):
    """Each rank makes the same files. A sample is its number."""
    paths, first = [], 0
    for number, size in enumerate(sizes):
        paths.append(str(path := OUT / f"{name}-{number}.tar"))
        if not path.exists():
            with tarfile.open(draft := f"{path}.{RANK}", "w", format=tarfile.USTAR_FORMAT) as archive:
                for sample in range(first, first + size):
                    member = tarfile.TarInfo(f"{sample:05}.cls")
                    member.size = len(text := str(sample).encode())
                    archive.addfile(member, io.BytesIO(text))
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
        first += size
    return paths


def number_of(sample):
    return int(sample["cls"])
