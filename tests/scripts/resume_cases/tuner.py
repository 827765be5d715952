"""The Tuner before the fit or, with `milestones`, a learning-rate finder in an epoch hook. `bare`: no scheduler."""

import lightning.pytorch as L
import torch
from lightning.pytorch.tuner import Tuner
from rig import MODE, Net, finish, trainer
from torch.utils.data import DataLoader


class Data(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.batch_size = 2

    def train_dataloader(self):
        return DataLoader(
            torch.arange(256 if "milestones" not in MODE else 16), batch_size=self.batch_size, shuffle=True
        )

    def val_dataloader(self):
        return DataLoader(torch.arange(8), batch_size=4)


class Model(Net):
    def __init__(self):
        super().__init__()
        self.lr, self.armed = 1e-3, False

    def training_step(self, ids, index):
        return super().training_step(ids, index) if self.armed else self.loss(ids)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.lr)
        return [optimizer], [] if "bare" in MODE else [
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch)
        ]


class Again(L.callbacks.LearningRateFinder):
    def on_fit_start(self, *args):
        pass

    def on_train_epoch_start(self, trainer, model):
        if trainer.current_epoch in (0, 2):
            model.armed = False
            self.lr_find(trainer, model)
            model.armed = True


model, data = Model(), Data()
if "milestones" in MODE:
    fit = trainer(max_epochs=5, callbacks=[Again(num_training_steps=30, max_lr=0.1, early_stop_threshold=None)])
else:
    fit = trainer(max_epochs=4)
    Tuner(fit).scale_batch_size(model, datamodule=data, max_trials=3)
    Tuner(fit).lr_find(model, datamodule=data, num_training=30, max_lr=0.1)
    model.armed = True
fit.fit(model, data)
finish(model, lr=model.lr, batch_size=data.batch_size, steps=fit.global_step)
