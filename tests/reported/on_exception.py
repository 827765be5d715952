"""The script saves when an exception comes. With `bug`, rank 1 raises one in its eighth step."""

import os

from common import WORLD, Model, loader, result, weights
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from rig import MODE, OUT, RANK, trainer


class Faulty(Model):
    def training_step(self, ids, index):
        if "bug" in MODE and RANK == 1 and self.global_step == 7:
            raise ValueError("a label is out of range")
        return super().training_step(ids, index)


model = Faulty()
fitter = trainer(max_epochs=3, callbacks=[OnExceptionCheckpoint(OUT / "ckpt"), ModelCheckpoint(OUT / "ckpt")])
fitter.fit(model, loader(24 * WORLD, shuffle=True))
result(weights=weights(model), files=sorted(os.listdir(OUT / "ckpt")))
