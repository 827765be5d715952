"""The script of the doctor's job. Each rank writes down what it finds, and trains through a warning to stop."""

import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hpcjobs import files
from hpcjobs.training.context import context

MEBIBYTES = 32
SIGNAL_TIMEOUT = 60
STEPS, WARNING_STEP = 60, 12

here = context()
found: dict[str, Any] = {"host": socket.gethostname(), "python": f"{sys.version.split()[0]} at {sys.prefix}"}


def note(**more: Any) -> None:
    found.update(more)
    files.write_json(here.run_dir / "outputs" / f"attempt-{here.attempt}-rank-{here.rank}.json", found)


def check_all_reduce(on_gpu: bool) -> None:
    values = torch.ones(MEBIBYTES << 18, device="cuda" if on_gpu else "cpu")
    for _ in range(2):  # the first sets up the connections
        began = time.monotonic()
        dist.all_reduce(values)
        total = values[-1].item()
    note(sum_is_right=total == here.world_size**2, bandwidth=(MEBIBYTES << 20) / (time.monotonic() - began))


def check_scratch() -> None:
    path, began = here.run_dir / "outputs" / f"trial-{here.rank}", time.monotonic()
    with path.open("wb") as file:
        file.writelines([os.urandom(1 << 20)] * MEBIBYTES)
        file.flush()
        os.fsync(file.fileno())
    note(write_speed=(MEBIBYTES << 20) / (time.monotonic() - began))
    path.unlink()


def warn_the_job() -> None:
    """As Slurm does before the time limit."""
    claim = json.loads((here.run_dir / "attempts" / f"{here.attempt:03}" / "claim.json").read_text())
    if claim["job_id"] == os.environ.get("SLURM_JOB_ID"):
        subprocess.run(["scancel", "--batch", "--signal=USR1", claim["job_id"]], timeout=SIGNAL_TIMEOUT)
    else:
        os.kill(int(claim["job_id"]), signal.SIGUSR1)


def train(device: str, is_interrupted: bool) -> str:
    """Return a digest of the weights. They depend on the device's generator, Adam's state and the ranks' sums."""
    torch.manual_seed(here.rank)
    layers = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 1)).to(device)
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in here.loop(model=model, optimizer=optimizer).steps(range(STEPS)):
        inputs = torch.randn(32, 64, device=device)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), inputs.mean(dim=1, keepdim=True)).backward()
        optimizer.step()
        if is_interrupted and step == WARNING_STEP and here.rank == 0:
            warn_the_job()
        if is_interrupted and step >= WARNING_STEP:
            time.sleep(SIGNAL_TIMEOUT / (STEPS - WARNING_STEP))
    return hashlib.sha256(repr([each.tolist() for each in model.parameters()]).encode()).hexdigest()


def main() -> None:
    on_gpu, measured = torch.cuda.is_initialized(), here.checkpoint_dir / "measured"
    is_first, device = not measured.exists(), "cuda" if on_gpu else "cpu"
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    note(
        torch=torch.__version__,
        runtime=f"{runtime}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}" if on_gpu else None,
        device=torch.cuda.get_device_name() if on_gpu else "cpu",
        local_dir=str(here.local_dir.parent),
    )
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(seconds=120))
    if is_first:
        check_all_reduce(on_gpu)
        if here.local_rank == 0:
            check_scratch()
    dist.barrier()
    if here.rank == 0:
        files.write_text(measured, "")
    note(straight=train(device, is_interrupted=False))
    note(resumed=train(device, is_interrupted=is_first))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
