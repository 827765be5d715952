"""Mend what Lightning's own restore gets wrong for a fit that is to go on exactly."""

import copy
import math
from typing import Any

import torch

from hpcjobs.errors import HpcjobsError
from hpcjobs.training.lightning.internals import internal, is_a, is_lightnings_own, package_of
from hpcjobs.training.rank import Rank


class LoadedState:
    """The weights and callback states as they were loaded.

    Lightning loads them before on_fit_start and on_train_start, where scripts initialise weights, copy a
    teacher or add modules. So they are put back after those hooks.
    """

    def __init__(self, trainer: Any, checkpoint: dict[str, Any]) -> None:
        self._trainer = trainer
        self._callbacks = checkpoint.get("callbacks", {})
        self._stored_names = set(checkpoint["state_dict"])
        self._weights = dict(checkpoint["state_dict"])
        for name, held in trainer.lightning_module.state_dict().items():
            stored: Any = self._weights.get(name)
            # Hooks may have loaded something else. If not, the stored tensor is better: it has its own precision.
            if _is_dense(held) and _is_dense(stored) and not torch.equal(held.cpu(), stored.to(held.dtype)):
                self._weights[name] = held.to("cpu", copy=True)

    @property
    def model_lacks_parts(self) -> bool:
        return bool(self._stored_names - self._trainer.lightning_module.state_dict().keys())

    def put_back(self) -> None:
        module = self._trainer.lightning_module
        current = module.state_dict()
        strangers = sorted(self._stored_names ^ current.keys())
        is_strict = module.strict_loading and type(module).load_state_dict is torch.nn.Module.load_state_dict
        if strangers and is_strict and not _is_pruned(self._trainer):
            raise HpcjobsError(
                f"The model no longer matches its checkpoint, in {', '.join(strangers[:3])}. Restore the model's "
                "code, set its strict_loading to False, or submit a new run."
            )
        for name, held in current.items():
            if _is_dense(held) and _is_dense(self._weights.get(name)):
                held.copy_(self._weights[name])
        for callback in self._trainer.callbacks:
            if not is_lightnings_own(callback) and self._callbacks.get(callback.state_key):
                callback.load_state_dict(copy.deepcopy(self._callbacks[callback.state_key]))


def _is_dense(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided and not (value.is_quantized or value.is_meta)


def _is_pruned(trainer: Any) -> bool:
    return any(is_a(callback, "ModelPruning") for callback in trainer.callbacks)


def parameter_groups(trainer: Any) -> list[list[list[str | None]]]:
    names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()}
    return [[[names.get(id(p)) for p in group["params"]] for group in opt.param_groups] for opt in trainer.optimizers]


def add_missing_groups(trainer: Any, saved_groups: list[list[list[str | None]]]) -> None:
    """Add the parameter groups that hooks had added, as in gradual unfreezing."""
    parameters = dict(trainer.lightning_module.named_parameters())
    for optimizer, groups in zip(trainer.optimizers, saved_groups, strict=False):
        for names in groups[len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": [parameters[name] for name in names if name in parameters]})


def stretch_schedules(trainer: Any, as_built: list[dict[str, Any]], length_was_asked: bool) -> None:
    """Move schedules that span the fit to the same place in a fit that now has another number of steps."""
    if trainer.max_steps != -1 or math.isinf(trainer.num_training_batches):
        return
    accumulate = trainer.accumulate_grad_batches
    batches_done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
    step = trainer.current_epoch * math.ceil(trainer.num_training_batches / accumulate)
    step += math.ceil(batches_done / accumulate)
    for config, built in zip(trainer.lr_scheduler_configs, as_built, strict=False):
        length_differs = any(built.get(key) != getattr(config.scheduler, key, None) for key in ("total_steps", "T_max"))
        if config.interval == "step" and not config.reduce_on_plateau and (length_was_asked or length_differs):
            config.scheduler.load_state_dict({**built, "last_epoch": step // config.frequency})


def rerun_epoch_start(rank: Rank, trainer: Any, unsaved: list[tuple[str, str]]) -> None:
    """Better to run the epoch's first hooks twice than to train without the objects that they make."""
    rank.notice(
        "on_train_epoch_start ran a second time on resuming, since it sets what cannot be saved "
        f"({', '.join(sorted({name for _, name in unsaved}))}). That is exact only if running it twice does no "
        "harm; have it set plain values instead.",
        inexact=True,
    )
    run_scripts_hooks(trainer, "on_train_epoch_start")


def run_scripts_hooks(trainer: Any, hook: str) -> None:
    for callback in trainer.callbacks:
        if not is_lightnings_own(callback):
            getattr(callback, hook)(trainer, trainer.lightning_module)
    internal(package_of(trainer), "trainer.call._call_lightning_module_hook")(trainer, hook)


def frozen_parameters(trainer: Any) -> list[str]:
    return [name for name, parameter in trainer.lightning_module.named_parameters() if not parameter.requires_grad]


def numeric_hyperparameters(trainer: Any) -> dict[str, float]:
    hparams = trainer.lightning_module.hparams
    items = hparams.items() if isinstance(hparams, dict) else ()
    return {str(name): value for name, value in items if type(value) in (int, float)}


def warn_of_gaps(rank: Rank, trainer: Any, then: dict[str, Any], now: dict[str, Any]) -> None:
    """Say what is known not to be exact. `then` and `now` describe the model as each attempt built it."""
    if changed := [name for name, value in then["hparams"].items() if now["hparams"].get(name, value) != value]:
        rank.notice(
            f"The model was resumed from a checkpoint made with other values of {', '.join(changed)}. "
            "If a search draws them, give it a seed.",
            inexact=True,
        )
    if rank.world_size > 1 and (thawed := sorted(set(now["frozen"]) - set(frozen_parameters(trainer)))):
        rank.notice(
            f"{thawed[0]} was frozen when DDP wrapped the model and is trained now. DDP does not average such "
            "gradients, so the ranks drift apart, and all of them resumed from rank 0's values. "
            "Freeze in on_fit_start instead, with find_unused_parameters.",
            inexact=True,
        )
    recurrent = (part for part in trainer.lightning_module.modules() if isinstance(part, torch.nn.RNNBase))
    if rank.on_gpu and torch.backends.cudnn.enabled and any(part.dropout and part.num_layers > 1 for part in recurrent):
        rank.notice(
            "cuDNN keeps the random state of a recurrent layer's dropout to itself, so the masks differ after a "
            "resume. For an exact one, stack single layers with nn.Dropout between them.",
            inexact=True,
        )
    if _is_pruned(trainer):
        rank.notice("ModelPruning does not save its masks, so pruned weights may grow back.", inexact=True)
