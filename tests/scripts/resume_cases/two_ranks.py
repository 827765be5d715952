"""Correct and faulty scripts on two ranks. The argument names one."""

import os
from pathlib import Path

import torch
from rig import MODE, OUT, RANK, L, Net, finish, trainer

[CASE] = MODE
loader = torch.utils.data.DataLoader(torch.arange(48), 4, shuffle=True)
model, options = Net(), {"enable_checkpointing": False}

if CASE in ("agreeing", "agreeing_sized", "not_agreeing"):

    class ThenEmpty:
        """The ranks have 5 and 7 batches, and then say that they have no more."""

        def __iter__(self):
            yield from torch.arange(28 if RANK else 20).split(4)
            yield from [] if CASE == "not_agreeing" else [torch.empty(0)]

    class Sized(ThenEmpty):
        def __len__(self):
            return 8 if RANK else 6

    class Agreeing(Net):
        def on_train_batch_start(self, ids, index):
            return -1 if self.trainer.strategy.reduce_boolean_decision(not len(ids), all=False) else None

    model, loader = Agreeing(), Sized() if CASE == "agreeing_sized" else ThenEmpty()
elif CASE == "raising":

    class Raising(Net):
        def training_step(self, ids, index):
            if RANK == 1 and self.global_step == 7:
                raise ValueError("a label is out of range")
            return super().training_step(ids, index)

    model, options = Raising(), {"callbacks": [L.callbacks.OnExceptionCheckpoint(OUT)]}
elif CASE == "local_shards":
    folder = Path(os.environ["HPCJOBS_LOCAL_DIR"], "ckpt")
    config = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 500, "allgather_bucket_size": 500},
        "checkpoint": {"use_node_local_storage": True},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": 4,
    }
    best = L.callbacks.ModelCheckpoint(folder, monitor="step", mode="max")
    options = {"strategy": L.strategies.DeepSpeedStrategy(config=config), "callbacks": [best]}

(fitter := trainer(max_epochs=3, **options)).fit(model, loader)
finish(model, steps=fitter.global_step)
