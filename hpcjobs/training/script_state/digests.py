"""Short fingerprints of batches and states, to tell whether two are the same bit for bit. All of a value is read."""

import functools
import hashlib
import io
import os
import pathlib
import pickle
import types
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hpcjobs.redaction import SECRETS
from hpcjobs.training.script_state import kinds, known_types, running
from hpcjobs.training.script_state.kinds import Kind, kind_of
from hpcjobs.training.values import rng, secrets
from hpcjobs.training.values.checksums import bytes_of, checksum

Names = Callable[[Any], str | None]

PLAIN = frozenset({int, float, str, bool, bytes, type(None)})
_NUMBERS = frozenset({int, float, bool, type(None)})
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_HASHED = 1 << 16  # bytes; a larger array gets a checksum
_type_name = functools.lru_cache(256)(str)  # NumPy takes 3 µs


def digest(value: Any) -> str | None:
    """Return None if the value holds something that cannot be read. That must not pass for equal."""
    reading = Reading(value)
    return None if reading.is_incomplete else reading.digest


def _own_folders() -> list[str]:
    """These have other names in each job, or in a run that continues this one."""
    return [folder for name in ("HPCJOBS_RUN_DIR", "HPCJOBS_LOCAL_DIR") if (folder := os.environ.get(name))]


def lasting_text(text: str) -> str:
    """Return it as it reads in every attempt. Renewing a secret changes no digest."""
    for folder in _own_folders() if os.sep in text else ():
        text = text.replace(folder, "…")
    return SECRETS.hidden(text) if SECRETS and SECRETS.are_in(text) else text


class Reading:
    """One pass over a value and all that it holds. Objects inside it for which `names` has a name are read as that.

    A quick one leaves plain containers and texts to pickle, which is several times faster. It is the same for two
    values that were built in the same way, but may not be for a value and its copy.
    """

    def __init__(self, value: Any, names: Names | None = None, quick: bool = False) -> None:
        self.names, self.top = names, value
        self._hasher = hashlib.sha1(usedforsecurity=False)
        self._looks_for = [os.fsencode(each) for each in _own_folders()] if quick else None
        self.bytes = 0
        self.doors: list[str] = []
        self.has_failed = False  # something would not show its state
        self.is_incomplete = False  # that, or something has more to it than it shows
        try:
            (_QuickReader if quick else _Reader)(self).read(value)
        except _NeedsEveryText:
            vars(self).update(vars(Reading(value, names)))
            return
        except Exception:  # whatever a library's own code may raise
            self.has_failed = self.is_incomplete = True
        self.digest, self.top = self._hasher.hexdigest()[:16], None

    def write(self, data: Any) -> None:
        """pickle calls this, never in the middle of a text."""
        if self._looks_for is not None and (SECRETS.are_in(data) or any(each in data for each in self._looks_for)):
            raise _NeedsEveryText
        self.bytes += len(data)
        self._hasher.update(data)


class _NeedsEveryText(Exception):
    pass


class _QuickReader(pickle.Pickler):
    """An object is written as its class, and what it holds is written later. So no chain of them is too deep."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading, 4)
        self._reading, self._names, self._top = reading, reading.names, reading.top
        self._later: list[Any] = []
        self._simple: dict[type, tuple[Any, ...]] = {}

    def read(self, value: Any) -> None:
        self.dump(value)
        while self._later:
            later, self._later = self._later, []
            self.dump(later)

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        if self._names and value is not self._top and (name := self._names(value)):
            return str, (name,)
        if mark := self._simple.get(cls := type(value)):
            self._later.append(object.__getattribute__(value, "__dict__"))
            return mark
        mark = str, (cls.__qualname__,)
        if kinds.has_only_a_dict(cls) and cls.__dictoffset__ and not _knows_best(cls):  # type: ignore[arg-type]
            self._simple[cls] = mark
        try:
            self._later.append(self._held_by(value, kind_of(value)))
        except Exception:  # whatever a library's own code may raise; the rest is still read
            self._reading.has_failed = self._reading.is_incomplete = True
        return mark

    def _held_by(self, value: Any, kind: Kind) -> Any:
        if kind is Kind.ARRAY or type(value) is memoryview:
            return self._of_array(value)
        if kind is Kind.CONTAINER:
            content = kinds.content_of(value)
            return set(content) if isinstance(value, set) else content, kinds.own_dict(value) or None
        if kind is Kind.GROUP:
            return kinds.members(value)
        if kind is Kind.RANDOM:
            return rng.state_of(value)
        if kind is Kind.RUNNING:
            self._reading.is_incomplete = True
            return _position_of(value)
        if kinds.is_a(value, _CODE):
            return getattr(value, "__qualname__", value.__name__), getattr(value, "__closure__", None)
        if kinds.is_a(value, pathlib.PurePath):
            return str(value)
        if kinds.is_a(value, (np.generic, np.dtype, torch.dtype, torch.layout)):
            return repr(value)
        if kinds.is_a(value, torch.Tensor) and value.is_nested:
            return value.unbind()
        if kinds.is_a(value, (torch.device, types.CodeType, property)):
            return None
        if kind is Kind.PROCESS:
            return self._of_the_process(value)
        if kind is Kind.OBJECT and not _knows_best(type(value)):
            return kinds.attributes(value)
        reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(reduced, str):
            return reduced
        arguments = [self._of_array(each) if type(each) is pickle.PickleBuffer else each for each in reduced[1]]
        return arguments, reduced[2:3], [list(each or ()) for each in reduced[3:5]]

    def _of_the_process(self, value: Any) -> Any:
        if door := kinds.door_in(value):
            self._reading.doors.append(door)
        elif kinds.is_a(value, np.ndarray) and value.nbytes <= kinds.LARGEST_MAP and not self._names:
            return self._of_array(value)  # a batch may be a view of a file
        self._reading.is_incomplete |= not known_types.is_harmless(type(value))
        return None

    def _of_array(self, array: Any) -> Any:
        if not isinstance(array, torch.Tensor | np.ndarray):
            array = bytes_of(array.raw() if isinstance(array, pickle.PickleBuffer) else array)
        if isinstance(array, np.ndarray) and array.dtype.hasobject:
            return array.tolist()
        if array.nbytes <= _HASHED:
            return tuple(array.shape), _type_name(array.dtype), zlib.crc32(bytes_of(array).data)
        self._reading.bytes += array.nbytes
        return (
            tuple(array.shape),
            _type_name(array.dtype),
            checksum(array if type(self) is _QuickReader else bytes_of(array)),
        )


class _Reader(_QuickReader):
    """It also sees plain containers, texts and sets, so that it does not matter which of them are one object."""

    def persistent_id(self, value: Any) -> Any:
        if (cls := type(value)) in _NUMBERS and not (cls is int and value > 1 << 32):
            return None
        if self._names and value is not self._top and (name := self._names(value)):
            return zlib.crc32(name.encode(errors="replace"))
        if cls is str or (cls is bytes and SECRETS and SECRETS.are_in(value)):
            value = lasting_text(secrets.as_str(value)).encode(errors="replace")
        elif cls in (set, frozenset):
            texts = (lasting_text(each) if type(each) is str else each for each in value)
            plain = (repr(each) if type(each) in PLAIN else Reading(each, self._names).digest for each in texts)
            value = repr(sorted(plain)).encode(errors="replace")
        elif cls is not bytes:
            return None
        self._reading.bytes += len(value)
        return zlib.crc32(value) + (len(value) << 32)


def _position_of(value: Any) -> Any:
    if isinstance(value, io.IOBase):
        return kinds.read_position(value)
    if not isinstance(value, types.GeneratorType):
        stream = getattr(getattr(value, "_dataset_fetcher", None), "dataset_iter", None)
        return getattr(value, "_num_yielded", None), getattr(vars(value).get(running.RECORD), "passes", 0), stream
    return "finished" if value.gi_frame is None else (value.gi_frame.f_lasti, *running.held_by(value))


@functools.lru_cache(4096)
def has_own_pickling(cls: type) -> bool:
    return any(name in vars(base) for base in cls.__mro__[:-1] for name in ("__reduce__", "__getstate__"))


def _knows_best(cls: type) -> bool:
    """A library's own pickling knows what counts, as with an image."""
    is_plain = issubclass(cls, (torch.nn.Module, types.SimpleNamespace))
    return has_own_pickling(cls) and not (is_plain or kinds.is_scripts_module(cls.__module__))
