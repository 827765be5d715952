"""A script's source, which tells at submit what the script needs and which arguments it takes."""

import os
import re
from pathlib import Path

from hpcjobs.spec.job import JobSpec, import_root, is_installed_program


def sources_of(spec: JobSpec) -> list[str]:
    """Return the script, and the project's modules that it plainly imports, without lines that are comments."""
    roots = {import_root(Path(spec.script), spec.module), Path(spec.code)}
    sources: dict[Path, str] = {}
    pending = [] if is_installed_program(spec.script) else [Path(spec.script)]
    while pending:
        if (path := pending.pop()) not in sources and os.path.isfile(path) and os.access(path, os.R_OK):
            sources[path] = re.sub(r"(?m)^[ \t]*#.*|  # .*", "", path.read_text("utf-8-sig", errors="replace"))
            for module in re.findall(r"^\s*(?:from|import)\s+(\w[\w.]*)", sources[path], re.MULTILINE):
                stems = (root.joinpath(*module.split(".")) for root in roots)
                pending += [file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py")]
    return list(sources.values())
