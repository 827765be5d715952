"""Make a checkpoint count, and drop the ones that it replaces. Rank 0 does this, and a launcher as it leaves."""

from collections.abc import Callable
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint, list_checkpoints
from hpcjobs.runs.checkpointing.pins import is_pinned
from hpcjobs.runs.folder import RunFolder


def publish(run: RunFolder, checkpoint: Checkpoint, temporary: Path, check_owner: Callable[[], None]) -> None:
    """Flush a file or folder that is completely written, and give it the checkpoint's name."""
    for written in (*temporary.rglob("*"), temporary):
        files.flush_to_disk(written)
        with ignoring(PermissionError):  # some file systems have no modes
            # Loading it runs code, so the user's umask does not decide. A folder is closed while it is written.
            mode = written.stat().st_mode
            readable = written.parent.stat().st_mode & 0o055 if written == temporary and written.is_dir() else 0
            if mode & 0o022 or readable & ~mode:
                written.chmod(mode & 0o7755 | readable)
    check_owner()
    path = checkpoint.path(run)
    if path.is_dir():
        files.remove(path)
    temporary.replace(path)
    files.flush_to_disk(path.parent)


def drop_older(run: RunFolder, checkpoint: Checkpoint, keep: int, check_owner: Callable[[], None]) -> None:
    # A finished fit's last checkpoint stays: every later attempt takes that fit's result from it.
    periodic = [other for other in list_checkpoints(run) if not other.final and other <= checkpoint]
    for old in periodic[:-keep]:
        check_owner()
        with ignoring(OSError):  # the new one is safe all the same
            if not is_pinned(run, old.path(run)):
                files.remove(old.path(run))
