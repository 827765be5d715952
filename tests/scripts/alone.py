"""Scripts that were not written for hpcjobs's ranks. The argument names the case."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

OUT, RANK = Path(os.environ["OUT"]), int(os.environ.get("RANK", 0))


def train(rate=0.1, fold=0):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for _ in range(30):
        optimizer.zero_grad()
        (model(torch.ones(4)) - fold).square().sum().backward()
        optimizer.step()


def copies():
    train()
    if "end" not in sys.argv:
        threading.Event().wait()


def differing():
    """Ranks 0 and 1 differ in their data. The others never move, and differ only in a setting."""
    train(0.01, fold=RANK) if RANK < 2 else train(1e-30 * RANK)


def noisy_copies():
    """As GPU kernels that are not deterministic would leave them."""
    train(0.01, fold=1e-5 * RANK)


def worker(number, size):
    dist.init_process_group("gloo", rank=number, world_size=size)
    train()


def spawning():
    torch.multiprocessing.spawn(worker, (2,), 2)


def wrapping():
    """The child takes the rank's place in the job's own group, which is as good as running there."""
    subprocess.run([sys.executable, __file__, "joining"], check=True)


def wrapping_copies():
    subprocess.run([sys.executable, __file__, "copies"], check=True)


def joining():
    worker(RANK, int(os.environ["WORLD_SIZE"]))


def on_localhost():
    """Rank 0 listens on the job's address. What the ranks connect to must be that one, too."""
    address, os.environ["MASTER_ADDR"] = os.environ["MASTER_ADDR"], "127.0.0.2"
    dist.init_process_group("gloo")
    store = dist.distributed_c10d._get_default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    assert store.host == address
    dist.barrier()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
