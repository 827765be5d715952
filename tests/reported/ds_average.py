"""Under ZeRO-3, a callback keeps an average of the weights in a partitioned copy of the network."""

import deepspeed
import lightning.pytorch as L
import torch
from common import WORLD, Model, loader, result, weights
from lightning.pytorch.strategies import DeepSpeedStrategy
from rig import trainer


class Average(L.Callback):
    def setup(self, fitter, model, stage):
        with deepspeed.zero.Init(
            config_dict_or_path={"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}},
            dtype=torch.float32,
        ):
            self.copy = Model().requires_grad_(False)

    @torch.no_grad()
    def on_train_batch_end(self, fitter, model, *_):
        with deepspeed.zero.GatheredParameters([*model.parameters(), *self.copy.parameters()], modifier_rank=0):
            for follower, leader in zip(self.copy.parameters(), model.parameters(), strict=False):
                follower.lerp_(leader, 0.1)


model, average = Model(), Average()
strategy = DeepSpeedStrategy(stage=3, reduce_bucket_size=500)
trainer(strategy=strategy, max_epochs=2, callbacks=[average], enable_checkpointing=False).fit(
    model, loader(24 * WORLD, shuffle=True)
)
result(weights=weights(model), average=weights(average.copy))
