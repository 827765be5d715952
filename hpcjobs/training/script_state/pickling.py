"""Pickle parts of a script's state. An object that has a name is written as that name, so it stays shared."""

import csv
import ctypes
import functools
import gc
import importlib
import io
import logging
import marshal
import os
import pickle
import stat
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch

from hpcjobs.debug import ignoring
from hpcjobs.migrations.checkpoint_formats import current_name, current_object_name
from hpcjobs.redaction import SECRETS
from hpcjobs.stand_in import StandIn
from hpcjobs.tags import tagged
from hpcjobs.training.script_state import interpreter, kinds, known_types, running
from hpcjobs.training.script_state.digests import PLAIN, has_own_pickling
from hpcjobs.training.script_state.kinds import Kind, is_a, kind_of
from hpcjobs.training.script_state.walk import MOST_ITEMS, Graph, Node, form_of
from hpcjobs.training.values import secrets
from hpcjobs.training.values.checksums import bytes_of
from hpcjobs.training.values.tensors import is_dense

# These stand for a named object that this process does not have. The second belonged to the earlier process.
MISSING: Any = object()
CLOSED: Any = object()
_NEVER_NAMED = frozenset({float, bool, type(None), torch.dtype, *(type(np.dtype(code)) for code in "?bBhiqlefd")})
_SMALL = 1 << 14  # bytes
_CSV_WRITER = type(csv.writer(io.StringIO()))
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}


class OfTheProcess(Exception):
    pass


class IsRunning(Exception):
    pass


class TooLarge(Exception):
    pass


class Writer(pickle.Pickler):
    """Large arrays and long plain lists go to `apart`, where they are handled in bulk. Arrays are not copied."""

    def __init__(self, graph: Graph) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self._graph, self._node_at, self._has_secrets = graph, graph.node_at, bool(SECRETS)
        self._places: dict[int, tuple[int, Any]] = {}
        self._contents: set[int] = set()
        self._bytes_apart, self._most_bytes, self._with_running = 0, float("inf"), False
        self.apart: list[Any] = []
        self.named: dict[Node, None] = {}
        self.has_generators = False
        self.lossy = 0  # a count of the script's objects that have chosen what to keep

    @property
    def size(self) -> int:
        return self._file.tell() + self._bytes_apart

    def write(self, value: Any, most_bytes: float = float("inf"), with_running: bool = False) -> None:
        self._most_bytes, self._with_running = self.size + most_bytes, with_running
        self.dump(value)
        self._check_size()

    def pickled(self) -> torch.Tensor:
        return torch.from_numpy(np.frombuffer(self._file.getbuffer(), np.uint8))

    def _check_size(self, coming: float = 0) -> None:
        if self._file.tell() + self._bytes_apart + coming > self._most_bytes:
            raise TooLarge

    def persistent_id(self, value: Any) -> Any:
        """pickle calls this for every object, so the common ones come first."""
        cls = type(value)
        if cls in _NEVER_NAMED or (cls is tuple and len(value) <= MOST_ITEMS):
            return None
        if cls is int:
            return ("id", node.name) if value > 1 << 32 and (node := self._node_at(value)) else None
        if cls is str or cls is bytes:
            return secrets.reference_to(value) if self._has_secrets else None
        if (node := self._node_at(id(value))) and node.reference() is value:
            return self._reference_to(node, value)
        if cls is np.ndarray and value.base is None and value.nbytes < _SMALL:
            return None
        if cls is list and len(value) > 1000:
            self._check_size(len(value))
            is_flat = _may_be_marshalled(value)
            return ("list", self._set_apart(value, 0, lambda: marshal.dumps(value, 2))) if is_flat else None
        if cls is bytearray:
            return secrets.reference_to(value)
        if cls is torch.device and value.type != "cpu":
            return ("device",)
        self.has_generators |= cls is running.Suspended
        if cls is kinds.Content:
            self._contents.add(id(value.elements))
        return self._reference_to_array(value) if issubclass(cls, (torch.Tensor, np.ndarray)) else None

    def _reference_to(self, node: Node, value: Any) -> Any:
        is_first, self.named[node] = node not in self.named, None
        if is_a(value, (type, types.FunctionType)) and _is_importable(value):
            return None
        if node.kind is Kind.PROCESS or node.is_client:
            return "process", node.name
        # What the start-up hooks made may be missing where they are skipped, or depend on the step.
        may_be_made = is_first and not node.is_built and (node.is_watched or id(value) in self._graph.elsewhere)
        return "name", node.name, form_of(value), self._sound_recipe(node) if may_be_made else None

    def _reference_to_array(self, value: Any) -> Any:
        if id(value) not in self._contents and (view := self._as_view(value)):
            return view
        if is_dense(value) and not _is_small(value) and not hasattr(value, "ds_tensor"):
            trains = value.requires_grad and value.is_leaf
            place = self._set_apart(value, value.nbytes, lambda: value.detach().as_subclass(torch.Tensor))
            return "tensor", place, type(value), trains
        if isinstance(value, np.ndarray) and value.nbytes >= _SMALL:
            self._check_size(value.nbytes)
            if type(value) in (np.ndarray, np.memmap) and value.flags.writeable and value.flags.c_contiguous:
                if value.dtype.hasobject or value.dtype.kind in "SUV":  # pickle then looks for secrets
                    return None
                place = self._set_apart(value, value.nbytes, lambda: torch.from_numpy(bytes_of(value)))
                return "array", place, value.dtype, value.shape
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

    def _set_apart(self, value: Any, size: int, convert: Callable[[], Any]) -> int:
        if id(value) not in self._places:
            self._check_size(size)
            self._bytes_apart += size
            self._places[id(value)] = len(self.apart), value
            self.apart.append(convert())
        return self._places[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        cls: Any = type(value)
        self._check_size()
        # pickle's own way takes several times longer, which counts in a replay buffer.
        if cls is np.ndarray and value.dtype.kind in "fiub" and value.flags.c_contiguous:
            return _small_array, (value.tobytes(), value.dtype, *value.shape)
        if cls is torch.Tensor and is_dense(value) and _is_small(value):
            raw = ctypes.string_at(value.data_ptr(), value.nbytes)
            return _small_tensor, (raw, value.dtype, *value.shape)
        if cls in _LOCKS:
            return _new_lock, (_LOCKS[cls],)
        if is_a(value, types.ModuleType):
            return _module, (value.__name__,)
        if is_a(value, (type, types.FunctionType)):
            return NotImplemented if _is_importable(value) else _recipe_as_reduced(value)
        if cls is types.CellType:
            if variable := interpreter.variable_in(value):  # it must stay one with that
                return made_once, (variable, _cell_of, *variable), (kinds.attributes(value),), None, None, _fill_cell
            return _new_cell, (), (kinds.attributes(value),), None, None, _fill_cell
        if cls is types.MethodType:
            return _method, (value.__func__, value.__self__)
        if is_a(value, torch.Generator):
            return _generator, (value.device, value.get_state())
        kind = kind_of(value)
        if kind is Kind.RUNNING:
            return self._reduced_while_running(value)
        if kind is Kind.PROCESS and not is_a(value, (logging.Logger, np.ndarray)):
            return _reduced_handle(value, self._graph)
        if known_types.has_lossy_pickling(cls) and "__setstate__" in vars(cls):
            return object.__new__, (cls,), (vars(value),), None, None, _fill_attributes
        self.lossy += kind is Kind.OBJECT and has_own_pickling(cls) and kinds.is_scripts(value)
        return NotImplemented

    def _reduced_while_running(self, value: Any) -> Any:
        if self._with_running and (inside := running.inside_a_bar(value)):
            return running.counting, (inside[0] if self._graph.node_of(inside[0]) else None, inside[1])
        state = running.state_of(value) if self._with_running else None
        if not (recipe := state and running.recipe_for(value, state)):
            raise IsRunning
        return made_once, (id(value), *recipe), (state,), None, None, give_state


def _is_small(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
    return is_plain and 0 < tensor.nbytes < _SMALL and tensor.is_cpu and tensor.is_contiguous()


def _reduced_handle(value: Any, graph: Graph) -> tuple[Any, ...]:
    """A file that training has opened for writing is opened again, at its end."""
    if type(value) is weakref.ref and graph.node_of(value()):
        return weakref.ref, (value(),)
    if is_a(value, torch.cuda.Stream):  # as for copying the next batch ahead
        return _stream, (value.device, value == torch.cuda.default_stream(value.device))
    if type(value) is _CSV_WRITER:
        [write] = (each for each in gc.get_referents(value) if hasattr(each, "__self__"))
        settings = {name: getattr(value.dialect, name) for name in dir(value.dialect) if not name.startswith("__")}
        return _csv_writer, (write.__self__, settings)
    is_text = type(value) is io.TextIOWrapper
    if type(value.buffer if is_text else value) is io.BufferedWriter and not value.closed:
        with ignoring(OSError):
            if stat.S_ISREG(os.fstat(value.fileno()).st_mode):
                text = {"encoding": value.encoding, "errors": value.errors} if is_text else {}
                how = {"buffering": 1 if is_text and value.line_buffering else -1, **text}
                path = os.readlink(f"/proc/self/fd/{value.fileno()}")
                return made_once, (path, _reopened, path, "a" if is_text else "ab", how)
    raise OfTheProcess


@tagged("made_once")
def made_once(key: Any, make: Callable[..., Any], *arguments: Any) -> Any:
    """A restore reads a state several times. Its `Reader` has its own method in place of this, and of the next."""
    raise NotImplementedError


@tagged("give_state")
def give_state(value: Any, state: tuple[Any]) -> None:
    raise NotImplementedError


@tagged("reopened")
def _reopened(path: str, mode: str, how: dict[str, Any]) -> Any:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return open(path, mode, **how)


@tagged("stream")
def _stream(device: torch.device, is_the_default: bool) -> Any:
    return torch.cuda.default_stream(device) if is_the_default else torch.cuda.Stream(device)


@tagged("csv_writer")
def _csv_writer(file: Any, settings: dict[str, Any]) -> Any:
    return csv.writer(file, **settings)


@tagged("small_array")
def _small_array(raw: bytes, dtype: np.dtype, *shape: int) -> np.ndarray:
    return np.frombuffer(raw, dtype).reshape(shape).copy()


@tagged("small_tensor")
def _small_tensor(raw: bytes, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(raw), dtype=dtype).view(shape).clone()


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
    if is_a(value, type):
        return _find_class, value.__module__, value.__qualname__, _definition_of(value)
    if type(value) is types.CellType:
        return (_new_cell,)
    if type(value) is types.FunctionType:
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


@tagged("cell_of")
def _cell_of(function: str, name: str) -> Any:
    return interpreter.cell_of(function, name) or types.CellType()


@tagged("fill_cell")
def _fill_cell(cell: Any, state: tuple[dict[str, Any]]) -> None:
    for name, value in state[0].items():
        setattr(cell, name, value)


@tagged("fill_attributes")
def _fill_attributes(value: Any, state: tuple[dict[str, Any]]) -> None:
    vars(value).update(state[0])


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
    """`objects` are this process's, by name. It adds those that it has to make. `once` lasts for a whole restore."""

    def __init__(
        self, data: torch.Tensor, apart: list[Any], objects: dict[str, Any], once: dict[Any, Any], device: torch.device
    ) -> None:
        super().__init__(io.BytesIO(data.numpy().data))
        self._apart, self._objects, self._device = apart, objects, device
        self._made: dict[int, Any] = {}
        self.missing = 0  # a count of the references that led nowhere
        self.running: list[tuple[Any, Any]] = []  # new generators and iterators, each with the state that it is to get
        states = self.running
        self._own: dict[Any, Any] = {
            made_once: lambda key, make, *given: once[key] if key in once else once.setdefault(key, make(*given)),
            give_state: lambda value, state: states.append((value, *state)),
        }

    def find_class(self, module: str, name: str) -> Any:
        try:
            found = super().find_class(*current_name(module, name))
        except (ImportError, AttributeError):  # the code has changed
            self.missing += 1
            return StandIn
        return self._own[found] if found is made_once or found is give_state else found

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
            make: Any = {"list": self._list, "array": self._array, "tensor": self._tensor}[what]
            self._made[place] = make(*details)
        return self._made[place]

    def _named(self, name: str, form: Any, recipe: tuple[Any, ...] | None) -> Any:
        name = current_object_name(name, self._objects)
        if not (name in self._objects and form_of(self._objects[name]) == form):
            if recipe is None:
                self.missing += 1
                return MISSING
            self._objects[name] = recipe[0](*recipe[1:])
        return self._objects[name]

    def _list(self, place: int) -> list[Any]:
        return list(marshal.loads(self._apart[place]))

    def _array(self, place: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        return np.array(self._apart[place].numpy().view(dtype).reshape(shape))

    def _tensor(self, place: int, cls: type[torch.Tensor], trains: bool) -> torch.Tensor:
        tensor = self._apart[place].clone()  # the same state may be loaded again
        if cls is torch.nn.Parameter:
            return torch.nn.Parameter(tensor, trains)
        return (
            tensor.as_subclass(cls).requires_grad_(trains) if cls is not torch.Tensor else tensor.requires_grad_(trains)
        )
