"""The state that a script keeps in its own objects. It is found by content, and restored in place.

Every attempt builds the same objects, so only what has changed since then is saved. `walk.py` names the objects,
`capture.py` takes the changes, and `comparing.py` checks the result of a restore.
"""

import contextlib
import copy
import importlib
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from hpcjobs.debug import debug, ignoring
from hpcjobs.training.script_state import comparing, kinds, known_types, module_roots, running
from hpcjobs.training.script_state.capture import (
    MOST_BYTES,
    OWN_STATE,
    WORKERS,
    Capture,
    Snapshot,
    is_only_of_the_process,
    label_of,
    note_changes,
    own_state,
    saves_itself,
)
from hpcjobs.training.script_state.comparing import Difference, Place, is_clock_reading
from hpcjobs.training.script_state.digests import PLAIN, Reading, digest
from hpcjobs.training.script_state.first_start import FirstStart, Values
from hpcjobs.training.script_state.kinds import ABSENT, Kind, is_a, kind_of
from hpcjobs.training.script_state.pickling import CLOSED, Reader, Writer
from hpcjobs.training.script_state.variables import assigned_together
from hpcjobs.training.script_state.walk import Area, Graph, Root, Visit, has_own_state, label, parts_of
from hpcjobs.training.values.in_place import load_own_state

T = TypeVar("T")


class ScriptState:
    """An adapter gives the roots, and says when the script has built them and when its start-up hooks have run."""

    def __init__(
        self,
        roots: Callable[[], list[Root]],
        saved_elsewhere: Callable[[], Iterable[Any]] = tuple,
        device: Callable[[], torch.device] = lambda: torch.device("cpu"),
    ) -> None:
        self._own_roots, self._device = roots, device
        self._modules: list[Root] = []
        self._imported: list[str] = []  # during training
        self._environment = module_roots.Environment()
        self._graph = Graph(saved_elsewhere)
        self._built: dict[str, bytes] = {}  # by stage
        self._failed: set[Place] = set()
        self.labels: dict[Place, str] = {}  # the texts that the script has built, and that may name its run
        self._from_epoch_hook: set[int] = set()
        self._leftovers: list[tuple[Any, str, Any, Any]] = []
        # Until the restore is over: each named object, and what it held when it got its name.
        self._objects: dict[str, Any] | None = {}
        self._as_named: dict[str, Any] = {}
        self._not_loaded: list[Difference] = []
        self._only: dict[int, frozenset[str] | None] = {}
        self._made_once: dict[Any, Any] = {}
        self._iterators: list[tuple[Any, Any]] = []  # loaders' iterators, each with the state at which it is to open
        self._expected: dict[Place, str] | None = None
        self.code_is_new = self.is_resized = self._keeps_first_start = False
        self.partitioned: set[int] = set()  # the ids of objects in which each rank has its own part of one state

    def _roots(self) -> list[Root]:
        return [*self._own_roots(), *self._modules]

    def for_a_found_loop(self) -> None:
        """Its script may start in another way next time. Only the batches that workers make are checked."""
        self._keeps_first_start = True

    # Names.

    def note_built(self, with_globals: bool = True) -> None:
        scripts = module_roots.scripts_modules() if with_globals else []
        self._modules = [*scripts, self._environment.root, *module_roots.libraries_globals(scripts)] if scripts else []
        self._note_named(self._graph.name_new(self._roots(), "built", is_built=True, is_start_up=True), "built")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For the time after `note_built`."""
        with module_roots.noting_imports(self._note_imported), self._environment.noting():
            yield

    def _note_imported(self, root: Root) -> None:
        if threading.current_thread() is threading.main_thread() and root.name not in self._imported:
            self._imported.append(root.name)
            self._modules.insert(sum(each.area is Area.GLOBAL for each in self._modules), root)
            self.note_made(f"import of {root.name}", [root])

    def note_started(self, stage: str, has_moved: bool = False) -> None:
        """What has appeared by now is restored in place too. It is always saved, as hooks make it from other state.

        `has_moved` says that the framework has just put the model on its device.
        """
        self._graph.moved()  # so that it shows if training moves one back
        arrays = (node for node in self._graph.nodes() if has_moved and node.is_built and node.kind is Kind.ARRAY)
        built = {node.path: node.watch for node in arrays}
        visits = self._graph.name_new(self._roots(), stage, is_built=False, is_start_up=True)
        for visit in visits:
            node = visit.node
            if node.stage == stage:
                self._distrust(visit, built.get(node.path))
        for visit in (visit for visit in visits if visit.held is not None and visit.node.is_watched):
            visit.node.started = self._graph.marks(visit)
            note_changes(visit.node, visit.node.started)
        self._note_named(visits, stage)

    def _distrust(self, visit: Visit, earlier: Any) -> None:
        node, watch = visit.node, visit.node.watch
        if watch and earlier and watch.as_built == earlier.as_built:
            node.is_built = True  # it has only been moved to the device
        elif node.kind is Kind.OBJECT and comparing.is_a_client(visit):
            node.is_built = node.is_client = True  # its ports and ids are this attempt's own
        elif node.kind is Kind.OBJECT and visit.held is not None:
            node.changed.update(visit.held)
        elif node.kind is not Kind.RUNNING and not (watch and watch.is_constant):
            node.changed.add(None)

    @contextlib.contextmanager
    def building(self, stage: str, made: Callable[[], list[Root]]) -> Iterator[None]:
        """For a block that is run again on a resume, from the same state, as the making of loaders is."""
        visits = self._graph.walk(self._roots(), set())
        before = {visit.node: {key: id(each) for key, each in (visit.held or {}).items()} for visit in visits}
        yield

        def is_new(parent: Visit, key: Any) -> bool:
            is_same = parent.held is not None and before.get(parent.node, {}).get(key) == id(parent.held.get(key))
            return not is_same and parent.node in before

        self._note_named(self._graph.name_new([*made(), *self._roots()], stage, True, is_new), stage)

    def note_made(self, stage: str, roots: list[Root]) -> None:
        """For objects that a resume makes again in the same way. What else is new stays without a name."""
        self._note_named(self._graph.name_new(roots, stage, True, lambda parent, key: False), stage)

    def name_for_now(self, stage: str, more: list[Root]) -> None:
        """Have new objects restored in place, as a call that is under way may hold one: `losses.append(train())`."""
        roots = [*self._roots(), *more]
        visits = self._graph.name_new(
            roots, stage, False, lambda holder, _: not saves_itself(holder), only=_can_be_made_again
        )
        for visit in visits:
            if visit.node.stage == stage:
                self._distrust(visit, None)
        if self._objects is not None:
            self._objects |= {node.name: node.reference() for node in self._graph.nodes() if node.stage == stage}

    def forget_names(self, stage: str) -> None:
        self._graph.forget_stage(stage)

    def _note_named(self, visits: list[Visit], stage: str) -> None:
        visits = [visit for visit in visits if visit.node.stage == stage]
        self._built[stage] = comparing.as_built(self._graph, visits)
        if stage == "built" and self._keeps_first_start:
            self.first_start = FirstStart(self._graph, visits, self._built[stage])
            workers = [vars(each).get("num_workers", 1) for each in self.find(DataLoader)]  # a wrapper has none
            self._graph.batches_are_checked = bool(workers) and all(workers)
        for visit in visits:
            if visit.node.is_built and saves_itself(visit):
                visit.node.own_state_as_built = Reading(own_state(visit)).digest
            if self._objects is not None and visit.held is not None and visit.node.is_watched:
                self._as_named[visit.node.name] = visit.held
            for key, value in (visit.held or {}).items() if visit.area in (Area.MODEL, Area.GLOBAL) else ():
                is_a_label = is_a(value, (str, os.PathLike)) or is_clock_reading(value)
                if is_a_label and type(key) is str and len(text := str(value)) < 4096 and comparing.is_a_label(text):
                    self.labels[visit.node.name, key] = text
        if self._objects is not None:
            self._objects |= {node.name: node.reference() for node in self._graph.nodes() if node.stage == stage}

    @contextlib.contextmanager
    def in_epoch_hooks(self) -> Iterator[None]:
        """If they make what cannot be saved, a resume can run them again."""

        def held() -> dict[int, Any]:
            holders = (root.value for root in self._own_roots() if root.only is None)
            return {id(each): each for holder in holders for each in kinds.own_dict(holder).values()}

        before = set(held())
        kept_alive = [each for each in held().values() if kind_of(each) in (Kind.PROCESS, Kind.RUNNING)]
        yield
        self._from_epoch_hook = held().keys() - before
        del kept_alive  # so that no new object took an old one's id

    def is_new(self, thing: Any) -> bool:
        """Return whether training has made it, after the start-up hooks."""
        return self._graph.node_of(thing) is None

    def find(self, cls: type[T]) -> list[T]:
        return list(self.find_by_name(cls).values())

    def find_by_name(self, cls: type) -> dict[str, Any]:
        return {node.name: each for node in self._graph.nodes() if issubclass(type(each := node.reference()), cls)}

    def release(self) -> None:
        """No restore is to come. Let go of whatever the script has let go of."""
        self._objects, self._as_named, self._made_once, self._iterators = None, {}, {}, []
        self._graph.release()

    # Saving.

    def capture(self, for_data: bool = False) -> Snapshot:
        """Without `for_data`, the snapshot shares tensors with the script, so it is valid until training goes on."""
        with self._without_leftovers():
            capture = Capture(self._graph, self._roots(), for_data, self._from_epoch_hook, self._failed)
        snapshot = capture.snapshot
        snapshot["modules"] = list(self._imported)
        if not for_data:
            snapshot["built"], snapshot["hooks"] = list(self._built.values()), comparing.hooks_of(capture.visits)
        del capture
        self._graph.release()
        return snapshot

    def can_save(self, value: Any) -> bool:
        """For an iterator. If it has a name, what it reads from is tried."""
        self._graph.look_again()
        inside = (
            kinds.attributes(value).values() if self._graph.node_of(value) and kind_of(value) is Kind.OBJECT else ()
        )
        with ignoring(Exception):  # whatever a class's own pickling may raise
            Writer(self._graph).write([value, *filter(_is_running, inside)], MOST_BYTES, with_running=True)
            return True
        return False

    # Restoring.

    def start_as(self, first: Values, labels: dict[Place, str]) -> list[Difference]:
        """Give what the script has just built the values that it had at its first start."""
        objects = self._objects or {}
        changed = self.first_start.take_over(first, labels, objects, self._as_named)
        self.labels |= labels
        self._built["built"] = first["built"]
        return changed

    def count(self) -> int:
        return len(self._graph.nodes())

    def names(self) -> Container[str]:
        return self._objects or ()

    def advance_generators(self, snapshot: Snapshot, may_go_on: Callable[[], bool]) -> None:
        """This comes before `load`, which undoes whatever else they change on the way."""
        for (name, key), unsaved in snapshot["unsaved"].items():
            if unsaved["matters"] and (owner := (self._objects or {}).get(name)) is not None:
                generator: Any = owner if key is None else kinds.attributes(owner).get(key)
                if _is_running(generator):
                    running.advance(generator, unsaved["counts"], may_go_on)
        if snapshot["has_generators"]:
            generators = self._with_running(*self._read(snapshot))
            for iterator, state in self._iterators:
                with ignoring(Exception):  # `open_iterators` reports it
                    state.open_at_start(iterator)
            for generator, state in generators:
                running.run_to(generator, state, may_go_on)

    def _with_running(self, values: dict[Place, Any], new: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        """Return the generators, each with its state. Loaders' iterators wait for `open_iterators`."""
        objects = self._objects or {}
        named = [(objects[name], values[name, key]) for name, key in values if key is None and name in objects]
        pairs = [(each, state) for each, state in (*new, *named) if _is_running(each)]
        self._iterators = [(each, state) for each, state in pairs if not isinstance(state, running.Suspended)]
        return [(each, state) for each, state in pairs if isinstance(state, running.Suspended)]

    def open_iterators(self, replay: Any) -> list[Difference]:
        """Start the loaders that the script reads by itself, at their places in the state that was last loaded."""
        iterators, self._iterators, failed = self._iterators, [], []
        for iterator, state in iterators:
            name = label(node.path) if (node := self._graph.node_of(state.loader)) else "A loader's iterator"
            if moved := self._graph.node_of(iterator):
                moved.changed.add(None)  # it counts from 0 again, and may come to the count that it was built with
            try:
                failed += [Difference(name, problem) for problem in state.open_in(iterator, replay)]
            except Exception as error:  # a sampler's or a data set's own code
                debug("%s cannot be opened again: %r", name, error)
                failed.append(Difference(name, "running"))
            nodes = filter(None, map(self._graph.node_of, state.not_kept))
            if any((node.name, None) in (self._expected or ()) for node in nodes):
                failed.append(Difference(name, "workers_data_changed"))
        return failed

    def load(self, snapshot: Snapshot, with_order: bool = True) -> None:
        """Put everything as it was. `with_order` includes what samplers and streams hold."""
        assert self._objects is not None
        graph, objects = self._graph, self._objects
        for module in snapshot["modules"]:
            with ignoring(ImportError):  # new code may have done away with it
                importlib.import_module(module)
        graph.look_again()
        areas = {visit.node.name: visit.area for visit in graph.walk(self._roots(), set())}
        self._only = {id(root.value): root.only for root in reversed(self._own_roots())}
        graph.move(snapshot["moved"], self._device())
        values, new = self._read(snapshot)
        kept = _places_in(snapshot)
        unaffected = (Area.LIBRARY,) if with_order else (Area.LIBRARY, Area.ORDER)
        is_skipped = {name for name, area in areas.items() if area in unaffected}
        resharded = {name for name, each in objects.items() if self.is_resized and id(each) in self.partitioned}
        flags = self._flags_of_what_is_closed(snapshot)
        self._not_loaded += [Difference(label_of(place), "absent") for place in self._without_an_owner(snapshot)]
        for (name, key), area, by_start_hooks in snapshot["places"]:
            if name in resharded:
                continue  # the framework has loaded this rank's part, and the snapshot has rank 0's
            is_wanted = name in objects and (name, key) in values and (with_order or area != Area.ORDER.name)
            if is_wanted and not ((name, key) in flags and type(values[name, key]) is bool):
                with self._noting_failure((name, key)):
                    self._keep_as_built(name, key, Area[area])
                    self._put(objects[name], key, values[name, key], Area[area], by_start_hooks)
        if not self.code_is_new:
            for name, held in self._as_named.items():
                if name not in is_skipped and name not in resharded and (name, None) not in kept:
                    with self._noting_failure((name, None)):
                        self._put_back(name, held, kept)
        self._environment.apply()
        for each in graph.nodes() if snapshot["built"] else ():
            if each.kind is Kind.RANDOM and each.is_built and each.name not in snapshot["drawn"]:
                graph.count_as_built(each)  # it has no seed, perhaps, but nothing has drawn from it
        for generator, state in self._with_running(values, new):
            if not running.put(generator, state):
                node = graph.node_of(generator)
                self._not_loaded.append(Difference(label(node.path) if node else generator.__name__, "running"))

    def _without_an_owner(self, snapshot: Snapshot) -> Iterator[Place]:
        """Yield what was saved of objects that this attempt should have made by now, under the same names."""
        objects = self._objects or {}
        made = {node.stage for node in self._graph.nodes() if node.is_built} - {"built"}
        for place, area, _ in snapshot["places"]:
            stage = place[0].partition(":")[0]
            if place[0] not in objects and (stage in made or (stage == "built" and area != Area.ORDER.name)):
                yield place

    def _keep_as_built(self, name: str, key: str | None, area: Area) -> None:
        """A loader may yet have to go back to a time before its data had changed."""
        if key is None and area is not Area.MODEL and name not in self._as_named and self._objects:
            if _is_running(self._objects[name]):
                return
            content = kinds.content_of(self._objects[name])
            is_array = kind_of(self._objects[name]) is Kind.ARRAY
            self._as_named[name] = copy.deepcopy(content) if is_array else content

    @contextlib.contextmanager
    def _noting_failure(self, place: Place) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a class's own code; the run goes on, and says that it is not exact
            debug("%s cannot be restored: %r", place, error)
            self._not_loaded.append(Difference(label_of(place), "restored"))

    def _read(self, snapshot: Snapshot) -> tuple[dict[Place, Any], list[tuple[Any, Any]]]:
        """Return the values, and the new generators and iterators among them, each with its state."""
        assert self._objects is not None
        reader = Reader(snapshot["pickled"], snapshot["apart"], self._objects, self._made_once, self._device())
        values: dict[Place, Any] = {}
        is_broken = False
        self._not_loaded = []
        for place, area, _ in snapshot["places"]:
            missing, value = reader.missing, None
            try:
                value = None if is_broken else next(iter(reader.load()), ABSENT)
            except Exception as error:  # whatever a class's own unpickling may raise
                debug("%s cannot be loaded: %r", place, error)
                is_broken = True
            if not is_broken and reader.missing == missing:
                values[place] = value
            elif area != Area.ORDER.name and (is_broken or not _is_only_closed(value)):
                self._not_loaded.append(Difference(label_of(place), "not_picklable"))
        return values, reader.running

    def _flags_of_what_is_closed(self, snapshot: Snapshot) -> set[Place]:
        """Return what the script sets together with a handle that is gone. Left unset, it has that opened again."""
        objects, flags = self._objects or {}, set()
        for (name, key), unsaved in snapshot["unsaved"].items():
            is_handle = unsaved["reason"] == "of_the_process" and key and name in objects
            if is_handle and kinds.attributes(objects[name]).get(key) is None:
                function, dot, variable = key.rpartition(".")
                for path in module_roots.scripts_files():
                    with ignoring(OSError, SyntaxError, ValueError):
                        flags |= {(name, function + dot + each) for each in assigned_together(path, variable)}
        return flags

    def _put(self, owner: Any, key: str | None, value: Any, area: Area, by_start_hooks: bool) -> None:
        if key == OWN_STATE:
            load_own_state(owner, value)
        elif key == WORKERS or _is_running(owner):
            return
        elif key is None:
            # Filling a dict or a deque would break a stream that is going through it.
            if not (isinstance(owner, dict | set | deque) and _holds_the_same(owner, value)):
                kinds.fill(owner, value)
        else:
            now = kinds.attributes(owner).get(key, ABSENT)
            if value is ABSENT and kind_of(now) is Kind.PROCESS:
                return  # such as the hook with which a lazy module will finish building itself
            if by_start_hooks and now is not ABSENT and self._is_this_attempts(now):
                return
            if area is Area.ORDER and not self._graph.node_of(value) and self._are_alike(now, value):
                return  # replay has made it, and may still be using it
            self._set(owner, key, now, value)

    def _set(self, owner: Any, key: str, now: Any, value: Any) -> None:
        is_leftover = any(each[0] is owner and each[1] == key for each in self._leftovers)
        if now is not value and not is_leftover:
            kinds.set_attribute(owner, key, value)

    def _is_this_attempts(self, value: Any) -> bool:
        """Return whether a value that the start-up hooks have set is better than what they set the last time."""
        if self.code_is_new or (self.is_resized and kind_of(value) is Kind.VALUE):
            return True
        return is_clock_reading(value) or (is_a(value, (str, os.PathLike)) and os.path.isabs(value))

    def _are_alike(self, one: Any, other: Any) -> bool:
        if type(one) is not type(other) or type(one) in PLAIN or self._graph.node_of(one):
            return False
        readings = [Reading(each, names=self._graph.name_of) for each in (one, other)]
        return readings[0].digest == readings[1].digest

    def _put_back(self, name: str, held: Any, kept: set[Place]) -> None:
        """Undo what only this attempt has changed, in its hooks for loading and starting, or by replay."""
        owner = (self._objects or {})[name]
        if kind_of(owner) in (Kind.ARRAY, Kind.RANDOM):
            kinds.fill(owner, held)
            return
        if is_a(owner, kinds.CACHED):
            if not _holds_the_same(kinds.content_of(owner), held):
                kinds.fill(owner, held)
            return
        if kind_of(owner) is Kind.CONTAINER:
            content = list(held.values()) if isinstance(held, dict) and not isinstance(owner, dict) else held
            if not _holds_the_same(owner, content) and not (len(owner) and is_only_of_the_process(owner)):
                kinds.fill(owner, content)
            return
        only = self._only.get(id(owner))
        now = kinds.attributes(owner) if only is None else {key: vars(owner).get(key) for key in held}
        for key in held.keys() | now.keys():
            before, value = held.get(key, ABSENT), now.get(key, ABSENT)
            if (
                (name, key) in kept
                or before is value
                or ((self._graph.name_of(before), None) in kept and _is_running(before))
            ):
                continue
            if id(value) in self._graph.elsewhere:
                continue  # a weight that the framework has loaded
            if kind_of(value) is Kind.VALUE or (before is not ABSENT and kind_of(value) not in _NOT_PUT_BACK):
                self._set(owner, key, value, before)

    # Checking a restore.

    def differences(self, snapshot: Snapshot) -> list[Difference]:
        with self._without_leftovers():
            self._graph.look_again()
            visits = list(self._graph.walk(self._roots(), set()))
            found = [*self._not_loaded, *self._not_as_saved(snapshot), *self._not_come_back(snapshot, visits)]
            kept = _places_in(snapshot) | {(name, "has drawn") for name in snapshot["drawn"]}
            found += comparing.built_differently(self._graph, visits, snapshot["built"], kept)
            found += comparing.other_hooks(visits, snapshot["hooks"]) if snapshot["hooks"] is not None else []
        return list(dict.fromkeys(found))

    def _not_as_saved(self, snapshot: Snapshot) -> Iterator[Difference]:
        objects, not_loaded = self._objects or {}, self._not_loaded
        if self._expected is None:
            values, _ = self._read(snapshot)
            self._not_loaded = not_loaded
        names = {id(each): name for name, each in objects.items()}

        def read(value: Any) -> str:
            boxed = () if value is ABSENT else (value,)
            return Reading(boxed, lambda each: names.get(id(each)) or self._graph.name_of(each)).digest

        if self._expected is None:
            self._expected = {
                place: snapshot["fingerprints"].get(place) or read(each) for place, each in values.items()
            }
        flags = self._flags_of_what_is_closed(snapshot)
        for (name, key), area, by_start_hooks in snapshot["places"]:
            is_put = not (area == Area.ORDER.name or by_start_hooks or key == WORKERS or (name, key) in flags)
            if is_put and (name, key) in self._expected and name in objects and not _is_running(objects[name]):
                now = _value_at(objects[name], key, self._only.get(id(objects[name])))
                if read(now) != self._expected[name, key] and kind_of(now) is not Kind.PROCESS:
                    yield Difference(label_of((name, key)), "restored")

    def _not_come_back(self, snapshot: Snapshot, visits: list[Visit]) -> Iterator[Difference]:
        """What could not be saved must be the same by itself."""
        by_name = {visit.node.name: visit for visit in visits}
        for (name, key), unsaved in snapshot["unsaved"].items():
            if not (unsaved["matters"] and unsaved["fingerprint"]):
                continue
            if (visit := by_name.get(name)) is None:
                # What the script built and has now dropped was replaced by its own load_state_dict.
                is_same = name.startswith("built:") and key is None
            else:
                value = visit.value if key is None else (visit.held or {}).get(key, ABSENT)
                is_same = (
                    Reading(value, self._graph.name_of).digest == unsaved["fingerprint"] and unsaved["is_readable"]
                )
            if not is_same:
                yield Difference(unsaved["label"], unsaved["reason"])

    def digest_of(self, value: Any) -> str | None:
        reading = Reading([value], self._graph.name_of)
        return None if reading.has_failed or reading.doors else reading.digest

    def digests(self) -> dict[str, str]:
        """Return one for each value that training has changed, by its label."""
        capture = Capture(self._graph, self._roots(), False, set(), set())
        visits = {visit.node.name: visit for visit in capture.visits if visit.area is not Area.ORDER}
        places = (place for place in _places_in(capture.snapshot) if place[0] in visits and place[1] != WORKERS)
        values = {(name, key): _value_at(visits[name].value, key, visits[name].root.only) for name, key in places}
        return {label_of(place): Reading((each,), self._graph.name_of).digest for place, each in values.items()}

    # A loader's own `load_state_dict` often leaves a flag or a pending state behind, which spoils later passes.

    @contextlib.contextmanager
    def loading_into(self, loader: Any) -> Iterator[None]:
        holders = [(part, kinds.attributes(part)) for part in parts_of([loader]) if kind_of(part) is Kind.OBJECT]
        try:
            yield
        finally:
            self._leftovers += [
                (part, key, before.get(key, ABSENT), value)
                for part, before in holders
                for key, value in kinds.attributes(part).items()
                if value is not before.get(key) and (digest(value) or "") != digest(before.get(key, ABSENT))
            ]

    def forget_used_leftovers(self) -> None:
        """What the first batch has changed again was a position, and no leftover."""
        self._leftovers = [each for each in self._leftovers if kinds.attributes(each[0]).get(each[1]) is each[3]]

    def undo_leftovers(self, loader: Any) -> None:
        self.forget_used_leftovers()
        its = set(map(id, parts_of([loader]))) if self._leftovers else set()
        for owner, key, before, _ in (each for each in self._leftovers if id(each[0]) in its):
            kinds.set_attribute(owner, key, before)
        self._leftovers = [each for each in self._leftovers if id(each[0]) not in its]

    @contextlib.contextmanager
    def _without_leftovers(self) -> Iterator[None]:
        self.forget_used_leftovers()
        for owner, key, before, _ in self._leftovers:
            kinds.set_attribute(owner, key, before)
        try:
            yield
        finally:
            for owner, key, _, value in self._leftovers:
                kinds.set_attribute(owner, key, value)


_NOT_PUT_BACK = (Kind.PROCESS, Kind.RUNNING)


def _places_in(snapshot: Snapshot) -> set[Place]:
    return {place for place, _, _ in snapshot["places"]} | snapshot["unsaved"].keys()


def _value_at(owner: Any, key: str | None, only: frozenset[str] | None) -> Any:
    if key is None:
        return owner if _is_running(owner) else kinds.content_of(owner)
    if key == OWN_STATE:
        with ignoring(Exception):
            return owner.state_dict()
    return (kinds.attributes(owner) if only is None or key not in only else vars(owner)).get(key, ABSENT)


def _can_be_made_again(value: Any) -> bool:
    """A name must lead somewhere even if the next attempt lacks the object. A progress bar comes with its loop."""
    if kind_of(value) is Kind.CONTAINER:
        return type(value) in (list, dict, set, deque, defaultdict)
    is_own = kinds.is_scripts(value) and not (has_own_state(value) or is_a(value, (torch.nn.Module, Dataset)))
    return known_types.is_among(type(value), "tqdm: tqdm; rich: Progress") or (
        is_own and kinds.recipe_for_empty(value) is not None
    )


def _is_running(value: Any) -> bool:
    return kind_of(value) is Kind.RUNNING


def _is_only_closed(value: Any) -> bool:
    held = value.values() if is_a(value, dict) else value if is_a(value, (list, tuple)) else [value]
    return all(each is None or each is CLOSED or kind_of(each) is Kind.PROCESS for each in held)


def _holds_the_same(container: Any, content: Any) -> bool:
    if isinstance(container, set) or len(container) != len(content):
        return isinstance(container, set) and container == set(content)
    ours, theirs = ([each for pair in kinds.items(side) for each in pair] for side in (container, content))
    return all(
        a is b or (type(a) is type(b) and type(a) in PLAIN and a == b) for a, b in zip(ours, theirs, strict=True)
    )
