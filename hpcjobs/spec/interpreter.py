"""The interpreter that runs a job."""

import os
import re
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path

from hpcjobs.package import INSTALLED
from hpcjobs.spec import values
from hpcjobs.spec.job import is_installed_program

UV_RUN = "uv run python"


def parse_python(text: str, base: Path) -> str:
    """A bare name is looked up on the job's PATH. A link is not followed, as that would leave its environment."""
    if re.fullmatch(r"uv\s+run(\s+python3?)?", text.strip()):
        return UV_RUN
    return os.path.abspath(base / values.path(text)) if os.sep in text else text


def uv_project(script: str, workdir: str) -> Path | None:
    """Return the folder of the nearest uv.lock, up to the top of the git checkout."""
    # Our own scripts and templates stay with the interpreter that submits, even if that is in a uv project's folder.
    if Path(script).is_relative_to(INSTALLED) and not is_installed_program(script):
        return None
    folder = Path(workdir) if is_installed_program(script) else Path(script).parent
    for each in (folder, *folder.parents):
        if (each / "uv.lock").is_file():
            return each
        if (each / ".git").exists() or each.parent == Path.home():
            break
    return None


def uv_python(project: Path) -> str:
    return os.path.abspath(project / os.environ.get("UV_PROJECT_ENVIRONMENT", ".venv") / "bin" / "python")


def activates(setup: Sequence[str]) -> bool:
    return any(re.search(r"\bactivate\b", line) for line in setup)


def borrowed_packages(python: str, cache: str) -> str | None:
    """Return the folder through which another environment gets hpcjobs from this one, should it have none."""
    if not os.path.isabs(python) or Path(python).parent == Path(sys.executable).parent:
        return None
    return f"{cache}/packages/{zlib.crc32(os.fsencode(python + sys.prefix)):08x}"
