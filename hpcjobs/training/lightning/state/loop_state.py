"""What one rank holds that Lightning's checkpoint leaves out."""

from typing import Any

import torch
import torchmetrics

from hpcjobs.libraries.lightning import is_a
from hpcjobs.libraries.patching import assign
from hpcjobs.training.lightning.state.checkpoint_io import saves_itself
from hpcjobs.training.lightning.state.model import frozen_parameters
from hpcjobs.training.lightning.state.older_formats import holders_of
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.session.session import Session
from hpcjobs.training.state.tensors import statistics_of

_LOGGED = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def _metrics(trainer: Trainer) -> dict[str, torchmetrics.Metric]:
    found: dict[str, torchmetrics.Metric] = {}
    for name, holder in holders_of(trainer).items():
        modules = {name: holder}
        if not name.startswith("model."):
            held = {key: value for key, value in vars(holder).items() if isinstance(value, torch.nn.Module)}
            modules = {f"{name}.{key}.{sub}": m for key, value in held.items() for sub, m in value.named_modules()}
        found |= {key: module for key, module in modules.items() if isinstance(module, torchmetrics.Metric)}
    return found


def reset_metrics(trainer: Trainer) -> None:
    for metric in _metrics(trainer).values():
        metric.reset()


def live_objects(trainer: Trainer) -> dict[str, Any]:
    """Return what logged values refer to: the strategy that reduces them, and metrics."""
    world = torch.distributed.group.WORLD if torch.distributed.is_available() else None
    return {"strategy": trainer.strategy, **({"world": world} if world else {}), **_metrics(trainer)}


class LoopState:
    """Modes, this rank's buffers, logged values and the loops' flags."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._rank, self._trainer = session, session.rank, trainer

    def state_dict(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        fit_loop, connector, wrapper = trainer.fit_loop, trainer._logger_connector, trainer.strategy.model
        syncs_buffers = getattr(wrapper, "will_sync_module_buffers", lambda: False)()
        has_own_buffers = self._rank.number != 0 and (self._session.is_final or not syncs_buffers)
        has_own_buffers |= saves_itself(trainer)  # such a strategy may store any rank's
        return {
            "in_eval_mode": [name for name, part in module.named_modules() if not part.training],
            "frozen": frozen_parameters(trainer),
            "buffers": statistics_of(module) if has_own_buffers else {},
            "syncs_next": getattr(wrapper, "require_forward_param_sync", None),
            "results": dict(fit_loop.epoch_loop._results),
            "logged": {name: getattr(connector, name) for name in _LOGGED},
            "logging_place": (connector._first_loop_iter, connector._current_fx),
            "accumulate": trainer.accumulate_grad_batches,
            "should_stop": trainer.should_stop,
            "restarting": fit_loop._restarting,  # in the first epoch after the script's own ckpt_path
            "validated": (
                fit_loop.epoch_loop.val_loop._has_run,
                dict(fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader),
            ),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, module, resized = self._trainer, self._trainer.lightning_module, self._session.resume_point.resized
        fit_loop, connector = trainer.fit_loop, trainer._logger_connector
        in_eval_mode, frozen = set(state["in_eval_mode"]), set(state["frozen"])
        for name, part in module.named_modules():
            part.training = name not in in_eval_mode
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, metric in _metrics(trainer).items():
            vars(metric).update(state.get("metrics", {}).get(name, {}))  # older formats keep them here
        if not resized:
            self._restore_own(state)
        for name, values in state["logged"].items():
            setattr(connector, name, values)
        connector._first_loop_iter, connector._current_fx = state["logging_place"]
        if any(is_a(callback, "GradientAccumulationScheduler") for callback in trainer.callbacks) or not resized:
            trainer.accumulate_grad_batches = state["accumulate"]
        trainer.should_stop, fit_loop._restarting = state["should_stop"], state["restarting"]
        val_loop = fit_loop.epoch_loop.val_loop
        val_loop._has_run = state["validated"][0]
        val_loop._seen_batches_per_dataloader.update(state["validated"][1])

    def _restore_own(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        buffers = statistics_of(trainer.lightning_module)
        for name, value in state["buffers"].items():
            buffers[name].copy_(value)
        if state["syncs_next"] is not None:
            assign(trainer.strategy.model, "require_forward_param_sync", state["syncs_next"])
        trainer.fit_loop.epoch_loop._results.update(state["results"])
