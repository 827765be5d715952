"""A bounded walk over what a script holds, which gives each object a name that holds in the next process.

The name is the path by which the object was first found. It stays with the object, wherever the script moves it.
"""

import enum
import itertools
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from hpcjobs.debug import ignoring
from hpcjobs.redaction import SECRETS
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.changes import Allowance, Watch
from hpcjobs.training.script_state.digests import PLAIN, Reading
from hpcjobs.training.script_state.kinds import Kind, kind_of
from hpcjobs.training.values.tensors import is_dense

MOST_ITEMS = 64  # a larger container is compared as a whole, and its items get no names
_A_NODE, _AN_ITEM = 8000, 600  # nanoseconds
_LARGE_TENSOR = 1 << 22  # elements


class Area(enum.Enum):
    MODEL = enum.auto()  # with callbacks, loggers and optimizers
    DATA = enum.auto()
    ORDER = enum.auto()  # the samplers and streams of training, which are put in place by replay
    GLOBAL = enum.auto()


# Milliseconds of each save, for finding objects in each area, and for reading large ones in full.
_TO_FIND = {Area.MODEL: 500, Area.DATA: 15, Area.ORDER: 10, Area.GLOBAL: 10}
_TO_READ = 27


class Root(NamedTuple):
    name: str
    value: Any
    area: Area
    only: frozenset[str] | None = None  # the attributes that count, of one of the framework's own objects


@dataclass(eq=False)
class Node:
    """An object with a name."""

    path: str
    stage: str  # when it got the name
    kind: Kind
    reference: Callable[[], Any]
    # What the script built is the same in every attempt. What its start-up hooks make may depend on the checkpoint.
    is_built: bool
    is_watched: bool = True
    is_left_out: bool = False  # for want of time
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


class _Strong:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


def _reference(value: Any) -> Callable[[], Any]:
    # torch refuses to swap a tensor that has weak references, as it may when it moves a module.
    if not isinstance(value, torch.Tensor) or (type(value) is torch.Tensor and value.numel() > _LARGE_TENSOR):
        with ignoring(TypeError):
            return weakref.ref(value)
    return _Strong(value)


def _is_in_use(reference: Callable[[], Any]) -> bool:
    # One reference is ours, and one is getrefcount's.
    return sys.getrefcount(reference.value) > 2 if isinstance(reference, _Strong) else reference() is not None


def form_of(value: Any) -> Any:
    """Return what must be alike for one object to be filled from another."""
    if isinstance(value, np.ndarray):
        return value.shape, str(value.dtype)
    return value.__qualname__ if isinstance(value, types.FunctionType | type) else type(value).__qualname__


def path_to(path: str, key: Any, is_attribute: bool = True) -> str:
    if is_attribute:
        return path if key in (None, "cell_contents") else f"{path}.{key}"
    is_lasting = isinstance(key, str) or (isinstance(key, int) and abs(key) < 1 << 32)  # and no id()
    return f"{path}[{key!r}]" if is_lasting else f"{path}[…]"


def label(path: str, key: Any = None) -> str:
    """Return about what the script's author would write."""
    return SECRETS.hidden(path_to(path, key)).replace("._hparams", ".hparams").removeprefix("__main__.")


def _is_short_group(value: Any, kind: Kind) -> bool:
    return kind is Kind.GROUP and not (isinstance(value, tuple | frozenset) and len(value) > MOST_ITEMS)


def _changeable(value: Any, path: str) -> Iterator[tuple[Any, str]]:
    """Yield a value if it can change, or else its members that can."""
    kind = kind_of(value)
    if _is_short_group(value, kind):
        for number, member in enumerate(() if isinstance(value, frozenset) else kinds.members(value)):
            yield from _changeable(member, f"{path}[{number}]")
    elif kind is not Kind.VALUE:
        yield value, path


def _held_by(value: Any, kind: Kind, only: frozenset[str] | None) -> dict[Any, Any] | None:
    if only is not None:
        return {name: each for name, each in vars(value).items() if name in only}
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
    value, path, is_object = visit.value, visit.node.path, visit.node.kind is not Kind.CONTAINER
    for key, held in itertools.islice((visit.held or {}).items(), 100 * MOST_ITEMS):
        if type(held) not in PLAIN:
            yield from ((key, *found) for found in _changeable(held, path_to(path, key, is_object)))
        if type(key) not in PLAIN:
            yield from ((None, *found) for found in _changeable(key, f"{path}.keys()"))
    if kinds.is_scripts(value) and visit.held is not None:  # its class attributes, and what its methods close over
        yield from ((None, cls, cls.__name__) for cls in type(value).__mro__ if kind_of(cls) is Kind.OBJECT)
    for hook in kinds.hooks_of(value):
        yield from ((None, *found) for found in _changeable(hook, f"{path}.{kinds.HOOKS}"))
    if isinstance(value, dict | list) and (own := kinds.own_dict(value)):
        yield None, own, f"vars({path})"


def _area_of(value: Any, key: Any, parent: Area, root: Root) -> Area:
    name = key if isinstance(key, str) and parent is Area.ORDER else None
    if isinstance(value, Sampler | IterableDataset | DataLoader):
        return Area.ORDER if root.area is Area.ORDER else Area.DATA
    is_data = name in ("dataset", "data_source") and hasattr(type(value), "__getitem__")
    return Area.DATA if isinstance(value, Dataset) or is_data or name == "collate_fn" else parent


def _note_tokens(visits: list[Visit]) -> None:
    """Every attempt gets its own, as it builds these objects and runs its start-up hooks."""
    SECRETS.refresh()
    for visit in visits:
        for key, value in (visit.held or {}).items():
            if type(key) is str and type(value) is str:
                SECRETS.add_attribute(label(visit.node.path), key, value)


def scripts_modules() -> list[Root]:
    names = sorted(name for name in list(sys.modules) if kinds.is_scripts_module(name) and name != "__mp_main__")
    return [Root(name, sys.modules[name], Area.GLOBAL) for name in names if name in sys.modules]


def parts_of(root: Any) -> list[Any]:
    """Return an object, and all that the walk finds in it."""
    graph = Graph()
    graph.name_new([Root("", root, Area.DATA)], "", is_built=True, watch=False)
    return [node.reference() for node in graph.nodes()]


Namer = Callable[[Any, str, Area, Visit | None, Any], Node | None]


class Graph:
    """`saved_elsewhere` returns the objects that get a name, but are not looked into."""

    def __init__(self, saved_elsewhere: Callable[[], Iterable[Any]] = tuple) -> None:
        self._saved_elsewhere = saved_elsewhere
        self._nodes: dict[int, Node] = {}
        self.elsewhere: set[int] = set()
        self._owners: dict[int, Node] | None = None

    def node_of(self, value: Any) -> Node | None:
        node = self._nodes.get(id(value))
        return node if node is not None and node.reference() is value else None

    def name_of(self, value: Any) -> str | None:
        if type(value) is int:  # scripts key their dicts by id() too
            return f"id of {node.name}" if (node := self._nodes.get(value)) else None
        return node.name if (node := self.node_of(value)) else None

    def node_at(self, address: int) -> Node | None:
        return self._nodes.get(address)

    def nodes(self) -> list[Node]:
        return [node for node in self._nodes.values() if node.reference() is not None]

    def forget(self, value: Any) -> None:
        self._nodes.pop(id(value)).reference = lambda: None  # marks still refer to the node

    def release(self) -> None:
        """Let go of what the script has let go of."""
        while unused := [key for key, node in self._nodes.items() if not _is_in_use(node.reference)]:
            for key in unused:
                self._nodes.pop(key).reference = lambda: None

    def moved(self) -> dict[str, bool]:
        """`Module.to` keeps each parameter, and gives it other memory."""
        tensors = [(node, node.reference()) for node in self.nodes() if node.began_on_gpu is not None]
        for node, tensor in tensors:
            node.has_moved |= tensor.is_cuda != node.began_on_gpu
        return {node.name: tensor.is_cuda for node, tensor in tensors if node.has_moved}

    def move(self, moved: dict[str, bool], gpu: torch.device) -> None:
        for node in self.nodes():
            if node.name in moved and is_dense(tensor := node.reference()):
                node.has_moved = True
                for each in (tensor, kinds.gradient_of(tensor)[1]):
                    if each is not None and each.is_cuda != moved[node.name]:
                        each.data = each.data.to(gpu if moved[node.name] else "cpu")

    def mark(self, value: Any) -> Any:
        """Return something that is equal for as long as an attribute refers to the same."""
        kind = kind_of(value)
        if kind is Kind.VALUE:
            return type(value), value
        if _is_short_group(value, kind):
            return type(value), *map(self.mark, kinds.members(value))
        return self.node_of(value) or object()

    def marks(self, visit: Visit) -> Any:
        assert visit.held is not None
        if visit.node.kind is Kind.CONTAINER:
            return [(self.mark(key), self.mark(value)) for key, value in visit.held.items()]
        return {key: self.mark(value) for key, value in visit.held.items()}

    def look_again(self) -> None:
        self.elsewhere = set(map(id, self._saved_elsewhere()))
        self._owners = None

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
            queue: deque[Any] = deque((root, root.value, root.name, root.area, None, None) for root in alike)
            while queue:
                root, value, path, area, parent, key = queue.popleft()
                node = self.node_of(value) or (name(value, path, area, parent, key) if name else None)
                only = root.only if parent is None else None
                if node is None:
                    seen.discard(id(value))
                elif node.is_watched or only is not None:
                    held = None if node.watch else _held_by(value, node.kind, only)
                    if held and node.kind is Kind.CONTAINER and node.built is None and len(held) > MOST_ITEMS:
                        held = None
                    yield (visit := Visit(node, value, area, held, root))
                    for key, child, path in _children(visit):
                        if id(child) not in seen:
                            seen.add(id(child))
                            queue.append((root, child, path, _area_of(child, key, area, root), visit, key))

    def name_new(
        self,
        roots: list[Root],
        stage: str,
        is_built: bool,
        is_wanted: Callable[[Visit, Any], bool] = lambda parent, key: True,
        watch: bool = True,
        is_start_up: bool = False,
    ) -> list[Visit]:
        """Walk, and name what has no name yet. `is_wanted` picks among what the objects with older names hold.

        A stage may come again. What is left from the last time then gets the name that it would get in a new process.
        """
        self.look_again()
        self.release()
        earlier = {key: node for key, node in self._nodes.items() if node.stage == stage}
        self._nodes = {key: node for key, node in self._nodes.items() if node.stage != stage}
        to_find = {area: Allowance(milliseconds) for area, milliseconds in _TO_FIND.items()}
        fresh: set[Node] = set()
        paths: set[str] = set()

        def name(value: Any, path: str, area: Area, parent: Visit | None, key: Any) -> Node | None:
            node = earlier.get(id(value))
            if node is None and parent and parent.node.stage != stage and not is_wanted(parent, key):
                return None
            if node is None:
                fresh.add(node := Node(path, stage, kind_of(value), _reference(value), is_built))
                node.is_watched = node.kind is not Kind.PROCESS and id(value) not in self.elsewhere
                node.began_on_gpu = value.is_cuda if is_dense(value) else None
            if node.is_watched and parent and not to_find[area].take(_A_NODE) and node in fresh:
                node.is_watched, node.is_left_out = False, True
            numbered = (f"{path}#{number}" for number in itertools.count(len(paths)))
            node.path = next(each for each in itertools.chain([path], numbered) if each not in paths)
            paths.add(node.path)
            self._nodes[id(value)] = node
            return node

        visits = []
        for visit in self.walk(roots, set(), name):
            visits.append(visit)
            if visit.node.stage == stage:
                to_find[visit.area].spend(_AN_ITEM * len(visit.held or ()))
        if is_start_up:
            _note_tokens(visits)
        if watch:
            self._watch([visit for visit in visits if visit.node in fresh])
        return visits

    def _watch(self, visits: list[Visit]) -> None:
        # As of now: what gets a name later must not look like a change.
        names: dict[Node | None, str] = {node: node.name for node in self._nodes.values()}
        to_sample = {area: Allowance(milliseconds) for area, milliseconds in _TO_FIND.items()}
        to_read = Allowance(_TO_READ)
        to_read.spend(sum(node.watch.cost_in_full for node in self._nodes.values() if node.watch))
        for node, value, area, held, _ in visits:
            if held is None and to_sample[area].take(0):
                # A model's own objects, such as a replay buffer's, are worth more time than data is.
                is_models = (
                    area is Area.MODEL and not Reading(value, sample=True).is_plain and node.kind is Kind.CONTAINER
                )
                allowance = to_sample[area] if is_models else to_read
                node.watch = Watch(value, node.kind, lambda each: names.get(self.node_of(each)), allowance)
                node.watch.cost_in_full *= not is_models
                to_sample[area].spend(node.watch.cost)
            elif held is None:
                node.is_watched, node.is_left_out = False, True
        for visit in visits:
            if visit.held is not None:
                visit.node.built = self.marks(visit)
