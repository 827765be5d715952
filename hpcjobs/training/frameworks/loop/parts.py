"""Find the modules and optimizers that a script's variables lead to. Any other module is part of the script's state."""

import itertools
import re
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from hpcjobs.debug import ignoring
from hpcjobs.training.resume import unwrapping
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.kinds import Kind, is_a, kind_of
from hpcjobs.training.script_state.variables import Variables

_MOST_OBJECTS, _MOST_ITEMS = 20_000, 256
_NOT_LOOKED_INTO = (Dataset, DataLoader, type, types.ModuleType, torch.Tensor)


def find_parts(frames: Iterable[types.FrameType]) -> dict[str, Any]:
    """Return the optimizers and their modules. While there is no optimizer, any module that could train counts."""
    found = list(_search(frames))
    optimizers = _outermost_wrappers([pair for pair in found if is_a(pair[1], Optimizer)])
    stepped = {id(each) for _, optimizer in optimizers for each in weights_of(optimizer)}

    def trains(module: Module) -> bool:
        if "DeepSpeedEngine" in unwrapping.class_names(module):
            return True  # its optimizer has partitions of its own
        return any(id(each) in stepped if optimizers else each.requires_grad for each in module.parameters())

    modules = [pair for pair in found if is_a(pair[1], Module) and "_modules" in vars(pair[1]) and trains(pair[1])]
    inner = {id(part) for _, module in modules for part in itertools.islice(module.modules(), 1, None)}
    parts: dict[str, Any] = {}
    for name, each in (*_outermost_wrappers([pair for pair in modules if id(pair[1]) not in inner]), *optimizers):
        name = re.sub(r"\W", "_", name)
        parts[next(free for n in itertools.count(1) if (free := name + f"_{n}" * (n > 1)) not in parts)] = each
    return parts


def weights_of(part: Any) -> Iterator[torch.Tensor]:
    if is_a(part, Module):
        yield from part.parameters()
    else:
        with ignoring(AttributeError):  # it is still being made
            yield from (each for group in part.param_groups for each in group["params"])


def _outermost_wrappers(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Of several things around the same one, keep the one with most layers."""

    def layers(thing: Any) -> tuple[bool, bool]:
        is_ddp = "DistributedDataParallel" in unwrapping.class_names(
            unwrapping.unwrapped(thing, "DistributedDataParallel")
        )
        return is_ddp, unwrapping.unwrapped(thing) is not thing

    best: dict[int, tuple[str, Any]] = {}
    for name, each in named:
        if layers(each) > layers(best.setdefault(key := id(unwrapping.unwrapped(each)), (name, each))[1]):
            best[key] = name, each
    return list(best.values())


def _search(frames: Iterable[types.FrameType]) -> Iterator[tuple[str, Any]]:
    """Yield them nearest first, each with the name under which it is held."""
    # A temporary may be left over from an earlier training, which a later attempt skips.
    variables = Variables()
    variables.frames = {frame: frame.f_lineno for frame in frames}
    running = [vars(module) for module in variables.modules()]
    others = (frame.f_globals for frame in variables.frames if not any(frame.f_globals is each for each in running))
    scopes = [{name.rpartition(".")[2]: each} for name, each in variables.read().items()] + list(others)
    pending, seen = deque(pair for scope in scopes for pair in list(scope.items())), set[int]()
    while pending and len(seen) < _MOST_OBJECTS:
        name, value = pending.popleft()
        kind = kind_of(value)
        if kind is Kind.VALUE or id(value) in seen or name == "__builtins__" or is_a(value, _NOT_LOOKED_INTO):
            continue
        seen.add(id(value))
        if is_a(value, (Module, Optimizer)):
            yield name, value
        with ignoring(Exception):  # a proxy that only poses as its class
            if kind is Kind.OBJECT:
                held = kinds.attributes(value).items()
                pending += [pair for pair in held if not (is_a(value, Module) and is_a(pair[1], Module))]
            elif kind in (Kind.CONTAINER, Kind.GROUP):
                items = kinds.items(value) if kind is Kind.CONTAINER else enumerate(kinds.members(value))
                items = itertools.islice(items, _MOST_ITEMS)
                pending += [(key if type(key) is str else name, each) for key, each in items]
