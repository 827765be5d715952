"""`ckpt_path="last"` with top-k and last files. `stamped` names the folder by the clock; `torn` is killed within a
write.
"""

import io
import os
import time

import torch
from common import WORLD, Model, loader, result, strike, weights
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from rig import MODE, OUT, trainer


class InPlace(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, raw := io.BytesIO())
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb", buffering=0) as file:
            file.write(raw.getvalue()[:2000])
            strike(f"{os.path.basename(path)[:4]}{checkpoint['global_step']}")
            file.write(raw.getvalue()[2000:])


folder = OUT / (f"ckpt-{time.time_ns()}" if "stamped" in MODE else "ckpt")
keep = ModelCheckpoint(folder, monitor="val_loss", save_top_k=2, save_last="link" if "link" in MODE else True)
model = Model()
fitter = trainer(max_epochs=4, callbacks=[keep], plugins=[InPlace()] if "torn" in MODE else None)
fitter.fit(model, loader(16 * WORLD, shuffle=True), loader(8 * WORLD, 500), ckpt_path="last")
last = weights(model)
fitter.test(model, loader(8 * WORLD, 700), ckpt_path="best", verbose=False)
best = weights(Model.load_from_checkpoint(keep.best_model_path))
[tested] = fitter.test(model, loader(8 * WORLD, 700), ckpt_path="last", verbose=False)
result(last=last, best=best, tested_last=tested["test_loss"], files=sorted(os.listdir(keep.dirpath)))
