"""What kinds of object a script may hold, and how each is read and changed in place."""

import array
import collections
import contextvars
import copy
import ctypes
import dis
import enum
import functools
import inspect
import io
import itertools
import mmap
import os
import pathlib
import queue
import re
import threading
import types
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hpcjobs.debug import ignoring
from hpcjobs.tags import tagged
from hpcjobs.training.rank.own_code import is_scripts_module
from hpcjobs.training.script_state import interpreter, known_types
from hpcjobs.training.script_state.variables import Variables
from hpcjobs.training.values import rng
from hpcjobs.training.values.in_place import fill_if_alike
from hpcjobs.training.values.tensors import is_dense


class Kind(enum.Enum):
    VALUE = enum.auto()  # it cannot change: a number, a string, an imported function
    GROUP = enum.auto()  # it cannot change, but its members may: a tuple, a bound method
    OBJECT = enum.auto()  # it has attributes: an instance; the script's classes, modules and closures
    CONTAINER = enum.auto()
    ARRAY = enum.auto()
    RANDOM = enum.auto()
    OPAQUE = enum.auto()  # compiled code keeps its state, which only pickle can read
    RUNNING = enum.auto()  # it has a position that pickle cannot read: a generator, a file that is being read
    PROCESS = enum.auto()  # it belongs to this process: it is harmless or a door, as `known_types.py` says


# The parts of a framework whose state its adapter keeps.
_frameworks: list[str] = []
# Of the state that libraries' objects keep beside their handles and settings, the attributes that count.
_ONLY = {
    "accelerate: Accelerator": ("step", "project_configuration", "scaler", "flag_tensor", "_custom_objects"),
    "torch: DistributedDataParallel": ("_comm_hooks",),
    "datasets: InMemoryTable": ("table",),
    "datasets: ConcatenationTable": ("blocks",),
    "wandb: Config": (),
    "hpcjobs: _Batches": ("_paths", "_decode", "transform", "_collate"),
    "queue: Queue": ("queue", "unfinished_tasks"),
}
_hidden: dict[type, frozenset[str]] = {
    torch.nn.Module: frozenset(vars(torch.nn.Module())) - {"training"} | {"_compiled_call_impl"},
    torch.optim.Optimizer: frozenset({"state", "param_groups", "defaults", "step"}),
    DataLoader: frozenset({"_iterator", "_initial_iter_for_state_dict"}),
}
_OURS = __name__.partition(".script_state")[0] + "."
# `torch.compile` adds such globals to the script's modules.
_OF_THE_COMPILER = re.compile(r"__\w+_(c?\d+|[0-9a-f]{12})")
LARGEST_MAP = 1 << 28  # bytes; a larger file that an array maps is not read
_VALUES = (
    types.EllipsisType,
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    np.generic,
    enum.Enum,
    pathlib.PurePath,
    uuid.UUID,
    range,
    slice,
)
_MORE_VALUES = (torch.dtype, torch.device, torch.layout, types.CodeType, types.BuiltinFunctionType, np.ufunc, property)
_BUFFERS = (bytearray, array.array, ctypes.Array, ctypes._SimpleCData)
_CONTAINERS = (dict, list, set, collections.deque)
CACHED = type(functools.cache(abs))
HOOKS, _TABLES, _VALUE = "(hooks)", "(its buffers and parameters)", "get()"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
ABSENT: Any = Ellipsis  # stands for an attribute that is not there


def is_a(value: Any, classes: Any) -> bool:
    """`isinstance` would ask a proxy for its `__class__`, which runs its code."""
    return issubclass(type(value), classes)


def leave_to_framework(*packages: str) -> None:
    """Do not look into these packages' objects. A subclass does not show their private attributes."""
    _frameworks.extend(packages)
    _forget()


def hide(owner: type, names: Iterable[str]) -> None:
    """Leave out attributes that are saved in another way, or made anew."""
    _hidden[owner] = _hidden.get(owner, frozenset()) | frozenset(names)
    _forget()


def _forget() -> None:
    _kind_of_type.cache_clear()
    _hidden_in.cache_clear()


def _comes_from(cls: type, packages: Iterable[str]) -> bool:
    module = f"{cls.__module__}."
    return module.startswith(tuple(f"{name}." for name in packages)) and not is_scripts_module(cls.__module__)


def is_scripts(value: Any) -> bool:
    return is_scripts_module(_as_written(type(value)).__module__)


@functools.lru_cache(4096)
def _kind_of_type(cls: type) -> Kind | None:
    """Return None where it depends on the object."""
    if issubclass(cls, _VALUES + _MORE_VALUES):
        return Kind.VALUE
    if issubclass(cls, (type, types.ModuleType, types.FunctionType, torch.Tensor, np.ndarray, io.IOBase, CACHED)):
        return None
    for kind, classes in (
        (Kind.GROUP, (tuple, frozenset, types.MethodType, functools.partial, staticmethod, classmethod)),
        (Kind.CONTAINER, _CONTAINERS),
        (Kind.ARRAY, _BUFFERS),
        (Kind.RUNNING, (types.GeneratorType, _BaseDataLoaderIter)),
        (Kind.OBJECT, (torch.nn.Module, Dataset, Sampler, DataLoader, types.SimpleNamespace, types.CellType)),
        (Kind.OBJECT, (Variables, threading.local, contextvars.ContextVar)),
    ):
        if issubclass(cls, classes):
            return kind
    if _is_known(cls):
        return Kind.OBJECT if is_scripts_module(cls.__module__) and not known_types.is_door(cls) else Kind.PROCESS
    if issubclass(cls, rng.GENERATOR_TYPES):
        return Kind.RANDOM
    if _comes_from(cls, _frameworks) or str(cls.__module__).startswith(_OURS):
        return Kind.PROCESS
    if _is_written_in_python(cls):
        return Kind.OBJECT
    return Kind.OPAQUE if cls.__hash__ in (None, object.__hash__) else Kind.VALUE


def _is_known(cls: type) -> bool:
    return known_types.is_harmless(cls) or known_types.is_door(cls)


def _is_written_in_python(cls: type) -> bool:
    """Return whether its objects have no room for anything but attributes, which is how pickle decides it too."""
    slots = sum(len(_declared_slots(base)) for base in cls.__mro__)
    pointers = slots + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    return cls.__basicsize__ <= object.__basicsize__ + pointers * ctypes.sizeof(ctypes.c_void_p)


def _declared_slots(cls: type) -> dict[str, Any]:
    declared = vars(cls).items() if "__slots__" in vars(cls) else ()
    return {name: slot for name, slot in declared if isinstance(slot, types.MemberDescriptorType)}


def kind_of(value: Any) -> Kind:
    if kind := _kind_of_type(type(value)):  # type: ignore[arg-type]
        return kind
    if isinstance(value, torch.Tensor):
        if is_dense(value):
            return Kind.PROCESS if hasattr(value, "ds_tensor") or _maps_a_file(value) else Kind.ARRAY
        return Kind.PROCESS if value.is_meta or value.layout == torch.strided else Kind.OPAQUE
    if isinstance(value, np.ndarray):
        is_read_only = not value.flags.writeable and isinstance(_base_of(value), mmap.mmap)
        return Kind.PROCESS if is_read_only or _maps_a_file(value) else Kind.ARRAY
    if isinstance(value, CACHED):
        return Kind.CONTAINER if is_scripts_module(getattr(value, "__module__", None)) else Kind.VALUE
    if isinstance(value, io.BytesIO | io.StringIO):
        return Kind.OPAQUE
    if isinstance(value, io.IOBase):
        return Kind.PROCESS if read_position(value) is None else Kind.RUNNING
    if isinstance(value, types.ModuleType):
        return Kind.OBJECT if is_scripts_module(vars(value).get("__name__")) else Kind.VALUE
    if isinstance(value, type):
        return Kind.OBJECT if is_scripts_module(value.__module__) and not issubclass(value, enum.Enum) else Kind.VALUE
    is_local = "<" in value.__code__.co_name or "<" in value.__qualname__ or value.__closure__
    return Kind.OBJECT if is_local or is_scripts_module(value.__module__) else Kind.VALUE


def _base_of(array: Any) -> Any:
    while (base := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = base
    return array


def _maps_a_file(array: Any) -> str | None:
    """Return, for a very large array whose memory is a file, that map's permissions."""
    if array.nbytes <= LARGEST_MAP or getattr(array, "is_cuda", False):
        return None
    address = array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()
    with ignoring(OSError), io.FileIO("/proc/self/maps") as maps:
        for span, permissions, *_, last in (line.split() for line in maps.readall().splitlines()):
            start, end = (int(each, 16) for each in span.split(b"-"))
            if start <= address < end and last.startswith(b"/") and not last.startswith(b"/dev/"):
                return permissions.decode()
    return None


def file_written_by(array: Any) -> str | None:
    return (
        os.path.realpath(array.filename) if is_a(array, np.memmap) and array.mode == "r+" and array.filename else None
    )


def door_in(value: Any) -> str | None:
    """Return what kind of door an object is, if it is an open one."""
    if is_a(value, (np.ndarray, torch.Tensor)):
        is_read_only = is_a(value, np.ndarray) and not value.flags.writeable
        is_plain = is_a(value, np.ndarray) or is_dense(value)
        return "a writable map" if is_plain and not is_read_only and "w" in (_maps_a_file(value) or "") else None
    if is_a(value, queue.Queue):
        return "a thread" if value.not_full._waiters else None  # one that fills it ahead of training
    if is_a(value, io.IOBase):
        with ignoring(OSError, ValueError):
            is_piped = value.readable() and value.fileno() > 2 and not value.seekable()
            return "a pipe" if is_piped else None
    return known_types.open_door(value)


def read_position(file: io.IOBase) -> int | None:
    with ignoring(OSError, ValueError):
        if not file.writable():
            return os.lseek(file.fileno(), 0, os.SEEK_CUR)
    return None


def members(group: Any) -> tuple[Any, ...]:
    if isinstance(group, types.MethodType):
        return group.__func__, group.__self__
    if isinstance(group, functools.partial):
        return group.func, group.args, group.keywords
    if isinstance(group, staticmethod | classmethod):
        return (group.__func__,)
    return tuple(tuple.__iter__(group) if isinstance(group, tuple) else group)


@functools.lru_cache(4096)
def _hidden_in(cls: type) -> frozenset[str]:
    names = {name for owner, names in _hidden.items() if issubclass(cls, owner) for name in names}
    for base in (base for base in cls.__mro__ if _comes_from(base, _frameworks)):
        names |= {name for name in assigned_by(base) if name.startswith("_")}
    return frozenset(names)


@functools.lru_cache(4096)
def _only_in(cls: type) -> frozenset[str] | None:
    """Return the attributes that count, where not all do. What the script's subclass assigns always does."""
    listed = next((names for types, names in _ONLY.items() if known_types.is_among(cls, types)), None)
    if listed is None and not (known_types.is_wrapper(cls) or known_types.is_harmless(cls)):
        return None
    return frozenset(listed or ()).union(
        *(assigned_by(base) for base in cls.__mro__ if is_scripts_module(base.__module__))
    )


@functools.lru_cache(4096)
def assigned_by(cls: type) -> frozenset[str]:
    """Return the attributes that a class's own methods assign to `self`."""
    functions = (inspect.unwrap(each) for each in vars(cls).values() if isinstance(each, types.FunctionType))
    return frozenset(
        store.argval
        for function in functions
        for load, store in itertools.pairwise(
            op for op in dis.get_instructions(function) if op.opname != "EXTENDED_ARG"
        )
        if store.opname == "STORE_ATTR"
        and "self" in (load.argval if isinstance(load.argval, tuple) else [load.argval])[-1:]
    )


@functools.lru_cache(4096)
def _slots_of(cls: type) -> dict[str, Any]:
    return {name: slot for base in cls.__mro__ for name, slot in _declared_slots(base).items()}


def _as_written(cls: type) -> type:
    """FSDP2 does not wrap a module. It gives it a new class, which inherits from its own."""
    return cls.__bases__[-1] if cls.__bases__ and cls.__bases__[0].__name__ == "FSDPModule" else cls


def own_dict(value: Any) -> dict[str, Any]:
    try:  # not through the class's own __getattr__
        return (threading.local if is_a(value, threading.local) else object).__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}


@functools.lru_cache(4096)
def has_only_a_dict(cls: type) -> bool:
    """Return whether `attributes` of its objects is their `__dict__`."""
    is_special = issubclass(cls, (torch.nn.Module, threading.local, contextvars.ContextVar, types.CellType, Variables))
    is_whole = not (_hidden_in(cls) or _slots_of(cls)) and _only_in(cls) is None
    return _kind_of_type(cls) is Kind.OBJECT and is_whole and not is_special


def attributes(value: Any) -> dict[str, Any]:
    """Return what an OBJECT holds."""
    cls: Any = type(value)
    if has_only_a_dict(cls):
        return own_dict(value).copy()
    if cls is Variables:
        return {name: each for name, each in value.read().items() if _may_hold_state(name, each)}
    if cls is contextvars.ContextVar:
        with ignoring(LookupError):
            return {_VALUE: value.get()}
        return {}
    if is_a(value, (type, types.ModuleType)):
        return {name: each for name, each in list(vars(value).items()) if _may_hold_state(name, each)}
    if cls is types.FunctionType:
        if not is_scripts_module(value.__globals__.get("__name__")):
            return {}
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = {f"({name})": cell for name, cell in cells if name != "__class__"}
        return {**held, **vars(value), "__defaults__": value.__defaults__, "(keywords)": value.__kwdefaults__}
    if cls is types.CellType:
        with ignoring(ValueError):
            return {"cell_contents": value.cell_contents}
        return {}
    hidden, only, own = _hidden_in(cls), _only_in(cls), own_dict(value)
    found = {name: each for name, each in list(own.items()) if (name not in hidden if only is None else name in only)}
    for name, slot in _slots_of(cls).items():
        with ignoring(AttributeError):
            found[name] = slot.__get__(value)
    if is_a(value, torch.nn.Module) and "_modules" in own:
        if only is not None:
            return found | dict(own["_modules"].items())
        weights = dict(own["_parameters"].items())
        if own.get("_is_fsdp_managed_module"):
            # FSDP swaps its weights as it gathers them, and keeps its own state under names that are random.
            weights, found = {}, {name: each for name, each in found.items() if not name.startswith("__composable_api")}
        found |= {**own["_modules"], **weights, **own["_buffers"]}
        if own["_buffers"] or own["_parameters"]:
            unsaved = tuple(sorted(own["_non_persistent_buffers_set"]))
            found[_TABLES] = tuple(own["_parameters"]), tuple(own["_buffers"]), unsaved
    return found


def _may_hold_state(name: str, value: Any) -> bool:
    if name.startswith("__") and _OF_THE_COMPILER.fullmatch(name):
        return False
    if type(value) is types.FunctionType:
        has_cells = any(each != "__class__" for each in value.__code__.co_freevars)
        return bool(has_cells or value.__defaults__ or value.__kwdefaults__ or vars(value) or value.__name__ != name)
    is_pythons = (name.startswith("__") and name.endswith("__")) or name == "_abc_impl"
    return not is_pythons and not is_a(value, types.ModuleType)


def hooks_of(module: Any) -> list[Any]:
    """Return the hooks that bear on the results: the script's own, and torch's pruning."""
    if not is_a(module, torch.nn.Module):
        return []
    own = own_dict(module)
    tables = [own.get(name) for name in _HOOK_TABLES]
    for weight in (
        own["_parameters"].values() if type(own.get("_parameters")) in (dict, collections.OrderedDict) else ()
    ):
        tables += [getattr(weight, "_backward_hooks", None), getattr(weight, "_post_accumulate_grad_hooks", None)]
    if not (hooks := [hook for table in tables if table and isinstance(table, dict) for hook in table.values()]):
        return []
    owners = (str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks)
    is_ours = (is_scripts_module(owner) or owner.startswith("torch.nn.utils") for owner in owners)
    return list(itertools.compress(hooks, is_ours))


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Set or, with ABSENT, delete an attribute, without running the class's own code."""
    if type(owner) is Variables:
        None if value is ABSENT else owner.write(name, value)
    elif type(owner) is contextvars.ContextVar:
        None if value is ABSENT else owner.set(value)
    elif is_a(owner, (type, types.CellType)) or name == "__defaults__":
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)
    elif slot := _slots_of(type(owner)).get(name):  # type: ignore[arg-type]
        slot.__delete__(owner) if value is ABSENT else slot.__set__(owner, value)
    elif name == _TABLES and value is not ABSENT:
        _sort_into_tables(vars(owner), *value)
    elif not name.startswith("("):  # a function keeps its cells
        place = _place_in(owner, name, value) if is_a(owner, torch.nn.Module) else own_dict(owner)
        place.pop(name, None) if value is ABSENT else place.update({name: value})


def _sort_into_tables(own: dict[str, Any], parameters: Any, buffers: Any, unsaved: Any) -> None:
    """Its name comes first among a module's attributes, so the values that follow find their places."""
    for table, names in (("_parameters", parameters), ("_buffers", buffers)):
        if tuple(own[table]) != names:
            held = dict(own[table])
            own[table].clear()
            own[table].update({name: held.pop(name) if name in held else own.pop(name, None) for name in names})
            own.update(held)
    own["_non_persistent_buffers_set"] = set(unsaved)


def _place_in(module: torch.nn.Module, name: str, value: Any) -> dict[str, Any]:
    own = vars(module)
    if taken := [own[table] for table in ("_modules", "_parameters", "_buffers") if name in own[table]]:
        return taken[0]
    if isinstance(value, torch.nn.Module | torch.nn.Parameter) and own.pop(name, None) is None:
        return own["_modules" if isinstance(value, torch.nn.Module) else "_parameters"]
    return own


def items(container: Any) -> Iterator[tuple[Any, Any]]:
    """Yield keys or positions, with the items there."""
    if isinstance(container, CACHED):
        return iter(interpreter.cached_results(container).items())
    if isinstance(container, dict):
        order = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        return iter(order.items(container))
    return enumerate(next(base for base in _CONTAINERS if isinstance(container, base)).__iter__(container))


@tagged("Content")
class Content(NamedTuple):
    """An array's own elements, which must not be taken for a view of it."""

    elements: Any


def content_of(value: Any) -> Any:
    """Return what `fill` takes, for a CONTAINER, an ARRAY or a RANDOM. Arrays are not copied."""
    if isinstance(value, dict | CACHED):
        return dict(items(value))
    if isinstance(value, _CONTAINERS):
        return list(value)
    if isinstance(value, torch.Tensor):
        return Content(value.detach()), *gradient_of(value)
    if isinstance(value, np.ndarray):
        return Content(value.view(np.ndarray) if isinstance(value, np.memmap) else value.view())
    return bytes(value) if isinstance(value, _BUFFERS) else rng.state_of(value)


def gradient_of(tensor: torch.Tensor) -> tuple[bool, torch.Tensor | None]:
    return (tensor.requires_grad, tensor.grad) if tensor.is_leaf else (False, None)


def fill(target: Any, content: Any) -> None:
    if isinstance(target, CACHED):
        interpreter.fill_cache(target, content)
    elif isinstance(target, dict):
        order: Any = collections.OrderedDict if isinstance(target, collections.OrderedDict) else dict
        order.clear(target)
        for key, item in content.items():
            order.__setitem__(target, key, item)
    elif isinstance(target, _CONTAINERS):
        target.clear()
        getattr(target, "update" if isinstance(target, set) else "extend")(content)
    elif isinstance(target, torch.Tensor):
        (content,), requires_grad, gradient = content
        fits = (target.shape, target.dtype) == (content.shape, content.dtype) and 0 not in target.stride()
        with torch.inference_mode(target.is_inference()):
            target.data = target.data.copy_(content) if fits else content.clone()
            if target.is_leaf and not target.is_inference():
                if target.is_cuda and gradient is not None and fill_if_alike(target.grad, gradient):
                    gradient.data = target.grad  # a CUDA graph writes there
                target.requires_grad, target.grad = requires_grad, gradient
    elif isinstance(target, np.ndarray):
        if target.flags.writeable:
            target[...] = content.elements
    elif isinstance(target, bytearray | array.array):
        target[:] = array.array(target.typecode, content) if isinstance(target, array.array) else content
    elif isinstance(target, ctypes.Array | ctypes._SimpleCData):
        ctypes.memmove(ctypes.addressof(target), content, min(len(content), ctypes.sizeof(target)))
    else:
        rng.set_state(target, content)


def recipe_for_empty(value: Any) -> tuple[Any, ...] | None:
    """Return a function and its arguments that make an object like this one, still to be filled."""
    if kind_of(value) is Kind.OBJECT and not is_a(value, (torch.nn.Module, types.SimpleNamespace)):
        cls: Any = type(value)
        return (_new, cls) if _is_written_in_python(cls) and not _hidden_in(cls) and _only_in(cls) is None else None
    if isinstance(value, torch.Tensor):
        form = tuple(value.shape), value.dtype, value.device
        return _empty_tensor, *form, isinstance(value, torch.nn.Parameter), value.requires_grad and value.is_leaf
    if isinstance(value, np.ndarray):
        return np.empty, value.shape, value.dtype
    if isinstance(value, collections.deque):
        return collections.deque, (), value.maxlen
    if isinstance(value, collections.defaultdict):
        return collections.defaultdict, value.default_factory
    if isinstance(value, _CONTAINERS) or type(value) is types.SimpleNamespace:
        return _new, type(value)
    if isinstance(value, torch.nn.Module):
        tables = list(value._parameters), list(value._buffers), value._non_persistent_buffers_set.copy()
        return _empty_module, type(value), value.training, *tables
    return (_same, copy.deepcopy(value)) if rng.is_generator(value) else None


@tagged("same")
def _same(value: Any) -> Any:
    return value


@tagged("new")
def _new(cls: Any) -> Any:
    return object.__new__(cls) if _is_written_in_python(cls) else cls.__new__(cls)


@tagged("empty_tensor")
def _empty_tensor(shape: Any, dtype: Any, device: Any, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    empty = torch.zeros(shape, dtype=dtype, device=device, requires_grad=requires_grad)
    return torch.nn.Parameter(empty, requires_grad) if is_parameter else empty


@tagged("empty_module")
def _empty_module(cls: type, training: bool, parameters: list[str], buffers: list[str], unsaved: set[str]) -> Any:
    module: Any = object.__new__(cls)
    vars(module).update(vars(torch.nn.Module()), training=training, _non_persistent_buffers_set=unsaved)
    vars(module).update(_parameters=dict.fromkeys(parameters), _buffers=dict.fromkeys(buffers))
    return module
