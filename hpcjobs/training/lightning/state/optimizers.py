"""Optimizers and schedulers, where training has made them differ from what `configure_optimizers` returns."""

import copy
import math
from types import SimpleNamespace
from typing import Any

from hpcjobs.libraries.lightning import is_a
from hpcjobs.training.components.weights import regroup
from hpcjobs.training.lightning.state import checkpoint_io
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.session.session import Session
from hpcjobs.training.state.graph import Area, Root


class Optimizers:
    """Once a hook has replaced one, or given it a new module's weights, all of them count as the script's state."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer
        self._held = SimpleNamespace(optimizers=None)
        self.root = Root("trainer", self._held, Area.MODEL)
        self.were_replaced = False

    def before_capture(self) -> bool:
        """Return whether any is new."""
        trainer, configs = self._trainer, self._trainer.lr_scheduler_configs
        weights = [[group["params"] for group in optimizer.param_groups] for optimizer in trainer.optimizers]
        # Weight averaging swaps in its scheduler again by itself.
        averages = any(is_a(callback, "StochasticWeightAveraging") for callback in trainer.callbacks)
        parts = [*trainer.optimizers, *(config.scheduler for config in configs if not averages)]
        parts += [weight for groups in weights for group in groups for weight in group]
        if checkpoint_io.saves_itself(trainer) or not (
            self.were_replaced or any(map(self._session.script_state.is_new, parts))
        ):
            return False
        self._held.optimizers = (
            [(each, groups, each.state_dict()) for each, groups in zip(trainer.optimizers, weights, strict=True)],
            [(config, config.scheduler.state_dict()) for config in configs],
        )
        return True

    def state_dict(self) -> None:
        self._held.optimizers = None

    def load_state_dict(self, state: None) -> None:
        if self._held.optimizers is None:
            return
        (optimizers, schedulers), self._held.optimizers = self._held.optimizers, None
        for optimizer, groups, its_state in optimizers:
            optimizer.param_groups[:] = [{"params": weights} for weights in groups]
            optimizer.load_state_dict(its_state)
        for config, its_state in schedulers:
            config.scheduler.load_state_dict(its_state)
        self._trainer.strategy.optimizers = [optimizer for optimizer, _, _ in optimizers]
        self._trainer.strategy.lr_scheduler_configs = [config for config, _ in schedulers]


class ParameterGroups:
    """Which weights each optimizer trains, as hooks change that in gradual unfreezing."""

    def __init__(self, trainer: Trainer, optimizers: Optimizers) -> None:
        self._trainer, self._optimizers = trainer, optimizers

    def _names(self) -> list[list[list[str | None]]]:
        names = {id(parameter): name for name, parameter in self._trainer.lightning_module.named_parameters()}
        return [
            [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
            for optimizer in self._trainer.optimizers
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"groups": self._names(), "replaced": self._optimizers.before_capture()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizers.were_replaced = state["replaced"]
        parameters = dict(self._trainer.lightning_module.named_parameters())
        if state["replaced"]:
            return
        for optimizer, groups, built in zip(self._trainer.optimizers, state["groups"], self._names(), strict=False):
            regroup(optimizer, groups, built, parameters)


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
        self._session.continuation.move_schedule()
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
