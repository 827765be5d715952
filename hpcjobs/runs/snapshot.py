"""Take a snapshot of a project, so that an edit while the job waits changes nothing.

Source and small config files are copied. Everything else is linked, so that paths built from
`__file__` still find data and weights.
"""

import itertools
import os
import shutil
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from hpcjobs import files
from hpcjobs.errors import InputError
from hpcjobs.redaction import is_credentials_file
from hpcjobs.runs.folder import RunFolder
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
_USUALLY_RESULTS = {"lightning_logs", "wandb", "mlruns", "outputs", "multirun"}


def take_snapshot(spec: JobSpec, target: Path, home: Path) -> list[str]:
    """Build the snapshot at `target`; return the copied files' relative paths."""
    root, script = Path(spec.code), Path(spec.script)
    copied: list[str] = []
    size = 0
    pending = [root]
    while pending:
        folder = pending.pop()
        copy = files.make_folder(target / folder.relative_to(root))
        for entry in os.scandir(folder):
            path = Path(entry.path)
            if entry.name == "__pycache__" or path == home:
                continue
            leads_to_script = path in script.parents and not is_installed_program(script)
            if leads_to_script or (_may_enter(entry) and _holds_code(path, home)):
                pending.append(path)
            elif path == script or _is_copied(entry):
                size += entry.stat().st_size
                if size <= MAX_BYTES:
                    shutil.copyfile(path, copy / entry.name)
                    (copy / entry.name).chmod(entry.stat().st_mode & 0o755)
                copied.append(str(path.relative_to(root)))
            else:
                (copy / entry.name).symlink_to(path)
            if len(copied) > MAX_FILES or size > MAX_BYTES:
                raise InputError(
                    f"{root} holds over {MAX_FILES} source files or {MAX_BYTES >> 20} MiB of them, "
                    "too much for a snapshot; name a smaller folder with --set code=FOLDER."
                )
    return sorted(copied)


def _may_enter(entry: os.DirEntry[str]) -> bool:
    if not entry.is_dir(follow_symlinks=False) or entry.name.startswith(".") or entry.name in _NEVER_CODE:
        return False
    is_environment = any(os.path.exists(f"{entry.path}/{sign}") for sign in ("pyvenv.cfg", "conda-meta"))
    if is_environment or not os.access(entry.path, os.R_OK | os.X_OK):
        return False
    if entry.name not in _USUALLY_RESULTS or os.path.exists(f"{entry.path}/__init__.py"):
        return True
    with os.scandir(entry.path) as inside:
        return any(each.name.endswith(".py") for each in itertools.islice(inside, SURVEY_ENTRIES))


def _is_copied(entry: os.DirEntry[str]) -> bool:
    if is_credentials_file(entry.name):  # it is linked, so that no second copy exists
        return False
    if not entry.name.endswith(SOURCE + CONFIG) or not os.path.isfile(entry) or not os.access(entry, os.R_OK):
        return False
    return entry.name.endswith(SOURCE) or entry.stat().st_size <= MAX_CONFIG_BYTES


def _breadth_first(folder: Path, home: Path) -> Iterator[os.DirEntry[str]]:
    pending = deque([str(folder)])
    while pending:
        with os.scandir(pending.popleft()) as entries:
            for entry in entries:
                yield entry
                if entry.path != str(home) and _may_enter(entry):
                    pending.append(entry.path)


def _holds_code(folder: Path, home: Path) -> bool:
    with os.scandir(folder) as entries:
        if any(itertools.islice(entries, MAX_ENTRIES, None)):
            return False
    if (folder / "__init__.py").exists():
        return True
    names = []
    for entry in itertools.islice(_breadth_first(folder, home), SURVEY_ENTRIES):
        if entry.name.endswith(SOURCE):
            return True
        names.append(entry.name)
    return len(names) < SURVEY_ENTRIES and any(name.endswith(CONFIG) for name in names)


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
