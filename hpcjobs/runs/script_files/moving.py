"""Move a file out of a script's way, and back. Nothing here destroys one. The caller holds the path's lock."""

import dataclasses
import itertools
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs import index
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.script_files import claims
from hpcjobs.runs.script_files.claims import Claim, Owner, Use
from hpcjobs.runs.script_files.record import Record, is_below, note, place_in
from hpcjobs.runs.script_files.separation import redirected
from hpcjobs.spec.job import JobSpec


def _unused(path: Path) -> Path:
    names = itertools.chain([path], (path.with_name(f"{path.name}.{number}") for number in itertools.count(1)))
    return next(name for name in names if not os.path.lexists(name))


def _move(source: str | Path, target: Path, may_copy: bool = True) -> None:
    files.make_folder(target.parent)
    try:
        os.rename(source, target)
    except OSError:  # to another file system
        if not may_copy:
            raise
        with files.replacing(target) as temporary:
            shutil.copy2(source, temporary, follow_symlinks=False)
            if not temporary.is_symlink():
                files.flush_to_disk(temporary)
        os.unlink(source)


def _move_away(path: str, target: Path, run: RunFolder) -> Path:
    """Return where it went. If a run's folder has no room, there is always room for another name."""
    try:
        files.folder_for_copy(target.parent, path)
        _move(path, target := _unused(target))
    except OSError:
        os.rename(path, target := _unused(Path(f"{path}.kept-for-{run.id}")))
    return target


def tell(run: RunFolder, text: str) -> None:
    """Add a notice to a run that may have ended."""
    EventWriter(run, "files").write(Notice, text=text)
    if entry := index.by_id(run.id):
        index.update(dataclasses.replace(entry, summary=None))


class Mover:
    """Moves files for one run, whose script is about to write where they are."""

    def __init__(self, run: RunFolder, spec: JobSpec, writer: str) -> None:
        """`writer` is a name that no process on another host uses for this run."""
        self._run, self._spec, self._writer = run, spec, writer
        self._told: set[object] = set()

    def _tell_once(self, subject: object, run: RunFolder, text: str) -> None:
        if (subject, run) not in self._told:
            self._told.add((subject, run))
            tell(run, text)

    def clear(self, path: str, claim: Claim | None, owner: Owner | None, may_copy: bool = True) -> str | None:
        """Take away a file that is not this run's; return where it is now.

        Without `may_copy`, another run's file stays if it is on another file system than that run's folder.
        """
        if self._spec.rehearsal:
            return self._borrow(path, claim)
        if claim and owner and owner.has_written(path, claim.use):
            return self.to_owner(path, owner, may_copy or claim.use is Use.SHARED)
        target = _move_away(path, place_in(self._run.set_aside, self._spec, path), self._run)
        note(self._run, self._writer, set_aside=path, to=str(target))
        folder = self._run.set_aside if target.is_relative_to(self._run.set_aside) else target
        text = f"The script replaced or removed files that were there before, first {path}. They are kept in {folder}."
        self._tell_once(folder, self._run, text)
        return str(target)

    def to_owner(self, path: str, owner: Owner, may_copy: bool = True) -> str | None:
        """Move a file to the `outputs` of the run that wrote it. A best checkpoint that is a folder stays whole."""
        run, other = self._run, owner.run
        best = os.path.realpath(other.best)
        is_best = is_below(path, best)
        parts = [each for each in files_of(owner) if is_best and is_below(each, best) and each != path]
        try:
            target = self._to_outputs(path, owner, may_copy)
            for part in parts:
                self._to_outputs(part, owner, may_copy)
        except OSError:
            if may_copy:
                raise
            text = f"Run {run.id} replaced files of {other.id}, first {path}. They were on another file system."
            for each in (run, other):
                self._tell_once((other, "replaced"), each, f"{text} No copy is kept.")
            return None
        if is_best:
            _point_best(other, target if path == best else place_in(other.outputs, owner.spec, best))
        if other != run:
            text = f"Runs {other.id} and {run.id} write to the same paths, such as {path}."
            for each in (run, other):
                self._tell_once(other, each, f"{text} The files of {other.id} were moved to {other.outputs}.")
        return str(target)

    def _to_outputs(self, path: str, owner: Owner, may_copy: bool) -> Path:
        target = _unused(place_in(owner.run.outputs, owner.spec, path))
        writer = f"moved-by-{self._run.id}-{self._writer}"
        note(owner.run, writer, moved=path, to=str(target), time=time.time())  # first, in case we are killed
        if not may_copy:
            files.folder_for_copy(target.parent, path)
            _move(path, target, may_copy=False)
        elif (beside := _move_away(path, target, owner.run)) != target:
            note(owner.run, writer, moved=path, to=str(target := beside), time=time.time())
        claims.drop(owner.run, path)
        return target

    def bring_back(self, owner: Owner, path: str) -> RunFolder | None:
        """Return a moved file to where its script looks for it, or else the run that is using that place."""
        claim = claims.claim_on(self._run, path)
        other = Owner(claim.run) if claim and claim.run != owner.run else None
        if other and other.is_running:
            return other.run
        if claim and not other and os.path.lexists(path):
            return None  # it has written a newer one since
        if os.path.lexists(path):
            self.clear(path, claim, other)
        source, best = owner.record.moved[path], os.path.realpath(owner.run.best)
        claims.store(path, Claim(owner.run, Use.RESULT))
        _move(source, Path(path))
        if is_below(source, best):
            _point_best(owner.run, Path(path[: len(path) - (len(source) - len(best))]))
        return None

    def copy_from_earlier_run(self, is_wanted: Callable[[str], bool]) -> bool:
        """Give a `--from` run copies of the earlier run's files, where it will look for them. Return whether any."""
        run, earlier, copied = self._run, Owner(RunFolder(Path(str(self._spec.from_run)))), False
        elsewhere = [each.path for each in redirected(Record(run))]
        sources = {path: path for path in files_of(earlier)} | earlier.record.moved
        places = {}
        for path, source in sources.items():
            is_elsewhere = any(is_below(path, folder) for folder in elsewhere)
            places[str(place_in(run.outputs, self._spec, path)) if is_elsewhere else path] = source
        for own in earlier.run.outputs.rglob("*"):
            if own.is_file() and str(own) not in sources.values():
                places[str(run.outputs / own.relative_to(earlier.run.outputs))] = str(own)
        for path, source in ((os.path.realpath(path), source) for path, source in places.items()):
            if not is_wanted(path) or path == os.path.realpath(source):
                continue
            with claims.locked(run, path):
                claim = claims.claim_on(run, path)
                other = Owner(claim.run) if claim and claim.run != run else None
                if os.path.lexists(path) and (other is None or other.is_running):
                    continue
                if os.path.lexists(path):
                    self.clear(path, claim, other)
                if is_below(path, os.path.realpath(run.path)):
                    files.folder_for_copy(Path(path).parent, source)
                with files.replacing(files.make_folder(Path(path).parent) / os.path.basename(path)) as temporary:
                    shutil.copy2(source, temporary)
                if not is_below(path, os.path.realpath(run.path)):
                    claims.store(path, Claim(run, Use.RESULT))
                    note(run, self._writer, wrote=path)
                note(run, self._writer, copied=path)
                copied = True
        return copied

    def undo_start(self) -> None:
        """For a script that was stopped before it trained. It must find all as it did, and not go on from its files."""
        own = Owner(self._run)
        renames = own.record.rows("renamed")
        kept = {row["copied"] for row in own.record.rows("copied")} | {row["to"] for row in renames}
        sources = {row["renamed"] for row in renames}
        outside = [path for path, use in files_of(own).items() if use is Use.RESULT or path in sources]
        inside = [row["wrote"] for row in own.record.rows("is_new") if os.path.isfile(row["wrote"])]
        for path in {*outside, *inside} - kept:
            os.unlink(path)
            claims.drop(self._run, path)
        for row in reversed(renames):
            if os.path.lexists(row["to"]) and not os.path.lexists(row["renamed"]):
                _move(row["to"], Path(row["renamed"]))
                claims.drop(self._run, row["to"])
        for row in own.record.rows("set_aside"):
            if os.path.lexists(row["to"]) and not os.path.lexists(row["set_aside"]):
                _move(row["to"], Path(row["set_aside"]))

    def _borrow(self, path: str, claim: Claim | None) -> str:
        target = _move_away(path, place_in(self._run.set_aside, self._spec, path), self._run)
        note(self._run, self._writer, borrowed=path, to=str(target), claim=claim and [claim.run.id, claim.use])
        return str(target)


def _point_best(run: RunFolder, target: Path) -> None:
    with ignoring(OSError):
        files.link(run.best, target)


def files_of(owner: Owner) -> dict[str, Use]:
    """Return a run's files that are where its script wrote them, outside the run's folder."""
    found = {path: claims.claim_on(owner.run, path) for path in owner.record.written}
    ours = {path: claim.use for path, claim in found.items() if claim and claim.run == owner.run}
    return {path: use for path, use in ours.items() if os.path.isfile(path) and owner.has_written(path, use)}


def forget_claims(run: RunFolder) -> None:
    """For a run that is removed. Its files are the user's from now on."""
    for path in Record(run).written:
        claims.drop(run, path)
        with ignoring(OSError):
            run.claims_in(os.path.dirname(path)).rmdir()


def move_dangling_links(folder: Path, owner: Owner) -> None:
    """A link such as `latest` goes with the file that it names."""
    for link in (path for path in files.paths_in(folder) if os.path.islink(path) and not os.path.exists(path)):
        _move_away(link, place_in(owner.run.outputs, owner.spec, link), owner.run)


def remove_emptied(path: str, below: Path) -> None:
    """A script would take an empty checkpoint-N for a checkpoint."""
    with ignoring(OSError):
        for folder in itertools.takewhile(lambda each: below in each.parents, Path(path).parents):
            folder.rmdir()


def undo_rehearsal(run: RunFolder) -> None:
    """Leave the user's folders as the rehearsal found them, but for what it prepared, such as a download."""
    owner = Owner(run)
    rows = {row["to"]: row for row in owner.record.rows("borrowed") if os.path.lexists(row["to"])}
    borrowed = {row["borrowed"] for row in rows.values()}
    renamed = {row["to"] for row in owner.record.rows("renamed")}
    for path, use in files_of(owner).items():
        if path in borrowed or path in renamed or use is not Use.PREPARED or not owner.history.has_trained:
            _move_away(path, place_in(run.outputs, owner.spec, path), run)
            claims.drop(run, path)
    for row in reversed(rows.values()):  # what was there first comes back last
        if os.path.lexists(path := row["borrowed"]):
            _move_away(path, place_in(run.outputs, owner.spec, path), run)
        _move(row["to"], Path(path))
        claims.drop(run, path)
        if row["claim"]:
            claims.store(path, Claim(RunFolder(run.path.with_name(row["claim"][0])), Use(row["claim"][1])))
    for row in reversed(owner.record.rows("made")):
        for folder, _, _ in os.walk(row["made"], topdown=False):
            with ignoring(OSError):
                os.rmdir(folder)
