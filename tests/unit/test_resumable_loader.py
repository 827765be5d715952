"""A loader that is saved after any batch, and loaded into a new one, goes on with the batches that would have come."""

import itertools
import pickle
import random
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hpcjobs.runs.exactness import Reason
from hpcjobs.training.loaders import draws
from hpcjobs.training.loaders.choosing import resumable_type
from hpcjobs.training.loaders.map_style import MapLoader
from hpcjobs.training.loaders.streams import StatefulLoader, StreamLoader
from hpcjobs.training.script_state.script_state import ScriptState
from hpcjobs.training.script_state.walk import Area, Root
from hpcjobs.training.values import rng


class Noisy(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(1).item()])


class Drawing:
    def __iter__(self):
        return (int(torch.randint(10, ())) for _ in range(10))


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


class Endless:
    def __init__(self):
        self.batches = (torch.tensor([number, random.random()]) for number in itertools.count())

    def __iter__(self):
        return itertools.islice(self.batches, 5)


LOADERS = {
    "shuffle": (MapLoader, lambda: DataLoader(Noisy(), 2, shuffle=True)),
    "generator": (MapLoader, lambda: DataLoader(Noisy(), 2, shuffle=True, generator=torch.Generator().manual_seed(1))),
    "workers": (MapLoader, lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=2)),
    "persistent": (MapLoader, lambda: DataLoader(Noisy(), 2, shuffle=True, num_workers=3, persistent_workers=True)),
    "drawing sampler": (MapLoader, lambda: DataLoader(Noisy(), 2, sampler=Drawing())),
    "unbatched": (MapLoader, lambda: DataLoader(Noisy(), None, sampler=[3, 1, 4, 1, 5])),
    "stream": (StreamLoader, lambda: DataLoader(Shuffling(random.Random(1)), 2)),
    "stream with workers": (
        StreamLoader,
        lambda: DataLoader(Shuffling(random.Random(1)), 2, num_workers=2, persistent_workers=True),
    ),
    "stateful": (StatefulLoader, Counting),
    "endless": (StreamLoader, Endless),
}


def with_a_model(batches, count):
    """Between two batches, a model draws from the same generators."""
    batches = itertools.islice(batches, count)
    return [(batch.tolist(), random.random(), np.random.randn(), torch.rand(1).item()) for batch in batches]


@pytest.fixture(autouse=True)
def no_iterator_in_a_cycle():
    """torch waits 5 s for each worker of an iterator that the garbage collector finds."""
    yield
    while Attempt.made:
        (attempt := Attempt.made.pop()).resumable.close()
        vars(attempt.resumable.loader)["_iterator"] = None


class Attempt:
    """One process's loader, and the little that it needs of the engine."""

    made: ClassVar = []

    def __init__(self, loader, has_time=True):
        self.made.append(self)
        self.state = ScriptState(lambda: [Root("loader", loader, Area.ORDER)])
        self.state.note_built(with_globals=False)
        self.resumable = resumable_type(loader)(loader, self.state)
        self.set_epoch = self.expect = lambda *_: None
        self.passed_a_batch, self.load = lambda: has_time, self.state.load

    def take(self, epoch, count):
        self.resumable.begin_epoch(epoch)
        return self.go_on(count)

    def go_on(self, count):
        return with_a_model(self.resumable, count)

    def resume_from(self, earlier, epoch):
        snapshot, position = pickle.loads(pickle.dumps((earlier.state.capture(), earlier.resumable.state_dict())))
        rng.seed_all(99)
        self.resumable.begin_epoch(epoch)
        self.resumable.go_to(position, self, is_over=False, in_full=False, insist=True)
        self.state.load(snapshot)
        self.resumable.load_own_state()
        rng.restore(position["rng"])
        return self.resumable.problem


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("done", [1, 2, 4])
@pytest.mark.parametrize("name", LOADERS)
def test_it_goes_on_from_any_batch_as_the_bare_loader_does(name, done):
    kind, make = LOADERS[name]
    bare, before, after = make(), Attempt(make()), Attempt(make())
    assert type(before.resumable) is kind
    rng.seed_all(1)
    expected = [with_a_model(bare, 5) for _ in range(3)]
    rng.seed_all(1)
    assert [before.take(0, 5), before.take(1, done)] == [expected[0], expected[1][:done]]
    assert after.resume_from(before, 1) is None
    assert [after.go_on(5 - done), after.take(2, 5)] == [expected[1][done:], expected[2]]


def test_no_skipped_sample_is_loaded(monkeypatch):
    loaded = []
    monkeypatch.setattr(Noisy, "__getitem__", loaded.append)
    before, after = (Attempt(DataLoader(Noisy(), 2, shuffle=True, collate_fn=np.array)) for _ in range(2))
    before.take(0, 3)
    after.resume_from(before, 0)
    after.go_on(2)
    assert sorted(loaded) == list(range(10))


def test_another_number_of_workers_is_reported():
    before, after = (Attempt(DataLoader(Noisy(), 2, num_workers=workers)) for workers in (2, 1))
    before.take(0, 3)
    assert after.resume_from(before, 0) is Reason.OTHER_WORKERS


def test_a_stream_with_too_many_draws_to_record_is_reported(monkeypatch):
    monkeypatch.setattr(draws, "MOST_RECORDS", 2)
    before, after = (Attempt(DataLoader(Shuffling(random.Random(1)), 2)) for _ in range(2))
    before.take(0, 4)
    assert after.resume_from(before, 0) is Reason.DRAWS_NOT_RECORDED


def test_a_stream_that_does_not_repeat_is_reported():
    before, after = (Attempt(DataLoader(Shuffling(random.SystemRandom()), 2)) for _ in range(2))
    before.take(0, 4)
    assert after.resume_from(before, 0) is Reason.DATA_DIFFERS and len(after.go_on(5)) == 1


def test_a_replay_that_would_take_too_long_is_given_up():
    before, after = Attempt(Endless()), Attempt(Endless(), has_time=False)
    before.take(0, 5), before.take(1, 2)
    assert after.resume_from(before, 1) is Reason.REPLAY_TOO_SLOW
