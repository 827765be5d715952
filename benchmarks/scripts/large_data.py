"""A tiny model beside a large data set in memory. It prints how long each save keeps training waiting."""

import statistics
import sys
import time

import lightning as L
import numpy as np
import torch

MILLIONS = 10_000_000


class Items(torch.utils.data.Dataset):
    def __init__(self, **held):
        vars(self).update(held)

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return float(index)


MAKE = {
    "small": Items,
    "paths": lambda: Items(
        paths=[f"images/{n}.jpg" for n in range(MILLIONS)], labels=[n % 99 for n in range(MILLIONS)]
    ),
    "pairs": lambda: Items(samples=[(f"images/{n}.jpg", n % 99) for n in range(MILLIONS)]),
    "records": lambda: Items(records={n: {"label": n % 99} for n in range(MILLIONS)}),
    "array": lambda: Items(images=np.ones(1 << 30, np.float32), labels=np.arange(MILLIONS)),
    "tensors": lambda: Items(images=[torch.ones(5400) for _ in range(100_000)]),
    "parts": lambda: torch.utils.data.ConcatDataset([Items(names=list(map(str, range(5000)))) for _ in range(2000)]),
}


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, index):
        time.sleep(0.02)
        TIMES.append(time.perf_counter())
        return (self.weight * batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-9)


TIMES = []
options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
L.Trainer(max_steps=201, **options).fit(Model(), torch.utils.data.DataLoader(MAKE[sys.argv[1]]()))
periods = np.diff(TIMES)
for period in periods[19::20]:
    print("save took", 1000 * (period - statistics.median(periods)))
