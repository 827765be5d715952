"""A walk over all that a script holds, which gives each object a name that holds in the next process.

The name is the path by which the object was first found. It stays with the object, wherever the script moves it.
"""

import enum
import itertools
import sys
import types
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from queue import Queue
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from hpcjobs.object_paths import extended
from hpcjobs.redaction import SECRETS
from hpcjobs.training.script_state import interpreter, kinds
from hpcjobs.training.script_state.changes import Watch
from hpcjobs.training.script_state.digests import PLAIN
from hpcjobs.training.script_state.kinds import Kind, is_a, kind_of
from hpcjobs.training.values.tensors import is_dense

MOST_ITEMS = 64  # a larger container is compared as a whole, and its items get no names
_LARGE_TENSOR = 1 << 22  # elements
_MOST_PARTS = 2000


class Area(enum.Enum):
    MODEL = enum.auto()  # with callbacks, loggers and optimizers
    DATA = enum.auto()
    ORDER = enum.auto()  # the samplers and streams of training, which are put in place by replay
    GLOBAL = enum.auto()
    LIBRARY = enum.auto()  # a library's globals


class Root(NamedTuple):
    name: str
    value: Any
    area: Area
    only: frozenset[str] | None = None  # the attributes that count, of a framework's or a library's own object


@dataclass(eq=False, slots=True)
class Node:
    """An object with a name."""

    path: str
    stage: str  # when it got the name
    kind: Kind
    reference: Callable[[], Any]
    # What the script built is the same in every attempt. What its start-up hooks make may depend on the checkpoint.
    is_built: bool
    is_watched: bool = True
    is_client: bool = False  # a library's object around a connection
    began_on_gpu: bool | None = None  # of a tensor
    has_moved: bool = False  # to the other kind of device, at some time
    watch: Watch | None = None
    built: Any = None  # the marks of its attributes or items
    started: Any = None  # the same, after the start-up hooks
    own_state_as_built: str | None = None  # a digest of its `state_dict()`
    changed: set[Any] = field(default_factory=set)  # attributes that have differed at some time; None for all of it

    @property
    def name(self) -> str:
        return f"{self.stage}:{self.path}"


class Visit(NamedTuple):
    node: Node
    value: Any
    area: Area
    held: dict[Any, Any] | None  # its attributes or items, unless it is compared as a whole
    root: Root
    makes_batches: bool  # it is a loader, a data set or a sampler, or a part of one


class _Strong:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


def _reference(value: Any) -> Callable[[], Any]:
    # torch refuses to swap a tensor that has weak references, as it may when it moves a module.
    is_tensor = is_a(value, torch.Tensor) and (type(value) is not torch.Tensor or value.numel() <= _LARGE_TENSOR)
    return weakref.ref(value) if type(value).__weakrefoffset__ and not is_tensor else _Strong(value)


def _is_in_use(reference: Callable[[], Any]) -> bool:
    # One reference is ours, and one is getrefcount's.
    return sys.getrefcount(reference.value) > 2 if isinstance(reference, _Strong) else reference() is not None


def form_of(value: Any) -> Any:
    """Return what must be alike for one object to be filled from another."""
    if is_a(value, np.ndarray):
        return value.shape, str(value.dtype)
    return value.__qualname__ if is_a(value, (types.FunctionType, type)) else type(value).__qualname__


def _step_to(key: Any, is_attribute: bool = True) -> str:
    if is_attribute:
        return "" if key in (None, "cell_contents") else f".{key}"
    is_lasting = is_a(key, str) or (is_a(key, int) and abs(key) < 1 << 32)  # and no id()
    return f"[{key!r}]" if is_lasting else "[…]"


def label(path: str, key: Any = None) -> str:
    """Return about what the script's author would write."""
    return SECRETS.hidden(path + _step_to(key)).replace("._hparams", ".hparams").removeprefix("__main__.")


def _is_short_group(value: Any, kind: Kind) -> bool:
    if kind is not Kind.GROUP:
        return False
    base: Any = tuple if is_a(value, tuple) else frozenset  # a subclass may refuse to give its length
    return not (is_a(value, base) and base.__len__(value) > MOST_ITEMS)


def _is_flat(value: Any) -> bool:
    """Most tuples are, such as a function's defaults, so they get a quick way."""
    return type(value) is tuple and len(value) <= MOST_ITEMS and PLAIN.issuperset(map(type, value))


def _changeable(value: Any, step: str) -> list[tuple[Any, str]]:
    """Return a value if it can change, or else its members that can."""
    if _is_flat(value):
        return []
    kind = kind_of(value)
    if not _is_short_group(value, kind):
        return [] if kind is Kind.VALUE else [(value, step)]
    members = enumerate(() if isinstance(value, frozenset) else kinds.members(value))
    return [one for at, each in members if type(each) not in PLAIN for one in _changeable(each, f"{step}[{at}]")]


def _held_by(value: Any, kind: Kind, only: frozenset[str] | None = None) -> dict[Any, Any] | None:
    if only is not None:
        return {name: each for name, each in list(vars(value).items()) if name in only}
    if kind is Kind.OBJECT:
        try:
            return kinds.attributes(value)
        except Exception:  # a proxy that only poses as its class
            return {}
    if kind is Kind.CONTAINER and not isinstance(value, set):
        # In one call, as another thread may be adding to it.
        return dict(list(itertools.islice(kinds.items(value), MOST_ITEMS + 1)))
    return None


def _children(visit: Visit) -> Iterator[tuple[Any, Any, str]]:
    """Yield each with its key and the step from its parent's path."""
    value, held, is_object = visit.value, visit.held, visit.node.kind is not Kind.CONTAINER
    if type(value) is types.GeneratorType and visit.area is not Area.ORDER and value.gi_frame:
        held = interpreter.locals_of(value)
    for key, each in (held or {}).items():
        if type(each) not in PLAIN:
            for child, step in _changeable(each, _step_to(key, is_object)):
                yield key, child, step
        if type(key) not in PLAIN:
            yield from ((None, *found) for found in _changeable(key, ".keys()"))
    if visit.held is not None and kinds.is_scripts(value):  # its class attributes, and what its methods close over
        yield from ((None, cls, f"={cls.__name__}") for cls in type(value).__mro__ if kind_of(cls) is Kind.OBJECT)
    for hook in kinds.hooks_of(value):
        yield from ((None, *found) for found in _changeable(hook, f".{kinds.HOOKS}"))
    if not is_object and is_a(value, (dict, list)) and (own := kinds.own_dict(value)):
        yield None, own, f"=vars({visit.node.path})"


def _path_to(parent: Visit | None, step: str) -> str:
    """A step that begins with `=` is a whole path."""
    return (
        extended("", step.removeprefix("=")) if parent is None or step[:1] == "=" else extended(parent.node.path, step)
    )


def _area_of(value: Any, parent: Visit) -> Area:
    if parent.area is Area.LIBRARY:
        return parent.area
    if is_a(value, (Sampler, IterableDataset, DataLoader)):
        return Area.ORDER if parent.root.area is Area.ORDER else Area.DATA
    of_loader = kinds.own_dict(parent.value) if is_a(parent.value, DataLoader) else {}
    is_data = value is of_loader.get("dataset") and hasattr(type(value), "__getitem__")
    return Area.DATA if is_data or value is of_loader.get("collate_fn") or is_a(value, Dataset) else parent.area


def has_own_state(value: Any) -> bool:
    cls = type(value)
    is_stateful = callable(getattr(cls, "state_dict", None)) and callable(getattr(cls, "load_state_dict", None))
    return is_stateful and not is_a(value, torch.nn.Module)


def _answers_for_its_parts(value: Any) -> bool:
    """A framework's base class has these two methods too, but saves nothing with them."""
    return has_own_state(value) and kinds.is_scripts_module(type(value).state_dict.__module__)


def _note_tokens(visits: list[Visit]) -> None:
    """Every attempt gets its own, as it builds these objects and runs its start-up hooks."""
    SECRETS.refresh()
    for visit in visits:
        for key, value in (visit.held or {}).items():
            if type(key) is str and type(value) is str:
                SECRETS.add_attribute(label(visit.node.path), key, value)


def parts_of(roots: Iterable[Any], without: Iterable[Any] = ()) -> list[Any]:
    """Return loaders or the like, and the objects nearest to them that they are made of. Models are none."""
    parts, seen = [], {id(each) for each in without}
    pending = [each for each, _ in _changeable(tuple(roots), "")]
    for part in pending:
        if id(part) in seen or is_a(part, (type, types.ModuleType, torch.nn.Module)):
            continue
        seen.add(id(part))
        parts.append(part)
        if len(pending) < _MOST_PARTS and (held := _held_by(part, kind := kind_of(part))):
            values = held.values() if kind is Kind.OBJECT or len(held) <= MOST_ITEMS else ()
            pending += [each for value in values if type(value) not in PLAIN for each, _ in _changeable(value, "")]
    return parts


Namer = Callable[[Any, str, Visit | None, Any], Node | None]


class Graph:
    """`saved_elsewhere` returns the objects that get a name, but are not looked into."""

    def __init__(self, saved_elsewhere: Callable[[], Iterable[Any]] = tuple) -> None:
        self._saved_elsewhere = saved_elsewhere
        self._nodes: dict[int, Node] = {}
        self.node_at = self._nodes.get
        self.elsewhere: set[int] = set()
        self.doors: dict[str, str] = {}  # those that the walks since `look_again` have met, by their labels
        self.batches_are_checked = True
        self._owners: dict[int, Node] | None = None

    def node_of(self, value: Any) -> Node | None:
        node = self._nodes.get(id(value))
        return node if node is not None and node.reference() is value else None

    def name_of(self, value: Any) -> str | None:
        if type(value) is int:  # scripts key their dicts by id() too
            return f"id of {node.name}" if (node := self._nodes.get(value)) else None
        return node.name if (node := self.node_of(value)) else None

    def nodes(self) -> list[Node]:
        return [node for node in self._nodes.values() if node.reference() is not None]

    def forget(self, value: Any) -> None:
        self._nodes.pop(id(value)).reference = lambda: None  # marks still refer to the node

    def count_as_built(self, node: Node) -> None:
        node.watch, node.changed = Watch(node.reference(), node.kind, self.name_of), set()

    def forget_stage(self, stage: str) -> None:
        for key in [key for key, node in self._nodes.items() if node.stage == stage]:
            self._nodes.pop(key).reference = lambda: None

    def release(self) -> None:
        """Let go of what the script has let go of."""
        for key in list(self._nodes):  # holders come before what they hold
            if not _is_in_use(self._nodes[key].reference):
                self._nodes.pop(key).reference = lambda: None

    def moved(self) -> dict[str, bool]:
        """`Module.to` keeps each parameter, and gives it other memory."""
        tensors = [(node, node.reference()) for node in self._nodes.values() if node.began_on_gpu is not None]
        for node, tensor in tensors:
            node.has_moved |= tensor is not None and tensor.is_cuda != node.began_on_gpu
        return {node.name: tensor.is_cuda for node, tensor in tensors if node.has_moved and tensor is not None}

    def move(self, moved: dict[str, bool], gpu: torch.device) -> None:
        for node in self.nodes() if moved else ():
            if node.name in moved and is_dense(tensor := node.reference()):
                node.has_moved = True
                for each in (tensor, kinds.gradient_of(tensor)[1]):
                    if each is not None and each.is_cuda != moved[node.name]:
                        each.data = each.data.to(gpu if moved[node.name] else "cpu")

    def mark(self, value: Any) -> Any:
        """Return something that is equal for as long as an attribute refers to the same."""
        if _is_flat(value):
            return tuple, *zip(map(type, value), value, strict=True)
        kind = Kind.VALUE if type(value) in PLAIN else kind_of(value)
        if kind is Kind.VALUE:
            return type(value), value
        if _is_short_group(value, kind):
            return type(value), *map(self.mark, kinds.members(value))
        return self.node_of(value) or object()

    def marks(self, visit: Visit) -> Any:
        assert visit.held is not None
        if visit.node.kind is Kind.CONTAINER:
            return [(self.mark(key), self.mark(value)) for key, value in visit.held.items()]
        return {key: (type(each), each) if type(each) in PLAIN else self.mark(each) for key, each in visit.held.items()}

    def look_again(self) -> None:
        self.elsewhere = set(map(id, self._saved_elsewhere()))
        self._owners, self.doors = None, {}

    def owner_of(self, storage: int) -> Node | None:
        """Return a named tensor that has this memory."""
        if self._owners is None:
            tensors = ((node, node.reference()) for node in self._nodes.values() if node.kind is Kind.ARRAY)
            self._owners = {each.untyped_storage().data_ptr(): node for node, each in tensors if is_dense(each)}
        return self._owners.get(storage)

    def walk(self, roots: list[Root], seen: set[int], name: Namer | None = None) -> Iterator[Visit]:
        """Visit, nearest first, the watched objects that can be reached through others that have names."""
        # A root is entered only as a root, so a stream that refers to the model does not make the model its own.
        roots = [root for root in roots if id(root.value) not in seen and not seen.add(id(root.value))]  # type: ignore[func-returns-value]
        for _, alike in itertools.groupby(roots, lambda root: root.area):
            queue: deque[Any] = deque((root, root.value, root.name, None, None) for root in alike)
            while queue:
                root, value, step, parent, key = queue.popleft()
                node = self.node_of(value) or (name(value, _path_to(parent, step), parent, key) if name else None)
                only = root.only if parent is None else None
                if node is None:
                    seen.discard(id(value))
                    continue
                if not (node.is_watched or node.kind is Kind.PROCESS or only is not None):
                    continue
                area = _area_of(value, parent) if parent else root.area
                makes_batches = (parent and parent.makes_batches) or is_a(value, (DataLoader, Dataset, Sampler))
                # Of the data, the batches tell. An object with a state of its own answers for its parts.
                is_vouched_for = makes_batches and self.batches_are_checked
                is_vouched_for = is_vouched_for or (parent and _answers_for_its_parts(parent.value))
                if not (is_vouched_for or area in (Area.ORDER, Area.LIBRARY)):
                    self._note_door(node, value)
                if node.is_watched or only is not None:
                    held = None if node.watch else _held_by(value, node.kind, only)
                    if held and node.kind is Kind.CONTAINER and node.built is None and len(held) > MOST_ITEMS:
                        held = None
                    yield (visit := Visit(node, value, area, held, root, makes_batches))
                    for key, child, step in _children(visit):
                        if id(child) not in seen:
                            seen.add(id(child))
                            queue.append((root, child, step, visit, key))

    def _note_door(self, node: Node, value: Any) -> None:
        if node.watch and node.watch.doors and None not in node.changed:
            self.doors[label(node.path)] = node.watch.doors[0]
        elif (node.kind is Kind.PROCESS or is_a(value, Queue)) and (door := kinds.door_in(value)):
            self.doors[label(node.path)] = door

    def name_new(
        self,
        roots: list[Root],
        stage: str,
        is_built: bool,
        is_wanted: Callable[[Visit, Any], bool] = lambda parent, key: True,
        is_start_up: bool = False,
        only: Callable[[Any], bool] = lambda value: True,
    ) -> list[Visit]:
        """Walk, and name what has no name yet. `is_wanted` picks among what the objects with older names hold.

        A stage may come again. What is left from the last time then gets the name that it would get in a new process.
        """
        self.look_again()
        self.release()
        earlier = {key: self._nodes.pop(key) for key, node in list(self._nodes.items()) if node.stage == stage}
        fresh: set[Node] = set()
        paths: Counter[str] = Counter()

        def name(value: Any, path: str, parent: Visit | None, key: Any) -> Node | None:
            node = earlier.get(id(value))
            if node is None and parent and parent.node.stage != stage and not is_wanted(parent, key):
                return None
            if node is None and not only(value):
                return None
            if node is None:
                fresh.add(node := Node(path, stage, kind_of(value), _reference(value), is_built))
                node.is_watched = node.kind is not Kind.PROCESS and id(value) not in self.elsewhere
                node.began_on_gpu = value.is_cuda if is_dense(value) else None
            paths[path] += 1
            node.path = path if paths[path] == 1 else extended(path, f"#{paths[path]}")
            self._nodes[id(value)] = node
            return node

        visits = list(self.walk(roots, set(), name))
        if is_start_up:
            _note_tokens(visits)
        self._watch([visit for visit in visits if visit.node in fresh])
        return visits

    def _watch(self, visits: list[Visit]) -> None:
        # As of now: what gets a name later must not look like a change.
        names = {key: (node, node.name) for key, node in self._nodes.items()}

        def name_of(value: Any) -> str | None:
            found = names.get(id(value))
            return found[1] if found and found[0].reference() is value else None

        for visit in visits:
            if visit.held is None:
                visit.node.watch = Watch(visit.value, visit.node.kind, name_of)
            else:
                visit.node.built = self.marks(visit)
