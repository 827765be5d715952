"""The model and its optimizers: what Lightning's own restore leaves out, or gets wrong for an exact resume."""

import copy
import math
from typing import Any

import torch

from hpcjobs.errors import HpcjobsError
from hpcjobs.libraries.lightning import is_a, scripts_callbacks
from hpcjobs.training.checkpoint.formats import KEY
from hpcjobs.training.lightning.setup import deepspeed
from hpcjobs.training.lightning.state import checkpoint_io
from hpcjobs.training.lightning.state.attributes import run_scripts_hooks
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.session.session import Session
from hpcjobs.training.state.tensors import is_dense


class Weights:
    """The weights, gradients and callback states as they were loaded. They are in Lightning's part of a checkpoint.

    Lightning loads them before on_fit_start and on_train_start, where scripts initialise weights, copy a
    teacher or add modules. So they are put back after those hooks.
    """

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer
        self._weights: dict[str, Any] | None = None  # None where the strategy has sharded them
        self._gradients: dict[str, torch.Tensor] = {}
        self._callbacks: dict[str, Any] = {}

    def note_loaded(self, checkpoint: dict[str, Any]) -> None:
        module = self._trainer.lightning_module
        self._gradients, self._callbacks = checkpoint[KEY]["gradients"], checkpoint.get("callbacks", {})
        if deepspeed.is_used_by(self._trainer):
            self._weights = deepspeed.whole_weights(module)
        elif not checkpoint_io.saves_itself(self._trainer):
            self._weights = dict(checkpoint["state_dict"])
            for name, held in module.state_dict().items():
                stored: Any = self._weights.get(name)
                # Hooks may have loaded something else. If not, the stored tensor is better: it has its own precision.
                if is_dense(held) and is_dense(stored) and not torch.equal(held.cpu(), stored.to(held.dtype)):
                    self._weights[name] = held.to("cpu", copy=True)

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: None) -> None:
        if self._weights is not None:
            self._put_back(self._weights)
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if name in self._gradients:
                parameter.grad = self._gradients[name].to(parameter.device)
        self._weights, self._gradients, self._callbacks = None, {}, {}  # each may be as large as the model

    def _put_back(self, weights: dict[str, Any]) -> None:
        trainer, module, resumed = self._trainer, self._trainer.lightning_module, self._session.resumed
        if resumed and resumed.final and weights.keys() - module.state_dict().keys():
            run_scripts_hooks(trainer, "on_train_start")  # a finished fit otherwise skips it
        current = module.state_dict()
        unmatched = sorted(weights.keys() ^ current.keys())
        is_strict = module.strict_loading and type(module).load_state_dict is torch.nn.Module.load_state_dict
        if unmatched and is_strict and not _is_pruned(trainer):
            raise HpcjobsError(
                f"The model no longer matches its checkpoint, in {', '.join(unmatched[:3])}. Restore the model's "
                "code, set its strict_loading to False, or submit a new run."
            )
        with torch.no_grad():
            for name, held in current.items():
                if is_dense(held) and is_dense(weights.get(name)):
                    held.copy_(weights[name])
        for callback in scripts_callbacks(trainer).values():
            if self._callbacks.get(callback.state_key):
                callback.load_state_dict(copy.deepcopy(self._callbacks[callback.state_key]))


class ParameterGroups:
    """The parameter groups that hooks had added to optimizers, as in gradual unfreezing."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def state_dict(self) -> list[list[list[str | None]]]:
        names = {id(parameter): name for name, parameter in self._trainer.lightning_module.named_parameters()}
        return [
            [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
            for optimizer in self._trainer.optimizers
        ]

    def load_state_dict(self, state: list[list[list[str | None]]]) -> None:
        parameters = dict(self._trainer.lightning_module.named_parameters())
        for optimizer, groups in zip(self._trainer.optimizers, state, strict=False):
            for names in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [parameters[name] for name in names if name in parameters]})


class Schedules:
    """After a change of world size, a fit has another number of steps. Schedules that span it are moved to match."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer
        self._as_built: list[dict[str, Any]] = []
        self._length_was_asked = False

    def note_as_built(self, length_was_asked: bool) -> None:
        self._as_built = [copy.copy(config.scheduler.state_dict()) for config in self._trainer.lr_scheduler_configs]
        self._length_was_asked = length_was_asked

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, state: None) -> None:
        trainer, resumed = self._trainer, self._session.resume_point
        if not resumed.resized or resumed.final or trainer.max_steps != -1 or math.isinf(trainer.num_training_batches):
            return
        accumulate = trainer.accumulate_grad_batches
        batches_done = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        step = trainer.current_epoch * math.ceil(trainer.num_training_batches / accumulate)
        step += math.ceil(batches_done / accumulate)
        for config, built in zip(trainer.lr_scheduler_configs, self._as_built, strict=False):
            differs = any(built.get(key) != getattr(config.scheduler, key, None) for key in ("total_steps", "T_max"))
            if config.interval == "step" and not config.reduce_on_plateau and (self._length_was_asked or differs):
                config.scheduler.load_state_dict({**built, "last_epoch": step // config.frequency})


class AsBuilt:
    """The model as the script built it. Loading changes nothing: it compares, and reports what is not exact."""

    def __init__(self, rank: Rank, trainer: Trainer) -> None:
        self._rank, self._trainer = rank, trainer
        self._now: dict[str, Any] = {}

    def note(self) -> None:
        hparams = self._trainer.lightning_module.hparams
        items = hparams.items() if isinstance(hparams, dict) else ()
        numeric = {str(name): value for name, value in items if type(value) in (int, float)}
        self._now = {"hparams": numeric, "frozen": frozen_parameters(self._trainer)}

    def state_dict(self) -> dict[str, Any]:
        return self._now

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rank, trainer, now = self._rank, self._trainer, self._now
        if changed := [name for name, value in state["hparams"].items() if now["hparams"].get(name, value) != value]:
            rank.notice(
                f"The model was resumed from a checkpoint made with other values of {', '.join(changed)}. "
                "If a search draws them, give it a seed.",
                inexact=True,
            )
        if rank.world_size > 1 and (unfrozen := sorted(set(now["frozen"]) - set(frozen_parameters(trainer)))):
            rank.notice(
                f"{unfrozen[0]} was frozen when DDP wrapped the model and is trained now. DDP does not average such "
                "gradients, so the ranks drift apart, and all of them resumed from rank 0's values. "
                "Freeze in on_fit_start instead, with find_unused_parameters.",
                inexact=True,
            )
        recurrent = (part for part in trainer.lightning_module.modules() if isinstance(part, torch.nn.RNNBase))
        if (
            rank.on_gpu
            and torch.backends.cudnn.enabled
            and any(each.dropout and each.num_layers > 1 for each in recurrent)
        ):
            rank.notice(
                "cuDNN keeps the random state of a recurrent layer's dropout to itself, so the masks differ after a "
                "resume. For an exact one, stack single layers with nn.Dropout between them.",
                inexact=True,
            )
        if _is_pruned(trainer):
            rank.notice("ModelPruning does not save its masks, so pruned weights may grow back.", inexact=True)


def _is_pruned(trainer: Trainer) -> bool:
    return any(is_a(callback, "ModelPruning") for callback in trainer.callbacks)


def frozen_parameters(trainer: Trainer) -> list[str]:
    return [name for name, parameter in trainer.lightning_module.named_parameters() if not parameter.requires_grad]
