"""DDP with torch's sharded optimizer (`zero`), compressed gradients (`power`), or a static graph and small buckets."""

import torch
from common import WORLD, Model, loader, result, weights
from lightning.pytorch.strategies import DDPStrategy
from rig import MODE, trainer
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.optim import ZeroRedundancyOptimizer


class Tuned(Model):
    def on_fit_start(self):
        if "power" in MODE:  # Lightning registers `ddp_comm_hook` on GPUs only
            self.compression = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
            self.trainer.strategy.model.register_comm_hook(self.compression, powerSGD_hook.powerSGD_hook)

    def configure_optimizers(self):
        if "zero" not in MODE:
            return super().configure_optimizers()
        optimizer = ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam, lr=0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7), "interval": "step"}]


options = {"static_graph": True, "gradient_as_bucket_view": True, "bucket_cap_mb": 0.0001} if "static" in MODE else {}
model = Tuned()
fitter = trainer(strategy=DDPStrategy(**options), max_epochs=3, enable_checkpointing=False)
fitter.fit(model, loader(24 * WORLD, shuffle=True), loader(8 * WORLD, 500))
result(weights=weights(model))
