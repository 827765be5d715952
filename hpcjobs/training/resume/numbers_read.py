"""The numbers that a script's training code can read, such as the total that a schedule spans.

The training code is the methods of the script's objects, the functions that these hold or name, and the body of a loop
that is being entered. A number counts if that code names it. So `args.epochs` is no input where it is only given to a
Trainer. Of optimizers and schedulers, every number counts.
"""

import ast
import functools
import inspect
import itertools
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from hpcjobs.debug import ignoring
from hpcjobs.training.rank.call_identity import statement_at
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.comparing import is_clock_reading

MOST_OBJECTS, MOST_ITEMS = 20_000, 64
# Properties of frameworks, and the attributes that they read.
_PROPERTIES = {
    "estimated_stepping_batches": ("max_epochs", "max_steps"),
    "max_epochs": ("fit_loop",),
    "max_steps": ("fit_loop", "epoch_loop"),
}
_HOLDS_CODE = (torch.nn.Module, DataLoader, Dataset, Sampler, functools.partial, types.MethodType)
Named = tuple[str, Any]  # a path, and the value there


def read_by_training(roots: Iterable[Named]) -> dict[str, str]:
    """Return each number as text, by its path."""
    search = _Search(with_models=True)
    return search.numbers([*roots, *search.in_entered_loops()])


def of_schedule(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> dict[str, str]:
    search, roots = _Search(with_models=False), list[Named]()
    for number, group in enumerate(group for optimizer in optimizers for group in optimizer.param_groups):
        roots.append((group_path(number), group))
        search.names |= group.keys() - {"params"}
    for number, scheduler in enumerate(_with_inner_ones(schedulers)):
        roots.append((type(scheduler).__name__ + (f"[{number}]" if number else ""), scheduler))
        search.names |= kinds.own_dict(scheduler).keys() - {"optimizer"}
    return search.numbers(roots)


def group_path(number: int) -> str:
    return f"param_groups[{number}]"


def _with_inner_ones(schedulers: Iterable[Any]) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from _with_inner_ones(kinds.own_dict(scheduler).get("_schedulers", ()))


class _Search:
    """It reads attributes directly and calls none of the script's code, so it changes nothing."""

    def __init__(self, with_models: bool) -> None:
        self.names: set[str] = set()  # of the attributes, keys and globals that the code found so far uses
        self._with_models = with_models  # whether a model's methods count even if no code names them

    def numbers(self, roots: list[Named]) -> dict[str, str]:
        """Each walk may find code with further names, which the next one follows."""
        while True:
            known = len(self.names)
            found = dict(self._walk(roots))
            self.names.update(name for key, names in _PROPERTIES.items() if key in self.names for name in names)
            if len(self.names) == known:
                return found

    def _walk(self, roots: list[Named]) -> Iterator[tuple[str, str]]:
        pending, seen = deque(roots), dict[int, Any]()
        while pending and len(seen) < MOST_OBJECTS:
            path, value = pending.popleft()
            cls = type(value)
            if issubclass(cls, int | float | np.number):
                if not is_clock_reading(value):
                    yield path, str(value)
            elif id(value) not in seen:
                seen[id(value)] = value
                if issubclass(cls, np.ndarray) or cls is torch.Tensor:  # a schedule may be a table
                    yield f"{path}.shape", str(tuple(value.shape))
                elif issubclass(cls, list | tuple) and len(value) > MOST_ITEMS:
                    yield f"len({path})", str(len(value))
                else:
                    with ignoring(Exception):  # a config's value may be missing, and a closure's cell empty
                        for part in self._parts(path, value):
                            pending.append(part)

    def _parts(self, path: str, value: Any) -> Iterator[Named]:
        cls = type(value)
        if issubclass(cls, list | tuple):
            yield from ((f"{path}[{number}]", each) for number, each in enumerate(value))
        elif issubclass(cls, dict):
            keys = list(itertools.islice(dict.keys(value), MOST_OBJECTS))
            numbered = [key for key in keys[:MOST_ITEMS] if type(key) is int]
            if numbered and len(keys) <= MOST_ITEMS:  # such as a scheduler's milestones
                yield f"sum({path})", sum(numbered)
            yield from ((f"{path}.{key}", dict.get(value, key)) for key in keys if key in self.names)
        elif issubclass(cls, Mapping) and cls.__module__.startswith("omegaconf"):
            # A resolver, as in ${random:}, is the script's code, and is not run.
            written = sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=False)
            keys = [key for key in written if key in self.names]
            resolved = [key for key in keys if not (isinstance(written[key], str) and ":" in written[key])]
            yield from ((f"{path}.{key}", value.get(key)) for key in resolved)
        elif cls is functools.partial:
            yield from ((path, value.func), (f"{path}.args", value.args))
            yield from ((f"{path}.{key}", each) for key, each in value.keywords.items())
        elif cls is types.MethodType:
            yield from ((path, value.__func__), (path, value.__self__))
        elif cls is types.FunctionType:
            yield from self._of_function(value)
        elif issubclass(cls, type | types.ModuleType):
            yield from self._of_namespace(value)
        else:
            held = kinds.own_dict(value)
            for key, each in {**held, **held.get("_modules", {}), **held.get("_buffers", {})}.items():
                holds_code = self._with_models and issubclass(type(each), _HOLDS_CODE)
                if key in self.names or key.lstrip("_") in self.names or holds_code:
                    yield f"{path}.{key.lstrip('_')}", each
            yield from ((base.__name__, base) for base in cls.__mro__ if kinds.is_scripts_module(base.__module__))

    def _of_namespace(self, owner: Any) -> Iterator[Named]:
        is_class = isinstance(owner, type)
        if not kinds.is_scripts_module(owner.__module__ if is_class else owner.__name__):
            return
        all_methods = is_class and (self._with_models or not issubclass(owner, torch.nn.Module))
        for key, each in list(vars(owner).items()):
            if type(each) in (property, staticmethod, classmethod):
                each = each.fget if type(each) is property else each.__func__
            # What a constructor computes is in the object's attributes.
            if key != "__init__" and (key in self.names or (all_methods and type(each) is types.FunctionType)):
                yield f"{owner.__name__}.{key}", each

    def _of_function(self, function: types.FunctionType) -> Iterator[Named]:
        if kinds.is_scripts_module(function.__globals__.get("__name__")):
            self.names |= (own := set(_names_in(function.__code__)))
            yield from ((name, function.__globals__[name]) for name in sorted(own & function.__globals__.keys()))
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield f"{function.__qualname__}.defaults", defaults
        # A library's closure holds what the script gave it: a total, or the function that a decorator wraps.
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield name, cell.cell_contents

    def in_entered_loops(self) -> Iterator[Named]:
        """Yield the variables in the body of a loop whose first line has led here, as a plain training loop's does."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            is_scripts = kinds.is_scripts_module(frame.f_globals.get("__name__"))
            loop = statement_at(frame) if is_scripts and os.path.isfile(frame.f_code.co_filename) else None
            code = _without_limits(loop.body) if isinstance(loop, ast.For | ast.While) else []
            for node in (node for line in code for node in ast.walk(line)):
                name = getattr(node, "id", None) or getattr(node, "attr", None) or getattr(node, "value", None)
                if isinstance(name, str):
                    self.names.add(name)
                if isinstance(node, ast.Name):
                    yield node.id, frame.f_locals.get(node.id, frame.f_globals.get(node.id))


def _without_limits(body: list[ast.stmt]) -> list[ast.stmt]:
    """An `if` that ends the loop with `break` has had no part in the steps before."""
    ends = [each for each in body if isinstance(each, ast.If) and isinstance(each.body[-1], ast.Break)]
    return [each for each in body if each not in ends] + [line for each in ends for line in each.orelse]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
