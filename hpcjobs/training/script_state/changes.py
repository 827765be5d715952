"""Tell whether an array, a large container or a compiled object has changed, in a time that does not grow with it."""

import marshal
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hpcjobs.debug import ignoring
from hpcjobs.training.script_state.digests import PLAIN, Names, Reading, bytes_of
from hpcjobs.training.script_state.kinds import Kind, gradient_of

# Costs are estimated, not measured, so that every attempt makes the same choices. All are in nanoseconds.
A_LIST_ITEM, A_PLAIN_OBJECT, AN_OBJECT, A_BYTE_SUMMED, A_BYTE_HASHED = 2.5, 60, 3000, 0.15, 1.0
A_BYTE_ON_A_GPU = 0.003
_BLOCK = 512  # words
_MOST_TEXT = _MOST_HASHED = 1 << 18  # bytes


class Allowance:
    """Time that each save may spend."""

    def __init__(self, milliseconds: float) -> None:
        self.left = milliseconds * 1e6

    def take(self, nanoseconds: float) -> bool:
        if enough := nanoseconds <= self.left:
            self.left -= nanoseconds
        return enough

    def spend(self, nanoseconds: float) -> None:
        self.left -= nanoseconds


class Watch:
    """It reads all of a value if the allowance permits, and otherwise a sample."""

    def __init__(self, value: Any, kind: Kind, names: Names, allowance: Allowance) -> None:
        self._names = names
        sample = Reading(value, sample=True, names=names)
        self.cost = 20_000 + AN_OBJECT * sample.objects_read
        self.first = sample.digest
        self.as_built = self.fingerprint(value) if kind in (Kind.CONTAINER, Kind.GROUP) else sample.digest
        self.cost_in_full = 0.0
        self._read_all: Callable[[Any], Any] | None = None
        self._copy: list[Any] | None = None
        self.is_blind = self.is_closed = kind is Kind.OPAQUE and sample.has_failed and sample.objects_read == 1
        # A tokenizer writes out its whole vocabulary when asked for its state.
        self.is_blind |= kind is Kind.OPAQUE and sample.longest_text > _MOST_TEXT
        if sample.is_sampled and kind is not Kind.RUNNING and not self.is_blind:
            before = allowance.left
            self._choose(value, kind, sample, allowance)
            self.cost_in_full = before - allowance.left
        # A GPU's custom kernels and graphs write without counting.
        counts_changes = isinstance(value, torch.Tensor) and not (value.is_inference() or value.is_cuda)
        self.is_sampled = sample.is_sampled and not (self._read_all or self._copy or counts_changes)
        self._marks = self._marks_of(value)

    def fingerprint(self, value: Any) -> str:
        """Return a digest that another process can be held to. A library's objects may hold addresses and times."""
        return Reading(value, sample=True, names=self._names, libraries=False).digest

    def _choose(self, value: Any, kind: Kind, sample: Reading, allowance: Allowance) -> None:
        if kind is Kind.ARRAY and sample.objects < 2:
            a_byte = A_BYTE_ON_A_GPU if getattr(value, "is_cuda", False) else A_BYTE_SUMMED
            if _in_memory_order(value) is not None and allowance.take(a_byte * sample.bytes):
                self._read_all = _checksum
        elif type(value) is list and sample.objects <= len(value) + 2 and type(value[0]) in PLAIN:
            if allowance.take(A_LIST_ITEM * len(value)):
                self._copy = value.copy()  # comparing with it goes by identity first, which is quick
        elif sample.is_plain or isinstance(value, set):
            if allowance.take(A_PLAIN_OBJECT * sample.objects + A_BYTE_HASHED * sample.bytes):
                self._read_all = _marshalled
        elif allowance.take(AN_OBJECT * sample.objects + A_BYTE_HASHED * sample.bytes):
            self._read_all = lambda value: Reading(value, names=self._names).digest

    def _marks_of(self, value: Any) -> tuple[Any, ...]:
        whole = self._read_all(value) if self._read_all else None
        is_counted = isinstance(value, torch.Tensor) and not value.is_inference()
        trains, gradient = gradient_of(value) if isinstance(value, torch.Tensor) else (False, None)
        return (
            whole,
            value._version if is_counted and (whole is None or value.is_cuda) else None,
            trains,
            gradient is None,
        )

    def has_changed(self, value: Any) -> bool:
        if self.is_blind:
            return False
        if Reading(value, sample=True, names=self._names).digest != self.first or self._marks_of(value) != self._marks:
            return True
        with ignoring(RuntimeError, ValueError):  # an item has become an array
            return self._copy is not None and value != self._copy
        return True


def _in_memory_order(array: Any) -> Any:
    """Return it as a contiguous array, if that takes no copy."""
    if isinstance(array, torch.Tensor):
        array = array.detach().permute(sorted(range(array.ndim), key=array.stride, reverse=True))
        return array if array.is_contiguous() else None
    if isinstance(array, np.ndarray) and not array.flags.c_contiguous:
        return array.T if array.flags.f_contiguous else None
    return array


def _checksum(array: Any) -> int:
    array = array if (ordered := _in_memory_order(array)) is None else ordered
    # Sums along both sides of a block also show swaps. They take half of a CRC's time.
    # xxhash is quicker, but a compiled library cannot be lent to another Python.
    if getattr(array, "is_cuda", False) and array.nbytes > _MOST_HASHED:
        raw = array.as_subclass(torch.Tensor).resolve_conj().reshape(-1).view(torch.uint8)
        start = -raw.storage_offset() % 8
        end = start + (len(raw) - start) // (8 * _BLOCK) * 8 * _BLOCK
        blocks = raw[start:end].view(torch.int64).view(-1, _BLOCK)
        both_ways = (blocks.sum(dim=way).view(torch.uint8) for way in (0, 1))
        return zlib.crc32(bytes_of(torch.cat([raw[:start], *both_ways, raw[end:]])).data)
    data = bytes_of(array) if isinstance(array, torch.Tensor | np.ndarray) else np.frombuffer(array, np.uint8)
    summed = len(data) // (8 * _BLOCK) * 8 * _BLOCK if len(data) > _MOST_HASHED else 0
    words = data[:summed].view(np.uint64).reshape(-1, _BLOCK)
    return zlib.crc32(data[summed:].data, zlib.crc32(np.concatenate([words.sum(axis=0), words.sum(axis=1)]).data))


def _marshalled(value: Any) -> Any:
    with ignoring(ValueError):
        return zlib.crc32(marshal.dumps(value, 2))  # later versions depend on reference counts
    return Reading(value).digest
