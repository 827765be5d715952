"""When a fit saves, to memory or to the disk, and when it stops. All ranks come to the same answer."""

import threading
from collections.abc import Callable
from typing import Any, NoReturn

from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint
from hpcjobs.training.checkpoints.backend import Backend, Save
from hpcjobs.training.checkpoints.memory import RankMemory
from hpcjobs.training.resume.curves import Curves
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.kept_files import KeptFiles
from hpcjobs.training.resume.own_files import OwnFiles
from hpcjobs.training.resume.stop_vote import StopVote

STALLED_SECONDS = 5


class Saver:
    def __init__(
        self,
        fit: Fit,
        backend: Backend,
        memory: RankMemory,
        collect: Callable[[], dict[str, Any]],
        curves: Curves,
        kept_files: KeptFiles,
        own_files: OwnFiles,
    ) -> None:
        """`collect` returns a checkpoint's content."""
        self._fit, self._fits, self._rank, self._backend, self._memory = fit, fit.fits, fit.rank, backend, memory
        self._collect, self._curves, self._kept_files, self._own_files = collect, curves, kept_files, own_files
        self.has_checkpoint = False  # or has begun to save one
        self.is_saved = False  # no batch has been trained since the last checkpoint on the disk
        self._disk_is_due = self._was_stalled = self._stop_is_due = False
        # All ranks ask it before a save, with whether that is for a stop. If it says no, the save stays due.
        self.can_save: Callable[[bool], bool] = lambda _: True
        # A script mostly writes its first checkpoint at its first pause, and may be stopped there by a collision.
        self._has_paused = False
        self._step_seconds = 0.0
        self._flusher: threading.Thread | None = None

    def start(self, has_stepped: bool) -> None:
        """Exit if a stop has been asked for already. After a step, a save is due instead."""
        fit, fits = self._fit, self._fits
        fits.interval.restart_from(fit.step)
        fits.memory_interval.restart_from(fit.step)
        self._vote = StopVote(
            self._rank, fit.group, fits.interval, fits.memory_interval, lambda: self._backend.is_writing
        )
        self._disk_is_due = self._is_first_awaited = has_stepped
        if not has_stepped and self._vote.stop_before_starting():
            self.exit()
        if fit.resumed:
            # Faults that come more often than the disk's interval must not keep the disk from getting a checkpoint.
            self.is_saved, self._disk_is_due = not fit.resumed.from_memory, fit.resumed.from_memory

    def batch_end(self, seconds: float) -> None:
        self.is_saved = False
        self._step_seconds += seconds

    def step_end(self, validates: bool, pauses: bool, must_save: bool) -> None:
        self._fits.interval.measured_step(self._step_seconds)
        self._step_seconds, self.is_saved = 0.0, False
        self.save_if_due(validates, pauses, must_save)

    def save_if_due(self, validates: bool, pauses: bool, must_save: bool) -> None:
        plan = self._vote.plan(self._fit.step, validates=validates, can_wait=pauses)
        self._stop_is_due |= plan.stop
        if self._stop_is_due and (self.is_saved or self.can_save(True)):
            if not self.is_saved:
                self._save(Save.IN_FOREGROUND)
                self._own_files.before_stopping()
            self.exit()
        to_memory = (plan.save_to_memory or (pauses and not self._has_paused)) and self._memory.keeps
        self._disk_is_due |= plan.save and not self.is_saved
        is_due = (self._disk_is_due or to_memory) and not self.is_saved
        if must_save:
            self.save()
        elif is_due and self.can_save(False) and not self._would_wait_for_disk():
            if self._disk_is_due and not self._is_still_writing():
                self._save(Save.IN_BACKGROUND)
                if self._is_first_awaited:  # it must be there before a checkpoint of the script's own is
                    self._is_first_awaited = False
                    self._backend.wait(STALLED_SECONDS)
            elif to_memory or plan.save:
                self._save(Save.TO_MEMORY)
        self._has_paused |= pauses
        self._vote.vote_ahead()

    def save(self) -> None:
        """For a place from which `submit --continue` can go on. All ranks must call it."""
        self._flush_records()
        self._save(Save.IN_BACKGROUND)

    def save_final(self) -> None:
        self._vote.close()
        self._fit.is_final = True
        self._save(Save.IN_FOREGROUND)
        self._memory.free()

    def _save(self, how: Save) -> None:
        fit, fits, rank, memory = self._fit, self._fits, self._rank, self._memory
        checkpoint, to_disk = Checkpoint(fit.number, fit.step, fit.is_final), how is not Save.TO_MEMORY
        with rank.timer.during(Phase.SAVE):
            memory.loaded.detach()  # a restore that never came to its end has not done so
            if to_disk:
                self._backend.wait()
            began, set_up = rank.now(), memory.set_up_seconds
            content = self._collect()
            if how is Save.IN_FOREGROUND:
                self._flush_records()
            self._backend.save(checkpoint, content, began, how)
            if to_disk:
                self._own_files.after_save_to_disk()
                fit.group.barrier()
                fit.checks.after_save(fit.steps_passed, fit.is_final)
            self._kept_files.after_save(checkpoint, to_disk)
        if not to_disk:
            fits.memory_interval.measured(rank.now() - began - (memory.set_up_seconds - set_up))
        fits.progress.step_in_memory = None if fit.is_final else memory.newest_step
        fits.memory_interval.restart_from(fit.step)
        if to_disk:
            self.is_saved, self.has_checkpoint, self._disk_is_due = True, True, False
            fits.interval.restart_from(fit.step)

    def _flush_records(self) -> None:
        """What is recorded before a checkpoint is not recorded again."""
        self._rank.events.flush()
        self._fits.progress.flush()

    def _would_wait_for_disk(self) -> bool:
        """Flush the records, unless the file server has stalled. Return, on all ranks, whether to put a save off.

        That is so in a stall, if the checkpoint notes how the script's own logs and checkpoints stand.
        """
        with self._rank.timer.during(Phase.SAVE):
            if not (self._flusher and self._flusher.is_alive()):
                self._flusher = threading.Thread(target=self._flush_records, daemon=True)
                self._flusher.start()
                self._flusher.join(STALLED_SECONDS)
            return bool(self._fit.group.vote(self._flusher.is_alive() and self._rank.saves_look_at_files).result()[0])

    def _is_still_writing(self) -> bool:
        """Return, on all ranks, whether the last save is still being written after a fair wait."""
        if not self._memory.keeps:
            return False
        with self._rank.timer.during(Phase.SAVE):
            self._backend.wait(0 if self._was_stalled else STALLED_SECONDS)
            self._was_stalled = bool(self._fit.group.vote(self._backend.is_writing).result()[0])
        return self._was_stalled

    def wait(self) -> None:
        with self._rank.timer.during(Phase.SAVE):
            self._backend.wait()

    def close(self) -> None:
        self.wait()
        self._memory.close()

    def exit_if_nothing_is_lost(self) -> None:
        """For validation and replay, which each rank leaves by itself, as ranks may have unequal numbers of batches."""
        if self.is_saved and self._rank.asked_to_stop:
            self.exit()

    def exit(self) -> NoReturn:
        self.wait()
        self._rank.record.saving = True
        self._fits.progress.flush()
        self._fit.checks.close()
        self._rank.say(f"stopping at step {self._fit.step}")
        self._curves.before_exit()
        self._rank.exit()
