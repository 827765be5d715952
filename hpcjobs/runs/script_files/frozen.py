"""Small text files as they were at submit, wherever the script opens them.

Those that the code snapshot has no copy of are in one archive, since shared file systems count files. A copy is
unpacked only if the live file has changed.
"""

import itertools
import os
import re
import time
import zipfile
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.redaction import is_credentials_file
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.packed_code import PackedCode
from hpcjobs.runs.script_files.record import Stamp, is_below, stamp_of
from hpcjobs.spec.job import JobSpec

LARGEST = 1 << 20
# More files of one type in one folder, or more bytes of them, are a data set.
MOST_ALIKE, MOST_BYTES_ALIKE = 100, 4 << 20
# For one folder with all below it, nearest first.
MOST_ENTRIES, MOST_FILES, MOST_BYTES = 2000, 300, 4 << 20
# A file that is this new may change again and keep its time.
RECENT_SECONDS = 2
# The set of frozen files that a sweep's runs share. Each run adds one for its arguments, under its own id.
PROJECT = "project"
_A_PATH = re.compile(rb"""[^\s"',=:\[({]*/runs/[^\s"',\])}]+""")


def is_environment(folder: str) -> bool:
    return any(os.path.exists(f"{folder}/{sign}") for sign in ("pyvenv.cfg", "conda-meta"))


def may_enter(entry: os.DirEntry[str]) -> bool:
    is_installed = entry.name in ("node_modules", "site-packages", "__pycache__")
    if not entry.is_dir(follow_symlinks=False) or entry.name.startswith(".") or is_installed:
        return False
    return os.access(entry.path, os.R_OK | os.X_OK) and not is_environment(entry.path)


def listings(folder: str, without: Path) -> Iterator[list[os.DirEntry[str]]]:
    """Yield what a folder and those below it hold, nearest first, up to `MOST_ENTRIES` in all."""
    pending, left = deque([folder]), MOST_ENTRIES
    while pending and left > 0:
        with ignoring(OSError), os.scandir(pending.popleft()) as found:
            entries = sorted(itertools.islice(found, left), key=lambda entry: entry.name)
            left -= len(entries)
            yield entries
            pending.extend(each.path for each in entries if each.path != str(without) and may_enter(each))


def not_data(entries: Iterable[os.DirEntry[str]], most_alike: int = MOST_ALIKE) -> list[os.DirEntry[str]]:
    """Return one folder's small files, less those that by their number or their size make up a data set."""
    found = [(os.path.splitext(each.name)[1], each) for each in entries if not each.is_dir()]
    counts, sizes = Counter(suffix for suffix, _ in found), Counter[str]()
    small = []
    for suffix, entry in found:
        with ignoring(OSError):
            if counts[suffix] <= most_alike and entry.is_file() and entry.stat().st_size <= LARGEST:
                small.append((suffix, entry))
                sizes[suffix] += entry.stat().st_size
    return [entry for suffix, entry in small if sizes[suffix] <= MOST_BYTES_ALIKE]


def key_of(path: str) -> str:
    """A link to a file is an input of its own: it may be pointed at another."""
    folder, name = os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def named_by(spec: JobSpec) -> list[str]:
    """Return all that may be a path among a run's arguments and variables."""
    texts = [*spec.args, *spec.restart_args, *spec.env.values()]
    parts = (part for text in texts for part in (text, text.partition("=")[2], text.removeprefix("@")))
    return [os.path.abspath(os.path.join(spec.workdir, part)) for part in dict.fromkeys(parts) if 0 < len(part) < 4096]


class Freezer:
    """Collects files at submit."""

    def __init__(self, run: RunFolder, known: Container[str] = ()) -> None:
        self._run, self._known = run, known
        self._stamps: dict[str, Stamp | None] = {}
        self._contents: dict[str, bytes] = {}
        self._mentioned: set[str] = set()
        self.credentials: list[str] = []  # the files that are left live, so that no second copy exists

    def read(self, path: str, is_text: bool = False) -> bytes | None:
        """Return the content of a file that may be frozen, and count it as frozen. The caller keeps the copy."""
        if is_credentials_file(os.path.basename(path)):
            self.credentials.append(path)
            return None
        with ignoring(OSError), open(path, "rb") as file:
            stat, content = os.fstat(file.fileno()), file.read()
            # What compiled code writes, such as a database, no record shows. An old copy must not stand in for it.
            if is_text or b"\0" not in content or content[:2] in (b"\xff\xfe", b"\xfe\xff"):
                self._stamps[key_of(path)] = None if time.time() - stat.st_mtime < RECENT_SECONDS else stamp_of(stat)
                self._mentioned.update(map(os.fsdecode, _A_PATH.findall(content) if b"/runs/" in content else ()))
                return content
        return None

    def add(self, path: str) -> int:
        """Return the bytes that this has added."""
        if (key := key_of(path)) in self._stamps or key in self._known or (content := self.read(path)) is None:
            return 0
        self._contents[key] = content
        return len(content)

    def add_link(self, entry: os.DirEntry[str]) -> None:
        if entry.is_symlink() and "/runs/" in (target := os.path.realpath(entry.path)):
            self._mentioned.add(target)

    def add_folder(self, folder: str) -> None:
        count = size = 0
        for entries in listings(folder, self._run.home):
            for entry in entries[:MOST_ALIKE]:
                self.add_link(entry)
            for entry in not_data(each for each in entries if not each.name.startswith(".")):
                count, size = count + 1, size + self.add(entry.path)
                if count >= MOST_FILES or size >= MOST_BYTES:
                    return

    def store(self, folder: Path, name: str) -> None:
        if self._contents:
            archive_path, group = files.make_folder(folder) / f"{name}.zip", folder.stat().st_gid
            archive_path.touch(min(files.mode_for_copy(path, group) for path in self._contents) & 0o644)
            with zipfile.ZipFile(archive_path, "w") as archive:
                for number, content in enumerate(self._contents.values()):
                    archive.writestr(str(number), content)
        if self._stamps or self._mentioned:
            stored = {"stamps": self._stamps, "archived": list(self._contents), "mentioned": sorted(self._mentioned)}
            files.write_json(folder / f"{name}.json", stored)


def freeze_arguments(run: RunFolder, spec: JobSpec) -> None:
    """Add what a run's arguments name to the project's frozen files, wherever it is."""
    freezer = Freezer(run, FrozenFiles(run, spec).stamps)
    home, project = os.path.realpath(Path.home()), os.path.realpath(spec.code)
    for path in [*named_by(spec), spec.workdir]:
        real = os.path.realpath(path)
        is_too_wide = is_below(home, real) or (is_below(project, real) and path != spec.workdir)
        if is_below(real, os.path.realpath(run.home / "runs")):
            continue
        if os.path.isfile(path) and os.path.getsize(path) <= LARGEST:
            freezer.add(path)
        elif os.path.isdir(path) and not (is_too_wide or is_below(real, project)):
            freezer.add_folder(path)
    freezer.store(run.inputs, run.id)


class FrozenFiles:
    """A run's frozen files, by the `key_of` their live paths."""

    def __init__(self, run: RunFolder, spec: JobSpec) -> None:
        self._run, self._project = run, os.path.realpath(spec.code)
        self._stored = {path: files.read_json(path) or {} for path in sorted(files.paths_in(run.inputs, ".json"))}

    @cached_property
    def in_snapshot(self) -> dict[str, Path]:
        names = (files.read_json(self._run.code_record) or {}).get("files", [])
        return {os.path.join(self._project, name): self._run.code / name for name in names}

    @cached_property
    def stamps(self) -> dict[str, Stamp | None]:
        """Return each live file's size and time at submit, or None where only its content tells."""
        stamps = {key: stamp for each in self._stored.values() for key, stamp in each.get("stamps", {}).items()}
        archived = (key for each in self._stored.values() for key in each.get("archived", []))
        return {key: stamps.get(key) for key in (*self.in_snapshot, *archived)}

    @property
    def mentioned(self) -> list[str]:
        """Return the paths in them, and the targets of the project's links, that may lead to another run."""
        return [path for each in self._stored.values() for path in each.get("mentioned", [])]

    def content(self, key: str) -> bytes:
        if key in self.in_snapshot:
            return PackedCode(self._run).content(os.path.relpath(key, self._project))
        path, keys = next((path, its["archived"]) for path, its in self._stored.items() if key in its["archived"])
        with zipfile.ZipFile(Path(path).with_suffix(".zip")) as archive:
            return archive.read(str(keys.index(key)))

    def copy(self, key: str) -> Path:
        if key in self.in_snapshot:
            PackedCode(self._run).before_use(str(self.in_snapshot[key]))
            return self.in_snapshot[key]
        if not (path := self._run.inputs / "copies" / key.lstrip(os.sep)).exists():
            with files.replacing(files.make_folder(path.parent) / path.name) as temporary:
                temporary.touch(0o600)
                temporary.write_bytes(self.content(key))
        return path
