"""What needs the script's objects in a Lightning checkpoint of format 1, which lists attributes by their holders."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.libraries.lightning import holders_of, is_a
from hpcjobs.runs.exactness import Reason


@dataclass
class Format1:
    """The adapter calls each public method at its moment, in this order."""

    trainer: Any
    states: dict[str, Any]  # this rank's, as stored
    lower: Callable[..., None]
    set_generator: Callable[[Any, Any], None]  # it passes over what is none
    run_hooks: Callable[[str], None]

    def after_loading(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Return the weights that the script's hooks have loaded in place of the stored ones."""
        self._names = set(stored)
        if is_a(self.trainer.strategy, "ModelParallelStrategy", "FSDPStrategy"):
            self.lower(Reason.SHARDS_OF_FORMAT_1)
        if is_a(self.trainer.strategy, "ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy"):
            return {}
        held = self.trainer.lightning_module.state_dict()
        tensors = (name for name in held.keys() & stored.keys() if hasattr(held[name], "cpu"))
        differing = (name for name in tensors if not held[name].cpu().equal(stored[name].to(held[name].dtype)))
        return {name: held[name].to("cpu", copy=True) for name in differing}

    def before_making_loaders(self, unpack: Callable[[Any], Any]) -> None:
        if (attributes := self.states.pop("attributes_at_reload", None)) is not None:
            self._load_attributes([], unpack(attributes))

    def before_a_finished_fit(self) -> None:
        if self._names - self.trainer.lightning_module.state_dict().keys():
            self.run_hooks("on_train_start")  # the checkpoint has only the weights of what that adds

    def before_the_data(self, training: list[Any], validation: list[Any], metrics: dict[str, Any], final: bool) -> None:
        states = self.states
        if states["attributes"]["unsaved"] and not final:
            self.run_hooks("on_train_epoch_start")
            self.lower(Reason.EPOCH_HOOK_RAN_TWICE, name="an object")
        for name, metric in metrics.items():
            vars(metric).update(states["rank"].get("metrics", {}).get(name, {}))
        for loader, state in zip(validation, states["validation_data"], strict=False):
            self._load_loader(loader, state)
        self._load_attributes(training, states["attributes"])
        for loader, mark in zip(training, (states["batches"] or {}).get("marks", ()), strict=False):
            self._load_loader(loader, mark["state"])
        for callback, saved in zip(
            self.trainer.checkpoint_callbacks, states["rank"]["checkpoint_callbacks"], strict=False
        ):
            vars(callback).update(saved)

    def convert_position(self, at_pass_start: Any) -> None:
        if position := self.states["batches"]:
            position["marks"] = [
                _position(mark, self.trainer.current_epoch, at_pass_start) for mark in position["marks"]
            ]

    def put_back_best_files(self, run_id: str) -> set[str]:
        """A best file that had been replaced was set aside, in the script's own folder. Return all of them."""
        ranking = [each for each in self.trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]
        paths = {path for each in ranking for path in (*each.best_k_models, each.best_model_path) if path}
        for path in map(Path, paths):
            if (aside := path.with_name(f".{path.name}.{run_id}")).exists():
                files.remove(path)
                aside.replace(path)
        return paths

    def _load_attributes(self, loaders: list[Any], state: dict[str, Any]) -> None:
        holders = holders_of(self.trainer)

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
            self.set_generator(attributes_of(key).get(name), value)

    def _load_loader(self, loader: Any, state: dict[tuple[str, str], tuple[bool, Any]]) -> None:
        for (path, name), (is_generator, value) in state.items():
            attributes = getattr(_part_at(loader, path), "__dict__", {})
            if not is_generator:
                attributes[name] = copy.deepcopy(value)
            else:
                self.set_generator(attributes.get(name), value)


def _part_at(root: Any, path: str) -> Any:
    for name, index in re.findall(r"\.(\w+)(?:\[(\d+)\])?", path):
        root = getattr(root, "__dict__", {}).get(name)
        root = root[int(index)] if index and int(index) < len(root or ()) else root
    return root


def _position(mark: dict[str, Any], epoch: int, at_pass_start: Any) -> dict[str, Any]:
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
