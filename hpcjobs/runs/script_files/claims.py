"""Whose a file is. A run claims a path as its script first writes there, and the claim outlasts the run.

A claim is a symbolic link whose target names the run, since every file system creates and replaces those atomically.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.event_types import Decided
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files.record import Record, current_stamp
from hpcjobs.spec.job import JobSpec

# A supervisor writes its node metrics far more often than this.
SILENT_SECONDS = 300
# For a process that was killed with a lock while its attempt went on.
LOCK_SECONDS = 900


class Use(str, Enum):
    """What the script was seen to do with a file. Claims store the values."""

    RESULT = "result"
    PREPARED = "prepared"  # written once, before training: a cache, or a copy of the settings
    SHARED = "shared"  # appended to or updated: a log, a table or a database
    LOCK = "lock"


FOR_ALL = (Use.SHARED, Use.LOCK)


class Claim(NamedTuple):
    run: RunFolder
    use: Use


class Owner:
    """A run that has claimed a file, as it stood when it was first asked about."""

    def __init__(self, run: RunFolder) -> None:
        self.run, self.record = run, Record(run)

    @cached_property
    def spec(self) -> JobSpec:
        return self.run.read_spec()

    @cached_property
    def history(self) -> History:
        return History.of(self.run)

    @property
    def ended(self) -> bool:
        return self.history.ending is not None

    @cached_property
    def is_running(self) -> bool:
        """Return whether its script runs, or is about to be started again on the same nodes."""
        history = self.history
        if history.ending or history.held or not history.recent_attempts:
            return False
        last = history.recent_attempts[-1]
        heard_at = (files.read_json(self.run.node_metrics(last.number)) or {}).get("time", 0)
        actions = {event.get("action") for event in history.all(Decided) if event.get("attempt") == last.number}
        has_left = actions & {"requeue", "resubmit"}
        return not has_left and time.time() - max(heard_at, history.events[-1]["time"]) < SILENT_SECONDS

    def has_written(self, path: str, use: Use) -> bool:
        """Return whether a file that it has claimed is still as it left it."""
        stamp = self.record.stamps.get(path)
        return use in FOR_ALL or stamp is None or stamp == current_stamp(path)

    def is_result(self, use: Use) -> bool:
        """In a run that has completed and showed no training, nothing tells a cache from a result."""
        return use is Use.RESULT or (use is Use.PREPARED and self.history.completed and not self.history.has_trained)


def _link_for(run: RunFolder, path: str) -> Path:
    folder, name = os.path.split(path)
    return run.claims_in(folder) / name


def claim_on(run: RunFolder, path: str) -> Claim | None:
    """`run` is any in the same home. A claim lapses when its run is removed."""
    try:
        use, _, run_id = os.readlink(_link_for(run, path)).partition(":")
        claim = Claim(RunFolder(run.path.with_name(run_id)), Use(use))
    except (OSError, ValueError):
        return None
    return claim if claim.run == run or claim.run.spec_file.exists() else None


def names_claimed_in(run: RunFolder, folder: str) -> set[str]:
    return set(map(os.path.basename, files.paths_in(run.claims_in(folder))))


def is_mixed(run: RunFolder, folder: str) -> bool:
    """Return whether a folder holds another run's results."""
    found = (claim_on(run, f"{folder}/{name}") for name in names_claimed_in(run, folder))
    return any(claim and claim.run != run and claim.use not in FOR_ALL for claim in found)


def store(path: str, claim: Claim) -> None:
    link = _link_for(claim.run, path)
    with ignoring(OSError):
        temporary = files.temporary_beside(files.make_folder(link.parent) / "claim")
        temporary.symlink_to(f"{claim.use.value}:{claim.run.id}")
        temporary.replace(link)


def drop(run: RunFolder, path: str) -> None:
    if (claim := claim_on(run, path)) and claim.run == run:
        with ignoring(OSError):
            _link_for(run, path).unlink()


def reserve(run: RunFolder, folder: str) -> bool:
    """Claim a folder that has yet to be made; return False if a run that has not ended did so first."""
    with locked(run, folder):
        if (claim := claim_on(run, folder)) and claim.run != run and not Owner(claim.run).ended:
            return False
        store(folder, Claim(run, Use.SHARED))
    return True


@contextlib.contextmanager
def locked(run: RunFolder, path: str) -> Iterator[None]:
    """Keep other processes, on any node, from changing whose this path is. Without room for the lock, go on."""
    lock, is_held = run.claim_lock(path), False
    with ignoring(OSError):
        files.make_folder(lock.parent)
        holder, began = f"{run.id}:{run.last_claimed_attempt()}", time.monotonic()
        while not is_held:
            try:
                lock.symlink_to(holder)
                is_held = True
            except FileExistsError:
                time.sleep(0.05)
                with ignoring(FileNotFoundError):
                    if (waited := time.monotonic() - began) > 1 and (waited > LOCK_SECONDS or _is_left_over(run, lock)):
                        lock.unlink()
    try:
        yield
    finally:
        if is_held:
            with ignoring(OSError):
                lock.unlink()


def _is_left_over(run: RunFolder, lock: Path) -> bool:
    run_id, _, attempt = os.readlink(lock).partition(":")
    holder = RunFolder(run.path.with_name(run_id))
    other = Owner(holder)
    is_silent = time.time() - os.lstat(lock).st_mtime > SILENT_SECONDS and not other.is_running
    return attempt != str(holder.last_claimed_attempt()) or other.ended or is_silent
