"""Lightning writes the script's checkpoints in the background, to a disk that takes a while."""

import os
import time

from common import WORLD, Model, loader, result, weights
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from rig import OUT, trainer


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(3)
        super().save_checkpoint(*args, **kwargs)


model = Model()
keep = ModelCheckpoint(OUT / "ckpt", save_top_k=-1)
fitter = trainer(max_epochs=3, callbacks=[keep], plugins=[AsyncCheckpointIO(SlowDisk())])
fitter.fit(model, loader(24 * WORLD, shuffle=True))
fitter.strategy.barrier()
result(weights=weights(model), files=sorted(os.listdir(OUT / "ckpt")))
