"""What had changed in a script's state at one moment, and how that is taken."""

import inspect
import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from hpcjobs.debug import debug
from hpcjobs.redaction import SECRETS
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.script_state import kinds, running
from hpcjobs.training.script_state.comparing import Place
from hpcjobs.training.script_state.digests import PLAIN, Reading
from hpcjobs.training.script_state.kinds import ABSENT, Kind, is_a, kind_of
from hpcjobs.training.script_state.pickling import IsRunning, OfTheProcess, TooLarge, Writer
from hpcjobs.training.script_state.walk import Area, Graph, Node, Root, Visit, has_own_state, label

OWN_STATE, WORKERS = "state_dict()", "(its workers)"
WhyUnsaved = Literal[
    "of_the_process", "running", "too_large", "not_picklable", "left_out", "of_a_library", "shared_file"
]

MOST_BYTES = 4 << 30  # of one value
_MOST_BESIDE_THE_DATA = 32 << 20


class Unsaved(TypedDict):
    label: str
    reason: WhyUnsaved
    matters: bool
    fingerprint: str | None  # None from an earlier format
    is_readable: bool  # or else an equal fingerprint says nothing
    counts: tuple[Any, ...] | None  # of a generator
    from_epoch_hook: bool


class Snapshot(TypedDict):
    places: list[tuple[Place, str, bool]]  # with the area, and whether only the start-up hooks had changed it
    pickled: torch.Tensor  # the values of those places, one after another
    apart: list[Any]
    unsaved: dict[Place, Unsaved]
    running: list[int]  # the ids of the samplers' and streams' generators that have moved
    has_generators: bool  # that are among the values
    moved: dict[str, bool]  # the tensors that have changed devices, and whether each is on the GPU
    modules: list[str]  # the script's own that it has imported during training
    # What a resume compares.
    fingerprints: dict[Place, str]  # of the values that their classes' own pickling may have changed
    built: list[bytes]
    drawn: list[str]  # the random generators that have been used
    hooks: dict[str, str | None] | None
    doors: dict[str, str]


class _Change(NamedTuple):
    visit: Visit
    key: str | None
    value: Any
    by_start_hooks: bool = False

    @property
    def place(self) -> Place:
        return self.visit.node.name, self.key


def label_of(place: Place) -> str:
    return label(place[0].partition(":")[2], place[1])


def saves_itself(visit: Visit) -> bool:
    """The framework calls the roots' `state_dict`, and a loader's is part of its position."""
    if not has_own_state(visit.value) or visit.value is visit.root.value:
        return False
    return visit.area is not Area.ORDER and not is_a(visit.value, (Dataset, Sampler, DataLoader))


def is_only_of_the_process(value: Any) -> bool:
    kind = kind_of(value)
    if is_a(value, (dict, list, set, tuple)):
        held = list(value.values() if isinstance(value, dict) else value)
        return all(each is None or is_only_of_the_process(each) for each in held)
    return kind is Kind.PROCESS


def _is_data(value: Any) -> bool:
    """A flag is none: it may say that this process has set something up."""
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_data, [*value, *value.values()] if type(value) is dict else value))
    return type(value) is not bool and is_a(value, (int, float, np.number, np.ndarray, torch.Tensor, str))


class _Pid(int):
    def __reduce__(self) -> tuple[Any, ...]:
        return os.getpid, ()


def _keeps_its_state_by_pid(visit: Visit) -> bool:
    """It would begin again in another process, as a seeded collator does. One with a handle has to."""
    methods = (each for cls in type(visit.value).__mro__ for each in vars(cls).values() if inspect.isfunction(each))
    changed = (kind_of((visit.held or {}).get(key)) for key in visit.node.changed)
    return any("getpid" in each.__code__.co_names for each in methods) and {Kind.VALUE, Kind.RANDOM} >= set(changed)


class Capture:
    """`for_data` is for the moments that a loader must go back to. It leaves out what is large and not the data's.

    `failed` are the places that could not be written the last time. It is brought up to date.
    """

    def __init__(
        self, graph: Graph, roots: list[Root], for_data: bool, from_epoch_hook: set[int], failed: set[Place]
    ) -> None:
        self._graph, self._for_data, self._from_epoch_hook, self._failed = graph, for_data, from_epoch_hook, failed
        self._writer = Writer(graph)
        self._written: list[Any] = []
        self._tries_each_first = False
        self._beside_the_data = 0.0
        self._vouched_for: set[int] = set()  # by their holder's own state_dict
        self.visits: list[Visit] = []
        empty: Any = {name: [] for name in ("places", "running", "modules", "built", "drawn")}
        self.snapshot: Snapshot = empty | {"unsaved": {}, "fingerprints": {}, "moved": graph.moved(), "hooks": None}
        SECRETS.refresh()
        seen: set[int] = set()
        graph.look_again()
        while visits := list(graph.walk(roots, seen)):
            self.visits += visits
            wholes = [change for visit in visits if visit.held is None for change in self._as_a_whole(visit)]
            parts = [change for visit in visits if visit.held is not None for change in self._by_part(visit)]
            self._with_more_than_data = {
                change.visit.root.name.partition(".")[0]
                for change in (*parts, *wholes)
                if change.visit.area is Area.LIBRARY
                and change.visit.node.kind in (Kind.CONTAINER, Kind.OBJECT, Kind.VALUE)
                if not _is_data(change.value)
            }
            for change in (*parts, *wholes):
                self._save(change)
            # A new object may be all that still leads to an old one.
            rest = (node for node in self._writer.named if id(node.reference()) not in seen)
            roots = [Root(node.path, node.reference(), Area.MODEL) for node in rest]
        writer = self._writer
        self.snapshot["pickled"], self.snapshot["has_generators"] = writer.pickled(), writer.has_generators
        # One for data is kept while training goes on.
        self.snapshot["apart"] = [each.clone() if for_data and torch.is_tensor(each) else each for each in writer.apart]
        self.snapshot["doors"] = graph.doors

    def _is_beside_the_data(self, visit: Visit) -> bool:
        return self._for_data and visit.area not in (Area.DATA, Area.ORDER)

    def _as_a_whole(self, visit: Visit) -> Iterator[_Change]:
        node, value, watch = visit.node, visit.value, visit.node.watch
        if node.kind is Kind.ARRAY and kind_of(value) is Kind.PROCESS:
            return self._graph.forget(value)  # it has lost its memory
        is_due = not (watch and self._is_beside_the_data(visit) and watch.bytes > _MOST_BESIDE_THE_DATA)
        if watch and is_due and None not in node.changed and watch.has_changed(value):
            node.changed.add(None)
        if node.kind is Kind.RANDOM and node.changed and node.is_built:
            self.snapshot["drawn"].append(node.name)
        if None not in node.changed and node.kind is not Kind.RANDOM:
            return
        if node.kind in (Kind.OPAQUE, Kind.GROUP):
            self._graph.forget(value)  # it cannot be filled, so its holders get a copy
        elif node.kind is not Kind.RUNNING:
            yield _Change(visit, None, kinds.content_of(value))
        else:
            is_replayed = self._for_data or visit.area is Area.ORDER
            yield _Change(visit, None, (None if is_replayed else running.state_of(value)) or value)

    def _by_part(self, visit: Visit) -> Iterator[_Change]:
        node, held, marks = visit.node, visit.held or {}, self._graph.marks(visit)
        note_changes(node, marks)
        if node.kind is Kind.CONTAINER:
            if node.changed:
                yield _Change(visit, None, kinds.content_of(visit.value))
            return
        if saves_itself(visit):
            self._vouched_for.update(map(id, held.values()))
            state = None if self._for_data and visit.area is not Area.DATA else own_state(visit)
            if state is not None and (not node.own_state_as_built or Reading(state).digest != node.own_state_as_built):
                node.own_state_as_built = None
                yield _Change(visit, OWN_STATE, state)
        for key in sorted(node.changed, key=str):
            by_start_hooks = node.started is not None and node.started.get(key) == marks.get(key)
            value = held.get(key, ABSENT)
            is_pid = type(value) is int and value == os.getpid() and _keeps_its_state_by_pid(visit)
            yield _Change(visit, key, _Pid(value) if is_pid else value, by_start_hooks)
        is_side_loader = is_a(visit.value, DataLoader) and visit.area is not Area.ORDER and not self._for_data
        if is_side_loader and visit.value.persistent_workers and running.is_recorded(visit.value._iterator):
            yield _Change(visit, WORKERS, visit.value._iterator)

    def _save(self, change: _Change) -> None:
        visit, value = change.visit, change.value
        if not (reason := self._why_not(change) or self._write(change)):
            self.snapshot["places"].append((change.place, visit.area.name, change.by_start_hooks))
            return
        name, whole = label(visit.node.path, change.key), visit.value if change.key is None else value
        debug("%s is not saved: %s", name, reason)
        if reason == "running" and visit.area is Area.ORDER and not _is_finished(value):
            self.snapshot["running"].append(id(value))
        matters = self._matters(change, reason)
        reading = Reading(whole if matters and not self._for_data else None, self._graph.name_of)
        if reading.doors and not visit.makes_batches:
            self._graph.doors[name] = reading.doors[0]
        self.snapshot["unsaved"][change.place] = Unsaved(
            label=name,
            reason=reason,
            matters=matters and not is_only_of_the_process(whole),
            fingerprint=reading.digest,
            is_readable=not reading.has_failed,
            counts=running.counts_of(whole),
            from_epoch_hook=id(value) in self._from_epoch_hook,
        )

    def _why_not(self, change: _Change) -> WhyUnsaved | None:
        visit, value = change.visit, change.value
        if visit.area is Area.LIBRARY and visit.node.kind is not Kind.RANDOM:
            return "of_a_library" if visit.root.name.partition(".")[0] in self._with_more_than_data else None
        path = kinds.file_written_by(visit.value) if change.key is None else None
        if path and not (Rank.current and path in Rank.current.files_made):  # others may be using it
            return "shared_file"
        if saves_itself(visit) and change.key != OWN_STATE and kind_of(value) is Kind.RUNNING:
            return "left_out"  # its load_state_dict makes a new one
        if value is visit.value and visit.node.kind is Kind.RUNNING:
            return "running"
        if value is ABSENT or type(value) in PLAIN or self._graph.node_of(value):
            return None
        # What a library's object holds inside is for its own state_dict. That may leave out an epoch or a flag.
        speaks_for_itself = saves_itself(visit) or (visit.area is Area.ORDER and has_own_state(visit.value))
        is_inside = change.key != OWN_STATE and kind_of(value) not in (Kind.VALUE, Kind.ARRAY)
        return "left_out" if speaks_for_itself and is_inside and not kinds.is_scripts(visit.value) else None

    def _write(self, change: _Change) -> WhyUnsaved | None:
        """A failure spoils what has been written, so what may fail is tried by itself first."""
        boxed, is_extra = () if change.value is ABSENT else (change.value,), self._is_beside_the_data(change.visit)
        most = _MOST_BESIDE_THE_DATA - self._beside_the_data if is_extra else MOST_BYTES
        with_running = not self._for_data and change.visit.area is not Area.ORDER
        is_doubtful = self._tries_each_first or change.place in self._failed
        if is_doubtful and (reason := _try(Writer(self._graph), boxed, most, with_running)):
            self._failed.add(change.place)
            return reason
        before, lossy = self._writer.size, self._writer.lossy
        if reason := _try(self._writer, boxed, most, with_running):
            self._failed.add(change.place)
            self._writer, self._tries_each_first = Writer(self._graph), True
            for each, its_way in self._written:
                self._writer.write(each, with_running=its_way)
            return reason
        self._written.append((boxed, with_running))
        self._beside_the_data += (self._writer.size - before) * is_extra
        if not self._for_data:
            self._failed.discard(change.place)
            if self._writer.lossy > lossy:
                self.snapshot["fingerprints"][change.place] = Reading(boxed, self._graph.name_of).digest
        return None

    def _matters(self, change: _Change, reason: WhyUnsaved) -> bool:
        """Return whether the new process must come to the same value by itself."""
        visit = change.visit
        if reason == "left_out" or visit.area is Area.ORDER or id(change.value) in self._vouched_for:
            return False  # for a stream, the batches tell
        # A data set opens its files and connections when it needs them, and seeks before it reads.
        return not (visit.makes_batches and (reason == "of_the_process" or hasattr(type(change.value), "fileno")))


def _try(writer: Writer, value: Any, most_bytes: float, with_running: bool) -> WhyUnsaved | None:
    try:
        writer.write(value, most_bytes, with_running)
    except OfTheProcess:
        return "of_the_process"
    except IsRunning:
        return "running"
    except TooLarge:
        return "too_large"
    except Exception:  # whatever a class's own pickling may raise
        return "not_picklable"
    return None


def _is_finished(generator: Any) -> bool:
    return getattr(generator, "gi_frame", True) is None


def own_state(visit: Visit) -> Any:
    try:
        return visit.value.state_dict()
    except Exception as error:  # it may not be ready, or want arguments
        debug("%s has no state to give: %r", visit.node.path, error)
        return None


def note_changes(node: Node, marks: Any) -> None:
    if node.kind is Kind.CONTAINER:
        node.changed.update([None] if None in node.changed or not _are_equal(marks, node.built) else [])
    elif not _are_equal(marks, built := node.built or {}):  # an object may become a root after it has got its name
        keys = marks.keys() | built.keys()
        node.changed.update(key for key in keys if not _are_equal(marks.get(key), built.get(key)))


def _are_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:  # a library's own __eq__
        return False
