"""Give the script's files the state that they had at a mark of the undo log. Nothing here destroys one.

- Only a file that this run made, and that nobody else has written since, is changed. Any other is left, and named.
- Each change goes into the undo log first. What steps that are lost had written is also kept in `taken-back/`.
- No file is lengthened. One that is shorter than was noted, as after a dead node, is named.
"""

import contextlib
import filecmp
import gzip
import itertools
import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from hpcjobs import files, words
from hpcjobs.debug import ignoring
from hpcjobs.runs.event_types import AttemptEnded
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files.record import Record, is_below, place_in
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.script_files.undo_log import (
    MOST_PATHS,
    SMALL,
    Row,
    can_be_cut,
    is_compressor,
    is_whole,
    undo_log_of,
)
from hpcjobs.training.script_files.wrappers import Access, announce, unwatched

_CLOCKS_DIFFER_BY = 2  # seconds, between a node and the file server


class _Wanted(NamedTuple):
    source: str | None = None  # a file that begins with the content; None if there was no file
    size: int = 0
    link: str | None = None
    was_open: bool = False


def put_back(rank: Rank, group: CpuGroup, mark: Row, renamed: dict[str, str]) -> None:
    """All ranks call this, each with its part of the mark. `renamed` are texts in paths that this attempt has anew."""
    log = undo_log_of(rank)
    held = list(log.open_files())
    for writer in (writer for _, file, around in held for writer in (*around, file)):
        with ignoring(Exception):  # whatever a library's writer may raise
            writer.flush()
    gathered = group.gather((mark, {path: can_be_cut(file, around) for path, file, around in held}))
    changed: set[str] = set()
    if rank.number == 0:
        with unwatched():
            changed = _PuttingBack(rank, gathered).run(renamed)
    changed = group.broadcast(changed)
    for _, file, around in (each for each in held if each[0] in changed):
        file.seek(0, os.SEEK_END)
        for stream in filter(is_compressor, around):  # its header is gone, so it begins a new member
            closes = stream.myfileobj
            gzip.GzipFile.__init__(stream, fileobj=stream.fileobj, mode="ab")
            stream.myfileobj = closes


class _PuttingBack:
    def __init__(self, rank: Rank, gathered: list[tuple[Row, dict[str, bool]]]) -> None:
        self._rank, self._log, self._record = rank, undo_log_of(rank), Record(rank.run)
        self._at, self._attempt = gathered[0][0]["at"], rank.config.attempt
        self._held = {path: is_plain for _, held in gathered for path, is_plain in held.items()}
        rows = self._log.rows()
        sealed = {row["rank"] for row in rows if row.get("is_sealed") and row["at"] == self._at}
        self._is_busy = any(mark["is_busy"] for mark, _ in gathered)
        self._open: dict[str, int | None] = {}
        for mark in (mark for number, (mark, _) in enumerate(gathered) if number not in sealed):
            self._open |= {path: size and max(size, self._open.get(path) or 0) for path, size in mark["open"].items()}
        self._rows: dict[str, list[Row]] = defaultdict(list)
        for row in (row for row in rows if "path" in row):
            is_before = row["at"] == self._at and row["rank"] in sealed
            self._rows[row["path"]].append(row | {"is_later": row["at"] >= self._at and not is_before})
        self._folders = {row["folder"] for row in rows if "folder" in row and row["at"] >= self._at}
        self._was_held = {path for mark, _ in gathered for path in mark["open"]}
        self._in_use = (
            {each.path for each in psutil.Process().open_files()} - self._held.keys() if self._rows else set()
        )
        self._changed: set[str] = set()
        self._problems: dict[str | None, list[str]] = defaultdict(list)  # by why they are left; None for lost
        if any(row.get("is_full") and row["at"] >= self._at for row in rows):
            self._problems[f"the script has written over {MOST_PATHS:,} files"].append("A file")

    def run(self, renamed: dict[str, str]) -> set[str]:
        """Return the paths that have changed."""
        for path in self._rows:
            with self._naming_failure(path):
                if (wanted := self._wanted(path)) is not None and self._differs(path, wanted):
                    self._put_if_own(path, wanted)
        for path in [
            each for each in self._rows if each in renamed or (renamed and self._was_written_in_training(each))
        ]:
            new = path
            for then, now in renamed.items():
                new = new.replace(then, now)
            with self._naming_failure(new):
                if new != path and os.path.lexists(path) and self._differs(new, there := _as_it_is(path)):
                    self._put(new, there)
                elif path in renamed and path in self._changed and not os.path.lexists(path):
                    self._put(new, _Wanted())  # only steps that are lost had made it
        for folder in sorted(self._folders, reverse=True):  # a script would take an empty checkpoint-N for a checkpoint
            with ignoring(OSError):
                os.rmdir(folder) if any(is_below(path, folder) for path in self._changed) else None
        for why, paths in self._problems.items():
            if why is None:
                self._rank.lower(Reason.FILE_LOST, paths=words.some(paths, 2))
            else:
                self._rank.lower(Reason.FILE_LEFT, paths=words.some(paths, 2), why=why)
        self._log.take_over(self._log.rows(), self._at)
        return self._changed

    @contextlib.contextmanager
    def _naming_failure(self, path: str) -> Iterator[None]:
        try:
            yield
        except _Lost:
            self._problems[None].append(path)
        except (_Left, OSError, zlib.error) as error:
            self._problems[getattr(error, "strerror", None) or str(error)].append(path)

    def _was_written_in_training(self, path: str) -> bool:
        rows = self._rows[path]
        return rows[0].get("by") != "logger" and (path in self._was_held or any(row["at"][1] for row in rows))

    def _wanted(self, path: str) -> _Wanted | None:
        """Return None for a file that is to stay as it is."""
        rows = self._rows[path]
        later = [row for row in rows if row["is_later"] and "how" in row]
        if path in self._open and self._open[path] is None:
            raise _Left("it was open, as an archive or for changes in place")
        if not later and path not in self._open:
            return None
        first, whole = next(iter(later), {}), next(filter(is_whole, later), None)
        if first.get("by") == "thread" and first["at"] == self._at and self._is_busy:
            raise _Left("a thread was writing it")
        if path not in self._open and first.get("is_absent"):
            is_new = first is rows[0] and first["at"][0] == self._attempt  # this start needs it, as the first did
            return None if is_new else _Wanted()
        if "link" in first:
            return _Wanted(path, link=first["link"])
        is_set_up = all(not row["at"][1] and row.get("how") != "APPEND" for row in rows) and path not in self._was_held
        if is_set_up and os.path.lexists(path):
            return None  # each start writes it, and training never has
        size, source = self._open.get(path, first.get("size")) or 0, path
        if whole is not None:
            source = str(self._log.folder / whole["copy"]) if whole.get("copy") else os.devnull
        if size and not (os.path.isfile(source) and os.path.getsize(source) >= size):
            raise _Lost
        return _Wanted(source if size else os.devnull, size, was_open=path in self._open)

    def _differs(self, path: str, wanted: _Wanted) -> bool:
        if wanted.link is not None:
            return not os.path.islink(path) or os.readlink(path) != wanted.link
        if wanted.source is None:  # an empty file is a flag or a lock
            return os.path.islink(path) or (os.path.isfile(path) and os.path.getsize(path) > 0)
        if os.path.islink(path) or not os.path.isfile(path) or os.path.getsize(path) != wanted.size:
            return True
        if wanted.was_open and _is_gzip(path):
            return True
        return bool(wanted.size) and not filecmp.cmp(wanted.source, path)

    def _put_if_own(self, path: str, wanted: _Wanted) -> None:
        if os.path.lexists(path) and not self._is_own(path):
            self._log.write(path=path, is_foreign=True)
            raise _Left("it is not this run's alone")
        if path in self._in_use and any(each.path == path for each in psutil.Process().memory_maps()):
            return  # its array comes back with the script's state
        if path in self._in_use or os.path.exists(f"{path}-wal") or not self._held.get(path, True):
            raise _Left("a library has it open")
        self._keep_what_was_lost(path, wanted)
        self._put(path, wanted)
        # Its source may be longer than it, and finishing a gzip file changes its size.
        as_written = wanted._replace(source=wanted.source and path)
        if not (wanted.was_open and _is_gzip(path)) and self._differs(path, as_written):
            raise _Left("writing it had no effect")

    def _is_own(self, path: str) -> bool:
        rows = self._rows[path]
        if self._rank.spec.rehearsal:  # it works on copies
            return True
        is_made = rows[0].get("is_absent") or rows[0].get("how") not in ("APPEND", "UPDATE")
        if not (is_made or is_below(path, os.path.realpath(self._rank.run.path))):
            return False
        if any("is_foreign" in row for row in rows) or any(
            row["shared"] == path for row in self._record.rows("shared")
        ):
            return False
        # As this attempt found it, against how the last one left it.
        found = next((row for row in rows if row["at"][0] == self._attempt and "how" in row), None)
        written_at = found.get("mtime", 0) if found else os.lstat(path).st_mtime_ns
        attempt, stamps = self._record.last_stamps
        if attempt == self._attempt - 1 and path in stamps and not os.path.islink(path):
            return bool(written_at <= stamps[path][1])
        ends = [
            each["time"]
            for each in History.of(self._rank.run).all(AttemptEnded)
            if each["attempt"] == self._attempt - 1
        ]
        return not ends or written_at / 1e9 <= ends[0] + _CLOCKS_DIFFER_BY

    def _keep_what_was_lost(self, path: str, wanted: _Wanted) -> None:
        """The undo log's copies go when the run completes. Small ones are worth keeping."""
        later = [row for row in self._rows[path] if row["is_later"]]
        if path not in self._open and not any(row["at"][0] < self._attempt for row in later):
            return
        found = next((row for row in later if row["at"][0] == self._attempt and is_whole(row)), None)
        source = path if found is None else self._log.folder / (found.get("copy") or "none")
        start = wanted.size if wanted.source == str(source) else 0
        with ignoring(OSError):
            if not os.path.islink(source) and 0 < os.path.getsize(source) - start <= SMALL:
                target = place_in(self._rank.state.taken_back / f"attempt-{self._attempt - 1}", self._rank.spec, path)
                with (
                    open(source, "rb") as old,
                    open(files.folder_for_copy(target.parent, path) / target.name, "ab") as new,
                ):
                    old.seek(start)
                    shutil.copyfileobj(old, new)

    def _put(self, path: str, wanted: _Wanted) -> None:
        self._changed.add(path)
        is_whole_file = (
            wanted.source not in (None, path, os.devnull) and os.path.getsize(str(wanted.source)) == wanted.size
        )
        is_linked = wanted.link is None and is_whole_file and wanted.size > SMALL and path not in self._held
        if wanted.source is None or wanted.link is not None or is_linked or os.path.islink(path):
            self._log.before(path, Access.REMOVE)
            Path(path).unlink(missing_ok=True)
        else:
            self._log.before_putting_back(path)
        if wanted.source is None:
            return None
        for folder in itertools.takewhile(lambda each: not each.exists(), Path(path).parents):
            self._log.before_making(str(folder))
        files.make_folder(Path(path).parent)
        if wanted.link is None and not os.path.lexists(path):
            announce(path, Access.CREATE)  # so that it is claimed for this run again
        if wanted.link is not None:
            return os.symlink(wanted.link, path)
        if is_linked:
            with ignoring(OSError):  # it may be on another file system
                os.link(wanted.source, path)
                return self._log.note_linked(path)
        # In place, as the script may have it open.
        if wanted.source != path:
            shutil.copyfile(wanted.source, path) if wanted.size else Path(path).write_bytes(b"")
        os.truncate(path, wanted.size)
        if wanted.size and is_whole_file:
            shutil.copystat(wanted.source, path)
        if wanted.was_open and _is_gzip(path):
            _finish_gzip(Path(path))
        return None


class _Left(Exception):
    pass


class _Lost(Exception):
    pass


def _as_it_is(path: str) -> _Wanted:
    return _Wanted(path, link=os.readlink(path)) if os.path.islink(path) else _Wanted(path, os.path.getsize(path))


def _is_gzip(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(3) == b"\x1f\x8b\x08"


def _finish_gzip(path: Path) -> None:
    """Its last member was flushed, but has no end."""
    rest = whole = path.read_bytes()
    while rest:
        last = (member := zlib.decompressobj(31)).decompress(rest)
        if not member.eof:
            path.write_bytes(whole[: len(whole) - len(rest)] + gzip.compress(last))
        rest = member.unused_data
