"""A script's fits: what lasts from one to the next, and what the parts of the engine share during one."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.checkpointing.origin import Origin
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.event_types import FitCalled
from hpcjobs.runs.events import E
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.history import History
from hpcjobs.training.checkpoints.store import CheckpointStore
from hpcjobs.training.rank.among_commands import note_training
from hpcjobs.training.rank.call_identity import choose_number
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.rank.seeds import Seeds, derive
from hpcjobs.training.resume.checks import ResumeChecks
from hpcjobs.training.resume.continuation import Continuation
from hpcjobs.training.resume.interval import CheckpointInterval, MemoryInterval
from hpcjobs.training.resume.progress import Progress
from hpcjobs.training.script_state.script_state import ScriptState
from hpcjobs.training.values import rng


class FitSequence:
    """A script's fits, numbered in the same way in every attempt, with the store and the interval that they share."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.latest = -1  # the number of the last fit that began
        self.steps_done = 0
        self._our_seed = rank.seed
        self._history = History.of(rank.run) if rank.number == 0 else None
        self.code_version = 0  # known to rank 0
        if self._history:
            origin = Origin.of(rank.run)
            self.code_version = self._history.code_version + (origin.code_version if origin else 0)
        self.interval = CheckpointInterval(rank, self._history)
        self.memory_interval = MemoryInterval(rank)
        self.store = CheckpointStore(rank, self.interval.measured_save)

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress(self.rank)

    def place_of(self, call: str, loop: str) -> tuple[int, int]:
        """Return, on rank 0, a new fit's number and the steps that the fits before it took."""
        # Places in the script say nothing once a resume has brought new code.
        code = self.code_version
        calls = {event["fit"]: event["call"] for event in self.earlier_events(FitCalled) if event["code"] == code}
        finished = {each.fit: each.step for each in list_checkpoints(self.rank.state) if each.final}
        if self.rank.command and self.latest < 0:
            note_training(self.rank)
            # Each pass of a rehearsal begins at 0, and so does a run that has taken its calls from another.
            own = [event["fit"] for event in History.of(self.rank.run).all(FitCalled) if "attempt" in event]
            used = finished if self.rank.config.rehearsal_pass else own
            unused = max(used, default=-1) + 1
            self.latest = choose_once(self.rank.state, Choice.FIRST_FIT, value=unused) - 1
            self.steps_done = max([step for fit, step in finished.items() if fit <= self.latest], default=0)
        number = choose_number(call, self.latest + 1, calls, finished)
        self.rank.events.write(FitCalled, fit=number, call=call, code=code, loop=loop)
        skipped = [step for fit, step in finished.items() if self.latest < fit < number]
        if skipped:
            self.rank.lower(Reason.FIT_SKIPPED)
        return number, max([self.steps_done, *skipped])

    def script_has_seeded(self) -> bool:
        return torch.initial_seed() != self._our_seed

    def seed_for_script(self, seed: int) -> None:
        self._our_seed = seed
        rng.seed_all(seed)

    def earlier_events(self, kind: type[E]) -> list[E]:
        """Return, on rank 0, what the attempts before this one recorded."""
        return self._history.all(kind) if self._history else []


@functools.cache
def fits_of(rank: Rank) -> FitSequence:
    """One sequence for all adapters, as a script may use several."""
    return FitSequence(rank)


@dataclass
class ResumePoint:
    """The checkpoint that a fit goes on from."""

    path: Path
    final: bool
    step: int  # of this fit
    world_size: int
    resized: bool
    from_memory: bool
    format: int
    states: dict[str, Any]  # this rank's, until the restore is over; rank 0's, after a change of world size


class Fit:
    """One fit's number, steps and seeds, its checkpoint, and the other ranks."""

    # From `Engine.open` on.
    group: CpuGroup
    continuation: Continuation
    code_version: int
    exit_if_nothing_is_lost: Callable[[], None]
    load_script_state: Callable[..., None]  # `Engine._load`

    def __init__(
        self,
        fits: FitSequence,
        script_state: ScriptState,
        own_step: Callable[[], int],
        data_rank: Callable[[], int | None],
        leaves_seeds: bool,
    ) -> None:
        self.fits, self.rank, self.script_state = fits, fits.rank, script_state
        self._own_step, self._data_rank = own_step, functools.cache(data_rank)
        self._leaves_seeds = leaves_seeds
        self.frozen_as_built: dict[str, int] | None = None  # checksums, where they are taken before `Engine.open`
        self.checks = ResumeChecks(self.rank)
        self.resumed: ResumePoint | None = None
        self.is_restoring = False
        self.is_final = False  # the save under way is its last
        self.steps_before = fits.steps_done - own_step()
        self.steps_passed = 0  # places at which it could have stopped
        self._seed: tuple[int, bool] | None = None

    @property
    def number(self) -> int:
        """Which of the script's fits this is, from 0."""
        return self.fits.latest

    @property
    def step(self) -> int:
        """Optimizer steps over all of the script's fits."""
        return self.steps_before + self._own_step()

    @property
    def resume_point(self) -> ResumePoint:
        """For what runs only in a restore."""
        assert self.resumed is not None
        return self.resumed

    @property
    def was_finished(self) -> bool:
        return self.resumed is not None and self.resumed.final

    def _shared_seed(self) -> tuple[int, bool]:
        return self._seed or (derive(torch.initial_seed(), self.number), self.fits.script_has_seeded())

    @property
    def needs_our_seeds(self) -> bool:
        """The ranks of a script that sets no seed start with the same one, so that they build the same objects.

        They must not go on to draw the same dropout. Any other script's generators are left alone.
        """
        return self.rank.world_size > 1 and not (self._leaves_seeds or self._shared_seed()[1])

    def seeded(self, *parts: object, alike: bool = False) -> contextlib.AbstractContextManager[None]:
        """For a block that has streams of its own in such a script: for each rank, or `alike` on all."""
        seeds = self.seeds()
        return (
            rng.fork(derive(seeds.shared if alike else seeds.own, *parts))
            if self.needs_our_seeds
            else contextlib.nullcontext()
        )

    def seeds(self) -> Seeds:
        shared, by_script = self._shared_seed()
        number = self.rank.number if (data_rank := self._data_rank()) is None else data_rank
        return Seeds(shared, shared if by_script else derive(shared, number), number)

    def fix_seeds(self) -> None:
        """From now on, the script's own seeding no longer changes `seeds`."""
        self._seed = self._shared_seed()

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "steps_passed": self.steps_passed,
            "losses": self.checks.losses,
            "validation_seconds": self.fits.interval.validation_seconds,
            "code_version": self.code_version,
            "lowered": dict(self.rank.lowered),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_compared = self._shared_seed()[1] and not (self._leaves_seeds or self.script_state.code_is_new)
        if is_compared and self._seed != state["seed"]:
            self.rank.lower(Reason.SEED)
        self._seed, self.steps_passed = state["seed"], state["steps_passed"]
        self.fits.interval.validation_seconds = state["validation_seconds"]
        self.checks.losses = state.get("losses", self.checks.losses)
        self.rank.inherit_lowered(state["lowered"])
