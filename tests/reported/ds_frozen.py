"""A frozen teacher that follows the student. `lean` leaves frozen weights out of DeepSpeed's checkpoints."""

import copy

import deepspeed
import torch
from common import WORLD, Model, loader, result, weights
from lightning.pytorch.strategies import DeepSpeedStrategy
from rig import MODE, trainer


class Distilled(Model):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.backbone).requires_grad_(False)
        self.strict_loading = "strict" in MODE

    def forward(self, x):
        return self.head(self.backbone(x) + self.teacher(x))

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        if "still" not in MODE:
            with deepspeed.zero.GatheredParameters(list(self.parameters()), modifier_rank=0):
                for follower, leader in zip(self.teacher.parameters(), self.backbone.parameters(), strict=False):
                    follower.lerp_(leader, 0.2)

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.01)


model = Distilled()
strategy = DeepSpeedStrategy(stage=int(MODE[0]), exclude_frozen_parameters="lean" in MODE, reduce_bucket_size=500)
trainer(strategy=strategy, max_epochs=2, enable_checkpointing=False).fit(model, loader(24 * WORLD, shuffle=True))
result(weights=weights(model))
