"""Optimizers and schedules, which training may have made differ from what the script builds."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hpcjobs.training.resume.adapter import Adapter, Layout, State
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.unwrapping import as_one, is_zero_redundancy
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.walk import Area, Root
from hpcjobs.training.values.in_place import OptimizerTensors, load_own_state

Groups = list[list[str | None]]  # the names of one optimizer's weights


class Optimizers:
    """Once a hook has replaced one of the framework's, or given it new weights, all count as the script's state."""

    def __init__(self, fit: Fit, adapter: Adapter) -> None:
        self._fit, self._adapter = fit, adapter
        self.tensors = OptimizerTensors()
        self._replaced = SimpleNamespace(optimizers=None)
        self._were_replaced = False
        self._schedules_as_built: list[State] = []
        self._schedules_as_saved: list[State] = []
        self._settings_as_loaded: list[tuple[State, State]] = []

    @property
    def _all(self) -> list[Optimizer]:
        return list(self._adapter.parts().optimizers.values())

    def roots(self) -> list[Root]:
        return [Root("trainer", self._replaced, Area.MODEL)] if self._adapter.checkpointer else []

    def note_built(self, will_load: bool) -> None:
        """Only the first call that finds any counts, which comes before they load a state."""
        fit, schedulers = self._fit, [each.scheduler for each in self._adapter.parts().schedules]
        if self._adapter.checkpointer:
            self.tensors.note({str(place): each for place, each in enumerate(self._all)}, will_load)
        else:
            schedulers = fit.script_state.find(LRScheduler)
        fit.continuation.note_schedule(self._all, schedulers)

    def settings(self) -> str | None:
        groups = [{**group, "params": len(group["params"])} for each in self._all for group in each.param_groups]
        return digest(
            [groups, [getattr(each.scheduler, "last_epoch", None) for each in self._adapter.parts().schedules]]
        )

    def _groups(self) -> list[Groups]:
        names = {id(each): name for name, each in as_one(self._adapter.parts().modules).named_parameters()}
        return [[[names.get(id(each)) for each in group["params"]] for group in one.param_groups] for one in self._all]

    @contextlib.contextmanager
    def saving(self) -> Iterator[State]:
        """Yield their state. Meanwhile, the script's state holds them if it has to."""
        optimizers, parts = self._all, self._adapter.parts()
        weights = [[group["params"] for group in each.param_groups] for each in optimizers]
        held = [*optimizers, *(each.scheduler for each in parts.schedules if not parts.swaps_schedulers)]
        held += [weight for groups in weights for group in groups for weight in group]
        can_be_replaced = self._adapter.checkpointer and self._adapter.layout is Layout.REPLICATED
        if can_be_replaced and (self._were_replaced or any(map(self._fit.script_state.is_new, held))):
            self._replaced.optimizers = (
                [(each, groups, each.state_dict()) for each, groups in zip(optimizers, weights, strict=True)],
                [(each, each.scheduler.state_dict()) for each in parts.schedules],
            )
        try:
            replaced = self._replaced.optimizers is not None
            yield {"groups": self._groups(), "replaced": replaced, "tensors": self.tensors.state_dict()}
        finally:
            self._replaced.optimizers = None

    def load(self, state: State, of_optimizers: Iterable[State], of_schedules: list[State]) -> None:
        schedulers = [each.scheduler for each in self._adapter.parts().schedules]
        self._schedules_as_built = [copy.copy(each.state_dict()) for each in schedulers]
        self._were_replaced = state["replaced"]
        if self._were_replaced:
            return
        self._regroup(state["groups"])
        for optimizer, its_state in zip(self._all, of_optimizers, strict=False):
            load_own_state(optimizer, its_state)
            if is_zero_redundancy(optimizer):
                optimizer.state.clear()  # it has passed it on, and would keep a second copy
        for scheduler, its_state in zip(schedulers, of_schedules, strict=False):
            scheduler.load_state_dict(copy.deepcopy(its_state))
        self._schedules_as_saved = of_schedules
        self.tensors.load_state_dict(state["tensors"])
        self._settings_as_loaded = [(group, dict(group)) for each in self._all for group in each.param_groups]

    def _regroup(self, saved: list[Groups]) -> None:
        """Gradual unfreezing changes the groups, and an optimizer refuses a state with more than it has."""
        weights: dict[Any, Any] = dict(as_one(self._adapter.parts().modules).named_parameters())
        for optimizer, groups, built in zip(self._all, saved, self._groups(), strict=False):
            for group, names, as_built in zip(optimizer.param_groups, groups, built, strict=False):
                if names != as_built and all(name in weights for name in names):
                    group["params"] = [weights[name] for name in names]
            for names in groups[len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [weights[name] for name in names if name in weights]})

    def put_back_settings(self) -> None:
        """Hooks may have set a learning rate, or built or changed a scheduler."""
        for schedule, state in zip(self._adapter.parts().schedules, self._schedules_as_saved, strict=False):
            schedule.scheduler.load_state_dict(state)
        for group, as_loaded in self._settings_as_loaded:
            group.update(as_loaded)

    def finish_loading(self, state: State, length_was_asked: bool) -> None:
        """This follows the script's state. `length_was_asked` says that schedules were built on the fit's length."""
        if self._replaced.optimizers and self._adapter.checkpointer:
            (optimizers, schedules), self._replaced.optimizers = self._replaced.optimizers, None
            for optimizer, groups, its_state in optimizers:
                optimizer.param_groups[:] = [{"params": weights} for weights in groups]
                load_own_state(optimizer, its_state)
            for schedule, its_state in schedules:
                schedule.scheduler.load_state_dict(its_state)
            self._adapter.checkpointer.replace_optimizers(
                [each[0] for each in optimizers], [each[0] for each in schedules]
            )
        self.tensors.load_state_dict(state["tensors"])
        self.tensors.release()
        self._settings_as_loaded = []
        self._fit.continuation.move_schedule()
        resumed = self._fit.resume_point
        if resumed.resized and not resumed.final and (step := self._adapter.step_after_resizing()) is not None:
            for each, built in zip(self._adapter.parts().schedules, self._schedules_as_built, strict=False):
                differs = any(built.get(key) != getattr(each.scheduler, key, None) for key in ("total_steps", "T_max"))
                if each.interval == "step" and not each.reduce_on_plateau and (length_was_asked or differs):
                    each.scheduler.load_state_dict({**built, "last_epoch": step // each.frequency})
