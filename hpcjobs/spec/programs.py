"""An installed package's console script or module, as a job's target.

The job's environment may not be the one that submits, so the rank finds the program. In the spec, `module` holds its
name and `script` is this file.
"""

import sys
from pathlib import Path
from typing import Any

from hpcjobs.package import INSTALLED

SCRIPT = INSTALLED / "spec" / "programs.py"


def console_script(name: str) -> Any:
    from importlib.metadata import entry_points  # slow to load

    return next(iter(entry_points(group="console_scripts", name=name)), None)


def is_installed(name: str) -> bool:
    """Nothing is imported, as that may load torch."""
    import importlib.util

    first, *rest = name.split(".")
    spec = importlib.util.find_spec(first) if first.isidentifier() and first not in sys.builtin_module_names else None
    for part in [*rest, "__main__"]:
        if spec and spec.submodule_search_locations:
            spec = importlib.machinery.PathFinder.find_spec(part, list(spec.submodule_search_locations))
        elif part != "__main__":
            spec = None
    return spec is not None or console_script(name) is not None


if __name__ == "__main__":  # for `submit`, which runs this in the job's environment
    sys.path.remove(next((each for each in sys.path if Path(each) == Path.cwd()), sys.path[0]))
    print(f"\n{is_installed(sys.argv[1])}")
