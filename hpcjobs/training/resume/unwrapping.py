"""Find the `Parts` among the objects that a script has named, inside whatever libraries have wrapped them in."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from hpcjobs.libraries.versions import dotted, release
from hpcjobs.training.resume.adapter import Layout, Parts
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.walk import Area, Root

FSDP = "FullyShardedDataParallel"
_OLDEST_FOR_SHARDS = (2, 7)  # the first torch to cache plans
# Each wrapper's attribute for what it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    FSDP: "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_original_module",
    "_FabricOptimizer": "optimizer",
    "AcceleratedOptimizer": "optimizer",
}


def class_names(thing: object) -> list[str]:
    """For telling libraries' objects apart without importing them."""
    return [cls.__name__ for cls in type(thing).__mro__]


def unwrapped(thing: Any, down_to: str | None = None) -> Any:
    names = class_names(thing)
    attribute = next((_WRAPPERS[name] for name in names if name in _WRAPPERS), None)
    return unwrapped(getattr(thing, attribute), down_to) if attribute and down_to not in names else thing


def is_zero_redundancy(optimizer: object) -> bool:
    """It holds another optimizer, for this rank's share, and gathers all shares only when it is asked to."""
    return hasattr(optimizer, "consolidate_state_dict")


def as_one(modules: Mapping[str, Module]) -> Module:
    """Return the one module, or else one that holds all of them under their names."""
    if len(modules) == 1:
        return next(iter(modules.values()))
    together = Module()
    together._modules.update(modules)
    return together


def of_class(class_name: str, modules: Mapping[str, Module]) -> list[Any]:
    return [part for part in as_one(modules).modules() if class_name in class_names(part)]


def _of_kind(kind: type, objects: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in objects.items() if isinstance(each, kind)}


def layout_of(objects: Mapping[str, Any]) -> Layout:
    layouts = {"DeepSpeedEngine": Layout.DEEPSPEED, FSDP: Layout.FLAT, "FSDPModule": Layout.DISTRIBUTED}
    return next((layouts[name] for name in layouts if of_class(name, _of_kind(Module, objects))), Layout.REPLICATED)


def can_save_shards() -> bool:
    return release(torch.__version__) >= _OLDEST_FOR_SHARDS


def why_unsupported(objects: Mapping[str, Any], layout: Layout, world_size: int) -> str | None:
    """Ranks that split a layer must get the same batches, and only Lightning says which ranks those are."""
    if layout in (Layout.DISTRIBUTED, Layout.FLAT) and not can_save_shards():
        return f"it uses FSDP, for which hpcjobs needs torch {dotted(_OLDEST_FOR_SHARDS)} or newer"
    modules = _of_kind(Module, objects)
    weights: list[Any] = [each for each in as_one(modules).parameters() if "DTensor" in class_names(each)]
    is_by_data = [
        layout is Layout.DISTRIBUTED
        and each.device_mesh.size() == world_size
        and not any(placement.is_shard() for placement in each.placements[:-1])
        and each.placements[-1].is_shard()
        for each in weights
    ]
    is_by_data += [
        each.world_size == world_size or "HYBRID" in each.sharding_strategy.name for each in of_class(FSDP, modules)
    ]
    return None if all(is_by_data) else "its model is split by tensor or pipeline parallelism"


def parts_among(objects: Mapping[str, Any], layout: Layout) -> Parts:
    modules, given = _of_kind(Module, objects), _of_kind(Optimizer, objects)
    optimizers = {name: unwrapped(each) for name, each in given.items()}
    return Parts(
        modules={name: unwrapped(each) for name, each in modules.items()},
        optimizers={} if layout is Layout.DEEPSPEED else optimizers,
        wrappers=modules,
        saved_elsewhere=[
            *(each for each in given.values() if each not in optimizers.values()),
            *(each for each in optimizers.values() if is_saved_whole(each, layout)),
            *(group for each in given.values() for group in each.param_groups),
        ],
    )


def is_saved_whole(optimizer: Optimizer, layout: Layout) -> bool:
    """Of any other, the script's state has what it holds beside its groups and their state."""
    return (layout is Layout.DEEPSPEED or is_zero_redundancy(optimizer)) and not kinds.is_scripts(optimizer)


def hook_roots(wrappers: Mapping[str, Module]) -> Iterator[Root]:
    """A hook that compresses DDP's gradients keeps what it has left out."""
    for name, wrapper in wrappers.items():
        if hooks := vars(unwrapped(wrapper, "DistributedDataParallel")).get("_comm_hooks"):
            yield Root(f"{name}.comm_hooks", hooks, Area.MODEL)


def roots_among(parts: Parts) -> Iterator[Root]:
    yield from (Root(name, module, Area.MODEL) for name, module in parts.modules.items())
    yield from optimizer_roots(parts.optimizers)
    yield from hook_roots(parts.wrappers)


def optimizer_roots(optimizers: Mapping[str, Optimizer]) -> Iterator[Root]:
    for name, optimizer in optimizers.items():
        yield Root(name, optimizer, Area.MODEL)
        yield from (Root(f"{name}.param_groups", group, Area.MODEL) for group in optimizer.param_groups)
