"""A LightningCLI script."""

import lightning as L
import probe
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel


class Model(BoringModel):
    def __init__(self, dropout: float = 0.0):
        super().__init__()
        self.layer = torch.nn.Sequential(torch.nn.Dropout(dropout), torch.nn.Linear(32, 2))


if __name__ == "__main__":
    cli = LightningCLI(Model, trainer_defaults={"callbacks": [probe.callback(L)], "default_root_dir": str(probe.OUT)})
    probe.result(cli.trainer)
