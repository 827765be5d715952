"""Write out what the script's open files still hold, as a rank that stops runs none of its `with` blocks to the end."""

import ctypes
import gc
import io
import mmap
import os
import sys
import sysconfig
import tarfile
from typing import Any

from hpcjobs import package
from hpcjobs.debug import ignoring

_PLAIN = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_LIBRARIES = (sysconfig.get_path("stdlib"), f"{package.INSTALLED}/", f"{package.IMPORTED}/", "<frozen")


def is_library_file(path: str) -> bool:
    return f"-packages{os.sep}" in path or path.startswith(_LIBRARIES)


def _is_a_writer(kind: type) -> bool:
    """The script's own classes are left out: what they hold is in the checkpoint, and would be written twice."""
    with ignoring(Exception):
        if issubclass(kind, io.IOBase | tarfile.TarFile) or _is_a_database(kind):
            return True
        if issubclass(kind, mmap.mmap):  # the kernel has its content, and a thread that still used it would crash
            return False
        if hasattr(kind, "close") and any(hasattr(kind, name) for name in ("write", "flush", "sync")):
            path = getattr(sys.modules.get(kind.__module__), "__file__", None)
            return not kind.__module__.startswith("hpcjobs.") and (path is None or is_library_file(path))
    return False


def _is_a_database(kind: type) -> bool:
    return "sqlite3" in sys.modules and issubclass(kind, sys.modules["sqlite3"].Connection)


class OpenFiles:
    """Files, compressed streams, archives and libraries' writers, whoever holds them."""

    def __init__(self) -> None:
        objects = gc.get_objects()
        kinds = {id(kind) for kind in {id(type(each)): type(each) for each in objects}.values() if _is_a_writer(kind)}
        found = [each for each in objects if id(type(each)) in kinds and _is_open_for_writing(each)]
        self._databases = [each for each in found if _is_a_database(type(each))]
        # Each comes before the one that it writes to.
        inner = {id(part) for each in found for part in _parts(each)}
        found.sort(key=lambda each: (not isinstance(each, io.TextIOBase), type(each) in _PLAIN, id(each) in inner))
        self.writers = [each for each in found if not _is_a_database(type(each))]

    def commit(self) -> None:
        """SQLite allows this only in the thread that has connected."""
        for database in self._databases:
            with ignoring(Exception):
                database.commit()

    def flush(self) -> None:
        for writer in self.writers:
            with ignoring(Exception):
                writer.flush()
        ctypes.CDLL(None).fflush(None)

    def close(self) -> None:
        """A compressed file or an archive is readable only once it is closed, and a helper ends with its input."""
        self.flush()
        wrappers = [each for each in self.writers if not isinstance(each, (*_PLAIN, io.TextIOBase, io.RawIOBase))]
        # Twice, as a zip file refuses while one of its members is open.
        for writer in (*wrappers, *wrappers, *self.writers):
            if not _is_standard_output(writer):
                with ignoring(Exception):
                    writer.close()


def writers_around(files: list[Any]) -> list[list[Any]]:
    """Return, for each file, the streams and archives that write to it, outermost first."""
    writers, found = OpenFiles().writers, []
    for file in files:
        chain = [file]
        for inner in chain:
            chain += [each for each in writers if each not in chain and any(part is inner for part in _parts(each))]
        found.append(chain[:0:-1])
    return found


def _parts(writer: Any) -> list[Any]:
    held = gc.get_referents(writer)
    return [*held, *gc.get_referents(*(each for each in held if type(each) is dict))]


def _is_open_for_writing(writer: Any) -> bool:
    with ignoring(Exception):
        return not isinstance(writer, io.IOBase) or (not writer.closed and writer.writable())
    return False


def _is_standard_output(writer: Any) -> bool:
    with ignoring(Exception):
        return writer is sys.stdout or writer is sys.stderr or writer.fileno() in (1, 2)
    return False
