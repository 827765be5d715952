"""Make a checkpoint count, and drop the ones that it replaces. Rank 0 does this, and a launcher as it leaves."""

from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint, list_checkpoints
from hpcjobs.runs.checkpointing.pins import is_pinned
from hpcjobs.runs.folder import RunFolder


def publish(run: RunFolder, checkpoint: Checkpoint, temporary: Path) -> None:
    """Flush a file or folder that is completely written, and give it the checkpoint's name."""
    for written in (*temporary.rglob("*"), temporary):
        files.flush_to_disk(written)
    path = checkpoint.path(run)
    if path.is_dir():
        files.remove(path)
    temporary.replace(path)
    files.flush_to_disk(path.parent)


def drop_older(run: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    # A finished fit's last checkpoint stays: every later attempt takes that fit's result from it.
    periodic = [other for other in list_checkpoints(run) if not other.final and other <= checkpoint]
    for old in periodic[:-keep]:
        with ignoring(OSError):  # the new one is safe all the same
            if not is_pinned(run, old.path(run)):
                files.remove(old.path(run))
