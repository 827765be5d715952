"""When to checkpoint, and how long a stop would take, both from what the run has measured."""

import math
import statistics
from abc import ABC, abstractmethod
from collections import deque

from hpcjobs.debug import debug
from hpcjobs.runs.event_types import CheckpointSaved
from hpcjobs.runs.history import Cause, History
from hpcjobs.spec.values import Interval, interval
from hpcjobs.training.rank.rank import Rank

# The first save comes early, since its cost decides the rest.
FIRST_SAVE_SECONDS = 30
SHORTEST_INTERVAL, LONGEST_INTERVAL = 60, 1800
ASSUMED_SECONDS_BETWEEN_FAULTS = 8 * 3600
# Memory checkpoints may take 0.5% of training. A stall's time leaves out a little, such as the caches that it empties.
MEMORY_SHARE, SHORTEST_MEMORY_INTERVAL = 0.004, 2
VOTE_SECONDS = 0.25  # quicker steps share a vote on stopping
LOCAL_WARNING_SECONDS = 20
_UNWARNED = (Cause.NODE_LOST, Cause.RANK_KILLED, Cause.HUNG, Cause.TRANSIENT, Cause.OUT_OF_MEMORY)


def automatic_interval(stall: float, save: float, seconds_run: float, faults: int) -> float:
    """Return Young's optimum, at which saving and redoing lost work cost the same, within bounds."""
    between_faults = (ASSUMED_SECONDS_BETWEEN_FAULTS + seconds_run) / (1 + faults)
    optimum = math.sqrt(2 * stall * between_faults)
    return max(min(optimum, LONGEST_INTERVAL), SHORTEST_INTERVAL, 3 * save)


class _Interval(ABC):
    """Says when a periodic save is due. Only rank 0's clock decides."""

    def __init__(self, rank: Rank, every: Interval) -> None:
        self._rank, self._every = rank, every
        self._began = self._saved_at = rank.now()
        self._saved_step = 0

    def restart_from(self, step: int) -> None:
        self._saved_at, self._saved_step = self._rank.now(), step

    def due_by_steps(self, step: int) -> bool:
        steps = self._every.steps
        return steps is not None and step // steps > self._saved_step // steps

    def due_by_clock(self) -> bool:
        if self._every.steps or self._rank.number != 0:
            return False
        return self._rank.now() - self._saved_at >= (self._every.seconds or self._automatic_interval())

    @abstractmethod
    def _automatic_interval(self) -> float: ...


class MemoryInterval(_Interval):
    """As short as the cost allows."""

    def __init__(self, rank: Rank) -> None:
        every = rank.spec.memory_checkpoints
        super().__init__(rank, Interval(seconds=math.inf) if every == "off" else interval(every))
        self._stalls: deque[float] = deque(maxlen=9)
        self._seconds: float = SHORTEST_MEMORY_INTERVAL

    def _automatic_interval(self) -> float:
        return self._seconds

    def measured(self, stall: float) -> None:
        self._stalls.append(stall)
        # A first save is slow, as it finds out what the script keeps. So a second follows it sooner.
        share = MEMORY_SHARE if len(self._stalls) > 1 else 10 * MEMORY_SHARE
        self._seconds = max(statistics.median_low(self._stalls) / share, SHORTEST_MEMORY_INTERVAL)
        debug("memory checkpoint: a stall of %.4f s, the next in %.1f s", stall, self._seconds)


class CheckpointInterval(_Interval):
    """For saves to the disk."""

    def __init__(self, rank: Rank, history: History | None) -> None:
        """Only rank 0 reads the history."""
        super().__init__(rank, interval(rank.spec.checkpoint_every))
        self.step_seconds = 0.0
        self._cost: tuple[float, float] | None = None
        self.validation_seconds: float | None = None
        attempts = history.attempts if history else []
        self._seconds_run = sum(attempt.seconds for attempt in attempts)
        self._faults = sum(attempt.cause in _UNWARNED for attempt in attempts)
        if history and (saves := [each for each in history.all(CheckpointSaved) if not each.get("from_memory")]):
            self._cost = saves[-1]["stall_seconds"], saves[-1]["seconds"]

    def _automatic_interval(self) -> float:
        if self._cost is None:
            return FIRST_SAVE_SECONDS
        return automatic_interval(*self._cost, self._seconds_run + self._rank.now() - self._began, self._faults)

    @property
    def validation_is_long(self) -> bool:
        """Return whether a validation could use up too much of a warning to be waited for."""
        warning = self._rank.config.warning_seconds or LOCAL_WARNING_SECONDS
        return self.validation_seconds is None or self.validation_seconds > warning / 4

    def measured_step(self, seconds: float) -> None:
        self.step_seconds = seconds if self.step_seconds == 0 else 0.7 * self.step_seconds + 0.3 * seconds
        waited_for = 0 if self.validation_is_long else self.validation_seconds or 0
        # At worst a stop waits for a save that is under way, two votes, and its own save.
        votes = 2 * max(self.step_seconds, VOTE_SECONDS)
        self._rank.record.stop_seconds = votes + waited_for + 2 * (self._cost or (0, 0))[1]

    def measured_save(self, stall: float, seconds: float) -> None:
        self._cost = stall, seconds
        warning = self._rank.config.warning_seconds
        if warning and seconds + self.step_seconds > warning:
            self._rank.notice(
                f"A step and a save take longer than the {warning:g} s of warning that preemption gives here. "
                "If the job is preempted, it will redo the steps since its last periodic checkpoint. "
                "Faster storage, or a partition with a grace time, avoids that."
            )
