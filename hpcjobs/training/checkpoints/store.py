"""Which checkpoints count: only those that are complete and flushed. Rank 0 alone publishes and removes them."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint, list_checkpoints
from hpcjobs.runs.checkpointing.publishing import drop_older, publish
from hpcjobs.runs.event_types import CheckpointSaved
from hpcjobs.training.checkpoints.integrity import is_intact
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank


class CheckpointStore:
    """The run's `checkpoints/` folder."""

    def __init__(self, rank: Rank, on_saved: Callable[[float, float], None]) -> None:
        """`on_saved` gets the seconds for which training stood still, and those that the save took in all."""
        self._rank, self._run, self._on_saved = rank, rank.state, on_saved
        self.published: Checkpoint | None = None  # the last save that reached the disk

    def newest_intact(self, fit: int, group: CpuGroup) -> Checkpoint | None:
        """Return, on every rank, the checkpoint for a fit to go on from. Damaged ones are set aside."""
        is_first, candidates = self._rank.number == 0, []
        if is_first:
            self._rank.leave_if_replaced()
            for leftover in self._run.checkpoints.glob(".fit*.tmp"):
                files.remove(leftover)
            candidates = [checkpoint for checkpoint in list_checkpoints(self._run) if checkpoint.fit == fit]
        candidates = group.broadcast(candidates)
        while candidates:
            path = (checkpoint := candidates.pop()).path(self._run)
            if not group.vote(not is_intact(path, self._rank.number, group.size)).result()[0]:
                return checkpoint
            if is_first:
                files.remove(path.with_suffix(".damaged"))
                path.rename(path.with_suffix(".damaged"))
            instead = f"step {candidates[-1].step}" if candidates else "the start of the fit"
            self._rank.notice(f"The checkpoint of step {checkpoint.step} is damaged; going back to {instead}.")
        return None

    def temporary_for(self, checkpoint: Checkpoint) -> Path:
        return files.temporary_beside(checkpoint.path(self._run))

    def give_up(self, checkpoint: Checkpoint, temporary: Path, reason: str) -> None:
        self._rank.leave_if_replaced()  # the next attempt removes unfinished checkpoints
        with ignoring(OSError):
            files.remove(temporary)
        if checkpoint.final:
            self._rank.record_not_saved("the final checkpoint", reason)
        is_full = reason in map(os.strerror, (errno.ENOSPC, errno.EDQUOT))
        advice = "The disk or your quota is full: free some space" if is_full else reason.rstrip(".")
        self._rank.notice(f"A checkpoint could not be saved; the earlier ones are intact. {advice}.")

    def publish(self, checkpoint: Checkpoint, temporary: Path, began: float, stall: float | None = None) -> None:
        """Flush a file or folder that is completely written, make it visible, and drop old ones."""
        publish(self._run, checkpoint, temporary, self._rank.leave_if_replaced)
        path = checkpoint.path(self._run)
        self.published = checkpoint
        seconds = self._rank.now() - began
        stall = seconds if stall is None else stall
        self._rank.events.write(
            CheckpointSaved, **vars(checkpoint), name=path.name, seconds=seconds, stall_seconds=stall
        )
        self._on_saved(stall, seconds)
        drop_older(self._run, checkpoint, self._rank.spec.keep_checkpoints, self._rank.leave_if_replaced)


def reason_of(error: BaseException) -> str:
    """torch reports a failed write as a RuntimeError that follows the OSError."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno)
        cause = cause.__context__
    return f"{type(error).__name__}: {error}"
