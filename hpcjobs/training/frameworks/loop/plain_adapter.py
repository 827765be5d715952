"""What the adapters of a script's own loop share: its parts and variables, its metrics, and a `break`."""

import functools
from collections.abc import Mapping
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from hpcjobs.runs.exactness import Reason
from hpcjobs.training.frameworks.loop import breaks
from hpcjobs.training.resume import unwrapping
from hpcjobs.training.resume.adapter import Adapter, Layout, Parts, State
from hpcjobs.training.resume.engine import Engine
from hpcjobs.training.resume.fits import FitSequence
from hpcjobs.training.script_state import kinds
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.variables import Variables
from hpcjobs.training.script_state.walk import Area, Root

# A model that starts from zeros has the same first loss on any data.
STEP_TO_COMPARE_LOSSES = 3
_OF_FABRIC = ("accelerators", "connector", "fabric", "loggers", "plugins", "strategies")


class PlainAdapter(Adapter):
    has_start_hooks = False

    def __init__(self, fits: FitSequence, objects: dict[str, Any]) -> None:
        """`objects` has the modules and the optimizers."""
        self._fits, self._rank, self._timer, self._objects = fits, fits.rank, fits.rank.timer, objects
        self._step, self._layout = 0, unwrapping.layout_of(objects)
        self._engine = Engine(fits, self)
        self._fit, self._rehearser = self._engine.fit, self._engine.rehearser
        _leave_fabric_alone()
        self._others, self._variables = SimpleNamespace(**objects, **_scalers(objects)), Variables()
        self._metrics: dict[str, Any] = {}
        self._unreported: set[str] = set()
        self._overwritten: list[dict[str, Any]] = []  # a script may log one name several times in a step
        self._began = self._rank.now()

    @property
    def step(self) -> int:
        return self._step

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self._rank.on_gpu else torch.device("cpu")

    @property
    def layout(self) -> Layout:
        return self._layout

    def parts(self) -> Parts:
        parts = unwrapping.parts_among(self._objects, self._layout)
        parts.saved_elsewhere += self._variables.modules()
        return parts

    def roots(self) -> list[Root]:
        rest = [Root("loop", self._others, Area.MODEL), Root("__main__", self._variables, Area.MODEL)]
        return [*unwrapping.roots_among(unwrapping.parts_among(self._objects, self._layout)), *rest]

    def traced(self) -> State:
        return {"metrics": {name: digest(value) for name, value in self._metrics.items()}}

    def _note_metrics(self, metrics: Mapping[str, Any]) -> None:
        if not self._unreported.isdisjoint(metrics):
            self._overwritten.append(dict(self._metrics))
        self._unreported.update(metrics)
        for name, each in metrics.items():  # a CUDA graph writes its next result to the same tensor
            self._metrics[name] = each.detach().clone() if torch.is_tensor(each) else each

    def _report(self, keep: bool) -> None:
        for metrics in self._overwritten:
            self._fits.progress.update(self._fit.step, metrics, keep=False)
        self._fits.progress.update(self._fit.step, self._metrics, keep, self._unreported)
        self._overwritten, self._unreported = [], set()

    def _goes_past(self, left: breaks.Break, frame: FrameType | None, is_the_end: bool) -> bool:
        """The checkpoint is from a break. Only a run that continues another one, with changes, may get past it."""
        origin = self._fit.continuation.origin
        holds = breaks.still_holds(left, frame) if origin and origin.is_changed and frame else True
        if holds or frame is None:
            if origin and is_the_end:
                self._rank.notice(f"No step was added: the break on line {left['line']} still ends the loop.")
            return False
        for name, value in left["flags"].items():
            function = frame.f_code.co_name
            self._variables.write(name if function == "<module>" else f"{function}.{name}", not value)
        if holds is None or not left["is_even"]:
            self._rank.lower(Reason.PAST_A_BREAK, line=left["line"])
        return True


@functools.cache
def _leave_fabric_alone() -> None:
    kinds.leave_to_framework(*(f"lightning{dot}fabric.{part}" for dot in "._" for part in _OF_FABRIC))


def _scalers(objects: dict[str, Any]) -> dict[str, Any]:
    """Accelerate and Fabric make a gradient scaler that the script never sees."""
    owners = {name: getattr(getattr(each, "_strategy", None), "precision", each) for name, each in objects.items()}
    is_optimizer = {name: isinstance(each, torch.optim.Optimizer) for name, each in objects.items()}
    return {f"{name}.scaler": getattr(owner, "scaler", None) for name, owner in owners.items() if is_optimizer[name]}
