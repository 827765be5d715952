"""Restore the script's state from checkpoints of format 1, which lists attributes by their holders' paths."""

import copy
import re
from typing import Any

from hpcjobs.libraries.lightning import scripts_callbacks
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.state import rng


def _part_at(root: Any, path: str) -> Any:
    for name, index in re.findall(r"\.(\w+)(?:\[(\d+)\])?", path):
        root = getattr(root, "__dict__", {}).get(name)
        root = root[int(index)] if index and int(index) < len(root or ()) else root
    return root


def holders_of(trainer: Trainer) -> dict[str, Any]:
    """Return the model's modules, the script's callbacks and its data module, by name."""
    holders: dict[str, Any] = {f"model.{name}": module for name, module in trainer.lightning_module.named_modules()}
    holders |= {f"{type(callback).__name__}{place}": callback for place, callback in scripts_callbacks(trainer).items()}
    return holders | ({"datamodule": trainer.datamodule} if trainer.datamodule else {})


def load_attributes(trainer: Trainer, loaders: list[Any], state: dict[str, Any]) -> None:
    holders = holders_of(trainer)

    def attributes_of(key: str) -> dict[str, Any]:
        found = re.fullmatch(r"loader(\d+)(.*)", key)
        holder = _part_at(loaders[int(found[1])], found[2]) if found and loaders else holders.get(key)
        return getattr(holder, "__dict__", {})

    for (key, name), value in state["values"].items():
        attributes = attributes_of(key)
        if isinstance(value, list) and type(attributes.get(name)) is list:
            attributes[name][:] = value
        elif isinstance(value, dict) and type(attributes.get(name)) is type(value):
            attributes[name].clear()
            attributes[name].update(value)
        elif name not in attributes.get("_parameters", ()):
            attributes[name] = value
    for (key, name), value in state["generators"].items():
        if rng.is_generator(generator := attributes_of(key).get(name)):
            rng.set_state(generator, value)


def load_loader(loader: Any, state: dict[tuple[str, str], tuple[bool, Any]]) -> None:
    for (path, name), (is_generator, value) in state.items():
        attributes = getattr(_part_at(loader, path), "__dict__", {})
        if not is_generator:
            attributes[name] = copy.deepcopy(value)
        elif rng.is_generator(attributes.get(name)):
            rng.set_state(attributes[name], value)


def position_from(mark: dict[str, Any], epoch: int, at_pass_start: Any) -> dict[str, Any]:
    """Their fingerprints were made in another way, so there is nothing to compare batches with."""
    is_open = "position" in mark
    passes = mark.get("laps_before", 0)
    record = {"epoch": epoch, "number": mark.get("lap", 0), "asked": mark.get("position", 0)}
    return {
        "lap": mark.get("lap", 0),
        "position": mark.get("position", 0),
        "is_open": is_open,
        "pass": record if is_open or passes else None,
        "earlier": [{"epoch": number, "number": 0, "asked": 1} for number in range(passes)],
        "lap_length": mark.get("lap_length"),
        "carries_on": False,
        "at_first_pass": None,
        "at_pass_start": at_pass_start,
        "own": mark.get("own"),
    }
