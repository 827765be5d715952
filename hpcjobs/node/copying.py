"""Copy files, folders and archives, in pieces, and never to anywhere outside the target."""

import filecmp
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.spec.staging import ARCHIVES

_PIECE = 1 << 24


def files_below(source: Path, follow_links: bool, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if source.is_symlink() and not follow_links:
        return
    if source.is_file():
        yield source
    elif source.is_dir() and source.resolve() not in above:  # a link may lead back up
        for child in source.iterdir():
            yield from files_below(child, follow_links, above | {source.resolve()})


def size_unpacked(source: Path) -> int:
    """For a compressed tar file this is only the least that it can be."""
    if source.suffix == ".zip" and zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            return sum(member.file_size for member in archive.infolist())
    return sum(path.stat().st_size for path in files_below(source, follow_links=True))


class Copier:
    """Copies files and unpacks archives, and reports its progress so that a long copy is not taken for a hang."""

    def __init__(self, on_piece: Callable[[], None]) -> None:
        self._on_piece = on_piece
        self._brought_out: dict[Path, tuple[int, int]] = {}  # the original's time of change, and the copy's inode

    def _write(self, content: IO[bytes], target: Path, mode: int = 0o644) -> None:
        files.make_folder(target.parent)
        with open(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode & 0o755 | 0o600), "wb") as file:
            while piece := content.read(_PIECE):
                file.write(piece)
                self._on_piece()
        self._on_piece()

    def copy(self, source: Path, target: Path) -> None:
        """Copy one file as it is, with its time of change, and wait until it is on the disk."""
        stat = source.stat()
        with source.open("rb") as content:
            self._write(content, target, stat.st_mode)
        files.flush_to_disk(target)
        os.utime(target, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    def bring_in(self, source: Path, target: Path) -> None:
        if not (source.is_file() and source.name.endswith(ARCHIVES)):
            for path in files_below(source, follow_links=True):
                with path.open("rb") as content:
                    self._write(content, target / path.relative_to(source), path.stat().st_mode)
            return
        try:
            (self._unzip if source.suffix == ".zip" else self._untar)(source, files.make_folder(target))
        except (tarfile.TarError, zipfile.BadZipFile, EOFError, KeyError, ValueError, zlib.error) as error:
            raise HpcjobsError(f"{source} is not a whole archive ({error}); pack it again") from None

    def _unzip(self, source: Path, target: Path) -> None:
        with zipfile.ZipFile(source) as archive:
            for member in (member for member in archive.infolist() if not member.is_dir()):
                with archive.open(member) as content:
                    self._write(content, _inside(target, member.filename, source))

    def _untar(self, source: Path, target: Path) -> None:
        """Debian 12's Python lacks the filter that makes `extractall` safe."""
        links = []
        with tarfile.open(source) as archive:
            for member in archive:
                path = _inside(target, member.name, source)
                if member.isdir():
                    files.make_folder(path)
                elif member.issym():
                    links.append(member)
                elif member.islnk():
                    shutil.copyfile(
                        _inside(target, member.linkname, source), files.make_folder(path.parent) / path.name
                    )
                elif member.isreg() and (content := archive.extractfile(member)):
                    self._write(content, path, member.mode)
            files.check_tar_ends(archive)
        # Last, so that no file is written through one.
        for member in links:
            path = _inside(target, member.name, source)
            _inside(target, os.path.join(os.path.dirname(member.name), member.linkname), source)
            (files.make_folder(path.parent) / path.name).symlink_to(member.linkname)

    def bring_out(self, source: Path, target: Path, changed_since: float = 0) -> int:
        """Copy what has changed since the last call; return the number of files. A reader sees each one whole."""
        copied = 0
        for path in files_below(source, follow_links=False):
            copy, stat = target / path.relative_to(source), path.stat()
            if stat.st_ctime > changed_since and self._brought_out.get(copy, (0, 0))[0] != stat.st_ctime_ns:
                temporary = files.temporary_beside(copy)
                try:
                    with path.open("rb") as content:
                        self._write(content, temporary, stat.st_mode)
                    self._publish(temporary, copy)
                    self._brought_out[copy] = stat.st_ctime_ns, temporary.stat().st_ino
                finally:
                    temporary.unlink(missing_ok=True)
                copied += 1
        return copied

    def _publish(self, temporary: Path, copy: Path) -> None:
        """Another node or allocation may have left a different file of this name, which is kept beside ours."""
        while True:
            try:
                return os.link(temporary, copy)  # unlike a rename, this never replaces
            except FileExistsError:
                with ignoring(FileNotFoundError):
                    other = copy.rename(copy.with_name(f"{copy.name}.other-{os.urandom(3).hex()}"))
                    is_ours = other.stat().st_ino == self._brought_out.get(copy, (0, 0))[1]
                    if is_ours or filecmp.cmp(other, temporary, shallow=False):
                        other.unlink()


def _inside(target: Path, name: str, archive: Path) -> Path:
    path = Path(os.path.realpath(target / name))
    if not path.is_relative_to(target.resolve()):
        raise HpcjobsError(f"{archive} holds {name!r}, which leads outside its own folder; pack it with relative names")
    return path
