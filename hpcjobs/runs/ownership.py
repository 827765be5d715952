"""The newest attempt owns a run. A node can lose Slurm and keep the disk, so an older one may still be running."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import Replaced
from hpcjobs.runs.folder import RunFolder

LOOK_SECONDS = 4


def check_owner(run: RunFolder, attempt: int) -> None:
    """Call this before each step that others can see. It lists a folder, which no client answers from its cache."""
    with ignoring(OSError):  # then the step itself fails
        if (newest := run.last_claimed_attempt()) > attempt:
            raise Replaced(f"attempt {newest} has taken the place of attempt {attempt}")


def newest_attempt_of(run: RunFolder, attempt: int) -> int:
    """Return the run's newest attempt if the same supervisor has claimed both, and else the given one."""
    newest = run.last_claimed_attempt()
    return newest if files.claimed_value(run.attempt(newest)) == files.claimed_value(run.attempt(attempt)) else attempt


@contextmanager
def watching(run: RunFolder, attempt: int) -> Iterator[threading.Event]:
    """Yield an event that is set once the attempt has been replaced. A thread looks, since the disk may stall."""
    replaced, over = threading.Event(), threading.Event()

    def look() -> None:
        try:
            while not over.wait(LOOK_SECONDS):
                check_owner(run, attempt)
        except Replaced:
            replaced.set()

    threading.Thread(target=look, daemon=True).start()
    try:
        yield replaced
    finally:
        over.set()
