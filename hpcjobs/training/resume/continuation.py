"""A fit that goes on from another run's checkpoint, as after `submit --from RUN --continue`.

That is an ordinary resume, with a higher limit. It ends as one longer run would have, unless the limit also went into
the steps that are done. Nothing can show that it did not, so a changed run is `unverified` at best. Each fit records
the numbers that its code reads, and one that continues it names those that differ.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hpcjobs import words
from hpcjobs.debug import ignoring
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.runs.checkpointing.origin import Origin
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume import numbers_read
from hpcjobs.training.script_state.walk import Root


def read_ahead(
    roots: Sequence[Root], optimizers: Iterable[Any], schedulers: Sequence[Any]
) -> dict[str, dict[str, str]]:
    """For a fit that is opened only after its first step."""
    with ignoring(Exception):
        script = numbers_read.read_by_training((root.name, root.value) for root in roots)
        return {"script": script, "schedule": numbers_read.of_schedule(optimizers, schedulers)}
    return {}


class Continuation:
    """Every fit has one. `origin` says whether it continues another run's."""

    def __init__(
        self,
        rank: Rank,
        group: CpuGroup,
        fit: int,
        code_version: int,
        start: Checkpoint | None,
        read_ahead: dict[str, dict[str, str]],
    ) -> None:
        self._rank, self._group, self._key, self._read_ahead = rank, group, (fit, code_version), read_ahead
        origin = Origin.of(rank.run)
        # Set only until the run has a checkpoint of its own.
        self.origin = origin if origin and start and start == Checkpoint(origin.fit, origin.step) else None
        self._changes: dict[str, dict[str, str] | None] = {}  # by part and path; None if nothing could be compared
        self._optimizers: list[Any] = []
        self._groups: list[dict[str, Any]] = []  # as built, like the schedulers' states
        self._schedulers: list[tuple[Any, dict[str, Any]]] = []

    @property
    def has_other_inputs(self) -> bool:
        return any(self._changes.values())

    @property
    def is_changed(self) -> bool:
        return bool(self.origin and self.origin.is_changed)

    def note_built(self, roots: Sequence[Root]) -> None:
        self._note("script", lambda: numbers_read.read_by_training((root.name, root.value) for root in roots))

    def note_schedule(self, optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        """Call this on every rank before their states are loaded. Only the first call counts."""
        if "schedule" in self._changes:
            return
        self._note("schedule", lambda: numbers_read.of_schedule(optimizers, schedulers))
        if self._changes["schedule"]:
            self._optimizers = list(optimizers)
            self._groups = [dict(group) for each in optimizers for group in each.param_groups]
            self._schedulers = [(each, copy.deepcopy(each.state_dict())) for each in schedulers]

    def _note(self, part: str, read: Callable[[], dict[str, str]]) -> None:
        changes = None
        if self._rank.number == 0:
            with ignoring(Exception):  # a run that continues this one then says that it could not compare
                now = choose_once(
                    self._rank.state, Choice.INPUTS, part, *self._key, value=self._read_ahead.get(part) or read()
                )
                if self.origin and self.origin.is_changed and (then := self.origin.inputs.get(part)) is not None:
                    differing = (path for path in now if then.get(path, now[path]) != now[path])
                    changes = {path: f"{path} was {then[path]} and is {now[path]}" for path in differing}
        self._changes[part] = self._group.broadcast(changes) if self.origin else None

    def move_schedule(self) -> None:
        """Call this once their states are loaded, which has brought back the other run's schedule.

        The new one is put at the same step. It is stepped there, as many compute each rate from the one before.
        """
        changed = self._changes.get("schedule") or {}
        # One that waits for a plateau depends on metrics that are gone.
        stepped = [(each, built) for each, built in self._schedulers if "last_epoch" in built and "best" not in built]
        steps = [each.last_epoch - built["last_epoch"] for each, built in stepped]
        groups = [(optimizer, group) for optimizer in self._optimizers for group in optimizer.param_groups]
        for number, ((optimizer, group), built) in enumerate(zip(groups, self._groups, strict=False)):
            is_stepped = any(getattr(each, "optimizer", None) is optimizer for each, _ in stepped)
            for key in built.keys() - {"params"}:
                if is_stepped or any(path.startswith(f"{numbers_read.group_path(number)}.{key}") for path in changed):
                    group[key] = built[key]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a scheduler that steps before its optimizer
            for (scheduler, built), count in zip(stepped, steps, strict=True):
                scheduler.load_state_dict(built)
                for _ in range(count):
                    scheduler.step()
        self._optimizers, self._groups, self._schedulers = [], [], []

    def report(self) -> None:
        if not (self.origin and self.origin.is_changed):
            return
        earlier = f"the {self.origin.step} steps of {self.origin.run_id}"
        script, schedule = self._changes.get("script"), self._changes.get("schedule")
        if schedule:
            self._rank.lower(Reason.SCHEDULE_CHANGED, changes=words.some(schedule.values(), 2), earlier=earlier)
        elif script:
            self._rank.lower(Reason.VALUES_CHANGED, changes=words.some(script.values(), 2), earlier=earlier)
        else:
            self._rank.lower(Reason.CHANGES_UNSEEN, earlier=earlier)
