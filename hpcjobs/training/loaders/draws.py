"""A record of the global generators, as a source of data found them whenever it drew from them.

The model draws from the same generators between two batches. So a replay, which has no model, needs that record.
"""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from hpcjobs.training.values import rng

T = TypeVar("T")
Saved = tuple[dict[int, bytes], int]  # the states before some of the calls, and the number of calls
MOST_RECORDS = 4096  # of 3 to 11 kB
_HAS_GAPS = -1


class Draws:
    """Only a generator that the source draws from, and that something else has moved since, needs a record."""

    def __init__(self, saved: Saved | None = None) -> None:
        records, self._replayed = saved or ({}, 0)
        self._records = {number: each for number, each in records.items() if number < self._replayed}
        self._left: rng.States = {}  # as the source left them
        self.calls = 0
        self.last_drew = max(self._records, default=-1)
        self.before_call: dict[int, Callable[[], None]] = {}

    def saved(self) -> Saved:
        """This copies nothing. Records of later calls are ignored."""
        return self._records, self.calls

    def pass_over_all(self) -> None:
        """For a source that has found its place in another way."""
        self.calls = max(self.calls, self._replayed)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        number, self.calls = self.calls, self.calls + 1
        if self.before_call and (first := self.before_call.pop(number, None)):
            first()
        if number < self._replayed:
            rng.restore(pickle.loads(self._records[number]) if number in self._records else {})
            return function(*args)
        before = rng.capture()
        try:
            return function(*args)
        finally:
            if (after := rng.capture()) != before:
                self._note(number, before, {name: after[name] for name in before if after[name] != before[name]})

    def _note(self, number: int, before: rng.States, drawn: rng.States) -> None:
        if moved := {name: before[name] for name in drawn if before[name] != self._left.get(name)}:
            self._records[number] = pickle.dumps(moved, 4)
            if len(self._records) > MOST_RECORDS:  # the first decide the order, and the last what is still held
                del self._records[list(self._records)[MOST_RECORDS // 8]]
                self._records[_HAS_GAPS] = b""
        self._left |= drawn
        self.last_drew = number


def has_gaps(saved: Saved | None) -> bool:
    return saved is not None and _HAS_GAPS in saved[0]
