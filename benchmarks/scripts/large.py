"""Train a model that is saved in the way that an argument names. It writes each save's stall, and the extra memory.

The model is `small`, `whole` (1 GiB on each rank) or `sharded` (1 GiB over all ranks).
With an interval of 0, it leaves the times of the saves to hpcjobs. With $KILLED, it dies once, after two of them.
"""

import json
import os
import re
import statistics
import sys
import threading
import time
from itertools import pairwise
from pathlib import Path

import lightning as L
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.fsdp import fully_shard

way, kind, out, every, saves = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]), int(sys.argv[5])
RANKS, NODES = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("GROUP_WORLD_SIZE", 1))
WARM_UP = 2  # saves that are not counted: each of the first two may fault in a buffer
starts, saved_at, memory = [], [], []


def note_moment(name):
    """A resume restores the script's variables and files, but leaves empty files alone."""
    (out / f"{name}-{os.getpid()}").touch()


def set_up_seconds():
    stepped = sorted(out.glob("stepped-*"), key=os.path.getmtime)
    return [os.path.getmtime(each) - os.path.getmtime(out / each.name.replace("stepped", "built")) for each in stepped]


def copy_seconds(model):
    weights = list(model.layers.parameters())
    sources = [each.clone() for each in weights]
    began = time.perf_counter()
    for weight, source in zip(weights, sources, strict=True):
        weight.copy_(source)
    return time.perf_counter() - began


def watch_memory():
    """The whole machine's, so that writer processes and shared memory count, and count once."""
    while True:
        fields = re.findall(r"^(?:AnonPages|Shmem):\s*(\d+)", Path("/proc/meminfo").read_text(), re.MULTILINE)
        memory.append((len(starts), 1024 * sum(map(int, fields))))
        time.sleep(0.1)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Module()
        for number in range(0 if kind == "small" else 256):
            # Nothing is computed with them, so that a step takes the same time whatever their size.
            self.layers.register_parameter(str(number), torch.nn.Parameter(torch.rand(1 << 20), requires_grad=False))
        self.head = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Linear(64, 1))
        note_moment("built")

    def configure_model(self):
        for part in (self.layers, self.head) if kind == "sharded" else ():
            fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        starts.append(time.perf_counter())
        if len(starts) == 3 and self.global_rank == 0:
            threading.Thread(target=watch_memory, daemon=True).start()
        if self.global_rank == 0 and not (out / f"stepped-{os.getpid()}").exists():
            note_moment("stepped")
        if "KILLED" in os.environ and len(saved_at) == 2 and os.environ["HPCJOBS_ATTEMPT"] == "1":
            os.kill(os.getpid(), 9)
        if not every and len(saved_at) > saves + WARM_UP:
            self.trainer.should_stop = True
        time.sleep(0.1)
        return self.head(batch).sum()

    def on_save_checkpoint(self, checkpoint):
        saved_at.append(len(starts))

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters())


class AsyncSave(L.Callback):
    """It keeps its staging buffers and caches its plan. Neither is the default."""

    def __init__(self, writer):
        self.writer, self.future, self.options = writer, None, {}

    def on_train_start(self, trainer, module):
        if not torch.distributed.is_initialized():
            os.environ["MASTER_ADDR"] = "127.0.0.1"
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        is_shared = self.writer is AsyncCheckpointerType.PROCESS
        self.options = {
            "async_checkpointer_type": self.writer,
            "async_stager": DefaultStager(StagingOptions(False, is_shared, False, False)),
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
            "process_group": torch.distributed.new_group(backend="gloo"),
        }

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % every == 0:
            if self.future:
                self.future.result()
            self.future = dcp.async_save(module.state_dict(), checkpoint_id=out / "dcp", **self.options)
            if trainer.global_step == every:  # the writer's start belongs to a save that is not counted
                self.future.result()

    def on_train_end(self, trainer, module):
        self.future.result()


def main():
    checkpoints = {"callbacks": [ModelCheckpoint(out, every_n_train_steps=every)]}
    unsaved = {"enable_checkpointing": False}
    options = {
        "hpcjobs": unsaved,
        "Lightning": checkpoints,
        "AsyncCheckpointIO": {**checkpoints, "plugins": [AsyncCheckpointIO()]},
        "async_save": {**unsaved, "callbacks": [AsyncSave(AsyncCheckpointerType.PROCESS)]},
        "async_save in a thread": {**unsaved, "callbacks": [AsyncSave(AsyncCheckpointerType.THREAD)]},
    }[way]
    trainer = L.Trainer(
        max_steps=every * (saves + WARM_UP + 1) - 1 if every else 10**6,
        strategy=ModelParallelStrategy(RANKS, 1) if kind == "sharded" else "auto",
        devices=RANKS // NODES,
        num_nodes=NODES,
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    L.seed_everything(0)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.rand(100_000, 4)))
    if trainer.global_rank:
        return

    periods = [after - before for before, after in pairwise(starts)]
    if every:
        # All that is lost from one save to the next, what the writing takes from training included.
        usual, marks = statistics.median(periods[: every - 1]), range(every, len(periods) + every, every)
        windows = [periods[mark - 1 : mark - 1 + every] for mark in marks[WARM_UP:][:saves]]
    else:
        # A copy to memory leaves no work behind, but may slow the steps that follow.
        usual, marks = statistics.mean(sorted(periods)[: -len(saved_at)]), saved_at
        windows = [periods[mark - 1 : mark + 2] for mark in marks[WARM_UP:][:saves]]
    used = [each for step, each in memory if step < len(starts)]
    result = {
        "stalls": [sum(window) - usual * len(window) for window in windows],
        "intervals": [sum(periods[one:other]) for one, other in pairwise(marks[WARM_UP:][: saves + 1])],
        "set_up": set_up_seconds(),
        "copy": copy_seconds(model) if "KILLED" in os.environ else None,
        "memory": (max(used) - used[0]) / 2**30,
    }
    (out / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":  # the writer process imports this file
    main()
