"""Weights and optimizers that are split over the ranks, as states that `torch.distributed.checkpoint` can store."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from hpcjobs.libraries.internals import resolve
from hpcjobs.training.resume.adapter import Parts, State
from hpcjobs.training.resume.unwrapping import FSDP, as_one, of_class, unwrapped
from hpcjobs.training.values.tensors import replace_leaves, statistics_of

Fill = Callable[[State], None]  # it sets a state's leaves from the checkpoint
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")  # torch leaves them out of a checkpoint's names
_TENSOR = "hpcjobs tensor"


class Shards:
    """DTensors. torch's own functions would copy each to new memory, and step an optimizer that has no state."""

    key = "state_dict"
    loads_from_memory = True

    def __init__(self, parts: Callable[[], Parts]) -> None:
        self._parts = parts

    @property
    def _module(self) -> Module:
        return as_one(self._parts().modules)

    def reshard(self) -> None:
        """A forward pass with no backward pass, as in an evaluation, leaves the outermost weights gathered."""
        for part in of_class("FSDPModule", self._parts().modules):
            part.reshard()

    def weights(self) -> dict[str, torch.nn.Parameter]:
        return {plain(name): each for name, each in self._module.named_parameters()}

    def model_state(self) -> State:
        """It also has the weights that the script's own `state_dict` drops."""
        module = self._module
        held = {name: each.detach() for name, each in (*module.named_parameters(), *statistics_of(module).items())}
        return {plain(name): each for name, each in (held | module.state_dict()).items()}

    def set_model_state(self, state: State) -> None:
        held = self._module.state_dict()
        self._module.load_state_dict({name: state.get(plain(name), each) for name, each in held.items()}, strict=False)

    def optimizer_state(self, optimizer: Optimizer) -> State:
        """Return its state dict, with the weights' names in place of their numbers."""
        known = {id(each): name for name, each in self.weights().items()}
        own = (each for group in optimizer.param_groups for each in group["params"])
        names = [known.get(id(each), f"outside the model {number}") for number, each in enumerate(own)]
        return _renamed(optimizer.state_dict(), names.__getitem__)

    def read_optimizer(self, optimizer: Optimizer, key: str, forms: State, fill: Fill, path: Path) -> State:
        """Return what its `load_state_dict` takes."""
        state = self.read(key, forms, fill)
        names = [name for group in state["param_groups"] for name in group["params"]]
        return _renamed(state, {name: number for number, name in enumerate(names)}.__getitem__)

    def read(self, key: str, forms: State, fill: Fill) -> State:
        weights = self.weights()
        fill(state := {key: _empty(forms[key], weights, next(iter(weights.values())).device)})
        return dict(state[key])


class FlatShards(Shards):
    """FSDP's flat parameters. Only its own functions can cut them for another number of ranks."""

    key = "model"
    loads_from_memory = False

    @property
    def _module(self) -> Module:
        return as_one({name: unwrapped(each, down_to=FSDP) for name, each in self._parts().wrappers.items()})

    @property
    def _fsdp(self) -> Any:
        return resolve("torch", "distributed.fsdp")

    def _sharded(self) -> contextlib.AbstractContextManager[None]:
        fsdp = self._fsdp
        settings = (
            fsdp.ShardedStateDictConfig(offload_to_cpu=True),
            fsdp.ShardedOptimStateDictConfig(offload_to_cpu=True),
        )
        return fsdp.FullyShardedDataParallel.state_dict_type(
            self._module, fsdp.StateDictType.SHARDED_STATE_DICT, *settings
        )

    def model_state(self) -> State:
        with self._sharded():
            return self._module.state_dict()

    def set_model_state(self, state: State) -> None:
        with self._sharded():
            self._module.load_state_dict(state)

    def optimizer_state(self, optimizer: Optimizer) -> State:
        with self._sharded():
            return self._fsdp.FullyShardedDataParallel.optim_state_dict(self._module, optimizer)

    def read_optimizer(self, optimizer: Optimizer, key: str, forms: State, fill: Fill, path: Path) -> State:
        dcp = resolve("torch", "distributed.checkpoint")
        stored = dcp.load_sharded_optimizer_state_dict(self.model_state(), key, dcp.FileSystemReader(path))[key]
        with self._sharded():
            return self._fsdp.FullyShardedDataParallel.optim_state_dict_to_load(
                self._module, optimizer, {"state": {}, **stored}
            )


def plain(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def forms_of(state: State) -> State:
    """An optimizer makes its state as it steps, so the next process has only this to go by."""

    def form_of(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_on_host = not hasattr(leaf, "local_shards") and leaf.device.type == "cpu"
        return {_TENSOR: (leaf.shape, leaf.dtype, getattr(leaf, "placements", None), is_on_host)}

    return dict(replace_leaves(state, form_of))


def _renamed(state: State, rename: Callable[[Any], Any]) -> State:
    return {
        **state,
        "state": {rename(key): each for key, each in state["state"].items()},
        "param_groups": [{**each, "params": list(map(rename, each["params"]))} for each in state["param_groups"]],
    }


def _empty(forms: Any, weights: dict[str, Any], device: torch.device, weight: Any = None) -> Any:
    """Return a state with an empty tensor for each form, split as the weight under whose name it is."""
    if type(forms) in (list, tuple):
        return type(forms)(_empty(each, weights, device, weight) for each in forms)
    if not isinstance(forms, dict):
        return forms
    if _TENSOR not in forms:
        return {
            key: _empty(each, weights, device, weights.get(key) if weight is None else weight)
            for key, each in forms.items()
        }
    shape, dtype, placements, is_on_host = forms[_TENSOR]
    if placements is None or not hasattr(weight, "device_mesh"):
        return torch.empty(shape, dtype=dtype, device="cpu" if is_on_host else device)
    if shape == weight.shape:
        return torch.empty_like(weight, dtype=dtype, requires_grad=False)
    return torch.distributed.tensor.empty(shape, dtype=dtype, device_mesh=weight.device_mesh, placements=placements)
