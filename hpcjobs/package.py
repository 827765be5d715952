"""Each allocation runs from a copy of this package, so that an upgrade cannot mix two versions in it.

The copy is one zip file for each version. It also spares a network file system the search for each module.
"""

import hashlib
import importlib.machinery
import importlib.util
import io
import marshal
import os
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring

# Where modules come from, which may be inside a copy.
IMPORTED = Path(__file__).parent
# Where the files are that are no modules. Code in a copy still names this folder in tracebacks.
INSTALLED = Path((lambda: None).__code__.co_filename).parent
_NAME = "hpcjobs.zip"
_UNUSED_SECONDS = 100 * 86400  # longer than any allocation
_NEVER_CHECKED = (1).to_bytes(4, "little") + bytes(8)  # against its source; see PEP 552


def needed_packages() -> dict[str, Path]:
    """Return what supervisor, launcher and ranks import. Each works under another Python than it was installed for."""
    found = map(importlib.util.find_spec, ("braceexpand", "cloudpickle", "jinja2", "markupsafe", "psutil", "yaml"))
    return {"hpcjobs": INSTALLED} | {each.name: Path(each.origin).parent for each in found if each and each.origin}


def copy_in_use() -> Path | None:
    root = Path(sys.modules["hpcjobs"].__path__[0]).parent
    return root if root.suffix == ".zip" else None


def python_path(environment: Mapping[str, str] = os.environ) -> str:
    """Return the PYTHONPATH under which another process runs the same version as this one."""
    return os.pathsep.join(str(each) for each in (copy_in_use(), environment.get("PYTHONPATH")) if each)


def for_another_job(environment: Mapping[str, str]) -> dict[str, str]:
    """A job that a script submits starts from the installed version, as any other does."""
    if not (copy := copy_in_use()) or "PYTHONPATH" not in environment:
        return dict(environment)
    others = (each for each in environment["PYTHONPATH"].split(os.pathsep) if not Path(each).is_relative_to(copy))
    return {**environment, "PYTHONPATH": os.pathsep.join(others)}


def import_from_copy(*folders: Path) -> None:
    """Have all further imports come from a copy, in the first of these folders that only we can write to.

    On a full disk they go on as they are.
    """
    for folder in () if copy_in_use() else folders:
        with ignoring(OSError):
            if files.is_own(files.make_folder(folder)) and not folder.stat().st_mode & 0o022:
                copy = _copy_in(folder)
                for name, module in list(sys.modules.items()):
                    if name.partition(".")[0] == "hpcjobs" and hasattr(module, "__path__"):
                        module.__path__ = [str(copy.joinpath(*name.split(".")))]
                return


def _copy_in(folder: Path) -> Path:
    sources = {f"hpcjobs/{path.relative_to(INSTALLED)}": path for path in sorted(INSTALLED.rglob("*.py"))}
    version = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sources.values()]
    copy = folder / hashlib.sha256(importlib.util.MAGIC_NUMBER + ascii(version).encode()).hexdigest()[:16] / _NAME
    if copy.parent.exists() and not zipfile.is_zipfile(copy):  # purged, or lost with its node
        files.remove(copy.parent)
    if not copy.parent.exists():
        # A copy must never be replaced, as importers keep its offsets. Renaming onto a full folder fails.
        with ignoring(OSError):
            draft = files.make_folder(files.temporary_beside(copy.parent))
            try:
                files.write_new(draft / _NAME, _zipped(sources), 0o644)
                draft.rename(copy.parent)
            finally:
                files.remove(draft)
    for used in (copy.parent, copy):
        os.utime(used)
    files.remove_older(folder, _UNUSED_SECONDS)
    return copy


def _zipped(sources: Mapping[str, Path]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, path in sources.items():
            code = importlib.machinery.SourceFileLoader(name, str(path)).get_code(name)
            archive.writestr(name, path.read_bytes())  # for a container's other Python
            archive.writestr(f"{name}c", importlib.util.MAGIC_NUMBER + _NEVER_CHECKED + marshal.dumps(code))
    return content.getvalue()
