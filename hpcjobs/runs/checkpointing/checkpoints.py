"""The names of a run's checkpoints, which the login node reads without torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.folder import RunFolder


@dataclass(frozen=True, order=True)
class Checkpoint:
    fit: int  # which call of `Trainer.fit`, from 0
    step: int
    final: bool = False

    def path(self, run: RunFolder) -> Path:
        return run.checkpoints / f"fit{self.fit}-step{self.step:09}{'-final' * self.final}.ckpt"


def checkpoint_at(path: Path) -> Checkpoint | None:
    match = re.fullmatch(r"fit(\d+)-step(\d+)(-final)?", path.stem)
    return Checkpoint(int(match[1]), int(match[2]), bool(match[3])) if match else None


def list_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """Return the checkpoints, oldest first."""
    return sorted(filter(None, map(checkpoint_at, run.checkpoints.glob("*.ckpt"))))


def checkpoints_to_continue(run: RunFolder) -> list[Checkpoint]:
    """Return the results of the fits before the last, and then the last fit's newest checkpoint from a step's end.

    A final checkpoint is of no use for that: the hooks for the end of training have run.
    """
    checkpoints = list_checkpoints(run)
    steps = [each for each in checkpoints if each.fit == checkpoints[-1].fit and not each.final]
    return [*(each for each in checkpoints if each.final and each.fit < steps[-1].fit), steps[-1]] if steps else []


def drop_script_checkpoints(run: RunFolder) -> None:
    """No resume will need them. The best stays if the script has removed its own, as from a temporary folder."""
    with ignoring(OSError):
        if run.best.is_symlink() and not run.best.exists() and (best := run.kept_best).exists():
            files.link(run.best, best.resolve().replace(run.checkpoints / "scripts-best.ckpt"))
    for folder in (run.script_checkpoints, run.step_records, run.undo_log, run.kept_by_commands, run.shell_tools):
        with ignoring(OSError):
            files.remove(folder)


def progress_mark(run: RunFolder) -> int:
    """Return a number that changes when anything is saved, by us or by a script without a Trainer."""
    newest = 0
    for path in run.checkpoints.rglob("*"):
        unfinished = any(part.startswith(".") for part in path.relative_to(run.checkpoints).parts)
        with ignoring(FileNotFoundError):
            if not unfinished and path.is_file():
                newest = max(newest, path.stat().st_mtime_ns)
    finished = files.paths_in(run.command_record.parent, ".finished")
    return max([newest, *(os.stat(path).st_mtime_ns for path in finished)])
