"""Pickle parts of a script's state. An object that has a name is written as that name, so it stays shared."""

import functools
import importlib
import io
import marshal
import pickle
import sys
import threading
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch

from hpcjobs.debug import ignoring
from hpcjobs.migrations.checkpoint_formats import current_name
from hpcjobs.redaction import SECRETS
from hpcjobs.stand_in import StandIn
from hpcjobs.tags import tagged
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.digests import PLAIN, Reading
from hpcjobs.training.script_state.kinds import Kind, kind_of
from hpcjobs.training.script_state.walk import MOST_ITEMS, Graph, Node, form_of
from hpcjobs.training.values import secrets
from hpcjobs.training.values.tensors import is_dense

# These stand for a named object that this process does not have. The second belonged to the earlier process.
MISSING: Any = object()
CLOSED: Any = object()
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}


class OfTheProcess(Exception):
    pass


class TooLarge(Exception):
    pass


class Writer(pickle.Pickler):
    """Tensors and long plain lists go to `apart`, where they are handled in bulk. Tensors are not copied."""

    def __init__(self, graph: Graph, most_bytes: float = float("inf")) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self._graph, self._most_bytes = graph, most_bytes
        self._places: dict[int, tuple[int, Any]] = {}
        self._contents: set[int] = set()
        self._bytes_apart = 0.0
        self.apart: list[Any] = []
        self.named: dict[Node, None] = {}
        self.has_parameters = False

    @property
    def size(self) -> float:
        return self.file.tell() + self._bytes_apart

    def write(self, value: Any) -> None:
        self.dump(value)
        self._check_size()

    def _check_size(self, coming: float = 0) -> None:
        if self.size + coming > self._most_bytes:
            raise TooLarge

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if cls in secrets.TEXTS and (cls in PLAIN or not self._graph.node_of(value)):
            return secrets.reference_to(value)
        if cls in PLAIN:
            is_address = cls is int and value > 1 << 32 and (node := self._graph.node_at(value))
            return ("id", node.name) if is_address and node else None
        if node := self._graph.node_of(value):
            is_first, self.named[node] = node not in self.named, None
            if isinstance(value, type | types.FunctionType) and _is_importable(value):
                return None
            if node.kind is Kind.PROCESS or node.is_client:
                return "process", node.name
            # What the start-up hooks made may be missing where they are skipped, or depend on the step.
            may_be_made = is_first and not node.is_built and (node.is_watched or id(value) in self._graph.elsewhere)
            return "name", node.name, form_of(value), self._sound_recipe(node) if may_be_made else None
        if cls is torch.device and value.type != "cpu":
            return ("device",)
        if cls is kinds.Content:
            self._contents.add(id(value.elements))
        if id(value) not in self._contents and (view := self._as_view(value)):
            return view
        if is_dense(value):
            self.has_parameters |= isinstance(value, torch.nn.Parameter)
            trains = value.requires_grad and value.is_leaf
            place = self._set_apart(value, value.nbytes, lambda: value.detach().as_subclass(torch.Tensor))
            return "tensor", place, cls, trains
        if isinstance(value, np.ndarray):
            self._check_size(value.nbytes)
        elif isinstance(value, list | dict | tuple | set | deque) and len(value) > MOST_ITEMS:
            self._check_size(size := Reading(value, sample=True, names=self._graph.name_of).bytes)
            if cls is list and len(value) > 1000 and _may_be_marshalled(value):
                return "list", self._set_apart(value, size, lambda: marshal.dumps(list(value), 2))
        return None

    def _as_view(self, value: Any) -> tuple[Any, ...] | None:
        """What `state_dict()` or a slice returns goes on changing with the original."""
        if type(value) is torch.Tensor and is_dense(value) and value.numel():
            node = self._graph.owner_of(value.untyped_storage().data_ptr())
            if node and (whole := node.reference()) is not None and whole.dtype == value.dtype:
                place = value.storage_offset() - whole.storage_offset()
                last = place + sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
                is_kept = node.is_watched or id(whole) in self._graph.elsewhere
                is_part = is_kept and whole.is_contiguous() and 0 <= place <= last < whole.numel()
                return ("view", whole, tuple(value.shape), value.stride(), place) if is_part else None
        if type(value) is np.ndarray and self._graph.node_of(whole := value.base) and type(whole) is np.ndarray:
            is_part = whole.flags.c_contiguous and value.size and not whole.dtype.hasobject
            place = value.ctypes.data - whole.ctypes.data
            return ("view", whole, value.shape, value.strides, place, value.dtype) if is_part else None
        return None

    def _sound_recipe(self, node: Node) -> tuple[Any, ...] | None:
        trial = Writer(self._graph)
        trial.named = {node: None}
        with ignoring(Exception):
            trial.write(recipe := _recipe(node.reference()))
            return recipe
        return None

    def _set_apart(self, value: Any, size: float, convert: Callable[[], Any]) -> int:
        if id(value) not in self._places:
            self._check_size(size)
            self._bytes_apart += size
            self._places[id(value)] = len(self.apart), value
            self.apart.append(convert())
        return self._places[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _new_lock, (_LOCKS[type(value)],)
        if isinstance(value, types.ModuleType):
            return _module, (value.__name__,)
        if isinstance(value, type | types.FunctionType):
            return NotImplemented if _is_importable(value) else _recipe_as_reduced(value)
        if isinstance(value, types.CellType):
            return _new_cell, (), (kinds.attributes(value),), None, None, _fill_cell
        if isinstance(value, types.MethodType):
            return _method, (value.__func__, value.__self__)
        if isinstance(value, torch.Generator):
            return _generator, (value.device, value.get_state())
        kind = kind_of(value)
        if kind is Kind.PROCESS or isinstance(value, io.IOBase):
            raise OfTheProcess
        if kind is Kind.RUNNING:
            raise pickle.PicklingError
        return NotImplemented


def _may_be_marshalled(items: Any) -> bool:
    classes = set(map(type, items))
    return classes <= PLAIN and not (SECRETS and classes & secrets.TEXTS and SECRETS.are_in(marshal.dumps(items, 2)))


def _is_importable(value: Any) -> bool:
    if isinstance(value, type) and value.__module__ == "builtins":
        return True
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _recipe(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, type):
        return _find_class, value.__module__, value.__qualname__, _definition_of(value)
    if isinstance(value, types.CellType):
        return (_new_cell,)
    if isinstance(value, types.FunctionType):
        home = value.__globals__.get("__name__")
        return (
            _function,
            marshal.dumps(value.__code__),
            home,
            value.__closure__,
            value.__defaults__,
            value.__kwdefaults__,
        )
    return kinds.recipe_for_empty(value)


def _recipe_as_reduced(value: Any) -> tuple[Any, ...]:
    make, *arguments = _recipe(value) or ()
    return make, tuple(arguments)


@tagged("function")
def _function(code: bytes, module: str, closure: Any, defaults: Any, keyword_defaults: Any) -> Any:
    # cloudpickle would copy the globals that it uses, and they would no longer be shared.
    function = types.FunctionType(marshal.loads(code), vars(_module(module)), None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function


@functools.lru_cache(64)
def _definition_of(cls: type) -> bytes | None:
    """A class of the script's would take with it a copy of every global that it uses."""
    if not kinds.is_scripts_module(cls.__module__) or issubclass(cls, tuple):
        with ignoring(Exception):
            return cloudpickle.dumps(cls)
    return None


@tagged("find_class")
def _find_class(module: str, name: str, definition: bytes | None) -> type:
    """Return the latest class of that name that was defined inside a function."""
    found, pending = [], [object]
    for cls in pending:
        pending += [each for each in type.__subclasses__(cls) if each.__base__ is cls]
        if vars(cls).get("__module__") == module and cls.__qualname__ == name:
            found.append(cls)
    return found[-1] if found or not definition else pickle.loads(definition)


@tagged("module")
def _module(name: str) -> types.ModuleType:
    return importlib.import_module(name)


@tagged("new_lock")
def _new_lock(name: str) -> Any:
    return getattr(threading, name)()


@tagged("new_cell")
def _new_cell() -> Any:
    return types.CellType()


@tagged("fill_cell")
def _fill_cell(cell: Any, state: tuple[dict[str, Any]]) -> None:
    for name, value in state[0].items():
        setattr(cell, name, value)


@tagged("method")
def _method(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


@tagged("generator")
def _generator(device: torch.device, state: torch.Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(state)


def _view_of(whole: Any, shape: Any, strides: Any, place: int, dtype: Any = None) -> Any:
    if isinstance(whole, torch.Tensor):
        return whole.detach().as_strided(shape, strides, whole.storage_offset() + place)
    return whole if whole is MISSING else np.ndarray(shape, dtype, whole, place, strides)


class Reader(pickle.Unpickler):
    """`objects` are this process's, by name. It adds those that it has to make."""

    def __init__(self, data: bytes, apart: list[Any], objects: dict[str, Any], device: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._apart, self._objects, self._device = apart, objects, device
        self._made: dict[int, Any] = {}
        self.missing = 0  # a count of the references that led nowhere

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(*current_name(module, name))
        except (ImportError, AttributeError):  # the code has changed
            self.missing += 1
            return StandIn

    def persistent_load(self, reference: Any) -> Any:
        what, *details = reference
        if what == "device":
            return self._device
        if what == secrets.SECRET:
            return secrets.text_for(*details)
        if what == "id":
            return id(self._objects.get(details[0]))
        if what == "view":
            return _view_of(*details)
        if what == "process":
            self.missing += details[0] not in self._objects
            return self._objects.get(details[0], CLOSED)
        if what == "name":
            return self._named(*details)
        if (place := details[0]) not in self._made:
            self._made[place] = marshal.loads(self._apart[place]) if what == "list" else self._tensor(*details)
        return self._made[place]

    def _named(self, name: str, form: Any, recipe: tuple[Any, ...] | None) -> Any:
        if not (name in self._objects and form_of(self._objects[name]) == form):
            if recipe is None:
                self.missing += 1
                return MISSING
            self._objects[name] = recipe[0](*recipe[1:])
        return self._objects[name]

    def _tensor(self, place: int, cls: type[torch.Tensor], trains: bool) -> torch.Tensor:
        tensor = self._apart[place].clone()  # the same state may be loaded again
        if cls is torch.nn.Parameter:
            return torch.nn.Parameter(tensor, trains)
        return (
            tensor.as_subclass(cls).requires_grad_(trains) if cls is not torch.Tensor else tensor.requires_grad_(trains)
        )
