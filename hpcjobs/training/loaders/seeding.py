"""Control a DataLoader's order and its workers' seeds, without replacing the loader or its data set."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hpcjobs.training.rank import worker_signals
from hpcjobs.training.rank.seeds import derive
from hpcjobs.training.script_state.walk import parts_of
from hpcjobs.training.values import rng


def seed_webdataset(parts: list[Any]) -> None:
    """Its unseeded stages would take a seed from the clock. They get one from Python's generator, which we seed."""
    if (webdataset := sys.modules.get("webdataset")) is None:
        return
    for part in parts:
        if isinstance(part, webdataset.filters.FilterFunction) and part.f is webdataset.shuffle.f:
            if len(part.args) < 3 and part.kw.get("seed") is None and part.kw.get("rng") is None:
                part.f = _shuffle
        elif isinstance(part, webdataset.ResampledShards) and not part.deterministic:
            part.deterministic, part.worker_seed = True, _draw_seed


def _draw_seed() -> int:
    # The script may have seeded all ranks alike, but each must draw other shards.
    return derive(random.getrandbits(64), os.environ.get("RANK", "0"))


def _shuffle(samples: Iterator[Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    import webdataset

    yield from webdataset.shuffle.f(samples, *args, **{**kwargs, "seed": _draw_seed()})


class NotForWorkers:
    """A spawned worker is sent all that its data set refers to, which may be the Trainer. It has no use for ours."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


class _Generator(NotForWorkers, torch.Generator):
    """torch's own does not survive being sent."""


class Seeded:
    """An index on its way to a worker. Unpickling it seeds that worker and yields the bare index."""

    def __init__(self, index: Any, seed: int, once: bool = False) -> None:
        self._arguments = (index, seed, once)

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


class _Worker:
    """What a worker process remembers between batches."""

    own_generators: list[Any] | None = None
    collate: Sequence[Any] = ()
    first_seed: int | None = None
    last_seed: int | None = None


def _seed_worker(index: Any, seed: int, once: bool) -> Any:
    info = get_worker_info()
    if info is None:
        return index
    if _Worker.own_generators is None:
        # A stream's own generator may be how its workers agree to divide the data.
        is_stream = isinstance(info.dataset, IterableDataset)
        _Worker.own_generators = [] if is_stream else generators_of([info.dataset, *_Worker.collate])
    if not once:
        seed_batch(seed, _Worker.own_generators)
    elif seed != _Worker.last_seed:
        # The first seed keeps whatever distinction the script's worker_init_fn drew between workers.
        _Worker.first_seed = _Worker.first_seed or torch.initial_seed()
        _Worker.last_seed = seed
        seed_batch(derive(seed, _Worker.first_seed, info.id), _Worker.own_generators)
    return index


def generators_of(root: Any) -> list[Any]:
    return [part for part in parts_of(root) if rng.is_generator(part)]


def seed_batch(seed: int, own_generators: list[Any]) -> None:
    rng.seed_all(seed, for_data=True)
    for number, generator in enumerate(own_generators):
        rng.reseed(generator, derive(seed, number))


def _start_worker(script_init: Callable[[int], None] | None, collate: Any, worker_id: int) -> None:
    _Worker.collate = [collate]
    worker_signals.shield()  # a spawned worker has not inherited this
    if script_init:
        script_init(worker_id)


class SamplerProxy(NotForWorkers):
    """Stands in for a loader's sampler while the loader makes an iterator. `indices` wraps the real one."""

    def __init__(self, loader: DataLoader, indices: Callable[[Iterable[Any]], Iterator[Any]], seed: int) -> None:
        self._loader, self._indices, self._seed = loader, indices, seed
        self._slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._real = getattr(loader, self._slot)
        self._applied_before = False

    def __iter__(self) -> Iterator[Any]:
        return self._indices(self._real)

    def __len__(self) -> int:
        return len(self._real)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        attributes = vars(self._loader)  # DataLoader forbids plain assignment
        if not self._applied_before and attributes.get("_iterator") is not None:
            # The script peeked at a batch, and persistent workers still follow the real sampler.
            attributes.update(_iterator=None, _initial_iter_for_state_dict=False)  # the second is torchdata's
        self._applied_before = True
        self._real = attributes[self._slot]
        ours = {
            self._slot: self,
            # The workers' base seed is drawn once a process, which would shift a shared generator.
            "generator": _Generator(torch.empty(0).device).manual_seed(self._seed),
            "worker_init_fn": functools.partial(_start_worker, self._loader.worker_init_fn, self._loader.collate_fn),
        }
        theirs = {name: attributes[name] for name in ours}
        attributes.update(ours)
        try:
            yield
        finally:
            attributes.update(theirs)
