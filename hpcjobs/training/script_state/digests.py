"""Short fingerprints of batches and states, to tell whether two are the same bit for bit."""

import collections
import hashlib
import io
import itertools
import logging
import pickle
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from hpcjobs.redaction import SECRETS
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.advancing import held_by
from hpcjobs.training.script_state.kinds import Kind, kind_of
from hpcjobs.training.values import rng, secrets

Names = Callable[[Any], str | None]

PLAIN = frozenset({int, float, str, bool, bytes, type(None)})
_DEEPEST = 40
_LONGEST_WITH_A_SECRET = 1 << 16  # a search of longer texts would slow each save
# How much of a large object a sample reads.
_ITEMS, _INNER_ITEMS, _ELEMENTS, _OBJECTS = 32, 8, 1024, 400


def digest(value: Any) -> str | None:
    """Return None if the value holds something that cannot be read. That must not pass for equal."""
    reading = Reading(value)
    return None if reading.is_incomplete else reading.digest


class Reading:
    """One pass over a value and all that it holds. A sample costs little whatever the size, and estimates the size.

    Objects for which `names` has a name are read as that name. Without `libraries`, only the class of a library's
    object is read.
    """

    def __init__(self, value: Any, sample: bool = False, names: Names | None = None, libraries: bool = True) -> None:
        self._sample, self._names, self._libraries = sample, names, libraries
        self._hasher = hashlib.sha1(usedforsecurity=False)
        self._inside: set[int] = set()
        self.objects_read = self.longest_text = 0
        self.objects = self.bytes = 0.0  # in the whole value
        self.is_plain = True  # only builtin containers, numbers and strings
        self.is_sampled = self.is_cut_short = False
        self.has_failed = False  # something would not show its state
        self.is_incomplete = False  # that, or something has more to it than it shows
        self._read(value, 1.0)
        self.digest = self._hasher.hexdigest()[:16]

    def _write(self, *parts: object) -> None:
        self._hasher.update(repr(parts).encode(errors="replace"))

    def _read(self, value: Any, scale: float) -> None:
        self.objects_read += 1
        self.objects += scale
        self.bytes += 16 * scale
        cls = type(value)
        if self._inside and self._names and (name := self._names(value)):
            self.is_plain = False
            return self._write(name)
        # Renewing a secret changes no digest.
        if SECRETS and cls in secrets.TEXTS and len(value) <= _LONGEST_WITH_A_SECRET and SECRETS.are_in(value):
            return self._read_text(SECRETS.hidden(secrets.as_str(value)), scale)
        if isinstance(value, str | bytes):
            return self._read_text(value, scale)
        if cls in PLAIN:
            return self._write(value)
        if id(value) in self._inside:
            return self._write("cycle")
        if len(self._inside) > _DEEPEST or (self._sample and self.objects_read > _OBJECTS):
            self.is_sampled = self.is_incomplete = self.is_cut_short = True
            return None
        self.is_plain &= cls in (list, tuple, dict)
        self._inside.add(id(value))
        try:
            return self._read_by_kind(value, kind_of(value), scale)
        except Exception:  # whatever a library's own code may raise
            self.is_incomplete = self.has_failed = True
        finally:
            self._inside.remove(id(value))

    def _read_text(self, text: str | bytes, scale: float) -> None:
        self.bytes, self.longest_text = self.bytes + len(text) * scale, max(self.longest_text, len(text))
        if isinstance(text, str) and text.startswith("/") and "\n" not in text:
            text = text.rpartition("/")[2]  # folders on a node's own disk have new names in each job
        if self._sample and len(text) > _ELEMENTS:
            self.is_sampled, text = True, text[:: len(text) // _ELEMENTS + 1]
        self._write(type(text).__name__, len(text))
        self._hasher.update(text.encode(errors="replace") if isinstance(text, str) else text)

    def _read_by_kind(self, value: Any, kind: Kind, scale: float) -> None:
        if kind is Kind.ARRAY or isinstance(value, pickle.PickleBuffer | memoryview):
            self._read_array(value, scale)
        elif kind is Kind.CONTAINER or isinstance(value, tuple | frozenset):
            self._read_items(value, scale)
        elif kind is Kind.GROUP:
            self._read(kinds.members(value), scale)
        elif kind is Kind.RANDOM:
            self._hasher.update(digest_of_generator(value).encode())
        elif kind is Kind.RUNNING:
            self.is_incomplete = True
            self._read(_position_of(value), scale)
        elif isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
            self._write(getattr(value, "__qualname__", value.__name__))
            self._read(getattr(value, "__closure__", None), scale)
        elif isinstance(value, np.generic | int | float | torch.dtype | torch.layout | np.dtype):
            self._write(value)
        elif isinstance(value, torch.Tensor) and value.is_nested:
            self._read(value.unbind(), scale)
        elif isinstance(value, np.memmap | io.BytesIO) and not self._sample:
            self._read_array(value.getbuffer() if isinstance(value, io.BytesIO) else value, scale)
        elif isinstance(value, torch.device | types.CodeType) or kind is Kind.PROCESS:
            self.is_incomplete |= not isinstance(value, torch.device | types.CodeType | weakref.ref | logging.Logger)
            self._write(type(value).__name__)
        else:
            self._write(type(value).__qualname__)
            # A library's own pickling knows what counts, as with an image. For a sample it may be too slow.
            knows_best = not self._sample and not kinds.is_scripts(value) and _has_own_pickling(type(value))
            if kind is Kind.OBJECT and not knows_best and (self._libraries or kinds.is_scripts(value)):
                self._read(kinds.attributes(value), scale)
            elif self._libraries or kind is Kind.VALUE or isinstance(value, Iterator):
                self._read(_as_pickled(value), scale)

    def _read_items(self, container: Any, scale: float) -> None:
        count = len(container)
        most = (_ITEMS if len(self._inside) == 1 else _INNER_ITEMS) if self._sample else count
        if isinstance(container, dict):
            most = max(most, _ITEMS)  # an object's attributes
        self._write(count)
        if count <= most and not isinstance(container, list | tuple | collections.deque):
            pairs = kinds.items(container) if isinstance(container, dict) else ((key, None) for key in container)
            chosen: Any = [each for pair in sorted(pairs, key=lambda pair: self._order(pair[0])) for each in pair]
        elif count <= most:
            if type(container) is list and count > _ITEMS and set(map(type, container)) <= {int, float}:
                return self._write(container)  # a sampler's list may hold millions
            chosen = container
        else:
            self.is_sampled, scale = True, scale * count / most
            chosen = _some_of(container, most)
            if isinstance(container, set | frozenset):  # its order says nothing
                self.bytes, self.objects = self.bytes + 16 * scale * most, self.objects + scale * most
                return None
        for item in chosen:
            self._read(item, scale)
        return None

    def _order(self, key: Any) -> str:
        name = self._names(key) if self._names else None
        return name or (repr(key) if type(key) in PLAIN else Reading(key, self._sample).digest)

    def _read_array(self, array: Any, scale: float) -> None:
        if not isinstance(array, torch.Tensor | np.ndarray):
            array = np.frombuffer(array.raw() if isinstance(array, pickle.PickleBuffer) else array, np.uint8)
        self._write(tuple(array.shape), str(array.dtype))
        count = array.numel() if isinstance(array, torch.Tensor) else array.size
        self.bytes += array.nbytes * scale
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            return self._read_items(array.reshape(-1) if self._sample else array.reshape(-1).tolist(), scale)
        if self._sample and count > _ELEMENTS:
            self.is_sampled, array = True, _spread_over(array, count)
        return self._hasher.update(bytes_of(array).data)


def bytes_of(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    flat = array.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg().cpu().reshape(-1)
    return (
        (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8).numpy()
    )


def _spread_over(array: Any, count: int) -> Any:
    # An odd step that is no round number visits every column of a table.
    places = np.arange(_ELEMENTS) * (count - 1) // (_ELEMENTS - 1)
    places = np.minimum(places + np.arange(_ELEMENTS) * 7919 % (count // _ELEMENTS), count - 1)
    if isinstance(array, np.ndarray):
        return array.flat[places]
    return array.detach()[tuple(torch.from_numpy(axis) for axis in np.unravel_index(places, tuple(array.shape)))]


def _some_of(container: Any, count: int) -> list[Any]:
    """Return items from all over a sequence, and from the ends of what cannot be indexed quickly."""
    if isinstance(container, list | tuple | np.ndarray):
        return [container[number * (len(container) - 1) // (count - 1)] for number in range(count)]
    if isinstance(container, set | frozenset):
        return []
    view = dict.items(container) if isinstance(container, dict) else container
    return [*itertools.islice(view, count // 2), *itertools.islice(reversed(view), count // 2)]


def digest_of_generator(generator: Any) -> str:
    state = rng.state_of(generator)
    data = state.numpy().tobytes() if isinstance(state, torch.Tensor) else repr(_as_lists(state)).encode()
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()[:16]


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return [_as_lists(each) for each in state.values()]
    if isinstance(state, tuple) and len(state) < _ITEMS:
        return [_as_lists(each) for each in state]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _position_of(running: Any) -> Any:
    if isinstance(running, io.IOBase):
        return kinds.read_position(running)
    if not isinstance(running, types.GeneratorType):
        stream = getattr(getattr(running, "_dataset_fetcher", None), "dataset_iter", None)
        return running._num_yielded, running._num_workers and running._base_seed, running._sampler_iter, stream
    return "finished" if running.gi_frame is None else (running.gi_frame.f_lasti, *held_by(running))


def _has_own_pickling(cls: type) -> bool:
    return any("__reduce__" in vars(base) or "__getstate__" in vars(base) for base in cls.__mro__[:-1])


def _as_pickled(value: Any) -> Any:
    reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return reduced if isinstance(reduced, str) else (*reduced[1:3], *(list(each or ()) for each in reduced[3:5]))
