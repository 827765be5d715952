"""What one rank holds that Lightning's checkpoint leaves out."""

import contextlib
import dis
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torchmetrics

from hpcjobs.training import generators
from hpcjobs.training.lightning.batches import TrainingBatches
from hpcjobs.training.lightning.internals import internal, is_a, is_lightnings_own, package_of
from hpcjobs.training.loader_parts import is_map_dataset, parts_of
from hpcjobs.training.rank import Rank

_LOGGED = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_CHECKPOINT_CALLBACK = (
    "_last_global_step_saved",
    "_last_checkpoint_saved",
    "_defer_save_until_validation",
    "current_score",
)
_METRIC = ("_update_count", "_forward_cache", "_computed")


def is_plain(value: Any) -> bool:
    """Return whether a value is only data, so that a copy of it is as good as itself."""
    if isinstance(value, dict):
        return (
            type(value).__module__ in ("builtins", "collections")
            and is_plain(list(value.items()))
            and (not isinstance(value, defaultdict) or isinstance(value.default_factory, type))
        )
    if isinstance(value, list | tuple | set):
        return all(map(is_plain, value))
    if isinstance(value, torch.Tensor):
        return not isinstance(value, torch.nn.Parameter)
    return value is None or isinstance(value, int | float | str | bytes | np.generic | np.ndarray)


def _holders(trainer: Any) -> dict[str, Any]:
    """Return the script's objects that keep state, by names that hold in the next process."""
    holders = {f"model.{name}": module for name, module in trainer.lightning_module.named_modules()}
    for number, callback in enumerate(trainer.callbacks):
        if not is_lightnings_own(callback):
            holders[f"{type(callback).__name__}{number}"] = callback
    return holders | ({"datamodule": trainer.datamodule} if trainer.datamodule else {})


def _metrics(trainer: Any) -> dict[str, torchmetrics.Metric]:
    found: dict[str, torchmetrics.Metric] = {}
    for name, holder in _holders(trainer).items():
        modules = {name: holder}
        if not name.startswith("model."):
            held = {key: value for key, value in vars(holder).items() if isinstance(value, torch.nn.Module)}
            modules = {f"{name}.{key}.{sub}": m for key, value in held.items() for sub, m in value.named_modules()}
        found |= {key: module for key, module in modules.items() if isinstance(module, torchmetrics.Metric)}
    return found


def live_objects(trainer: Any) -> dict[str, Any]:
    """Return what logged values refer to: the strategy that reduces them, and metrics."""
    world = torch.distributed.group.WORLD if torch.distributed.is_available() else None
    return {"strategy": trainer.strategy, **({"world": world} if world else {}), **_metrics(trainer)}


class RankState:
    def __init__(self, rank: Rank, trainer: Any) -> None:
        self._rank, self._trainer = rank, trainer
        self._batches: TrainingBatches | None = None
        # (holder, attribute): what epoch hooks assign. Those hooks do not run again on a resume.
        self._per_epoch: set[tuple[str, str]] = set()
        self._list_lengths: dict[tuple[str, str], int] = {}

    def _all_holders(self) -> dict[str, Any]:
        holders = {k: v for k, v in _holders(self._trainer).items() if not isinstance(v, torchmetrics.Metric)}
        for number, loader in enumerate(self._batches.loaders if self._batches is not None else []):
            parts = parts_of(loader).items()
            # Samplers and streams are their feed's business.
            holders |= {f"loader{number}{p}": part for p, part in parts if is_map_dataset(part) or "transform" in p}
        return holders

    def _attributes(self) -> dict[tuple[str, str], Any]:
        holders = self._all_holders().items()
        return {
            (key, name): value for key, holder in holders for name, value in getattr(holder, "__dict__", {}).items()
        }

    def note_start(self, batches: TrainingBatches | None) -> None:
        self._batches = batches
        attributes = self._attributes().items()
        self._list_lengths = {key: len(value) for key, value in attributes if isinstance(value, list)}
        # `self.total = 0` changes nothing that could be seen in the first epoch, so read the hooks too.
        for key, holder in _holders(self._trainer).items():
            for hook in ("on_train_epoch_start", "on_train_epoch_end"):
                code = getattr(getattr(type(holder), hook, None), "__code__", None)
                stores = dis.get_instructions(code) if code else ()
                self._per_epoch |= {(key, op.argval) for op in stores if op.opname == "STORE_ATTR"}

    @contextlib.contextmanager
    def watching_epoch_hooks(self, batches: Callable[[], TrainingBatches | None]) -> Iterator[None]:
        before = self._attributes()
        yield
        reloaded, self._batches = batches() is not self._batches, batches()
        for key, value in self._attributes().items():
            is_new_loader = reloaded and key[0].startswith("loader")
            if not is_new_loader and (key not in before or before[key] is not value):
                self._per_epoch.add(key)

    def _epoch_attributes(self) -> dict[tuple[str, str], Any]:
        """Return what epoch hooks assign, and lists that collect outputs for the epoch's end."""
        return {
            key: value
            for key, value in self._attributes().items()
            if (key in self._per_epoch or (isinstance(value, list) and len(value) != self._list_lengths.get(key, 0)))
            and is_plain(value)
        }

    def capture(self, fit_is_over: bool) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        fit_loop, connector, wrapper = trainer.fit_loop, trainer._logger_connector, trainer.strategy.model
        for part in module.modules():
            if getattr(part, "_groups_checked", False):  # a MetricCollection updates one of each group
                part._compute_groups_create_state_ref()
        syncs_buffers = getattr(wrapper, "will_sync_module_buffers", lambda: False)()
        has_own_buffers = self._rank.number != 0 and (fit_is_over or not syncs_buffers)
        return {
            "generators": generators.capture(),
            "attributes": self._epoch_attributes(),
            "unsaved": [
                key for key, value in self._attributes().items() if key in self._per_epoch and not is_plain(value)
            ],
            "in_eval_mode": [name for name, part in module.named_modules() if not part.training],
            "frozen": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
            "buffers": self._statistics() if has_own_buffers else {},
            "syncs_next": getattr(wrapper, "require_forward_param_sync", None),
            "metrics": {
                name: {key: getattr(metric, key, None) for key in (*metric._defaults, *_METRIC)}
                for name, metric in _metrics(trainer).items()
            },
            "results": dict(fit_loop.epoch_loop._results),
            "logged": {name: getattr(connector, name) for name in _LOGGED},
            "logging_place": (connector._first_loop_iter, connector._current_fx),
            "checkpoint_callbacks": [
                {name: getattr(callback, name) for name in _CHECKPOINT_CALLBACK if hasattr(callback, name)}
                for callback in trainer.checkpoint_callbacks
            ],
            "accumulate": trainer.accumulate_grad_batches,
            "should_stop": trainer.should_stop,
            "restarting": fit_loop._restarting,  # in the first epoch after the script's own ckpt_path
            "validated": (
                fit_loop.epoch_loop.val_loop._has_run,
                dict(fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader),
            ),
        }

    def _statistics(self) -> dict[str, torch.Tensor]:
        """Return the buffers, such as batch norm's, in which this rank may differ from rank 0."""
        return {
            f"{prefix}.{name}".lstrip("."): buffer
            for prefix, part in self._trainer.lightning_module.named_modules()
            for name, buffer in part.named_buffers(recurse=False)
            if name not in part._non_persistent_buffers_set
        }

    def rebuild_what_was_not_saved(self, state: dict[str, Any]) -> None:
        """Better to run the epoch's first hooks twice than to train without the objects that they make."""
        trainer = self._trainer
        self._per_epoch.update(state["unsaved"])
        if not state["unsaved"]:
            return
        names = ", ".join(sorted({name for _, name in state["unsaved"]}))
        self._rank.notice(
            f"on_train_epoch_start ran a second time on resuming, since it sets what cannot be saved ({names}). "
            "That is exact only if running it twice does no harm; have it set plain values instead.",
            inexact=True,
        )
        call = internal(package_of(trainer), "trainer.call._call_lightning_module_hook")
        for callback in trainer.callbacks:
            if not is_lightnings_own(callback):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        call(trainer, "on_train_epoch_start")

    def restore(self, state: dict[str, Any], gradients: dict[str, torch.Tensor], resized: bool) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        fit_loop, connector = trainer.fit_loop, trainer._logger_connector
        holders = self._all_holders()
        for (key, name), value in state["attributes"].items():
            if key in holders:
                vars(holders[key])[name] = value
                self._per_epoch.add((key, name))
        in_eval_mode, frozen = set(state["in_eval_mode"]), set(state["frozen"])
        for name, part in module.named_modules():
            part.training = name not in in_eval_mode
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen)
            if name in gradients:
                parameter.grad = gradients[name].to(parameter.device)
        for name, metric in _metrics(trainer).items():
            # Rank 0's share must not be counted again by each new rank.
            if not (resized and self._rank.number):
                vars(metric).update(state["metrics"].get(name, {}))
        if not resized:
            self._restore_own(state)
        for name, values in state["logged"].items():
            setattr(connector, name, values)
        connector._first_loop_iter, connector._current_fx = state["logging_place"]
        for callback, attributes in zip(trainer.checkpoint_callbacks, state["checkpoint_callbacks"], strict=False):
            vars(callback).update(attributes)
        if any(is_a(callback, "GradientAccumulationScheduler") for callback in trainer.callbacks) or not resized:
            trainer.accumulate_grad_batches = state["accumulate"]
        trainer.should_stop, fit_loop._restarting = state["should_stop"], state["restarting"]
        val_loop = fit_loop.epoch_loop.val_loop
        val_loop._has_run = state["validated"][0]
        val_loop._seen_batches_per_dataloader.update(state["validated"][1])

    def _restore_own(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        buffers = self._statistics()
        for name, value in state["buffers"].items():
            buffers[name].copy_(value)
        if state["syncs_next"] is not None:
            trainer.strategy.model.require_forward_param_sync = state["syncs_next"]
        trainer.fit_loop.epoch_loop._results.update(state["results"])
        generators.restore(state["generators"])
