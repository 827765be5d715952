"""An undo log of the script's files, from which `putting_back.py` gives them the state that they had at a checkpoint.

A checkpoint only sets a mark, and notes how far the open files are written. Before the script first changes a file
after a mark, the log gets a row with the file's size or, if it is about to lose content, with a copy.
"""

import contextlib
import functools
import hashlib
import io
import json
import os
import shutil
import stat
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.training.rank import background_work
from hpcjobs.training.rank.open_files import writers_around
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.script_files.wrappers import Access, path_of, unwatched

Row = dict[str, Any]
Mark = list[int]  # an attempt, and how many marks it had set

MOST_PATHS = 10_000  # of one process; a script with more is writing a data set
# A smaller file is copied, so that other ranks may have it open. A larger one is linked, where that is enough.
SMALL = 1 << 24
_LARGEST_COPY = 1 << 30
# `resume/curves.py` and the wandb integration put these libraries' files back.
_LOGGERS = ("wandb", "tensorboard", "torch.utils.tensorboard", "loggers.csv_logs")
_KEEPS_CONTENT = (Access.APPEND, Access.CREATE, Access.TEMPORARY)


class UndoLog:
    """One for each rank. Paths are real paths."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self.folder = rank, rank.state.undo_log
        self._file = self.folder / f"{rank.config.attempt:03}-rank{rank.number}.jsonl"
        self._count, self._lock = 0, threading.RLock()
        self._has_rows = False
        self._unwritten: deque[Row] = deque(maxlen=100)  # marks, until there is a row that needs them
        self._noted: dict[str, bool] = {}  # since the last mark, and whether with all that it held
        self.paths: set[str] = set()
        self._linked: set[str] = set()  # each shares its content with a copy
        self._open: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]] | None] = weakref.WeakKeyDictionary()
        self._of_threads: weakref.WeakSet[Any] = weakref.WeakSet()
        # What a resume may yet go back to.
        self._final: list[Mark] = []
        self._on_disk: deque[Mark] = deque(maxlen=3)
        self._in_memory: deque[Mark] = deque(maxlen=2)
        self._wholes: dict[str, list[Row]] = defaultdict(list)

    @property
    def now(self) -> Mark:
        return [self._rank.config.attempt, self._count]

    def rows(self) -> list[Row]:
        """Return those of all ranks and attempts, oldest first."""
        paths = files.paths_in(self.folder, ".jsonl")
        rows = [row for path in paths for row in files.read_json_lines(path)]
        return sorted(rows, key=lambda row: (row["at"], row["time"]))

    @functools.cached_property
    def _has_earlier_marks(self) -> bool:
        return self._rank.config.attempt > 1 and any("mark" in row for row in self.rows())

    def write(self, **row: Any) -> None:
        self._unwritten.append({**row, "at": self.now, "time": time.time(), "rank": self._rank.number})
        self._has_rows |= "path" in row or "is_full" in row
        if self._has_rows or self._has_earlier_marks:
            with ignoring(OSError), unwatched():  # a full disk must not end the script
                text = "".join(f"\n{json.dumps(each)}\n" for each in self._unwritten)  # the last may be torn
                self._unwritten.clear()
                files.append_text(self._file, text)

    # The script's calls.

    def before(self, path: str, how: Access, is_renamed: bool = False) -> None:
        if os.getpid() != self._rank.pid:
            return
        with self._lock, ignoring(OSError):
            if len(self.paths) >= MOST_PATHS and path not in self.paths:
                if "" not in self._noted:
                    self._noted[""] = True
                    self.write(is_full=True)
                return
            is_noted = self._noted.get(path)
            if is_noted is None or not (is_noted or how in _KEEPS_CONTENT):
                self._note(path, how)
            if how is Access.REMOVE and not is_renamed:
                self._linked.discard(path)
            elif how is Access.REPLACE and path in self._linked:
                self._linked.remove(path)
                mode = stat.S_IMODE(os.lstat(path).st_mode)
                os.unlink(path)
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, mode))

    def before_rename(self, source: str, target: str) -> None:
        self.before(source, Access.REMOVE, is_renamed=True)
        self.before(target, Access.REMOVE)
        if source in self._linked:
            self._linked.remove(source)
            self._linked.add(target)

    def before_making(self, folder: str) -> None:
        is_wanted = os.getpid() == self._rank.pid and (self._count or self._has_earlier_marks)
        if is_wanted and len(self.paths) < MOST_PATHS and not os.path.exists(folder):
            self.write(folder=os.path.realpath(folder))

    def before_putting_back(self, path: str) -> None:
        """It is about to be changed in place, so a link would not keep it."""
        self.before(path, Access.RENAME)
        if path in self._linked and os.path.isfile(path):
            self._linked.remove(path)
            with files.replacing(Path(path)) as temporary:
                shutil.copy2(path, temporary)

    def _note(self, path: str, how: Access) -> None:
        if _is_a_loggers_call():
            if path not in self.paths:
                self.write(path=path, by="logger")
            self.paths.add(path)
            return
        row: Row = {"path": path, "how": how.name}
        if threading.current_thread() is not threading.main_thread():
            row["by"] = "thread"
        try:
            found = os.lstat(path)
            row |= {"size": found.st_size, "mtime": found.st_mtime_ns}
            if stat.S_ISLNK(found.st_mode):
                row["link"] = os.readlink(path)
            elif not stat.S_ISREG(found.st_mode):
                return
            elif how not in _KEEPS_CONTENT:
                is_needed = found.st_size and (self._count or self._has_earlier_marks)
                row["copy"] = self.keep(path, found.st_size, how) if is_needed else None
        except FileNotFoundError:
            row["is_absent"] = True
        if "is_absent" in row or how is Access.REPLACE:
            self._rank.files_made.add(path)
        self._noted[path] = is_whole(row)
        self.paths.add(path)
        self.write(**row)
        if is_whole(row):
            self._wholes[path].append({"at": self.now, "copy": row.get("copy")})
        if row.get("copy") and self._in_memory:
            self._drop_unneeded()

    def keep(self, path: str, size: int, how: Access) -> str | None:
        """Return the copy's name. Of several ranks that replace one file, the first with a copy has seen it whole."""
        name = f"{self._rank.config.attempt}-{self._count}-{hashlib.sha1(os.fsencode(path)).hexdigest()[:12]}"
        copy = files.folder_for_copy(self.folder, path) / name
        with contextlib.suppress(FileExistsError):
            if how is Access.REMOVE or (how is Access.REPLACE and size > SMALL):
                with ignoring(OSError):  # it may be on another file system
                    os.link(path, copy)
                if copy.exists() and copy.samefile(path):
                    self._linked.add(path)
            if not copy.exists() and (size <= _LARGEST_COPY or how is Access.RENAME):
                temporary = files.temporary_beside(copy)
                try:
                    shutil.copy2(path, temporary)
                    os.link(temporary, copy) if self._rank.world_size > 1 else temporary.rename(copy)
                except OSError:
                    return name if copy.exists() else None
                finally:
                    temporary.unlink(missing_ok=True)
        return name if copy.exists() else None

    def note_linked(self, path: str) -> None:
        self._linked.add(path)

    def opened(self, file: Any) -> None:
        if os.getpid() == self._rank.pid and not _is_a_loggers_call():
            self._open[file] = [] if isinstance(file, io.TextIOBase) else None
            if threading.current_thread() is not threading.main_thread():
                self._of_threads.add(file)

    def open_files(self) -> Iterator[tuple[str, Any, list[Any]]]:
        """Yield each file that the script is writing, with its path and the writers around it, outermost first."""
        if unknown := [file for file, around in list(self._open.items()) if around is None and not file.closed]:
            for file, around in zip(unknown, writers_around(unknown), strict=True):
                self._open[file] = list(map(weakref.ref, around))
        for file, references in list(self._open.items()):
            with ignoring(OSError, ValueError):
                if not file.closed and not (path := path_of(file.fileno())).endswith(" (deleted)"):
                    yield path, file, [each for reference in references or () if (each := reference()) is not None]

    # Marks.

    def mark(self) -> Row:
        """Return what a checkpoint holds. But for writing out the files' buffers, this makes no call to their disk."""
        is_busy = bool(self.paths) and background_work.has_busy_thread()
        sizes: dict[str, int | None] = {}
        for path, file, around in self.open_files():
            if not (is_busy and file in self._of_threads):
                sizes[path] = None
                with ignoring(Exception):  # whatever a library's writer may raise
                    for writer in (*around, file):
                        getattr(writer, "flush", lambda: None)()
                    if can_be_cut(file, around):
                        sizes[path] = os.lseek(file.fileno(), 0, os.SEEK_CUR)
        with self._lock:
            self._count, self._noted = self._count + 1, {}
            self._in_memory.append(self.now)
        return {"at": self.now, "open": sizes, "is_busy": is_busy}

    def on_disk(self, mark: Row, fit: int, kind: str) -> None:
        """`kind` is began, saved or final. A dead node must not take with it what was written before the mark."""
        (self._final if kind == "final" else self._on_disk).append(mark["at"])
        for _, file, _ in self.open_files():
            with ignoring(OSError, ValueError):
                os.fsync(file.fileno())
        self.write(mark=mark, fit=fit, kind=kind)
        with self._lock, unwatched():
            self._drop_unneeded()

    def seal(self) -> None:
        """The script has not run since the last mark, and its threads and files have come to their end."""
        self.write(is_sealed=True)

    def take_over(self, rows: list[Row], resumed: Mark) -> None:
        """Rank 0 removes the earlier attempts' copies, once no checkpoint needs them."""
        self._final = [row["mark"]["at"] for row in rows if row.get("kind") == "final"]
        self._on_disk.extend([*(row["mark"]["at"] for row in rows if row.get("kind") in ("began", "saved")), resumed])
        self._wholes.clear()
        for row in filter(is_whole, rows):
            self._wholes[row["path"]].append(row)

    def _drop_unneeded(self) -> None:
        if not self._on_disk:
            return
        marks = [*self._final, *self._on_disk, *self._in_memory]
        for rows in self._wholes.values():
            needed = {next((id(row) for row in rows if row["at"] >= mark), None) for mark in marks}
            copies = {row.get("copy") for row in rows if id(row) in needed}
            for name in {row.get("copy") for row in rows} - copies - {None}:
                with ignoring(OSError):
                    Path(self.folder, str(name)).unlink()
            rows[:] = [row for row in rows if id(row) in needed]


def is_whole(row: Row) -> bool:
    """Return whether a row says all of how a file was, and not only its size."""
    return not row.keys().isdisjoint(("is_absent", "link", "copy"))


def is_compressor(writer: Any) -> bool:
    return "gzip" in sys.modules and isinstance(writer, sys.modules["gzip"].GzipFile)


def can_be_cut(file: Any, around: list[Any]) -> bool:
    """Return whether the start of what is being written is a file by itself. That of an archive is not."""
    is_plain = all(isinstance(each, io.TextIOWrapper | io.BufferedWriter) or is_compressor(each) for each in around)
    return is_plain and ("a" in file.mode or isinstance(file, io.TextIOBase) or not file.readable())


def _is_a_loggers_call() -> bool:
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] not in sys.stdlib_module_names | {"hpcjobs", "fsspec"}:
            return module.startswith(_LOGGERS) or module.endswith(_LOGGERS)
    return False


@functools.cache
def undo_log_of(rank: Rank) -> UndoLog:
    return UndoLog(rank)
