"""It seeds itself, and draws in its model, its data set and its validation. Its argument is the number of workers."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch

OUT = Path(os.environ["OUT"])


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.rand(4) + index + random.random() + np.random.rand()


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

    def training_step(self, batch, index):
        if self.global_step in (1, 7) and self.global_rank == 0 and "HPCJOBS_ATTEMPT" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.net(batch).square().mean()

    def validation_step(self, batch, index):
        torch.rand(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


L.seed_everything(3, workers=True)
model, workers = Model(), int(sys.argv[1])
loaders = [torch.utils.data.DataLoader(Noisy(), 3, shuffle=each, num_workers=workers) for each in (True, False)]
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
(trainer := L.Trainer(accelerator="cpu", devices=2, max_epochs=3, **quiet)).fit(model, *loaders)
(OUT / f"weights-{trainer.global_rank}").write_text(json.dumps([each.tolist() for each in model.parameters()]))
