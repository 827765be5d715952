"""An epoch hook raises a difficulty, in place. The argument says where that is kept.

`dataset` (add `persistent` for persistent workers), `hparams`, `config` or `tensor`.
"""

import argparse

import torch
from rig import MODE, Net, finish, trainer
from torch.utils.data import DataLoader, Dataset


class Items(Dataset):
    level = 0

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return index + 100 * self.level


class Model(Net):
    def __init__(self, weight=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.config, self.weights = argparse.Namespace(weight=1.0), torch.ones(2)

    def training_step(self, ids, index):
        penalty = self.hparams.weight * self.config.weight * self.weights[0]
        return super().training_step(ids, index) + 0.01 * penalty * self.head.weight.square().sum()

    def on_train_epoch_end(self):
        if "dataset" in MODE:
            self.trainer.train_dataloader.dataset.level += 1
        if "hparams" in MODE:
            self.hparams.weight *= 2
        if "config" in MODE:
            self.config.weight *= 2
        if "tensor" in MODE:
            self.weights[0] *= 2


options = {"num_workers": 1, "persistent_workers": True} if "persistent" in MODE else {}
model = Model()
trainer(max_epochs=4).fit(model, DataLoader(Items(), batch_size=4, shuffle=True, **options))
finish(model)
