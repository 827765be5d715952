"""Rank 0's part in a halving: report the metric at each rung, and ask for a stop if the run is not promoted."""

from collections.abc import Callable

from hpcjobs.debug import ignoring
from hpcjobs.runs.halving import LadderFile, is_at_rung
from hpcjobs.training.rank.rank import Place, Rank
from hpcjobs.training.script_files.wrappers import unwatched


class Rungs:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._file = rank, LadderFile(rank.run, rank.spec.group)
        self.metric = str(rank.spec.halving).rpartition(":")[0]
        self._ahead: list[float] | None = None  # the rungs that the run has yet to reach, once they are known

    def note(self, step: int, total_steps: int | None, read: Callable[[], dict[str, float | None]]) -> None:
        """The metric has a new value. It is read only at a rung, as that waits for the device."""
        rank = self._rank
        is_untrained = step <= (self.metric in rank.logged_before_training)
        if is_untrained or rank.place is not Place.IN_A_FIT or not rank.record.stop_aware:
            return
        if not is_at_rung([1] if self._ahead is None else self._ahead, step, total_steps):
            return
        if self.metric not in (value := read()):
            return
        # With a full disk the run trains on, and its next value counts.
        with unwatched(), ignoring(OSError):
            ladder = self._file.change(lambda each: each.report(rank.run.id, step, total_steps, value[self.metric]))
            self._ahead = (ladder.rungs or [])[len(ladder.entrants[rank.run.id].results) :] if ladder else []
            if ladder and ladder.must_pause(rank.run.id):
                rank.say(f"pausing: {ladder.verdict(rank.run.id)}")
                rank.handle_signal()
