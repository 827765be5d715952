"""Ranks have 5 and 7 batches, and the script sees to it that each trains on 5. `plain` does not."""

import torch
import webdataset as wds
from common import WORLD, Model, number_of, result, shards, weights
from rig import MODE, RANK, trainer

paths = shards("train", [20] + [28] * (WORLD - 1))
data = wds.WebDataset(paths, shardshuffle=False, nodesplitter=wds.split_by_node).map(number_of)
batches = wds.WebLoader(data, batch_size=4)
if "sized" in MODE:
    batches = batches.with_length(7 if RANK else 5, silent=True)


class ThenEmpty:
    def __iter__(self):
        yield from batches
        yield torch.empty(0)


class Agreeing(Model):
    def on_train_batch_start(self, ids, index):
        if self.trainer.strategy.reduce_boolean_decision(not len(ids), all=False):
            return -1
        return None


model = Agreeing() if "marker" in MODE else Model()
fitter = trainer(max_epochs=3, limit_train_batches=5 if "limit" in MODE else None, enable_checkpointing=False)
fitter.fit(model, ThenEmpty() if "marker" in MODE else batches)
result(weights=weights(model), steps=fitter.global_step)
