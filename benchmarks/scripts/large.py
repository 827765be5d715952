"""Train a model of 1 GiB, saved in the way that the argument names. Prints each save's stall, and the extra memory."""

import json
import os
import re
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import lightning as L
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

way, out, every, saves = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
starts, memory = [], []


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ParameterList(torch.rand(1 << 20) for _ in range(256))
        self.head = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        starts.append(time.perf_counter())
        memory.append(resident("VmHWM"))
        time.sleep(0.1)
        return self.head(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 1e-3)


class AsyncSave(L.Callback):
    """It keeps its staging buffers and caches its plan. Neither is the default."""

    def __init__(self, writer):
        self.writer, self.future, self.options = writer, None, {}

    def on_train_start(self, trainer, module):
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        is_shared = self.writer is AsyncCheckpointerType.PROCESS
        self.options = {
            "async_checkpointer_type": self.writer,
            "async_stager": DefaultStager(StagingOptions(False, is_shared, False, False)),
            "planner": dcp.DefaultSavePlanner(enable_plan_caching=True),
        }

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % every == 0:
            if self.future:
                self.future.result()
            self.future = dcp.async_save(module.state_dict(), checkpoint_id=out / "dcp", **self.options)
            if trainer.global_step == every:  # the writer's start belongs to the save that is not counted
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
    trainer = L.Trainer(max_steps=every * (saves + 1) - 1, logger=False, enable_progress_bar=False, **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(10_000, 4)))

    periods = [after - before for before, after in pairwise(starts)]
    usual = statistics.median(periods[: every - 1])
    # All that is lost from one save to the next, what the writing takes from training included. The first warms up.
    windows = [periods[every * number - 1 : every * (number + 1) - 1] for number in range(2, saves + 1)]
    stalls = [sum(window) - usual * len(window) for window in windows]
    (out / "result.json").write_text(json.dumps({"stalls": stalls, "memory": (memory[-1] - memory[2]) / 2**30}))


if __name__ == "__main__":  # the writer process imports this file
    main()
