"""What had changed in a script's state at one moment, and how that is taken."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypedDict

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from hpcjobs.debug import debug
from hpcjobs.redaction import SECRETS
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.advancing import counts_of
from hpcjobs.training.script_state.digests import PLAIN, Reading
from hpcjobs.training.script_state.kinds import ABSENT, Kind, kind_of
from hpcjobs.training.script_state.pickling import OfTheProcess, TooLarge, Writer
from hpcjobs.training.script_state.walk import Area, Graph, Node, Root, Visit, label

Place = tuple[str, str | None]  # an object's name, and an attribute of it, or None for all of it
OWN_STATE = "state_dict()"
WhyUnsaved = Literal["of_the_process", "running", "too_large", "not_picklable", "left_out"]

MOST_BYTES = {Area.MODEL: 4 << 30, Area.GLOBAL: 1 << 30, Area.DATA: 256 << 20, Area.ORDER: 256 << 20}
_MOST_OF_A_CACHE = 16 << 20
_MOST_BESIDE_THE_DATA = 32 << 20


class Unsaved(TypedDict):
    label: str
    reason: WhyUnsaved
    matters: bool
    fingerprint: str
    is_readable: bool  # or else an equal fingerprint says nothing
    counts: tuple[Any, ...] | None  # of a generator
    from_epoch_hook: bool


class Snapshot(TypedDict):
    places: list[tuple[Place, str, bool]]  # with the area, and whether only the start-up hooks had changed it
    pickled: bytes  # the values of those places, one after another
    apart: list[Any]
    unsaved: dict[Place, Unsaved]
    fingerprints: dict[Place, tuple[str, str, str]]  # a label, a digest and what it is of
    running: list[int]  # the ids of the samplers' and streams' generators that have moved
    hides_secrets: bool  # in its fingerprints; absent before format 5
    moved: dict[str, bool]  # the tensors that have changed devices, and whether each is on the GPU; likewise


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


def has_own_state(value: Any) -> bool:
    cls = type(value)
    is_stateful = callable(getattr(cls, "state_dict", None)) and callable(getattr(cls, "load_state_dict", None))
    return is_stateful and not isinstance(value, torch.nn.Module)


def saves_itself(visit: Visit) -> bool:
    """The framework calls the roots' `state_dict`, and a loader's is part of its position."""
    is_loading = visit.area is Area.ORDER or isinstance(visit.value, Dataset | Sampler | DataLoader)
    return has_own_state(visit.value) and not is_loading and visit.value is not visit.root.value


def is_only_of_the_process(value: Any) -> bool:
    kind = kind_of(value)
    if kind is Kind.CONTAINER or isinstance(value, tuple):
        held = list(value.values() if isinstance(value, dict) else value)
        return all(each is None or is_only_of_the_process(each) for each in held)
    return kind is Kind.PROCESS or (kind is Kind.OBJECT and not kinds.is_scripts(value))


class Capture:
    """`for_data` is for the moments that a loader must go back to. It leaves out what is large and not the data's."""

    def __init__(self, graph: Graph, roots: list[Root], for_data: bool, from_epoch_hook: set[int]) -> None:
        self._graph, self._for_data, self._from_epoch_hook = graph, for_data, from_epoch_hook
        self._writer = Writer(graph)
        self._beside_the_data = 0.0
        self._vouched_for: set[int] = set()  # by their holder's own state_dict
        self.visits: list[Visit] = []
        self.snapshot = Snapshot(
            places=[],
            pickled=b"",
            apart=[],
            unsaved={},
            fingerprints={},
            running=[],
            hides_secrets=True,
            moved=graph.moved(),
        )
        SECRETS.refresh()
        seen: set[int] = set()
        graph.look_again()
        while visits := list(graph.walk(roots, seen)):
            self.visits += visits
            wholes = [change for visit in visits if visit.held is None for change in self._as_a_whole(visit)]
            parts = [change for visit in visits if visit.held is not None for change in self._by_part(visit)]
            for change in (*parts, *wholes):
                self._save(change)
            # A new object may be all that still leads to an old one.
            rest = (node for node in self._writer.named if id(node.reference()) not in seen)
            roots = [Root(node.path, node.reference(), Area.MODEL) for node in rest]
        self.snapshot["pickled"], self.snapshot["apart"] = self._writer.file.getvalue(), self._writer.apart
        if for_data:  # it is kept while training goes on
            self.snapshot["apart"] = [
                each.clone() if isinstance(each, torch.Tensor) else each for each in self._writer.apart
            ]

    def _as_a_whole(self, visit: Visit) -> Iterator[_Change]:
        node, value = visit.node, visit.value
        if node.kind is Kind.ARRAY and kind_of(value) is Kind.PROCESS:
            return self._graph.forget(value)  # it has lost its memory
        if node.watch and None not in node.changed and node.watch.has_changed(value):
            node.changed.add(None)
        if None not in node.changed and node.kind is not Kind.RANDOM:
            return
        if node.kind in (Kind.OPAQUE, Kind.GROUP):
            self._graph.forget(value)  # it cannot be filled, so its holders get a copy
        else:
            yield _Change(visit, None, value if node.kind is Kind.RUNNING else kinds.content_of(value))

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
            if state is not None and Reading(state, sample=True).digest != node.own_state_as_built:
                node.own_state_as_built = None
                yield _Change(visit, OWN_STATE, state)
        for key in sorted(node.changed):
            by_start_hooks = node.started is not None and node.started.get(key) == marks.get(key)
            yield _Change(visit, key, held.get(key, ABSENT), by_start_hooks)

    def _save(self, change: _Change) -> None:
        visit, value = change.visit, change.value
        if reason := self._why_not(change):
            name = label(visit.node.path, change.key)
            debug("%s is not saved: %s", name, reason)
            if reason == "running" and visit.area is Area.ORDER and not _is_finished(value):
                self.snapshot["running"].append(id(value))
            reading = Reading(visit.value if change.key is None else value, sample=True, names=self._graph.name_of)
            self.snapshot["unsaved"][change.place] = Unsaved(
                label=name,
                reason=reason,
                matters=self._matters(change, reason),
                fingerprint=reading.digest,
                is_readable=not (reading.has_failed or (reason == "running" and reading.is_cut_short)),
                counts=counts_of(value),
                from_epoch_hook=id(value) in self._from_epoch_hook,
            )
        else:
            self.snapshot["places"].append((change.place, visit.area.name, change.by_start_hooks))
            self._writer.write(() if value is ABSENT else (value,))

    def _why_not(self, change: _Change) -> WhyUnsaved | None:
        visit, value, graph = change.visit, change.value, self._graph
        if saves_itself(visit) and change.key != OWN_STATE and kind_of(value) is Kind.RUNNING:
            return "left_out"  # its load_state_dict makes a new one
        if change.key is None and visit.node.kind is Kind.RUNNING:
            return "running"
        if value is ABSENT or (type(value) in PLAIN and not isinstance(value, bytes)) or graph.node_of(value):
            return None
        # What a library's object holds inside is for its own state_dict. That may leave out an epoch or a flag.
        speaks_for_itself = saves_itself(visit) or (visit.area is Area.ORDER and has_own_state(visit.value))
        is_inside = change.key != OWN_STATE and kind_of(value) not in (Kind.VALUE, Kind.ARRAY)
        if speaks_for_itself and is_inside and not kinds.is_scripts(visit.value):
            return "left_out"
        if kind_of(value) is Kind.RUNNING:
            return "running"
        most = _MOST_OF_A_CACHE if _is_cache(change) else MOST_BYTES[visit.area]
        is_extra = self._for_data and visit.area in (Area.MODEL, Area.GLOBAL)
        trial = Writer(graph, _MOST_BESIDE_THE_DATA - self._beside_the_data if is_extra else most)
        try:
            trial.write(value)
        except OfTheProcess:
            return "of_the_process"
        except TooLarge:
            return "too_large"
        except Exception:  # whatever a class's own pickling may raise
            return "not_picklable"
        self._beside_the_data += trial.size * is_extra
        return "left_out" if is_extra and trial.has_parameters else None

    def _matters(self, change: _Change, reason: WhyUnsaved) -> bool:
        """Return whether a resume is inexact if the new process does not come to the same value."""
        visit = change.visit
        if reason == "left_out" or visit.area is Area.ORDER or id(change.value) in self._vouched_for:
            return False  # for a stream, the batches tell
        if reason == "of_the_process":
            return not is_only_of_the_process(change.value) and not _is_cache(change)
        is_file = hasattr(change.value, "fileno")  # a data set seeks before it reads
        return not (_is_cache(change) or (is_file and visit.area is Area.DATA))


def _is_cache(change: _Change) -> bool:
    name = label(change.visit.node.path, change.key).rpartition(".")[2]
    return change.visit.area is not Area.MODEL and bool(re.search("cache", name, re.IGNORECASE))


def _is_finished(running: Any) -> bool:
    return getattr(running, "gi_frame", True) is None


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


def fingerprint(graph: Graph, value: Any, libraries: bool = False) -> str:
    return Reading(value, sample=True, names=graph.name_of, libraries=libraries).digest
