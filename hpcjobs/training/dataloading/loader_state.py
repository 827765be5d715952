"""The objects that make up a loader, and the state that they keep between passes over the data."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from hpcjobs.training.state import rng
from hpcjobs.training.state.digests import digest

# Parts that need not inherit from any of torch's classes go by these names.
_PART_NAMES = {"sampler", "batch_sampler", "_sampler", "dataset", "pipeline", "loader", "dataloader"}
_PART_NAMES |= {"transform", "transforms", "collate_fn"}
_MOST_PARTS = 1000
_MOST_ITEMS = 5_000_000
# Lightning's sampler wrapper rebuilds this list for every pass.
_REBUILT = {"_sampler_list"}


def parts_of(root: Any) -> dict[str, Any]:
    """Return `root` and its data sets, samplers, stages and transforms, each under a path."""
    parts = {"": root}
    seen = {id(root)}
    pending = [("", root)]
    while pending and len(parts) < _MOST_PARTS:
        path, part = pending.pop()
        for name, child in _children(part):
            if id(child) not in seen and hasattr(child, "__dict__") and not isinstance(child, type):
                seen.add(id(child))
                parts[f"{path}.{name}"] = child
                pending.append((f"{path}.{name}", child))
    return parts


def _children(part: Any) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(part, "__dict__", {}).items():
        if isinstance(value, list | tuple):
            if name in ("pipeline", "transforms", "datasets", "samplers", "loaders"):
                yield from ((f"{name}[{index}]", item) for index, item in enumerate(value[:_MOST_PARTS]))
        elif name in _PART_NAMES or isinstance(value, Dataset | Sampler | DataLoader):
            yield name, value


def generators_of(root: Any) -> list[Any]:
    values = (value for part in parts_of(root).values() for value in getattr(part, "__dict__", {}).values())
    return [value for value in values if rng.is_generator(value)]


def is_map_dataset(part: Any) -> bool:
    return hasattr(part, "__getitem__") and not isinstance(part, IterableDataset | Sampler | DataLoader)


def _is_bookkeeping(value: Any) -> bool:
    """Counters and lists of indices or names are; the data itself is not."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim <= 1 and value.nbytes <= 8 * _MOST_ITEMS
    if isinstance(value, list):
        return len(value) <= _MOST_ITEMS and (not value or _is_bookkeeping(value[0]))
    return isinstance(value, int | float | str | np.generic)


class LoaderState:
    """Samplers and streams count epochs, hold generators and shuffle lists in place.

    To repeat a pass, all of that must be as it was when the pass began. Only what has changed since
    the script built them is kept.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._as_built = {key: digest(value) for key, value in self._attributes() if _is_bookkeeping(value)}

    def _attributes(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for path, part in parts_of(self._loader).items():
            only_generators = isinstance(part, DataLoader) or is_map_dataset(part)
            for name, value in getattr(part, "__dict__", {}).items():
                is_data = name in ("dataset", "data_source") or name in _REBUILT
                if rng.is_generator(value) or not (only_generators or is_data):
                    yield (path, name), value

    def state_dict(self) -> dict[tuple[str, str], tuple[bool, Any]]:
        state = {}
        for key, value in self._attributes():
            if rng.is_generator(value):
                state[key] = (True, rng.state_of(value))
            elif _is_bookkeeping(value) and digest(value) != self._as_built.get(key):
                state[key] = (False, copy.deepcopy(value))
        return state

    def load_state_dict(self, state: dict[tuple[str, str], tuple[bool, Any]]) -> None:
        parts = parts_of(self._loader)
        for (path, name), (is_generator, value) in state.items():
            attributes = getattr(parts.get(path), "__dict__", {})
            if not is_generator:
                attributes[name] = copy.deepcopy(value)
            elif rng.is_generator(attributes.get(name)):
                rng.set_state(attributes[name], value)
