"""Take a snapshot of a project, so that an edit while the job waits changes nothing.

Source and small config files are copied. Everything else is linked, so that paths built from
`__file__` still find data and weights.

What a script writes into a linked folder lands in the project, and what it writes into a copied one in the run folder.
So the files that runs leave in a folder of results must never make it count as code.
"""

import itertools
import os
import re
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpcjobs import files
from hpcjobs.errors import InputError
from hpcjobs.redaction import is_credentials_file
from hpcjobs.runs.folder import RunFolder, linked_folders_record
from hpcjobs.spec import programs
from hpcjobs.spec.job import JobSpec, is_installed_program

SOURCE = (".py", ".pyi", ".pyx", ".sh", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh")
CONFIG = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin")
MAX_CONFIG_BYTES = 1024 * 1024
MAX_FILES = 20_000
MAX_BYTES = 500 * 1024 * 1024
# A folder with more entries than this is a data set, whatever scripts lie in it.
MAX_ENTRIES = 10_000
# A folder that shows no source within this many entries is data, and is linked unread.
SURVEY_ENTRIES = 2_000
_NEVER_CODE = {"node_modules", "site-packages"}
# Tools keep copies of source deep in these. A project's own package of such a name has modules at its top.
_USUALLY_RESULTS = re.compile(r"wandb|mlruns|multirun|tensorboard|out|(\w+_)?(output|log|result|checkpoint|ckpt)s?")
# Loggers and trainers write these, and config files beside them.
_LEFT_BY_A_RUN = re.compile(r"version_\d+|checkpoint-\d+|\.hydra|events\.out\.tfevents\..*")
_USUALLY_CONFIGS = re.compile(r"(?i)(\w+[-_])?(conf(ig(uration)?)?|cfg|setting|h?param)s?")
_OPTION_FOR_OUTPUT = re.compile(
    r"(?i)(.*[-_.+])?(o|out|output|outfile|save|results?|report|metrics)([-_](file|path|to|json))?"
)


def take_snapshot(spec: JobSpec, target: Path, home: Path) -> list[str]:
    """Build the snapshot at `target`; return the copied files' relative paths."""
    root, script = Path(spec.code), Path(spec.script)
    copied: list[str] = []
    size = 0
    pending = [root]
    folders, linked = _Folders(root, script, home), set()
    while pending:
        folder = pending.pop()
        copy = files.make_folder(target / folder.relative_to(root))
        for entry in os.scandir(folder):
            path = Path(entry.path)
            if entry.name == "__pycache__" or path == home:
                continue
            leads_to_script = path in script.parents and not is_installed_program(script)
            name = str(path.relative_to(root))
            if leads_to_script or folders.is_code(entry):
                pending.append(path)
            elif path == script or _is_copied(entry):
                size += entry.stat().st_size
                if size <= MAX_BYTES:
                    shutil.copyfile(path, copy / entry.name)
                    (copy / entry.name).chmod(entry.stat().st_mode & 0o755)
                copied.append(name)
            else:
                (copy / entry.name).symlink_to(path)
                if entry.is_dir(follow_symlinks=False):
                    linked.add(name)
            if len(copied) > MAX_FILES or size > MAX_BYTES:
                raise InputError(
                    f"{root} holds over {MAX_FILES} source files or {MAX_BYTES >> 20} MiB of them, "
                    "too much for a snapshot; name a smaller folder with --set code=FOLDER."
                )
    folders.remember(linked)
    return sorted(copied)


def _is_copied(entry: os.DirEntry[str]) -> bool:
    if is_credentials_file(entry.name):  # it is linked, so that no second copy exists
        return False
    if not entry.name.endswith(SOURCE + CONFIG) or not os.path.isfile(entry) or not os.access(entry, os.R_OK):
        return False
    return entry.name.endswith(SOURCE) or entry.stat().st_size <= MAX_CONFIG_BYTES


class _Folders:
    """Tells a project's folders of code from those of data and results."""

    def __init__(self, root: Path, script: Path, home: Path) -> None:
        self._root, self._script, self._home = root, script, home
        self._record = linked_folders_record(home, root)
        # A folder that held no code at the last submit may hold a run's files now, whatever it is called.
        self._linked_before = set(files.read_json(self._record) or [])

    def remember(self, linked: set[str]) -> None:
        if linked != self._linked_before:
            files.write_json(self._record, sorted(linked))

    def is_code(self, entry: os.DirEntry[str]) -> bool:
        if not self._may_enter(entry):
            return False
        with os.scandir(entry) as entries:
            if any(itertools.islice(entries, MAX_ENTRIES, None)):
                return False
        if _is_package(entry):
            return True
        names = []
        for inside in itertools.islice(self._breadth_first(entry), SURVEY_ENTRIES):
            if inside.name.endswith(SOURCE):
                return True
            names.append(inside.name)
        if any(map(_LEFT_BY_A_RUN.fullmatch, names)) and not self._is_for_configs(entry):
            return False
        return len(names) < SURVEY_ENTRIES and any(name.endswith(CONFIG) for name in names)

    def _may_enter(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_dir(follow_symlinks=False) or entry.name.startswith(".") or entry.name in _NEVER_CODE:
            return False
        is_environment = any(os.path.exists(f"{entry.path}/{sign}") for sign in ("pyvenv.cfg", "conda-meta"))
        if is_environment or entry.path == str(self._home) or not os.access(entry.path, os.R_OK | os.X_OK):
            return False
        was_linked = os.path.relpath(entry.path, self._root) in self._linked_before
        is_results = was_linked or _USUALLY_RESULTS.fullmatch(entry.name)
        if not is_results or self._is_for_configs(entry):
            return True
        with os.scandir(entry.path) as entries:
            # A script may store a copy of itself beside its results.
            return any(
                (each.name.endswith(".py") and each.name != self._script.name) or _is_package(each)
                for each in itertools.islice(entries, SURVEY_ENTRIES)
            )

    def _is_for_configs(self, entry: os.DirEntry[str]) -> bool:
        """A Hydra project has config groups such as configs/logs."""
        return any(map(_USUALLY_CONFIGS.fullmatch, Path(entry.path).relative_to(self._root).parts))

    def _breadth_first(self, folder: os.DirEntry[str]) -> Iterator[os.DirEntry[str]]:
        pending = deque([folder])
        while pending:
            with os.scandir(pending.popleft()) as entries:
                for entry in entries:
                    yield entry
                    if self._may_enter(entry):
                        pending.append(entry)


def _is_package(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py")


class CodeSnapshot:
    """Maps paths in the live project to a run's snapshot of it."""

    def __init__(self, run: RunFolder, spec: JobSpec) -> None:
        self._spec = spec
        self._root = run.code
        self._copied = set((files.read_json(run.code_record) or {}).get("files", []))

    @property
    def script(self) -> Path:
        script = Path(self._spec.script)
        if is_installed_program(script):
            return programs.SCRIPT
        # These scripts are ours, and must match the installed version even where the project holds a copy of it.
        is_ours = script.parent in (Path(__file__).parents[1] / name for name in ("submitit_plugin", "doctor"))
        if is_ours or not script.is_relative_to(self._spec.code):
            return script
        return self._root / script.relative_to(self._spec.code)

    @property
    def sources(self) -> list[Path]:
        return [self._root / name for name in sorted(self._copied) if name.endswith(".py")]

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

    def arguments(self, arguments: Sequence[str]) -> list[str]:
        """Return the script's arguments. `--out results.json` stays as it is, though a run has left that file."""
        shown = []
        for before, argument in zip(["", *arguments], arguments, strict=False):
            option = argument.partition("=")[0] if "=" in argument else before if before.startswith("-") else ""
            shown.append(argument if _OPTION_FOR_OUTPUT.fullmatch(option) else self.argument(argument))
        return shown

    def argument(self, argument: str) -> str:
        """Point an argument that names a copied config, alone or after `=`, at the snapshot's copy."""
        key, equals, value = argument.partition("=")
        for prefix, path in (("", argument), (key + equals, value)):
            if path.endswith(CONFIG) and (copy := self.copy_of(path)):
                return prefix + str(copy)
        return argument

    def changed_configs(self) -> list[str]:
        """Return the configs that the source mentions by name, and whose live copy has changed."""
        live = Path(self._spec.code)
        changed = [
            name
            for name in sorted(self._copied)
            if name.endswith(CONFIG) and _content(live / name) != _content(self._root / name)
        ]
        if not changed:
            return []
        source = b"".join(_content(path) or b"" for path in self.sources)
        return [name for name in changed if os.fsencode(Path(name).stem) in source]


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None
