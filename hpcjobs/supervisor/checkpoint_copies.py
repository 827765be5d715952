"""Copy a script's own checkpoints before a restart, since a script that begins again overwrites or deletes them."""

import errno
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from hpcjobs import files, words
from hpcjobs.debug import ignoring
from hpcjobs.node.copying import Copier, files_below
from hpcjobs.runs.checkpointing import own_checkpoints
from hpcjobs.runs.event_types import Notice, OwnCheckpointsKept
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Attempt, Cause, History
from hpcjobs.spec.job import JobSpec
from hpcjobs.supervisor.checkpoint_search import written_so_far

# Weights in these formats are of little use without the small files beside them.
_WITH_SIDE_FILES = (".safetensors", ".bin")


class Interrupted(Exception):
    """The job is ending, and the copy is left to the next."""


def keep_newest(run: RunFolder, spec: JobSpec, events: EventWriter, is_ending: Callable[[], bool]) -> None:
    """Raise OSError if there are checkpoints, and no copy of them can be made."""

    def check_time() -> None:
        if is_ending():
            raise Interrupted

    history = History.of(run)
    saves = written_so_far(run, spec, history)
    others = [each for each in own_checkpoints.all_noted(run, history) if each.is_other and not history.has_fits]
    if not (saves or others) or history.attempts[-1].cause is Cause.COLLIDED:
        return
    for unfinished in run.kept_checkpoints.glob(".*"):
        files.remove(unfinished)
    attempt = history.attempts[-1].number
    copies = [each.number for each in history.attempts if run.kept_after(each.number).is_dir()]
    copy = _Copy(run, spec, [run.kept_after(number) for number in reversed(copies)], Copier(check_time))
    if attempt in copies:
        return
    try:
        # Two, since the interruption may have cut the last save short.
        paths = copy.make(
            [*own_checkpoints.newest(saves, 2), *own_checkpoints.newest(others, 2)], run.kept_after(attempt)
        )
    except OSError:
        paths = copy.make(own_checkpoints.newest(saves, 1), run.kept_after(attempt))
    if not paths:
        return
    events.write(OwnCheckpointsKept, after_attempt=attempt, paths=paths[:100])
    text = f"Before the script was restarted, its newest checkpoints were copied to {run.kept_checkpoints}."
    events.write(Notice, text=text)
    for number in superseded([*copies, attempt], history.attempts):
        with ignoring(OSError):
            files.remove(run.kept_after(number))


def superseded(copies: Sequence[int], attempts: Sequence[Attempt]) -> list[int]:
    """Return the copies that may go: all but the last two, and the one with the most training behind it."""
    trained: dict[int, float] = {}
    in_last_copy = 0.0
    for attempt in attempts:
        # That it got restart_args is no proof: they may be the wrong ones.
        before = in_last_copy if attempt.loaded_own_checkpoint else 0
        trained[attempt.number] = before + attempt.seconds - attempt.suspended
        if attempt.number in copies or attempt.made_progress:
            in_last_copy = trained[attempt.number]
    furthest = max(copies, key=lambda number: trained[number])
    return [number for number in copies[:-2] if number != furthest]


class _Copy:
    """Hard links to the script's files would not do: it may write over them in place."""

    def __init__(self, run: RunFolder, spec: JobSpec, earlier: Sequence[Path], copier: Copier) -> None:
        self._run, self._workdir, self._earlier, self._copier = run, spec.workdir, earlier, copier

    def make(self, checkpoints: Sequence[Path], target: Path) -> list[str]:
        """Return the checkpoints' names in the copy; none if the earlier copies hold them all."""
        sources = {path: self._name(path) for checkpoint in checkpoints for path in _files_of(checkpoint)}
        known = {path: self._earlier_copy(path, name) for path, name in sources.items()}
        if all(known.values()):
            return []
        needed = sum(path.stat().st_size for path in sources if not known[path])
        free = shutil.disk_usage(files.make_folder(target.parent)).free
        if needed > free:
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for {words.size(needed)}")
        draft = files.temporary_beside(target)
        try:
            for path, name in sources.items():
                files.folder_for_copy((draft / name).parent, path)
                self._add(path, known[path], draft / name)
            draft.rename(target)
        finally:
            files.remove(draft)
        return [str(self._name(checkpoint)) for checkpoint in checkpoints]

    def _add(self, source: Path, earlier: Path | None, target: Path) -> None:
        if earlier:
            with ignoring(OSError):
                return os.link(earlier, files.make_folder(target.parent) / target.name)
        return self._copier.copy(source, target)

    def _name(self, path: Path) -> Path:
        run = Path(os.path.realpath(self._run.path))
        if path.is_relative_to(run):
            return path.relative_to(run.parent)
        workdir = os.path.realpath(self._workdir)
        return path.relative_to(workdir if path.is_relative_to(workdir) else path.anchor)

    def _earlier_copy(self, source: Path, name: Path) -> Path | None:
        stat = source.stat()
        for folder in self._earlier:
            with ignoring(FileNotFoundError, NotADirectoryError):
                kept = (folder / name).stat()
                if (kept.st_size, kept.st_mtime_ns) == (stat.st_size, stat.st_mtime_ns):
                    return folder / name
        return None


def _files_of(checkpoint: Path) -> list[Path]:
    beside = checkpoint.parent.glob("*.json") if checkpoint.name.endswith(_WITH_SIDE_FILES) else ()
    small = [path for path in beside if path.is_file() and path.stat().st_size < 1 << 25]
    return [*files_below(checkpoint, follow_links=False), *small[:20]]
