"""The script of the doctor's job. Each rank writes down what it finds, and then the job is warned to stop."""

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

from hpcjobs import files
from hpcjobs.training.context import context

MEBIBYTES = 32
SIGNAL_TIMEOUT = 60

here = context()
found: dict[str, Any] = {"host": socket.gethostname(), "python": f"{sys.version.split()[0]} at {sys.prefix}"}


def note(**more: Any) -> None:
    found.update(more)
    files.write_json(here.run_dir / "outputs" / f"attempt-{here.attempt}-rank-{here.rank}.json", found)


def check_all_reduce(on_gpu: bool) -> None:
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(seconds=120))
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


def main() -> None:
    on_gpu = torch.cuda.is_initialized()
    note(
        torch=torch.__version__,
        device=torch.cuda.get_device_name() if on_gpu else "cpu",
        local_dir=str(here.local_dir.parent),
    )
    if (here.checkpoint_dir / "measured").exists():
        return
    check_all_reduce(on_gpu)
    if here.local_rank == 0:
        check_scratch()
    dist.barrier()
    if here.rank == 0:
        files.write_text(here.checkpoint_dir / "measured", "")
        warn_the_job()
    for _ in range(SIGNAL_TIMEOUT * 10):
        if here.should_stop:
            note(warned=True)
            break
        time.sleep(0.1)


if __name__ == "__main__":
    main()
