"""The model that the habit scripts share."""

import sys
from pathlib import Path

import torch
from torch import nn

sys.path.append(str(Path(__file__).parent.parent))
import probe

__all__ = ["classifier", "points", "probe"]


def points(count):
    inputs = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, (inputs.sum(dim=1) > 0).long(), torch.arange(count))


def classifier(lightning):
    class Classifier(lightning.LightningModule):
        def __init__(self, config=None, lazy=False, spare=False):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.LazyLinear(16) if lazy else nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 2))
            self.spare = nn.Linear(2, 2) if spare else None

        def forward(self, inputs):
            return self.net(inputs)

        def step(self, batch, name):
            loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
            self.log(name, loss, sync_dist=True, batch_size=len(batch[1]))
            return loss

        def training_step(self, batch, batch_idx):
            return self.step(batch, "loss")

        def validation_step(self, batch, batch_idx):
            self.step(batch, "val_loss")

        def test_step(self, batch, batch_idx):
            self.step(batch, "test_loss")

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    return Classifier
