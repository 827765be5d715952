"""The numbers that a script had built at its first start.

At a later one, it may load a checkpoint of its own: `start_epoch` is then 3, and `history` has three entries. A
checkpoint of ours holds only what has changed since the first start, so a resume puts these back first.
"""

import os
import time
import types
from collections.abc import Iterator
from typing import Any, TypedDict

from hpcjobs.debug import ignoring
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.comparing import Difference, Place, is_a_client, is_clock_reading, this_process
from hpcjobs.training.script_state.kinds import ABSENT, Kind, is_a, kind_of
from hpcjobs.training.script_state.walk import Area, Graph, Visit, label

_FIRST_PORT = 1024
_CLOCKS = (time.time, time.monotonic)
_LONGEST_DEADLINE = 30 * 86400


class Values(TypedDict):
    parts: dict[Place, Any]  # attributes, and items of dicts
    wholes: dict[str, Any]  # containers that held nothing but numbers
    lengths: dict[str, int]  # of the other containers
    clocks: dict[Place, tuple[int, float, float]]  # timers: which clock, how far ahead of it at the save, and the value
    built: bytes  # what `comparing.py` compares


class FirstStart:
    def __init__(self, graph: Graph, visits: list[Visit], built: bytes) -> None:
        self._graph, self._values = graph, Values(parts={}, wholes={}, lengths={}, clocks={}, built=built)
        self._readings: dict[Place, tuple[int, float]] = {}
        for visit in filter(_counts, visits):
            name, held = visit.node.name, visit.held or {}
            if visit.node.kind is Kind.CONTAINER:
                is_flat = all(map(_is_kept, [*held.values(), *(key for key in held if type(key) is int)]))
                if is_flat and all(type(key) in (int, str) for key in held):
                    self._values["wholes"][name] = kinds.content_of(visit.value)
                    continue
                self._values["lengths"][name] = len(held)
            if visit.node.kind is Kind.OBJECT or is_a(visit.value, dict):
                kept = {(name, key): each for key, each in held.items() if type(key) is str and _is_kept(each)}
                self._values["parts"] |= kept
                clocks = ((key, each, _clock_of(each)) for key, each in held.items() if type(key) is str)
                self._readings |= {(name, key): (clock, each) for key, each, clock in clocks if clock is not None}

    def state_dict(self) -> Values:
        clocks = {place: (clock, value - _CLOCKS[clock](), value) for place, (clock, value) in self._readings.items()}
        return {**self._values, "clocks": clocks}

    def _timers(self, first: Values) -> dict[Place, float]:
        """The time since a start goes on from where it was. An ordinary number may be near the monotonic clock."""
        for place, (clock, ahead, then) in first["clocks"].items():
            if (now := self._readings.get(place)) and now[0] == clock and now[1] != then:
                self._readings[place] = clock, _CLOCKS[clock]() + ahead
        return {place: value for place, (_, value) in self._readings.items()}

    def take_over(
        self, first: Values, labels: dict[Place, str], objects: dict[str, Any], as_named: dict[str, Any]
    ) -> list[Difference]:
        """Return what differs, and cannot be put back."""
        changed = set()
        for name, content in first["wholes"].items():
            if kind_of(owner := objects.get(name)) is Kind.CONTAINER and repr(content) != repr(kinds.content_of(owner)):
                kinds.fill(owner, content)
                as_named[name] = dict(kinds.items(owner))
                changed.add(name)
        for (name, key), value in (first["parts"] | self._timers(first) | labels).items():
            now = as_named.get(name, {}).get(key, ABSENT)
            value = type(now)(value) if (name, key) in labels and now is not ABSENT else value
            if now is not ABSENT and kind_of(now) is Kind.VALUE and repr(now) != repr(value):
                as_named[name][key], owner = value, objects[name]
                dict.__setitem__(owner, key, value) if is_a(owner, dict) else kinds.set_attribute(owner, key, value)
                changed.add(name)
        for name in changed:
            if node := self._graph.node_of(objects[name]):
                node.watch = None
                node.built = self._graph.marks(Visit(node, None, Area.MODEL, as_named[name], None, False))  # type: ignore[arg-type]
        self._values = first
        return list(self._of_another_length(objects))

    def _of_another_length(self, objects: dict[str, Any]) -> Iterator[Difference]:
        for name, length in self._values["lengths"].items():
            if is_a(owner := objects.get(name, ()), list) and len(owner) != length:
                yield Difference(label(name.partition(":")[2]), "built_value")


def _counts(visit: Visit) -> bool:
    if visit.held is None or visit.area is Area.LIBRARY or not visit.node.is_watched or is_a(visit.value, kinds.CACHED):
        return False
    if type(visit.value) is types.FunctionType:
        return False
    if visit.node.kind is Kind.OBJECT and not kinds.is_scripts(visit.value):
        return not (visit.makes_batches or is_a_client(visit))
    return True


def _is_kept(value: Any) -> bool:
    """Other texts could be secrets. A number that may be a port or an open file belongs to this process."""
    if type(value) is int and value > 2:
        with ignoring(OSError, OverflowError):
            os.fstat(value)
            return False
        return value < _FIRST_PORT and value not in this_process()
    is_a_number = type(value) in (int, float, bool, type(None)) and _clock_of(value) is None
    return is_a_number or (type(value) is str and not value)


def _clock_of(value: Any) -> int | None:
    if type(value) is not float or value.is_integer():
        return None
    if abs(value - time.time()) < _LONGEST_DEADLINE:
        return 0
    return 1 if is_clock_reading(value) else None
