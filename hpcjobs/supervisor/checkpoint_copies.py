"""Copy a script's own checkpoints before a restart, since a script that begins again overwrites or deletes them.

It also looks for those that no rank saw being written: by compiled code, or by a process that the script started.
"""

import errno
import itertools
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hpcjobs import files, words
from hpcjobs.debug import ignoring
from hpcjobs.node.copying import Copier, files_below
from hpcjobs.runs.checkpointing import own_checkpoints
from hpcjobs.runs.checkpointing.own_checkpoints import Noted
from hpcjobs.runs.event_types import Notice, OwnCheckpointsKept, OwnLoopBegan
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Attempt, Cause, History
from hpcjobs.runs.snapshot import CodeSnapshot
from hpcjobs.spec.job import JobSpec

# A shared file system is slow to list, and these folders may hold a data set.
DEPTH, MOST_IN_A_FOLDER, MOST_ENTRIES = 3, 500, 5000


def written_so_far(run: RunFolder, spec: JobSpec, history: History) -> list[Noted]:
    """Return the script's own checkpoints, oldest first: those that ranks noted, or else those that a search finds."""
    if (saves := own_checkpoints.noted(run, history)) or history.has_fits:
        return saves
    began = next((attempt.started_at for attempt in history.attempts if attempt.ran), None)
    if began is None or own_checkpoints.expects_a_fit(CodeSnapshot(run, spec).script):
        return []
    named = (os.path.join(spec.workdir, text.rpartition("=")[2]) for text in spec.args)
    # Other runs write to the working directory too, and a loop on torch has most likely just not saved yet.
    shared = [] if history.all(OwnLoopBegan) else [spec.workdir]
    likely = [str(run.outputs), *named, str(run.code), *shared]
    roots = [os.path.realpath(path) for path in likely if os.path.isdir(path)]
    seen = {each.path for each in own_checkpoints.all_noted(run, history)}  # before it trained
    found: dict[str, float] = {}
    for entry in itertools.islice(_below(list(dict.fromkeys(roots)), os.path.realpath(run.path.parent)), MOST_ENTRIES):
        path = own_checkpoints.checkpoint_of(entry.path, projects=[os.path.realpath(spec.workdir)])
        if path and path not in seen and own_checkpoints.is_named_as_checkpoint(path):
            with ignoring(OSError):
                if entry.is_file(follow_symlinks=False) and (changed := entry.stat().st_mtime) >= began:
                    found[path] = changed
    return [Noted(history.attempts[-1].number, "", path, False) for path in sorted(found, key=found.__getitem__)]


def _below(roots: list[str], all_runs: str) -> Iterator[os.DirEntry[str]]:
    pending = deque((root, 1) for root in roots)
    while pending:
        folder, depth = pending.popleft()
        with ignoring(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, MOST_IN_A_FOLDER):
                if entry.name.startswith(".") or entry.path in (all_runs, *roots):
                    continue
                yield entry
                if entry.is_dir(follow_symlinks=False) and (depth < DEPTH or own_checkpoints.is_numbered(entry.path)):
                    pending.append((entry.path, depth + 1))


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
