"""Load into the tensors that exist. The script may hold them, and a CUDA graph replays on their addresses."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from hpcjobs.training.values.tensors import is_dense

Key = tuple[str, str, int, Any]  # an optimizer's name, its table, the place in that, and a name there


def load_own_state(owner: Any, state: Any) -> None:
    """An optimizer makes new parameter groups, but the script may hold the old ones. It also casts its state."""
    if not isinstance(owner, torch.optim.Optimizer):
        return owner.load_state_dict(state)
    groups, olds = owner.param_groups, list(owner.param_groups)
    owner.load_state_dict(state)
    if owner.param_groups is not groups and len(owner.param_groups) == len(olds):
        for old, new in zip(olds, owner.param_groups, strict=True):
            old.update(new)
        groups[:] = olds
        vars(owner).update({"param_groups": groups} if "param_groups" in vars(owner) else {})
    for group, saved in zip(owner.param_groups, state.get("param_groups", ()), strict=False):
        for weight, number in zip(group["params"], saved["params"], strict=False):
            held, stored = owner.state.get(weight), state.get("state", {}).get(number)
            if not (isinstance(held, dict) and isinstance(stored, dict)):
                continue
            for name in held.keys() & stored.keys():
                if is_dense(held[name]) and is_dense(stored[name]) and held[name].dtype != stored[name].dtype:
                    held[name] = stored[name].to(held[name].device, copy=True)
    return None


def load_gradient(parameter: torch.Tensor, stored: torch.Tensor | None) -> None:
    if stored is None or not fill_if_alike(parameter.grad, stored):
        parameter.grad = None if stored is None else stored.to(parameter.device)


class OptimizerTensors:
    """The tensors that optimizers had before training, such as a warm-up's moments, or a tensor `lr`.

    An optimizer's `load_state_dict` replaces them. Those that training had not replaced are filled and put back.
    """

    def __init__(self) -> None:
        self._optimizers: dict[str, weakref.ref[Any]] = {}
        self._built: dict[Key, weakref.ref[torch.Tensor]] = {}
        self._kept_alive: list[torch.Tensor] = []

    def note(self, optimizers: Mapping[str, Any], will_load: bool) -> None:
        new = {name: weakref.ref(each) for name, each in optimizers.items() if name not in self._optimizers}
        self._optimizers |= new
        for key, table in self._places(new):
            self._built[key] = weakref.ref(table[key[-1]])
            self._kept_alive += [table[key[-1]]] if will_load else []

    def _places(self, names: Iterable[str]) -> Iterator[tuple[Key, dict[Any, Any]]]:
        for name in names:
            own = getattr(self._optimizers[name](), "__dict__", {})  # a wrapper's are those of what it wraps
            groups, state = own.get("param_groups", ()), own.get("state", {})
            states = [state.get(weight) for group in groups for weight in group["params"]]
            for kind, tables in (("group", groups), ("state", states)):
                for number, table in enumerate(tables):
                    held = list(table.items()) if isinstance(table, dict) else ()
                    yield from (((name, kind, number, key), table) for key, value in held if is_dense(value))

    def state_dict(self) -> list[Key]:
        places = self._places({key[0] for key in self._built})
        return [key for key, table in places if key in self._built and self._built[key]() is table[key[-1]]]

    def load_state_dict(self, unreplaced: list[Key]) -> None:
        wanted = self._built.keys() & unreplaced
        for key, table in self._places({key[0] for key in wanted}):
            if key in wanted and fill_if_alike(built := self._built[key](), table[key[-1]]):
                table[key[-1]] = built

    def release(self) -> None:
        self._kept_alive = []


def fill_if_alike(target: Any, values: torch.Tensor) -> bool:
    fits = is_dense(target) and is_dense(values) and (target.shape, target.dtype) == (values.shape, values.dtype)
    if fits := fits and 0 not in target.stride():
        target.detach().copy_(values)
    return fits
