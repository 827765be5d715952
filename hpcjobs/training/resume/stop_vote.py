"""How ranks agree on the step at which to stop or save."""

from collections.abc import Callable
from typing import NamedTuple

from hpcjobs.training.rank.cpu_group import CpuGroup, Vote
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.interval import VOTE_SECONDS, CheckpointInterval, MemoryInterval

# The first steps say little about how long later ones take, so each has a vote.
SETTLING_STEPS = 100
# Steps may turn slow without notice.
MOST_STEPS_A_VOTE = 5
# gloo passes a vote round the ranks twice, at an assumed 30 µs a hop. Waiting for that may take 1% of a step.
SLOW_STEP_SECONDS_A_RANK = 100 * 2 * 30e-6


class StepPlan(NamedTuple):
    stop: bool
    save: bool
    save_to_memory: bool


class StopVote:
    """A vote is cast after one step and read after the next, or the next few if they are quick. By then it has arrived.

    Where waiting costs next to nothing (slow steps, or a pause ahead), a fresh vote is taken as
    well, which stops a step sooner.
    """

    def __init__(
        self,
        rank: Rank,
        group: CpuGroup,
        interval: CheckpointInterval,
        memory_interval: MemoryInterval,
        is_writing: Callable[[], bool],
    ) -> None:
        self._memory_interval, self._is_writing = memory_interval, is_writing
        self._rank, self._group, self._interval = rank, group, interval
        self._slow_step_ms = 1000 * max(VOTE_SECONDS, SLOW_STEP_SECONDS_A_RANK * rank.world_size)
        self._ahead, self._is_read = self._vote(), False
        self._steps = self._next_reading = 0

    def _vote(self) -> Vote:
        interval = self._interval
        save = interval.due_by_clock() and not self._is_writing()
        step_ms = round(1000 * interval.step_seconds) if interval.step_seconds else int(self._slow_step_ms) + 1
        return self._group.vote(
            self._rank.asked_to_stop, save, self._memory_interval.due_by_clock(), interval.validation_is_long, step_ms
        )

    def stop_before_starting(self) -> bool:
        return bool(self._ahead.result()[0])

    def plan(self, step: int, validates: bool, can_wait: bool) -> StepPlan:
        self._steps += 1
        is_alone = self._rank.world_size == 1
        if self._steps < self._next_reading and not (can_wait or is_alone):
            return StepPlan(False, self._interval.due_by_steps(step), self._memory_interval.due_by_steps(step))
        stop, save, to_memory, validation_is_long, step_ms = (self._vote() if is_alone else self._ahead).result()
        self._is_read = not is_alone
        if self._steps >= SETTLING_STEPS:
            self._next_reading = self._steps + min(int(1000 * VOTE_SECONDS) // max(step_ms, 1), MOST_STEPS_A_VOTE)
        if not (stop or is_alone) and (can_wait or step_ms > self._slow_step_ms):
            stop, save, to_memory, validation_is_long, _ = self._vote().result()
        # With a checkpoint from just before it, a long validation can be left at any batch.
        save = save or self._interval.due_by_steps(step) or (validates and validation_is_long)
        return StepPlan(bool(stop), bool(save), bool(to_memory or self._memory_interval.due_by_steps(step)))

    def vote_ahead(self) -> None:
        if self._is_read:
            self._ahead, self._is_read = self._vote(), False

    def close(self) -> None:
        self._ahead.result()
