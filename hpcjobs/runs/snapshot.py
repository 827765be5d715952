"""Take a snapshot of a project, so that an edit while the job waits changes nothing.

Source and config files are copied. Everything else is linked, so that paths built from `__file__` still find data and
weights. Other small text files are frozen apart from the snapshot, by `script_files/frozen.py`.

What a script writes into a linked folder lands in the project, and what it writes into a copied one in the run folder.
So the files that runs leave in a folder of results must never make it count as code.
"""

import itertools
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import InputError
from hpcjobs.runs import packed_code
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.script_files import frozen
from hpcjobs.runs.script_files.claims import names_claimed_in
from hpcjobs.runs.script_files.record import Record
from hpcjobs.spec import commands, programs
from hpcjobs.spec.job import JobSpec, is_installed_program
from hpcjobs.spec.sources import plainly_imported

SOURCE = (".py", ".pyi", ".pyx", ".sh", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh")
CONFIG = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin")
MAX_FILES = 20_000
MAX_BYTES = 500 * 1024 * 1024
# A folder with more entries than this is a data set, whatever scripts lie in it.
MAX_ENTRIES = 10_000
MOST_CONFIGS_ALIKE = 1000
CLOCK_SECONDS = 0.02  # a file system's clock is coarser than a process's
# For results that no record knows and that git does not ignore. These decide only whether a folder is linked, so that
# a script's writes land in it: its small files are frozen either way.
_USUALLY_RESULTS = re.compile(r"wandb|mlruns|multirun|tensorboard|out|(\w+_)?(output|log|result|checkpoint|ckpt)s?")
_LEFT_BY_A_RUN = re.compile(r"version_\d+|checkpoint-\d+|\.hydra|events\.out\.tfevents\..*")
_IMPORTS_A_FRAMEWORK = re.compile(rb"^\s*(?:import|from)\s+(torch|lightning|pytorch_lightning)\b", re.MULTILINE)


class _Holds(Enum):
    SOURCE = auto()
    CONFIGS = auto()


class Snapshot(NamedTuple):
    """What a snapshot holds, by paths relative to the project."""

    copied: list[str]
    packed: list[str]  # folders
    imported: list[str]  # of those, the ones from which the script plainly imports
    frameworks: list[str]
    credentials: list[str]  # left live
    mode: int  # the narrowest of its files'


def take_snapshot(run: RunFolder, spec: JobSpec, target: Path, inputs: Path, archive: Path) -> Snapshot:
    """Build the snapshot at `target` and in `archive`, and freeze the project's other small files in `inputs`."""
    root, script = Path(spec.code), Path(spec.script)
    freezer, size, group = frozen.Freezer(run), 0, files.make_folder(target).stat().st_gid
    copies: dict[str, tuple[bytes, int]] = {}  # each with its mode
    links: list[str] = []
    kinds: dict[str, _Holds | None] = {}
    level = [root]
    while level:
        listed = {folder: list(os.scandir(folder)) for folder in level}
        inner = [each for entries in listed.values() for each in entries if frozen.may_enter(each)]
        ignored = _ignored_by_git(root, [each.path for each in inner])
        for each in (each for each in inner if each.path != str(run.home)):
            # A Hydra project has config groups such as configs/logs.
            is_group = kinds.get(os.path.dirname(each.path)) is _Holds.CONFIGS
            is_results = each.path in ignored or bool(_USUALLY_RESULTS.fullmatch(each.name) and not is_group)
            kinds[each.path] = _held_by(each, run, is_results, script.name)
        level = []
        for entries in listed.values():
            configs = frozen.not_data((each for each in entries if each.name.endswith(CONFIG)), MOST_CONFIGS_ALIKE)
            wanted = {*configs, *(each for each in entries if each.name.endswith(SOURCE) or Path(each) == script)}
            for entry in entries:
                path = Path(entry.path)
                if entry.name == "__pycache__" or path == run.home:
                    continue
                if kinds.get(entry.path) or (path in script.parents and not is_installed_program(script)):
                    level.append(path)
                    continue
                is_copied = entry in wanted and os.path.isfile(entry)
                size += entry.stat().st_size if is_copied else 0
                if len(copies) >= MAX_FILES or size > MAX_BYTES:
                    raise InputError(
                        f"{root} holds over {MAX_FILES} source files or {MAX_BYTES >> 20} MiB of them, "
                        "too much for a snapshot; name a smaller folder with --set code=FOLDER."
                    )
                if is_copied and (content := freezer.read(entry.path, is_text=True)) is not None:
                    mode = entry.stat().st_mode & files.mode_for_copy(path, group, entry.stat())
                    copies[str(path.relative_to(root))] = content, mode | 0o400
                else:
                    links.append(str(path.relative_to(root)))
                    freezer.add_link(entry)
                    if entry.path in kinds:
                        freezer.add_folder(entry.path)
            for entry in frozen.not_data(each for each in entries if each not in wanted and each.name[0] != "."):
                freezer.add(entry.path)
    freezer.store(inputs, frozen.PROJECT)
    if spec.shell_file:
        mode = files.mode_for_copy(spec.shell_file, group) & 0o644 | 0o400
        files.write_new(
            inputs / run.shell_file.name, commands.text_of(spec.shell_file).encode(errors="surrogateescape"), mode
        )
    packed = _write(spec, target, archive, copies, links)
    credentials = sorted({os.path.relpath(path, root) for path in freezer.credentials})
    own = copies.get(os.path.relpath(script, root), (b"", 0))[0]
    frameworks = frameworks_in(own, (content for name, (content, _) in copies.items() if name.endswith(".py")))
    narrowest = min((mode & 0o044 for _, mode in copies.values()), default=0o044) | 0o600
    modules = plainly_imported(script, spec.module, root) if packed and not is_installed_program(script) else ()
    imported = packed & {os.path.relpath(path.parent, root) for path in modules}
    return Snapshot(sorted(copies), sorted(packed), sorted(imported), frameworks, credentials, narrowest)


def _write(
    spec: JobSpec, target: Path, archive: Path, copies: dict[str, tuple[bytes, int]], links: list[str]
) -> set[str]:
    """Return the folders that are packed."""
    root, script = Path(spec.code), Path(spec.script)
    packed = packed_code.folders_to_pack(copies, links, os.path.relpath(script, root))
    if packed:
        packed_code.pack(archive, {name: each for name, each in copies.items() if os.path.dirname(name) in packed})
    folders = {str(folder) for name in (*copies, *links) for folder in Path(name).parents}
    for folder in sorted(folders - packed):
        files.folder_for_copy(target / folder, root / folder)
    for name, (content, mode) in copies.items():
        if os.path.dirname(name) not in packed:
            files.write_new(target / name, content, mode)
    for name in links:
        (target / name).symlink_to(root / name)
    return packed


def follow_edits(run: RunFolder, since: float) -> list[str]:
    """Take over the modules that a shell file has changed, as with `sed -i`, since its last Python ended; name them."""
    spec, edited = run.read_spec(), []
    if not spec.shell_file:
        return []
    root, written, packed = os.path.realpath(spec.code), Record(run).written, packed_code.PackedCode(run)
    for name in (files.read_json(run.code_record) or {}).get("files", []):
        live, copy = Path(root, name), run.code / name
        with ignoring(FileNotFoundError):
            if name.endswith(".py") and (live.stat().st_ctime > since - CLOCK_SECONDS or str(live) in written):
                packed.before_use(str(copy))
                if (content := live.read_bytes()) != copy.read_bytes():
                    with files.replacing(copy) as temporary:  # the runs of a sweep share their copies
                        files.write_new(temporary, content, copy.stat().st_mode & 0o777)
                    for compiled in copy.parent.glob(f"__pycache__/{copy.stem}.*.pyc"):
                        compiled.unlink()
                    edited.append(name)
    return edited


def frameworks_in(script: bytes, sources: Iterable[bytes]) -> list[str]:
    """Return what a launcher should import ahead of its ranks."""
    used = set(_IMPORTS_A_FRAMEWORK.findall(script))
    if not used - {b"torch"}:
        used.update(name for source in sources for name in _IMPORTS_A_FRAMEWORK.findall(source))
    return sorted(name.decode() for name in used)


def _ignored_by_git(root: Path, folders: Sequence[str]) -> set[str]:
    checkout = next((each for each in (root, *root.parents) if os.path.exists(each / ".git")), None)
    if not folders or not (checkout or os.path.exists(root / ".gitignore")):
        return set()
    with ignoring(OSError, subprocess.SubprocessError), tempfile.TemporaryDirectory() as empty:
        # With an empty repository, a .gitignore counts whether or not the project has one.
        subprocess.run(["git", "init", "--bare", "--template=", empty], capture_output=True, timeout=60)
        git = ["git", "-C", str(checkout or root), f"--git-dir={empty}", "--work-tree=."]
        asked = {os.fsencode(f"./{os.path.relpath(folder, checkout or root)}/"): folder for folder in folders}
        result = subprocess.run(
            [*git, "check-ignore", "--stdin", "-z"], input=b"\0".join(asked), capture_output=True, timeout=60
        )
        return {asked[name] for name in result.stdout.split(b"\0") if name in asked}
    return set()


def _held_by(folder: os.DirEntry[str], run: RunFolder, is_results: bool, script_name: str) -> _Holds | None:
    """Return None for a folder of data or of results. What runs have written is neither source nor a config."""
    with os.scandir(folder) as found:
        if any(itertools.islice(found, MAX_ENTRIES, None)):
            return None
    if _is_package(folder):
        return _Holds.SOURCE
    count = config_bytes = 0
    has_configs = has_results = False
    for entries in frozen.listings(folder.path, run.home):
        count += len(entries)
        likely = [each for each in entries if each.name.endswith(SOURCE + CONFIG)]
        written = names_claimed_in(run, os.path.realpath(Path(likely[0]).parent)) if likely else set()
        likely = [each for each in likely if each.name not in written]
        sources = {each.name for each in likely if each.name.endswith(SOURCE)}
        if is_results:  # tools keep copies of the source deep in it, and a script may store a copy of itself
            return _Holds.SOURCE if sources - {script_name} or any(map(_is_package, entries)) else None
        if sources:
            return _Holds.SOURCE
        has_results = has_results or any(_LEFT_BY_A_RUN.fullmatch(each.name) for each in entries)
        configs = frozen.not_data(likely, MOST_CONFIGS_ALIKE) if config_bytes <= frozen.MOST_BYTES else []
        has_configs, config_bytes = has_configs or bool(configs), config_bytes + sum(e.stat().st_size for e in configs)
    is_small = count < frozen.MOST_ENTRIES and config_bytes <= frozen.MOST_BYTES
    return _Holds.CONFIGS if has_configs and is_small and not has_results else None


def _is_package(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py")


class CodeSnapshot:
    """Maps paths in the live project to a run's snapshot of it."""

    def __init__(self, run: RunFolder, spec: JobSpec) -> None:
        self._spec = spec
        self._root = run.code
        self._record = files.read_json(run.code_record) or {}
        self._copied = set(self._record.get("files", []))

    @property
    def script(self) -> Path:
        script = Path(self._spec.script)
        if is_installed_program(script):
            return programs.SCRIPT
        # These scripts are ours, and must match the installed version even where the project holds a copy of it.
        is_ours = script.parent.parts[-2:] in (("hpcjobs", "submitit_plugin"), ("hpcjobs", "doctor"))
        if is_ours or not script.is_relative_to(self._spec.code):
            return script
        return self._root / script.relative_to(self._spec.code)

    @property
    def frameworks(self) -> list[str]:
        """The record of an earlier release does not have them."""
        sources = ((self._root / name).read_bytes() for name in sorted(self._copied) if name.endswith(".py"))
        own = b"" if is_installed_program(self.script) else self.script.read_bytes()
        recorded = (f"import {name}".encode() for name in self._record.get("frameworks", []))
        return frameworks_in(own, recorded if "frameworks" in self._record else sources)

    def _relative(self, path: str) -> str:
        absolute = os.path.join(self._spec.workdir, path)
        relative = os.path.relpath(absolute, self._spec.code)
        if not relative.startswith(".."):
            return relative
        # Homes and projects are often reached through a link.
        return os.path.relpath(os.path.realpath(absolute), os.path.realpath(self._spec.code))

    def copy_of(self, path: str) -> Path | None:
        """Return the snapshot's copy of a file, if it has one."""
        return self._root / relative if (relative := self._relative(path)) in self._copied else None

    def import_path(self, entry: str) -> str:
        """Return the snapshot's path for an entry of `sys.path`, or the entry itself if it has none."""
        relative = self._relative(entry)
        is_frozen = relative == "." or any(name.startswith(f"{relative}/") for name in self._copied)
        return os.path.normpath(self._root / relative) if is_frozen else entry
