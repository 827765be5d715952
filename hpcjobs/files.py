"""Writing to a shared disk without locks: a reader sees all of a file or none of it."""

import contextlib
import errno
import functools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from stat import S_ISDIR, S_ISVTX
from typing import Any, TypeVar

from hpcjobs.debug import ignoring

T = TypeVar("T")


def temporary_beside(path: Path) -> Path:
    """Return an unused hidden name on the same file system, from which a rename is atomic."""
    return path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")


def make_folder(path: Path) -> Path:
    """Create a folder and its parents, none of them writable by others whatever the umask."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode=0o755, exist_ok=True)
    return path


def _open_to_append(path: Path) -> int:
    make_folder(path.parent)
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def append_text(path: Path, text: str, durably: bool = False) -> None:
    # Closing after each write is what makes it visible to other NFS clients.
    with open(_open_to_append(path), "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(text)
        if durably:  # a Lustre client writes nothing at close
            file.flush()
            getattr(os, "fdatasync", os.fsync)(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name to write to. It replaces `path` if the block succeeds, and is removed if not."""
    temporary = temporary_beside(path)
    try:
        yield temporary
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        append_text(temporary, text)


def write_new(path: Path, content: bytes, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1) + "\n")


def link(path: Path, target: Path) -> None:
    """Point `path` at `target`, relatively if that is below it, so that the folder can be moved."""
    with replacing(path) as temporary:
        temporary.symlink_to(target.relative_to(path.parent) if target.is_relative_to(path.parent) else target)


def afresh(read: Callable[[], T]) -> T:
    """Over NFS, reading a file fails if another host replaces it meanwhile. Opened again, it is the new one."""
    for _ in range(5):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return read()


def paths_in(folder: Path, suffix: str = "") -> list[str]:
    """List a folder that may be missing, less its hidden files. Listing runs cannot afford pathlib for this."""
    try:
        names = afresh(lambda: os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    prefix = f"{folder}/"
    return [prefix + name for name in names if name.endswith(suffix) and name[0] != "."]


def read_text(path: Path | str) -> str:
    """A file that is absent is empty."""

    def read() -> bytes:
        with open(path, "rb", buffering=0) as file:
            return file.readall()

    try:
        return afresh(read).decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""


def read_json(path: Path | str) -> Any:
    """Return the file's value, or None where it is absent or was torn by a crash."""
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError):
        return None


def read_json_lines(path: Path | str) -> list[dict[str, Any]]:
    return parse_json_lines(read_text(path))


def parse_json_lines(text: str) -> list[dict[str, Any]]:
    """Return the records, less any that a crash or a full disk cut short."""
    records = []
    for line in filter(None, text.split("\n")):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict):
            records.append(record)
    return records


def claim(folder: Path, value: Any, durably: bool = False) -> bool:
    """Create `folder` holding `value`, unless someone else did first; return whether we won.

    Renaming a folder onto one that has contents fails atomically on every shared file system.
    """
    temporary = temporary_beside(folder)
    append_text(temporary / "claim.json", json.dumps(value) + "\n", durably)
    try:
        temporary.rename(folder)
    except OSError as error:
        if not temporary.exists():  # NFS has sent the request twice, and the first one worked
            return True
        (temporary / "claim.json").unlink()
        temporary.rmdir()
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST) and not folder.exists():  # it may be gone again
            raise
        return False
    return True


def claimed_value(folder: Path) -> Any:
    return read_json(folder / "claim.json")


def remove(path: Path) -> None:
    import shutil

    if path.is_dir() and not path.is_symlink():
        # Renamed first, so that a folder which is half removed is never taken for a whole one.
        with ignoring(OSError):  # a full disk may refuse even that
            path = path.rename(temporary_beside(path.with_name(path.name.lstrip("."))))
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_tar_ends(archive: Any) -> None:
    """Call this after the last member. tarfile takes a damaged header for the end of the archive."""
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(1024).strip(b"\0"):
        raise ValueError(f"a header is damaged at byte {archive.offset}")


def umask() -> int:
    os.umask(value := os.umask(0o022))
    return value


def careful_umask() -> int:
    """Return the user's umask, with writing closed to others."""
    return umask() | 0o022


def mode_for_copy(original: str | Path, group: int, stat: os.stat_result | None = None) -> int:
    """Return the widest mode under which a copy that belongs to `group` is read by no more people than the original."""
    real = os.path.realpath(original)
    stat = stat or os.stat(real)
    return _open_to(stat, 0o5 if S_ISDIR(stat.st_mode) else 0o4, group) & _reachable_by(os.path.dirname(real), group)


def _open_to(stat: os.stat_result, needed: int, group: int) -> int:
    to_others, to_its_group = (stat.st_mode >> shift & needed == needed for shift in (0, 3))
    return 0o755 if to_others and to_its_group else 0o750 if to_its_group and stat.st_gid == group else 0o700


@functools.lru_cache(4096)
def _reachable_by(folder: str, group: int) -> int:
    above = os.path.dirname(folder)
    return _open_to(os.stat(folder), 0o1, group) & (0o755 if above == folder else _reachable_by(above, group))


def folder_for_copy(folder: Path, original: str | Path) -> Path:
    """Create a folder, and close it to whoever cannot read `original`."""
    stat = make_folder(folder).stat()
    with ignoring(FileNotFoundError):  # a link to nothing
        # Whoever cannot come to the folder is shut out already.
        kept = mode_for_copy(original, stat.st_gid) | ~_reachable_by(os.path.realpath(folder.parent), stat.st_gid)
        if stat.st_mode & ~kept & 0o055:
            folder.chmod(stat.st_mode & (kept | 0o7700) & 0o7777)
    return folder


def is_own(folder: Path) -> bool:
    """Some file systems show another user as the owner of all that we create."""
    import tempfile

    if (owner := folder.stat().st_uid) != os.getuid():
        with ignoring(OSError), tempfile.TemporaryFile(dir=folder) as trial:
            return os.fstat(trial.fileno()).st_uid == owner
    return owner == os.getuid()


def may_be_swapped(path: Path) -> bool:
    """Return whether someone else could put another folder in its place, by renaming one above it."""
    above = (os.stat(each).st_mode for each in Path(os.path.realpath(path)).parents if os.path.exists(each))
    return any(mode & 0o022 and not mode & S_ISVTX for mode in above)


def remove_older(folder: Path, seconds: float) -> None:
    for path in map(Path, paths_in(folder)):
        with ignoring(OSError):
            if time.time() - path.stat().st_mtime > seconds:
                remove(path)
