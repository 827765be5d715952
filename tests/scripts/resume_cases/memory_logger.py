"""A logger keeps its rows in memory, and the script reads the curve from it after the fit."""

import lightning.pytorch as L
from rig import Net, finish, trainer
from torch.utils.data import DataLoader


class Curve(L.loggers.Logger):
    name, version = "curve", 0

    def __init__(self):
        super().__init__()
        self.points = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        if "val_loss" in metrics:
            self.points.append(metrics["val_loss"])


model, curve = Net(), Curve()
train, val = DataLoader(range(32), batch_size=4, shuffle=True), DataLoader(range(8), batch_size=4)
trainer(max_epochs=4, logger=curve, enable_checkpointing=False).fit(model, train, val)
finish(model, epochs_on_curve=len(curve.points))
