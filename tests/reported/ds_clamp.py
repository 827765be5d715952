"""Under ZeRO, a hook bounds the trained weights after each step."""

import deepspeed
import torch
from common import WORLD, Model, loader, result, weights
from lightning.pytorch.strategies import DeepSpeedStrategy
from rig import MODE, trainer


class Bounded(Model):
    @torch.no_grad()
    def on_train_batch_end(self, *_):
        with deepspeed.zero.GatheredParameters([self.head.weight], modifier_rank=0):
            self.head.weight.clamp_(-0.1, 0.1)


model = Bounded()
strategy = DeepSpeedStrategy(stage=int(MODE[0]), reduce_bucket_size=500)
precision = "bf16-mixed" if "bf16" in MODE else "32-true"
trainer(strategy=strategy, max_epochs=2, precision=precision, enable_checkpointing=False).fit(
    model, loader(24 * WORLD, shuffle=True)
)
result(weights=weights(model))
