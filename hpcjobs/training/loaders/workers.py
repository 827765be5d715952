"""The random generators of a DataLoader's workers. They are recorded as they are, and set again on a resume.

Each worker writes its generators to a file in memory, at the start of a pass and after each batch. The rank reads that
only when it saves.
"""

import functools
import io
import os
import pickle
import struct
import time
from collections.abc import Callable
from multiprocessing.reduction import DupFd
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data.dataloader import _DatasetKind

from hpcjobs.debug import ignoring
from hpcjobs.libraries.patching import around
from hpcjobs.node.shared_state import anonymous_file
from hpcjobs.training.rank import worker_signals
from hpcjobs.training.rank.seeds import derive
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.module_roots import generators_in, scripts_modules
from hpcjobs.training.script_state.walk import parts_of
from hpcjobs.training.values import rng

States = list[bytes | None]  # by worker; None for one that is as it was seeded
_HEADER = struct.Struct("qqq")  # the pass, the batches made in it, and the length of what follows
_SLOT = 1 << 20  # bytes, of which only those that are written take memory
_TO_SET, _AT_START, _RING = range(3)
_WAIT_SECONDS = 10


class NoIndex:
    """A worker makes no batch of it. It lets a resumed pass begin with another worker than the first."""


class _Slots:
    def __init__(self, descriptor: Any, ring: int) -> None:
        self._file, self._ring = io.FileIO(descriptor if type(descriptor) is int else descriptor.detach(), "r+"), ring

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slots, (DupFd(self._file.fileno()), self._ring)

    def __del__(self) -> None:
        self._file.close()

    def _offset(self, worker: int, batches: int | None) -> int:
        slot = _TO_SET if batches is None else _RING + batches % self._ring if batches else _AT_START
        return (worker * (_RING + self._ring) + slot) * _SLOT

    def write(self, worker: int, number: int, batches: int | None, state: bytes) -> None:
        """Without `batches`, it is what the worker is to begin that pass with."""
        offset, state = self._offset(worker, batches), state if len(state) <= _SLOT - _HEADER.size else b""
        os.pwrite(self._file.fileno(), state, offset + _HEADER.size)
        os.pwrite(self._file.fileno(), _HEADER.pack(number, batches or 0, len(state)), offset)

    def read(self, worker: int, number: int, batches: int | None) -> bytes | None:
        offset = self._offset(worker, batches)
        *key, length = _HEADER.unpack(os.pread(self._file.fileno(), _HEADER.size, offset).ljust(_HEADER.size, b"\0"))
        return os.pread(self._file.fileno(), length, offset + _HEADER.size) if key == [number, batches or 0] else None


class Workers:
    """The rank's side, for one set of worker processes."""

    def __init__(self, loader: DataLoader) -> None:
        self.count, self.passes = loader.num_workers, 0
        os.set_inheritable(descriptor := anonymous_file(), False)
        self._slots = _Slots(descriptor, (loader.prefetch_factor or 2) + 4)
        self.start = functools.partial(_start, self._slots, loader.worker_init_fn, loader.collate_fn)

    def begin_pass(self, states: States | int | None) -> int:
        """A number in place of the states is the seed that format 4 gave each pass."""
        self.passes += 1
        for worker, state in enumerate([pickle.dumps(states)] * self.count if type(states) is int else states or ()):  # type: ignore[arg-type]
            if state:
                self._slots.write(worker, self.passes, None, state)
        return self.passes

    def states(self, number: int, batches: list[int]) -> States:
        """Return each worker's state in that pass, after so many batches of its own."""
        return [self._state(worker, number, count) or None for worker, count in enumerate(batches)]

    def _state(self, worker: int, number: int, batches: int) -> bytes | None:
        if batches:
            return self._slots.read(worker, number, batches)
        if (given := self._slots.read(worker, number, None)) or number == 1:
            return given
        deadline = time.monotonic() + _WAIT_SECONDS  # it has said that it begins the pass, and writes this next
        while (state := self._slots.read(worker, number, 0)) is None and number == self.passes:
            if time.monotonic() > deadline:
                break
            time.sleep(0.001)
        return state


def digest_of_next(iterator: Any) -> str | None:
    """Look at the batch that the workers have made ahead, and leave it there. Return None if there is none."""
    tasks, deadline = getattr(iterator, "_task_info", {}), time.monotonic() + _WAIT_SECONDS
    if not tasks or iterator._shutdown or not vars(iterator).get("_in_order", True):
        return None
    with ignoring(RuntimeError):  # a worker has died, which its next batch shows too
        while len(tasks.get(iterator._rcvd_idx, ())) == 1 and time.monotonic() < deadline:
            has_come, answer = iterator._try_get_data(0.1)
            if has_come and type(answer[1]).__name__ == "_IterableDatasetStopIteration":
                iterator._data_queue.put(answer)
                return None
            if has_come:
                iterator._tasks_outstanding -= 1
                tasks[answer[0]] += (answer[1],)
    return next(map(digest, tasks.get(iterator._rcvd_idx, ())[1:]), None)


def _start(slots: _Slots, script_init: Callable[[int], None] | None, collate: Any, number: int) -> None:
    worker_signals.shield()  # a spawned worker has not inherited this
    if script_init:
        script_init(number)
    around(_DatasetKind, "create_fetcher")(_Worker(slots, number, collate).begin_pass)


class _Worker:
    def __init__(self, slots: _Slots, number: int, collate: Any) -> None:
        self._slots, self._number, self._dataset = slots, number, getattr(get_worker_info(), "dataset", None)
        self._passes = self._batches = 0
        self._own: dict[Any, Any] = dict(enumerate(filter(rng.is_generator, parts_of([self._dataset, collate]))))
        for root in scripts_modules():
            self._own |= {(root.name, name): each for name, each in generators_in(root.value).items()}
        self._as_seeded, self._first_seed = self._read(), torch.initial_seed()

    def _read(self) -> tuple[rng.States, dict[Any, bytes]]:
        return rng.capture(), {key: rng.pickled_state(each) for key, each in self._own.items()}

    def _record(self) -> None:
        state = b"" if (now := self._read()) == self._as_seeded else pickle.dumps(now, 4)
        self._slots.write(self._number, self._passes, self._batches, state)

    def _set(self, state: Any) -> None:
        if type(state) is int:
            return rng.seed_all(derive(state, self._first_seed, self._number))
        rng.restore(state[0])
        for key in state[1].keys() & self._own.keys():
            rng.set_state(self._own[key], pickle.loads(state[1][key]))
        return None

    def begin_pass(self, create: Callable[..., Any], kind: int, dataset: Any, *args: Any) -> Any:
        if dataset is not self._dataset:  # a loader inside the data set
            return create(kind, dataset, *args)
        self._passes, self._batches = self._passes + 1, 0
        if state := self._slots.read(self._number, self._passes, None):
            self._set(pickle.loads(state))
        self._record()
        fetcher = create(kind, dataset, *args)
        if not isinstance(dataset, IterableDataset):  # a stream is read again from the start of its pass
            fetcher.fetch = functools.partial(self._fetch, fetcher.fetch)
        return fetcher

    def _fetch(self, fetch: Callable[[Any], Any], index: Any) -> Any:
        if index is NoIndex:
            return None
        try:
            return fetch(index)
        finally:
            self._batches += 1
            self._record()
