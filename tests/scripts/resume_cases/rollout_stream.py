"""A stream that the module makes: each epoch fills a list on the module, yields it and clears it."""

from rig import Net, finish, trainer
from torch.utils.data import DataLoader, IterableDataset


class Rollouts(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return self.make()


class Model(Net):
    def __init__(self):
        super().__init__()
        self.collected = []

    def rollouts(self):
        self.collected += [100 * self.current_epoch + n for n in range(32)]
        yield from self.collected
        self.collected.clear()

    def train_dataloader(self):
        return DataLoader(Rollouts(self.rollouts), batch_size=4)


model = Model()
fit = trainer(max_epochs=3)
fit.fit(model)
finish(model, steps=fit.global_step)
