"""Checkpoints that cannot hurt: one counts only when it is whole and on disk. Rank 0 alone publishes."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch

from hpcjobs import files
from hpcjobs.runs.checkpoints import Checkpoint, list_checkpoints
from hpcjobs.training.host_copy import HostCopy
from hpcjobs.training.rank import Rank
from hpcjobs.training.soundness import is_sound, keep_checksums, write_manifest


class Store:
    def __init__(self, rank: Rank, on_saved: Callable[[float, float], None]) -> None:
        """`on_saved` gets the seconds for which training stood still, and those that the save took in all."""
        self._rank, self._run, self._on_saved = rank, rank.state, on_saved
        self._host_copy = HostCopy()
        self._writer: threading.Thread | None = None
        self.published: Checkpoint | None = None  # the last save that reached the disk

    def newest_sound(self, fit: int) -> Checkpoint | None:
        """Return the checkpoint for a fit to go on from. Damaged ones are set aside."""
        self.wait()
        for leftover in self._run.checkpoints.glob(".fit*.tmp"):
            files.remove(leftover)
        candidates = [checkpoint for checkpoint in list_checkpoints(self._run) if checkpoint.fit == fit]
        while candidates:
            path = (checkpoint := candidates.pop()).path(self._run)
            if is_sound(path):
                return checkpoint
            files.remove(path.with_suffix(".damaged"))
            path.rename(path.with_suffix(".damaged"))
            instead = f"step {candidates[-1].step}" if candidates else "the start of the fit"
            self._rank.notice(f"The checkpoint of step {checkpoint.step} is damaged; going back to {instead}.")
        return None

    @property
    def busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def wait(self) -> None:
        if self._writer:
            self._writer.join()

    def save(self, checkpoint: Checkpoint, content: dict[str, Any], began: float, background: bool) -> None:
        """Call `wait` before making `content`, if `began` is to leave out the wait for the save before."""
        self.wait()
        self._rank.slot.saving = True
        if background and self._host_copy.has_room_for(content):
            try:
                content = self._host_copy.of(content)
            except Exception:
                pass  # whatever cannot be copied can still be saved where it is
            else:
                stall = self._rank.now() - began
                self._writer = threading.Thread(target=self._write, args=(checkpoint, content, began, stall))
                self._writer.start()
                return
        self._write(checkpoint, content, began, None)

    def temporary_for(self, checkpoint: Checkpoint) -> Path:
        files.make_folder(self._run.checkpoints)
        return files.temporary_beside(checkpoint.path(self._run))

    def _write(self, checkpoint: Checkpoint, content: dict[str, Any], began: float, stall: float | None) -> None:
        temporary = None
        try:
            temporary = self.temporary_for(checkpoint)
            _torch_save(content, temporary)
            self.publish(checkpoint, temporary, began, stall)
        except Exception as error:
            self.give_up(checkpoint, temporary, reason_of(error))
        finally:
            self._rank.slot.saving = False

    def give_up(self, checkpoint: Checkpoint, temporary: Path | None, reason: str) -> None:
        if temporary:
            with contextlib.suppress(OSError):
                files.remove(temporary)
        if checkpoint.final:
            self._rank.record_not_saved("the final checkpoint", reason)
        is_full = reason in map(os.strerror, (errno.ENOSPC, errno.EDQUOT))
        advice = "The disk or your quota is full: free some space" if is_full else reason.rstrip(".")
        self._rank.notice(f"A checkpoint could not be saved; the earlier ones are intact. {advice}.")

    def publish(self, checkpoint: Checkpoint, temporary: Path, began: float, stall: float | None = None) -> None:
        """Flush a file or folder that is completely written, make it visible, and drop old ones."""
        if temporary.is_dir():
            write_manifest(temporary)
        for written in (*temporary.rglob("*"), temporary):
            files.flush_to_disk(written)
        path = checkpoint.path(self._run)
        if path.is_dir():
            files.remove(path)
        temporary.replace(path)
        files.flush_to_disk(path.parent)
        self.published = checkpoint
        seconds = self._rank.now() - began
        stall = seconds if stall is None else stall
        self._rank.events.write(
            "checkpoint_saved", **vars(checkpoint), name=path.name, seconds=seconds, stall_seconds=stall
        )
        self._on_saved(stall, seconds)
        # A finished fit's last checkpoint stays: every later attempt takes that fit's result from it.
        periodic = [other for other in list_checkpoints(self._run) if not other.final and other <= checkpoint]
        for old in periodic[: -self._rank.spec.keep_checkpoints]:
            with contextlib.suppress(OSError):  # the new one is safe all the same
                files.remove(old.path(self._run))


class _Unbuffered:
    """A loader worker that is forked during a save must not inherit a buffer that it could flush."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        return len(data)

    def flush(self) -> None:
        pass


def _torch_save(content: dict[str, Any], path: Path) -> None:
    keep_checksums()
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    try:
        torch.save(content, cast(BinaryIO, _Unbuffered(descriptor)))
    finally:
        os.close(descriptor)


def reason_of(error: BaseException) -> str:
    """torch reports a failed write as a RuntimeError that follows the OSError."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno)
        cause = cause.__context__
    return f"{type(error).__name__}: {error}"
