"""The checkpoint files that the script has written are part of its state, and the run's results point to them.

Its next attempt may empty their folder or name a new one, and steps that are lost may have replaced them. So the run
keeps a hard link to each, for as long as one of its own checkpoints names it.
"""

import errno
import os
import shutil
from collections import deque
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.checkpointing.checkpoints import Checkpoint, list_checkpoints
from hpcjobs.runs.event_types import ScriptCheckpoint
from hpcjobs.runs.events import of_kind, read_events
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.rank import background_work
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.fits import Fit


class KeptFiles:
    """Only rank 0 touches the files. A subclass says what its framework knows of them."""

    def __init__(self, fit: Fit) -> None:
        self._fit, self._fits, self._rank = fit, fit.fits, fit.rank
        self._written: dict[str, str | None] = {}  # each path, and the name under which it is kept
        self._at_saves: deque[tuple[Checkpoint | None, set[str | None]]] = deque()
        self._in_memory: deque[set[str | None]] = deque(maxlen=2)  # what the two memory slots may name

    @property
    def _folder(self) -> Path:
        return self._rank.state.script_checkpoints / f"fit{self._fits.latest}"

    @property
    def best(self) -> Path | None:
        return None

    def _notes(self) -> dict[str, Any]:
        return {}

    def _set_notes(self, notes: dict[str, Any], is_inherited: bool) -> dict[str, str]:
        """Return, for each folder of the earlier attempt, the one that the script uses now."""
        return {}

    def _named(self) -> set[str]:
        """Return the few files that the script may load again. Where a link is not possible, they are worth a copy."""
        return set(self._written)

    def _copy_of(self, path: Path) -> Path | None:
        kept = (name for written, name in self._written.items() if os.path.abspath(written) == str(path))
        return next((self._folder / name for name in kept if name), None)

    def before_writing(self, path: str) -> None:
        """The script may write over the file in place, which would change the link's content too."""
        with ignoring(OSError):
            if (
                (kept := self._written.get(path))
                and not os.path.islink(path)
                and os.path.samefile(path, self._folder / kept)
            ):
                os.unlink(path)

    def note_written(self, path: str) -> None:
        if self._rank.number == 0 and "://" not in path:
            self._written[path] = None
            self._keep()

    def _keep(self) -> None:
        named, self._rank.saves_look_at_files = self._named(), True
        for path, kept in list(self._written.items()):
            if kept and not os.path.exists(path):
                del self._written[path]
            elif not kept and os.path.exists(path):
                name = f"{os.urandom(4).hex()}-{os.path.basename(path)}"[:200]
                try:
                    files.folder_for_copy(self._folder.parent, path)
                    _link(Path(path), files.make_folder(self._folder) / name, may_copy=path in named)
                    self._written[path] = name
                except OSError as error:
                    if path in named:
                        self._rank.notice(f"No copy of {path} could be kept for a resume: {error.strerror}.")
        needed = {*self._written.values(), *(name for _, names in self._at_saves for name in names)}
        needed.update(*self._in_memory)
        with ignoring(OSError):
            for unneeded in [each for each in self._folder.iterdir() if each.name not in needed]:
                files.remove(unneeded)

    def state_dict(self) -> dict[str, Any]:
        notes = self._notes()
        # One that is still being written is named too, so that a resume tells if it never arrived.
        may_arrive = None in self._written.values() and background_work.has_busy_thread()
        if self._written:
            self._keep()  # a file that is written in the background is there only now
        there = {path: kept for path, kept in self._written.items() if kept or may_arrive or os.path.exists(path)}
        return {**notes, "files": there}

    def after_save(self, checkpoint: Checkpoint, to_disk: bool) -> None:
        self._in_memory.append(set(self._written.values()))
        if not to_disk:
            return
        self._at_saves.append((checkpoint, set(self._written.values())))
        # The run goes back to the last save that reached the disk or, if that is damaged, to the one before.
        published = self._fits.store.published
        while published and len(self._at_saves) > 2 and (self._at_saves[2][0] or published) <= published:
            self._at_saves.popleft()
        if checkpoint.final and published == checkpoint:
            self._at_saves.clear()
            self._in_memory.clear()
        if self._written:
            self._keep()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        is_inherited = self._fit.continuation.origin is not None  # they are the files of the run that this continues
        moves = self._set_notes(state, is_inherited)
        for path, kept in state["files"].items() if self._rank.number == 0 else ():
            if is_inherited and moved(path, moves) == path:
                continue
            if is_inherited and not (kept and (self._folder / kept).exists()):
                # A completed run has only the files themselves. One that it has replaced since, we will replace too.
                if not os.path.exists(path):
                    continue
                kept = None
            self._put_back(path, moved(path, moves), kept)
        # After a resume from memory, the disk's checkpoint may name others.
        earlier = {os.path.basename(each) for each in files.paths_in(self._folder) if self._rank.number == 0}
        self._at_saves.append((None, {*self._written.values(), *earlier}))

    def _put_back(self, earlier: str, path: str, kept: str | None) -> None:
        source = self._folder / kept if kept else Path(earlier)
        try:
            if not (os.path.exists(path) and _stamp(Path(path)) == _stamp(source)):
                temporary = files.temporary_beside(files.make_folder(Path(path).absolute().parent) / Path(path).name)
                _link(source, temporary, may_copy=True)
                if os.path.isdir(path):  # a rename cannot replace a folder of shards
                    files.remove(Path(path))
                temporary.replace(path)
            self._written[path] = kept
        except OSError as error:
            if not os.path.exists(path):
                self._rank.lower(Reason.OWN_CHECKPOINT_GONE, path=path, error=error.strerror)

    def link_results(self) -> None:
        """Later stages and `export` find the run's results by these links."""
        rank, fit, best = self._rank, self._fits.latest, self.best
        if rank.number != 0:
            return
        rank.leave_if_replaced()
        finals = [each.path(rank.state) for each in list_checkpoints(rank.state) if each.fit == fit and each.final]
        final = finals[-1] if finals else None
        if best and (copy := self._copy_of(best)):
            with ignoring(OSError):
                point(rank.state.kept_best, copy)
        for link, target in ((rank.run.final, final), (rank.run.best, best or final)):
            try:
                point(link, target)
            except OSError as error:
                rank.record_not_saved(f"the link {link.name}", str(error.strerror))


def point(link: Path, target: Path | None) -> None:
    if target is None:
        link.unlink(missing_ok=True)  # an earlier fit's result must not pass for this one's
    elif target != link:
        files.link(link, target)


def written_by_this_run(rank: Rank, fit: int | None = None) -> set[str]:
    events = of_kind(read_events(rank.run), ScriptCheckpoint)
    return {os.path.realpath(event["path"]) for event in events if fit is None or event["fit"] == fit}


def moved(path: Any, moves: dict[str, str]) -> Any:
    for old, new in moves.items():
        if isinstance(path, str) and path.startswith(old.rstrip(os.sep) + os.sep):
            return os.path.join(new, os.path.relpath(path, old))
    return path


def _stamp(path: Path) -> list[tuple[int, int]]:
    paths = sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]
    return [(each.stat().st_size, each.stat().st_mtime_ns) for each in paths]


def _link(source: Path, target: Path, may_copy: bool) -> None:
    def link_or_copy(one: Any, other: Any) -> None:
        try:
            os.link(os.path.realpath(one), other)
        except OSError as error:
            if not may_copy or error.errno not in (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP, errno.EMLINK):
                raise
            shutil.copy2(one, other)

    if source.is_dir():
        for path in (path for path in source.rglob("*") if path.is_file()):
            link_or_copy(path, files.make_folder((target / path.relative_to(source)).parent) / path.name)
    else:
        link_or_copy(source, target)
