"""Plain attributes that the script's hooks have set. Those hooks do not run again on a resume."""

import contextlib
import dis
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torchmetrics

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import package_of, scripts_callbacks
from hpcjobs.training.dataloading.loader_state import is_map_dataset, parts_of
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.session.session import Session
from hpcjobs.training.state import rng

Key = tuple[str, str]  # a holder and its attribute
_EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end")
_LARGEST_DICT = 1000


def holders_of(trainer: Trainer) -> dict[str, Any]:
    """Return the script's objects that keep state, by names that hold in the next process."""
    holders: dict[str, Any] = {f"model.{name}": module for name, module in trainer.lightning_module.named_modules()}
    holders |= {f"{type(callback).__name__}{place}": callback for place, callback in scripts_callbacks(trainer).items()}
    return holders | ({"datamodule": trainer.datamodule} if trainer.datamodule else {})


def is_data(value: Any) -> bool:
    """Return whether a value is only data, so that a copy of it is as good as itself."""
    if isinstance(value, defaultdict) and not isinstance(value.default_factory, type):
        return False
    if isinstance(value, dict):
        return type(value).__module__ in ("builtins", "collections") and is_data(list(value.items()))
    if isinstance(value, list | tuple | set):
        return all(map(is_data, value))
    if isinstance(value, torch.Tensor):
        return not isinstance(value, torch.nn.Parameter)
    return value is None or isinstance(value, int | float | str | bytes | np.generic | np.ndarray)


def _outline(value: Any) -> Any:
    """Return enough of a container to see, cheaply, that something was collected in it."""
    if isinstance(value, dict) and len(value) <= _LARGEST_DICT:
        return [item if type(item) in (int, float) else _outline(item) for item in value.values()]
    return len(value) if isinstance(value, dict | list) else None


@functools.cache
def _framework_names(package: str) -> frozenset[str]:
    return frozenset(vars(resolve(package, "LightningModule")())) | {"trainer"}


class HookAttributes:
    """Attributes that hooks have assigned, and containers in which they have collected something."""

    def __init__(self, trainer: Trainer, loaders: Callable[[], list[Any]]) -> None:
        self._trainer, self._loaders = trainer, loaders
        self._assigned: set[Key] = set()
        self._assigned_at_epoch_start: set[Key] = set()
        self._outlines: dict[Key, Any] = {}

    def _holders(self) -> dict[str, Any]:
        # `LoopState` has these. An old MetricCollection would count a batch twice if it got only its groups back.
        metrics = torchmetrics.Metric | torchmetrics.MetricCollection
        holders = {name: each for name, each in holders_of(self._trainer).items() if not isinstance(each, metrics)}
        for number, loader in enumerate(self._loaders()):
            # Samplers and streams are saved by their ResumableLoader.
            parts = {
                path: part for path, part in parts_of(loader).items() if is_map_dataset(part) or "transform" in path
            }
            holders |= {f"loader{number}{path}": part for path, part in parts.items()}
        return holders

    def _current(self) -> dict[Key, Any]:
        not_ours = _framework_names(package_of(self._trainer))
        return {
            (key, name): value
            for key, holder in self._holders().items()
            for name, value in getattr(holder, "__dict__", {}).items()
            if name not in not_ours
        }

    def note_start(self) -> None:
        self._outlines = {key: _outline(value) for key, value in self._current().items()}
        # `self.total = 0` changes nothing that could be seen in the first epoch, so read the hooks too.
        for key, holder in holders_of(self._trainer).items():
            for hook in _EPOCH_HOOKS:
                code = getattr(getattr(type(holder), hook, None), "__code__", None)
                operations = dis.get_instructions(code) if code else ()
                self._assigned |= {(key, op.argval) for op in operations if op.opname == "STORE_ATTR"}

    @contextlib.contextmanager
    def watching(self, epoch_start: bool = False) -> Iterator[None]:
        before, loaders = self._current(), self._loaders()
        yield
        reloaded = [id(loader) for loader in loaders] != [id(loader) for loader in self._loaders()]
        for key, value in self._current().items():
            if reloaded and key[0].startswith("loader"):
                self._outlines[key] = _outline(value)
            elif key not in before or before[key] is not value:
                self._assigned.add(key)
                if epoch_start:
                    self._assigned_at_epoch_start.add(key)

    def unsaved(self) -> list[Key]:
        """Return what on_train_epoch_start has set, but is no plain data."""
        current = self._current()
        return sorted(key for key in self._assigned_at_epoch_start & current.keys() if not is_data(current[key]))

    def state_dict(self) -> dict[str, Any]:
        current = self._current()
        collected = {key for key, value in current.items() if _outline(value) not in (None, self._outlines.get(key))}
        changed = {key: current[key] for key in (self._assigned | collected) & current.keys()}
        values = {key: value for key, value in changed.items() if is_data(value)}
        return {
            "values": values,
            "unsaved": self.unsaved(),
            # A data set's are seeded afresh for each batch.
            "generators": {
                key: rng.state_of(value)
                for key, value in current.items()
                if rng.is_generator(value) and not key[0].startswith("loader")
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        holders, current = self._holders(), self._current()
        self._assigned.update(state["values"], state["unsaved"])
        self._assigned_at_epoch_start.update(state["unsaved"])
        for key, value in state["values"].items():
            # In place where it can be: the script may hold the same list or dict under another name.
            if isinstance(value, list) and type(current.get(key)) is list:
                current[key][:] = value
            elif isinstance(value, dict) and type(current.get(key)) is type(value):
                current[key].clear()
                current[key].update(value)
            elif key[0] in holders and key[1] not in getattr(holders[key[0]], "_parameters", ()):
                vars(holders[key[0]])[key[1]] = value
        for key, generator_state in state["generators"].items():
            if rng.is_generator(current.get(key)):
                rng.set_state(current[key], generator_state)


class EpochHooks:
    """Better to run the epoch's first hooks twice than to train without the objects that they make."""

    def __init__(self, session: Session, trainer: Trainer, attributes: HookAttributes) -> None:
        self._session, self._trainer, self._attributes = session, trainer, attributes

    def state_dict(self) -> list[Key]:
        return self._attributes.unsaved()

    def load_state_dict(self, unsaved: list[Key]) -> None:
        if unsaved and not self._session.resume_point.final:
            self._session.rank.notice(
                "on_train_epoch_start ran a second time on resuming, since it sets what cannot be saved "
                f"({', '.join(sorted({name for _, name in unsaved}))}). That is exact only if running it twice does no "
                "harm; have it set plain values instead.",
                inexact=True,
            )
            run_scripts_hooks(self._trainer, "on_train_epoch_start")


def run_scripts_hooks(trainer: Trainer, hook: str) -> None:
    for callback in scripts_callbacks(trainer).values():
        getattr(callback, hook)(trainer, trainer.lightning_module)
    resolve(package_of(trainer), "trainer.call._call_lightning_module_hook")(trainer, hook)
