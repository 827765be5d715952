"""Wrap one training loader so that its position can be saved and found again.

An epoch has several passes over a loader when a short one is cycled. In stored states a pass is called a "lap".
"""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from hpcjobs.debug import ignoring
from hpcjobs.training.dataloading.loader_state import LoaderState, generators_of, parts_of
from hpcjobs.training.dataloading.sampler_proxy import NotForWorkers, SamplerProxy, Seeded, seed_batch
from hpcjobs.training.process.seeds import Seeds, derive
from hpcjobs.training.state import rng
from hpcjobs.training.state.digests import digest

Position = dict[str, Any]


class ResumableLoader(NotForWorkers):
    """An iterator over one loader. Each subclass has its own way to get back to a position."""

    def __init__(self, loader: Any, seeds: Callable[[], Seeds], report_inexact: Callable[[str], None]) -> None:
        self.loader = loader
        self._seeds, self._report_inexact = seeds, report_inexact
        self._state = LoaderState(loader)
        self._state_at_pass_start: Any = None
        self._epoch, self.pass_number, self._position = 0, -1, 0
        self._batches: Iterator[Any] | None = None
        self._loaded: Position | None = None

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self.pass_number, self._loaded = epoch, -1, None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "ResumableLoader":
        """Begin a pass. Nothing is loaded until a batch is asked for, which is after `set_epoch`."""
        self.close()
        if self._loaded:
            self.pass_number, self._position = self._loaded["lap"], self._loaded["position"]
        else:
            self.pass_number, self._position = self.pass_number + 1, 0
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._state_at_pass_start = self._state.state_dict()
            loaded, self._loaded = self._loaded, None
            self._batches = self._open(loaded or {})
        batch = next(self._batches)
        self._position += 1
        return batch

    def close(self) -> None:
        self._batches = None

    def state_dict(self) -> Position:
        """Return the position, such that loading it is followed by the same next batch."""
        if self._loaded:
            return self._loaded
        state = self._state.state_dict() if self._batches is None else self._state_at_pass_start
        return {"lap": self.pass_number, "position": self._position, "state": state}

    def state_between_epochs(self) -> Position:
        return {"state": self._state.state_dict()}

    def load_state_dict(self, state: Position) -> None:
        self._state.load_state_dict(state["state"])
        self._loaded = state if "position" in state else None

    def _open(self, loaded: Position) -> Iterator[Any]:
        """Return this pass's batches from the current position on."""
        raise NotImplementedError

    def _seed(self, base: int, *parts: object) -> int:
        return derive(base, self._epoch, self.pass_number, *parts)


class MapLoader(ResumableLoader):
    """A DataLoader over a map-style data set. It resumes by skipping indices, and loads nothing twice.

    Every batch is made under a seed of its own, so augmentation does not depend on which worker
    makes it, or on where that worker started.
    """

    _proxy: SamplerProxy | None = None

    def _open(self, loaded: Position) -> Iterator[Any]:
        self._proxy = self._proxy or SamplerProxy(self.loader, self._indices, self._seeds().own)
        self._first = self._position
        parts = parts_of(self.loader).values()
        # Ranks that split one order between them must all draw that same order.
        is_split = any(isinstance(part, DistributedSampler) for part in parts)
        self._order_seed = self._seed(self._seeds().shared if is_split else self._seeds().own)
        self._batch_seed = self._seed(self._seeds().own, self._seeds().rank)
        with rng.fork(), self._proxy.applied():
            batches = iter(self.loader)
        return batches if self.loader.num_workers else self._made_here(batches)

    def _indices(self, sampler: Iterable[Any]) -> Iterator[Any]:
        streams = rng.PrivateRng(self._order_seed)
        with streams.in_use():
            indices = _after(self._first, sampler)
        draws_once = _draws_only_at_start(sampler)
        for number in itertools.count(self._first):
            with contextlib.nullcontext() if draws_once and number > self._first else streams.in_use():
                index = next(indices, self)
            if index is self:
                return
            yield Seeded(index, derive(self._batch_seed, number)) if self.loader.num_workers else index

    def _made_here(self, batches: Iterator[Any]) -> Iterator[Any]:
        own = generators_of(self.loader.dataset)
        for number in itertools.count(self._first):
            with rng.fork():
                seed_batch(derive(self._batch_seed, number), own)
                batch = next(batches, self)
            if batch is self:
                return
            yield batch


def _after(batches: int, sampler: Iterable[Any]) -> Iterator[Any]:
    if type(sampler) is BatchSampler:  # skipping bare indices is quicker than gathering them into batches first
        rest = itertools.islice(sampler.sampler, batches * sampler.batch_size, None)
        return iter(BatchSampler(rest, sampler.batch_size, sampler.drop_last))
    return itertools.islice(sampler, batches, None)


def _draws_only_at_start(sampler: Any) -> bool:
    """Return whether it is made of torch's own samplers, which leave the global streams alone after one index."""
    is_torchs = getattr(type(sampler).__iter__, "__module__", "").startswith("torch.utils.data.")
    return is_torchs and (not isinstance(sampler, BatchSampler) or _draws_only_at_start(sampler.sampler))


class StatefulLoader(ResumableLoader):
    """A loader that saves its own position with `state_dict`."""

    def state_dict(self) -> Position:
        if self._loaded:
            return self._loaded
        own = copy.deepcopy(self.loader.state_dict())
        return {"lap": self.pass_number, "position": self._position, "state": {}, "own": own}

    def state_between_epochs(self) -> Position:
        return {"state": {}, "own": self.loader.state_dict()}

    def load_state_dict(self, state: Position) -> None:
        super().load_state_dict(state)
        self.loader.load_state_dict(state["own"])

    def _open(self, loaded: Position) -> Iterator[Any]:
        own = self._seeds().own
        with rng.fork(self._seed(own)):
            batches = iter(self.loader)
        for number in itertools.count(self._position):
            with rng.fork(self._seed(own, number)):
                batch = next(batches, self)
            if batch is self:
                return
            yield batch


class StreamLoader(ResumableLoader):
    """Any other iterable. It resumes by replay, and fingerprints show whether the replay is faithful."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._persistent = persistent_loaders(self.loader)
        self._proxies: list[SamplerProxy] = []
        self._fingerprints: list[str] = []  # of batches 1, 2, 4, 8, …
        self._passes_opened = 0
        self._passes_to_make_up = 0
        self._pass_length: int | None = None

    def state_dict(self) -> Position:
        if self._loaded:
            return self._loaded
        is_open = self._batches is not None
        return {
            **super().state_dict(),
            "laps_before": self._passes_opened - is_open,
            "lap_length": self._pass_length,
            "fingerprints": list(self._fingerprints) if is_open else [],
        }

    def state_between_epochs(self) -> Position:
        return {
            **super().state_between_epochs(),
            "laps_before": self._passes_opened,
            "lap_length": self._pass_length,
        }

    def load_state_dict(self, state: Position) -> None:
        super().load_state_dict(state)
        self._passes_opened = self._passes_to_make_up = state["laps_before"]
        self._pass_length = state["lap_length"]

    def _open(self, loaded: Position) -> Iterator[Any]:
        self._proxies = self._proxies or [
            SamplerProxy(loader, self._tagged, self._seeds().own) for loader in self._persistent
        ]
        self._make_up_passes()
        self._passes_opened += 1
        return self._skip_seen(self._stream(), self._position, loaded.get("fingerprints", []))

    def _make_up_passes(self) -> None:
        """Persistent workers count passes in their own copies of the data set, which we cannot reach."""
        for _ in range(self._passes_to_make_up if self._persistent else 0):
            next(self._stream(), None)
            self._state.load_state_dict(self._state_at_pass_start)
        self._passes_to_make_up = 0

    def _tagged(self, sampler: Iterable[Any]) -> Iterator[Any]:
        # Left alone, a persistent worker's generators would run on from the pass before.
        seed = self._seed(self._seeds().own, next(self._rounds), self._passes_to_make_up)
        yield from (Seeded(index, seed, once=True) for index in sampler)

    def _stream(self) -> Iterator[Any]:
        streams = rng.PrivateRng(self._seed(self._seeds().own))
        self._rounds = itertools.count()
        self._fingerprints = []
        batches = None
        for number in itertools.count(1):
            with streams.in_use(), contextlib.ExitStack() as stack:
                for proxy in self._proxies:
                    stack.enter_context(proxy.applied())
                batches = iter(self.loader) if batches is None else batches
                batch = next(batches, self)
            if batch is self:
                self._pass_length = number - 1
                return
            if number.bit_count() == 1:
                self._fingerprints.append(digest(batch))
            yield batch

    def _skip_seen(self, stream: Iterator[Any], seen: int, fingerprints: list[str]) -> Iterator[Any]:
        for batch in itertools.islice(stream, seen):
            if all(now == then for now, then in zip(self._fingerprints, fingerprints, strict=False)):
                continue
            self._report_inexact(
                "The training data does not repeat itself, so the rest of the interrupted epoch had other "
                "batches. For an exact resume, pass seed= to WebDataset's shuffle, seed the stream's own "
                "generators, or use hpcjobs.data.shards."
            )
            fingerprints = []
            # Only where the epoch's length is unknown must batches be dropped to get their number right.
            if length := self._known_length():
                yield from itertools.islice(itertools.chain([batch], stream), max(length - seen, 0))
                return
        yield from stream

    def _known_length(self) -> int | None:
        with ignoring(TypeError, NotImplementedError):
            return len(self.loader)
        set_by_with_epoch = getattr(self.loader, "nsamples", 0)
        return set_by_with_epoch if set_by_with_epoch > 0 else self._pass_length


def persistent_loaders(loader: Any) -> list[DataLoader]:
    return [part for part in parts_of(loader).values() if isinstance(part, DataLoader) and part.persistent_workers]


def resumable_type(loader: Any) -> type[ResumableLoader]:
    is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        # torchdata's loader would restore its place, but not what its workers draw for augmentation.
        is_torchs_own = type(loader).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")
        if is_torchs_own and not (is_stateful and hasattr(loader.dataset, "state_dict")):
            return MapLoader
    return StatefulLoader if is_stateful else StreamLoader
