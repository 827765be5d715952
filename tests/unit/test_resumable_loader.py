"""A loader that is saved after any batch, and loaded into a new one, goes on with the batches that would have come."""

import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hpcjobs.training.dataloading.resumable import MapLoader, StatefulLoader, StreamLoader, resumable_type
from hpcjobs.training.process.seeds import Seeds


class Noisy(Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 10

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(1).item()])


class Shuffling(IterableDataset):
    def __init__(self, generator):
        self.items, self.generator, self.passes = list(range(10)), generator, 0

    def __iter__(self):
        self.passes += 1
        self.generator.shuffle(self.items)
        return (torch.tensor([item, self.passes, random.random()]) for item in self.items)


class Counting:
    def __init__(self):
        self.done = 0

    def __iter__(self):
        while True:
            self.done += 1
            yield torch.tensor([self.done, random.random()])

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


LOADERS = {
    "shuffle": (MapLoader, lambda: DataLoader(Noisy(), 2, shuffle=True)),
    "generator": (MapLoader, lambda: DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))),
    "unbatched": (MapLoader, lambda: DataLoader(Noisy(), None, sampler=[3, 1, 4, 1, 5])),
    "stream": (StreamLoader, lambda: DataLoader(Shuffling(random.Random(1)), 2)),
    "stateful": (StatefulLoader, Counting),
}


def wrap(loader, reports):
    return resumable_type(loader)(loader, lambda: Seeds(1, 2, 0), reports.append)


def take(resumable, epoch, count, state=None):
    resumable.begin_epoch(epoch)
    if state:
        resumable.load_state_dict(pickle.loads(pickle.dumps(state)))
    return [batch.tolist() for batch in itertools.islice(resumable, count)]


@pytest.mark.parametrize("done", [1, 2, 4])
@pytest.mark.parametrize("name", LOADERS)
def test_it_goes_on_from_any_batch(name, done):
    kind, make = LOADERS[name]
    straight, before, after = (wrap(make(), reports := []) for _ in range(3))
    assert type(straight) is kind
    expected = [take(straight, epoch, 5) for epoch in range(3)]
    assert expected[0] != expected[1]
    assert [take(before, 0, 5), take(before, 1, done)] == [expected[0], expected[1][:done]]
    assert take(after, 1, 5 - done, before.state_dict()) == expected[1][done:]
    assert take(after, 2, 5) == expected[2] and not reports


def test_no_skipped_sample_is_loaded():
    before, after = (wrap(LOADERS["shuffle"][1](), []) for _ in range(2))
    take(before, 0, 3)
    take(after, 0, 2, before.state_dict())
    assert sorted(before.loader.dataset.loaded + after.loader.dataset.loaded) == list(range(10))


def test_workers_make_the_same_batches_as_the_rank():
    here, there = (wrap(DataLoader(Noisy(), 2, shuffle=True, num_workers=workers), []) for workers in (0, 2))
    assert take(here, 0, 5) == take(there, 0, 5)


@pytest.mark.parametrize("name", LOADERS)
def test_loading_leaves_the_models_random_numbers_alone(name):
    resumable, state = wrap(LOADERS[name][1](), []), (random.getstate(), torch.get_rng_state().tolist())
    take(resumable, 0, 3)
    assert (random.getstate(), torch.get_rng_state().tolist()) == state


def test_a_stream_that_does_not_repeat_is_reported():
    reports = []
    before, after = (wrap(DataLoader(Shuffling(random.SystemRandom()), 2), reports) for _ in range(2))
    take(before, 0, 4)
    assert len(take(after, 0, 5, before.state_dict())) == 1
    assert len(reports) == 1 and "does not repeat itself" in reports[0]
