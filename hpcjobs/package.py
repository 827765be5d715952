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
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring

# Where modules come from, which may be inside a copy.
IMPORTED = Path(__file__).parent
# Where the files are that are no modules. Code in a copy still names this folder in tracebacks.
INSTALLED = Path((lambda: None).__code__.co_filename).parent
_UNUSED_SECONDS = 100 * 86400  # longer than any allocation
_NEVER_CHECKED = (1).to_bytes(4, "little") + bytes(8)  # against its source; see PEP 552


def copy_in_use() -> Path | None:
    root = Path(sys.modules["hpcjobs"].__path__[0]).parent
    return root if root.suffix == ".zip" else None


def python_path() -> str:
    """Return the PYTHONPATH under which another process runs the same version as this one."""
    return os.pathsep.join(str(each) for each in (copy_in_use(), os.environ.get("PYTHONPATH")) if each)


def import_from_copy(folder: Path) -> None:
    """Have all further imports come from a copy in that folder. On a full disk they go on as they are."""
    if copy_in_use():
        return
    with ignoring(OSError):
        copy = _copy_in(folder)
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "hpcjobs" and hasattr(module, "__path__"):
                module.__path__ = [str(copy.joinpath(*name.split(".")))]


def _copy_in(folder: Path) -> Path:
    sources = {f"hpcjobs/{path.relative_to(INSTALLED)}": path for path in sorted(INSTALLED.rglob("*.py"))}
    version = [(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in sources.values()]
    copy = folder / f"{hashlib.sha256(importlib.util.MAGIC_NUMBER + ascii(version).encode()).hexdigest()[:16]}.zip"
    if zipfile.is_zipfile(copy):
        os.utime(copy)
        return copy
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, path in sources.items():
            code = importlib.machinery.SourceFileLoader(name, str(path)).get_code(name)
            archive.writestr(name, path.read_bytes())  # for a container's other Python
            archive.writestr(f"{name}c", importlib.util.MAGIC_NUMBER + _NEVER_CHECKED + marshal.dumps(code))
    with files.replacing(files.make_folder(folder) / copy.name) as temporary:
        files.write_new(temporary, content.getvalue(), 0o644)
    files.remove_older(folder, _UNUSED_SECONDS)
    return copy
