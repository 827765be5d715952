"""An epoch is the next eight batches of one generator that never starts over. `sized` gives it a length."""

import itertools

import torch
from rig import MODE, Net, finish, trainer


def forever():
    for first in itertools.count(0, 4):
        yield torch.arange(first, first + 4) % 100


class NextEight:
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return itertools.islice(self.source, 8)


class SizedNextEight(NextEight):
    def __len__(self):
        return 8


model = Net()
trainer(max_epochs=4).fit(model, (SizedNextEight if "sized" in MODE else NextEight)(forever()))
finish(model)
