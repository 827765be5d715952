"""Compare what a script has built with what the attempt before it built. No checkpoint holds that, only its digests."""

import functools
import numbers
import os
import pickle
import socket
import sys
import time
import traceback
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from hpcjobs.debug import ignoring
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.digests import digest, lasting_text
from hpcjobs.training.script_state.kinds import Kind
from hpcjobs.training.script_state.module_roots import scripts_files
from hpcjobs.training.script_state.variables import names_read_in_training, timers_in
from hpcjobs.training.script_state.walk import Area, Graph, Node, Visit, label

Place = tuple[str, Any]  # an object's name, and an attribute of it, or None for all of it

_CLOCKS = {clock: clock() for clock in (time.time, time.monotonic)}
_START_UP_SECONDS = 600  # the script may have read a clock before this module was imported
_OF_THE_JOB = ("SLURM_JOB_ID", "MASTER_PORT")


class Difference(NamedTuple):
    label: str
    reason: str  # a row of the table of exactness, in small letters


def is_clock_reading(value: Any) -> bool:
    if type(value) is int:  # in seconds, or in thousandths of them, and so on
        first = _CLOCKS[time.time] - _START_UP_SECONDS
        return value > first and any(first <= value // 1000**power <= time.time() for power in range(4))
    if type(value) is not float or value.is_integer():
        return False
    # The monotonic clock counts from the node's start, so its readings may be ordinary numbers.
    return any(max(first - _START_UP_SECONDS, first * 0.99) <= value <= clock() for clock, first in _CLOCKS.items())


@functools.cache
def this_process() -> set[Any]:
    ids = (int(text) for name in _OF_THE_JOB if (text := os.environ.get(name, "")).isdigit())
    return {socket.gethostname(), *(each for each in (os.getpid(), *ids) if each > 999)}


def is_a_label(text: str) -> bool:
    """A run's name or folder mostly has the time or an id in it, and so is new in each attempt."""
    return os.sep in text or any(map(str.isdigit, text))


def _comparable(graph: Graph, mark: Any, is_data: bool) -> Any:
    """Return None for what is no number or text, or may well differ."""
    if type(mark) is not tuple:
        return None
    cls, *held = mark
    if issubclass(cls, tuple):
        return tuple(_comparable(graph, each, is_data) for each in held)
    if issubclass(cls, str):
        is_compared = held[0] not in this_process() and (is_data or not is_a_label(held[0]))
        # So few bits give no password away.
        return f"text {zlib.crc32(lasting_text(held[0]).encode(errors='replace')) & 0xFFFF}" if is_compared else None
    if not issubclass(cls, numbers.Number) or is_clock_reading(held[0]) or held[0] in this_process():
        return None
    return None if graph.node_at(held[0]) else repr(held[0])


def _values_of(graph: Graph, visit: Visit) -> dict[Any, Any]:
    node = visit.node
    if visit.makes_batches and node.kind is Kind.OBJECT and not kinds.is_scripts(visit.value):
        return {}  # a library's reader has the free disk space and the like. Its batches tell.
    if node.kind is Kind.CONTAINER:
        is_data = visit.makes_batches and isinstance(visit.value, list)
        marks = {key[1]: mark for key, mark in node.built if type(key) is tuple and key[0] in (str, int)}
    else:
        is_data, marks = False, node.built or {}
    values = {key: _comparable(graph, mark, is_data) for key, mark in marks.items()}
    return {lasting_text(key) if type(key) is str else key: each for key, each in values.items() if each is not None}


def _is_compared(visit: Visit) -> bool:
    node = visit.node
    return node.is_built and not node.is_client and visit.area is not Area.LIBRARY and node.kind is not Kind.RUNNING


def as_built(graph: Graph, visits: list[Visit]) -> bytes:
    """Call this as they get their names."""
    found = {
        visit.node.name: visit.node.watch.as_built if visit.node.watch else _values_of(graph, visit)
        for visit in filter(_is_compared, visits)
    }
    return zlib.compress(pickle.dumps({name: each for name, each in found.items() if each}, 4), 1)


def _differ(then: Any, now: Any) -> bool:
    if type(then) is type(now) is tuple:
        return any(map(_differ, then, now))
    return then is not None and now is not None and then != now


def built_differently(graph: Graph, visits: list[Visit], built: list[bytes], kept: set[Place]) -> Iterator[Difference]:
    """`kept` are the places that training had changed."""
    earlier = {name: each for stage in built for name, each in pickle.loads(zlib.decompress(stage)).items()}
    for visit in (visit for visit in visits if visit.node.name in earlier and _is_compared(visit)):
        node, then = visit.node, earlier[visit.node.name]
        if node.kind is Kind.RANDOM and node.watch:
            if then != node.watch.as_built and (node.name, "has drawn") in kept:
                yield Difference(label(node.path), "unseeded")
        elif (node.name, None) in kept:
            continue
        elif node.watch or type(then) is str:
            # A replay may have left its traces in a sampler.
            now = node.watch and (node.watch.as_built if visit.area is Area.ORDER else node.watch.digest(visit.value))
            if now != then:
                yield Difference(label(node.path), "built")
        else:
            for key, now in _values_of(graph, visit).items():
                if _differ(then.get(key), now) and (node.name, key) not in kept and _may_matter(node, key):
                    is_item = node.kind is Kind.CONTAINER
                    yield Difference(
                        label(f"{node.path}[{key!r}]") if is_item else label(node.path, key), "built_value"
                    )


def _may_matter(node: Node, key: Any) -> bool:
    """A timer does not, nor does a variable that only the script's start has used."""
    with ignoring(OSError, SyntaxError, ValueError):
        if any(str(key).rpartition(".")[2] in timers_in(path) for path in scripts_files()):
            return False
        return node.path.partition("#")[0] != "__main__" or _may_be_read(key)
    return True


def _may_be_read(key: str) -> bool:
    stack = [(frame.f_code.co_filename, line, frame.f_globals) for frame, line in traceback.walk_stack(None)]
    paths = {path for path, _, held in stack if kinds.is_scripts_module(held.get("__name__")) and path.endswith(".py")}
    paths |= {path} if (path := getattr(sys.modules["__main__"], "__file__", None)) else set()
    lines = {path: [line for its, line, _ in stack if its == path] for path in paths}
    return any(key.rpartition(".")[2] in names_read_in_training(path, lines[path]) for path in paths)


def hooks_of(visits: list[Visit]) -> dict[str, str | None]:
    hooks = {visit.node.name: kinds.hooks_of(visit.value) for visit in visits if visit.area is not Area.ORDER}
    codes = {name: [getattr(each, "func", each) for each in its] for name, its in hooks.items() if its}
    return {name: digest([getattr(each, "__qualname__", type(each)) for each in its]) for name, its in codes.items()}


def other_hooks(visits: list[Visit], then: dict[str, str | None]) -> Iterator[Difference]:
    now = hooks_of(visits)
    for node in (visit.node for visit in visits):
        if then.get(node.name) != now.get(node.name) and (node.name in then or node.is_built):
            yield Difference(label(node.path), "hooks")


def is_a_client(visit: Visit) -> bool:
    """Return whether it is a library's object around a connection or a thread."""
    if kinds.is_scripts(visit.value) or callable(visit.value):
        return False
    return any(map(kinds.door_in, (visit.held or {}).values()))
