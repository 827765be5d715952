"""The part of a large project that a run does not use stays in one archive, since shared file systems count files.

Only folders that hold nothing but Python modules are packed, so only Python looks for them. Before it does, each is
unpacked at its place in the run's snapshot. So `__file__`, and what is written beside it, are as in any other folder.
"""

import importlib.abc
import io
import os
import shutil
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from types import ModuleType

from hpcjobs import files
from hpcjobs.runs.folder import RunFolder

# Fewer files than this are not worth packing.
LEAST_FILES = 100


def folders_to_pack(copies: Collection[str], links: Collection[str], script: str) -> set[str]:
    """All paths are relative to the project."""
    others = (*links, script, *(name for name in copies if not name.endswith((".py", ".pyi"))))
    unpacked = {".", *(str(folder) for name in others for folder in Path(name).parents)}
    packed = {str(folder) for name in copies for folder in Path(name).parents} - unpacked
    return packed if sum(os.path.dirname(name) in packed for name in copies) >= LEAST_FILES else set()


def pack(path: Path, contents: Mapping[str, tuple[bytes, int]]) -> None:
    """`contents` has each file's bytes and mode."""
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, (content, mode) in contents.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = mode << 16
            archive.writestr(member, content)
    files.write_new(path, packed.getvalue(), min(mode & 0o044 for _, mode in contents.values()) | 0o600)


class PackedCode(importlib.abc.MetaPathFinder):
    """As a finder it finds nothing. It unpacks what Python's own is about to look for."""

    def __init__(self, run: RunFolder, unwatched: Callable[[], AbstractContextManager] = nullcontext) -> None:
        """`unwatched` keeps what is unpacked from counting as the script's own writes."""
        self._unwatched = unwatched
        self._run, record = run, files.read_json(run.code_record) or {}
        self.folders = frozenset(record.get("packed", []))
        self._imported: list[str] = record.get("imported", [])
        self._pending = set(self.folders)  # those that this process has not seen unpacked
        self._roots = tuple({f"{run.code}/", f"{os.path.realpath(run.code)}/"})

    def install(self) -> None:
        if self.folders:
            os.environ["HPCJOBS_PACKED_CODE"] = str(self._run.path)  # for the script's Python processes
            sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, PackedCode)]
            sys.meta_path.insert(0, self)

    def unpack_imported(self) -> None:
        """Before the ranks start, as each of them would otherwise unpack what the script plainly imports."""
        for folder in self._imported:
            self.before_use(str(self._run.code / folder))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        for entry in (each for each in (sys.path if path is None else path) if isinstance(each, str)):
            self.before_use(f"{os.path.abspath(entry)}/{name.rpartition('.')[2]}")

    def before_use(self, path: str, is_listed: bool = False) -> None:
        """Unpack the folders on the way to a path, and with `is_listed` those in it."""
        path = os.path.normpath(path) if self._pending and "/." in path else path
        if not (self._pending and f"{path}/".startswith(self._roots)):
            return
        root = next(each for each in self._roots if f"{path}/".startswith(each))
        name = os.path.normpath(path[len(root) :])
        wanted = {name, *map(str, Path(name).parents)} & self._pending
        if is_listed:
            wanted.update(each for each in list(self._pending) if (os.path.dirname(each) or ".") == name)
        self._unpack(wanted)

    def before_command(self, command: str) -> None:
        """Another program may look at any of it, once it is told where the snapshot is."""
        if f"{self._run.id}/{self._run.code.name}" in command:
            self._unpack(set(self._pending))

    def still_packed(self) -> list[str]:
        folders = (each for each in sorted(self.folders) if not (self._run.code / each).is_dir())
        return [f"{folder}/{name}" for folder in folders for name in self._contents[folder]]

    def content(self, name: str) -> bytes:
        """Return a file of the snapshot, packed or not."""
        if os.path.dirname(name) not in self.folders:
            return (self._run.code / name).read_bytes()
        return self._contents[os.path.dirname(name)][os.path.basename(name)][0]

    @cached_property
    def _contents(self) -> dict[str, dict[str, tuple[bytes, int]]]:
        by_folder: dict[str, dict[str, tuple[bytes, int]]] = defaultdict(dict)
        with zipfile.ZipFile(self._run.packed_code) as archive:
            for member in archive.infolist():
                folder, name = os.path.split(member.filename)
                by_folder[folder][name] = archive.read(member), member.external_attr >> 16
        return by_folder

    def _unpack(self, folders: Collection[str]) -> None:
        for folder in sorted(folders):
            with self._unwatched():
                self._unpack_one(folder)
            self._pending.discard(folder)
            sys.path_importer_cache.clear()  # finders remember what their folders held

    def _unpack_one(self, folder: str) -> None:
        if (target := self._run.code / folder).is_dir():
            return
        draft = files.folder_for_copy(files.temporary_beside(target), self._run.packed_code)
        try:
            for name, (content, mode) in self._contents[folder].items():
                files.write_new(draft / name, content, mode)
            draft.rename(target)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
            if not target.is_dir():  # or else another rank was first
                raise
