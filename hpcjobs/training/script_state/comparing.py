"""Compare a script's restored state with fingerprints from the attempt that saved it."""

import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.capture import Place, Snapshot, fingerprint, saves_itself
from hpcjobs.training.script_state.kinds import ABSENT, Kind
from hpcjobs.training.script_state.walk import Area, Graph, Visit, label

_CLOCKS = {clock: clock() for clock in (time.time, time.monotonic)}
_START_UP_SECONDS = 600  # the script may have read a clock before this module was imported
_MEASURED = re.compile(
    r"time|sec|dur|elapsed|start|stamp|clock|took|mem|free|speed|wall|through|(^|_)(t\d?|ms|[gm]i?b)(_|$)", re.I
)


class Difference(NamedTuple):
    label: str
    reason: str  # why it was not saved; or restored, built, unseeded or hooks


def is_clock_reading(value: Any) -> bool:
    if type(value) is not float or value.is_integer():
        return False
    # The monotonic clock counts from the node's start, so its readings may be ordinary numbers.
    return any(max(first - _START_UP_SECONDS, first * 0.99) <= value <= clock() for clock, first in _CLOCKS.items())


def fingerprints(graph: Graph, visits: list[Visit], snapshot: Snapshot) -> dict[Place, tuple[str, str, str]]:
    saved = {place for place, _, by_start_hooks in snapshot["places"] if not by_start_hooks}
    return {
        (visit.node.name, key): (label(visit.node.path, key), _fingerprint(graph, visit, key, what), what)
        for visit in visits
        for key, what in _worth_comparing(visit, saved)
        if (visit.node.name, key) not in snapshot["unsaved"]
    }


def _worth_comparing(visit: Visit, saved: set[Place]) -> Iterator[tuple[str | None, str]]:
    node, value, held = visit.node, visit.value, visit.held or {}
    if node.kind is Kind.RANDOM and node.is_built and node.changed and visit.area is not Area.DATA:
        yield "seed", "unseeded"  # a data set's is seeded by us for each batch
    if visit.area is Area.ORDER:
        return  # the batches tell
    if kinds.hooks_of(value):
        yield kinds.HOOKS, "hooks"
    yield from ((key, "restored") for key in node.changed if (node.name, key) in saved and (key is None or key in held))
    if not node.is_built or None in node.changed or visit.area is Area.GLOBAL:
        return
    # Of what the script built, names, ids and times may well differ. Data, and the numbers of a model, may not.
    is_sequence = isinstance(value, list | tuple)
    is_indices = is_sequence and len(held) > 2 and all(type(each) is int for each in held.values())
    if node.kind is Kind.ARRAY or is_indices or (is_sequence and visit.held is None and visit.area is Area.DATA):
        yield None, "built"
    elif node.kind is Kind.OBJECT and visit.area is Area.MODEL and kinds.is_scripts(value):
        numbers = (key for key, each in held.items() if type(each) is float and not is_clock_reading(each))
        yield from ((key, "built") for key in numbers if key not in node.changed and not _MEASURED.search(key))


def _fingerprint(graph: Graph, visit: Visit, key: str | None, what: str, is_known: bool = True) -> str:
    node = visit.node
    if what == "hooks":
        return str([fingerprint(graph, [hook]) for hook in kinds.hooks_of(visit.value)])
    if node.watch and what in ("unseeded", "built"):
        is_as_built = what == "unseeded" or is_known
        return node.watch.as_built if is_as_built else node.watch.fingerprint(visit.value)
    return fingerprint(graph, visit.value if key is None else [(visit.held or {}).get(key, ABSENT)])


def differences(graph: Graph, visits: list[Visit], snapshot: Snapshot) -> Iterator[Difference]:
    by_name = {visit.node.name: visit for visit in visits}
    for (name, key), (text, then, what) in snapshot["fingerprints"].items():
        if (visit := by_name.get(name)) and _fingerprint(graph, visit, key, what, is_known=False) != then:
            yield Difference(label(visit.node.path) if what in ("unseeded", "hooks") else text, what)
    for name, visit in by_name.items():
        if kinds.hooks_of(visit.value) and (name, kinds.HOOKS) not in snapshot["fingerprints"] and visit.node.is_built:
            yield Difference(label(visit.node.path), "hooks")
    yield from _unknown(graph, visits)
    for (name, key), unsaved in snapshot["unsaved"].items():
        if not unsaved["matters"]:
            continue
        if (visit := by_name.get(name)) is None:
            # What the script built and has now dropped was replaced by its own load_state_dict.
            is_same = name.startswith("built:") and key is None
        else:
            value = visit.value if key is None else (visit.held or {}).get(key, ABSENT)
            is_same = fingerprint(graph, value, libraries=True) == unsaved["fingerprint"] and unsaved["is_readable"]
        if not is_same:
            yield Difference(unsaved["label"], unsaved["reason"])


def _unknown(graph: Graph, visits: list[Visit]) -> Iterator[Difference]:
    """Yield what the script's model holds, and that does not show its state. Of the data, the batches tell."""
    for visit in visits:
        is_scripts = visit.node.kind is Kind.CONTAINER or kinds.is_scripts(visit.value)
        if visit.area is Area.MODEL and is_scripts and not saves_itself(visit):
            for value in (visit.held or {}).values():
                is_constant = type(value).__module__.partition(".")[0] in ("builtins", "torch", "_struct")
                if (node := graph.node_of(value)) and node.watch and node.watch.is_closed and not is_constant:
                    yield Difference(label(node.path), "unknown")
