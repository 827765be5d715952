"""Tell the user's own modules from installed libraries."""

import functools
import os
import re
import sys
import sysconfig

from hpcjobs.package import IMPORTED

_OFTEN_FROM_SOURCE = "accelerate deepspeed lightning peft pytorch_lightning torch transformers trl".split()  # noqa: SIM905
_SITE_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib") + os.sep, f"{IMPORTED}{os.sep}")


@functools.cache
def is_scripts_module(name: str | None) -> bool:
    """Return whether a module is the user's own code, and no installed library."""
    path = getattr(sys.modules.get(name or ""), "__dict__", {}).get("__file__")
    if name == "__main__" or not isinstance(path, str):
        return name == "__main__"
    if not os.path.isabs(path) or any(each in path for each in _SITE_FOLDERS) or path.startswith(_LIBRARY_FOLDERS):
        return False
    package = str(name).partition(".")[0]
    folder, _, inside = path.rpartition(os.sep + str(name).replace(".", os.sep))
    return package not in _OFTEN_FROM_SOURCE and not (inside and package in _installed_in(folder))


@functools.cache
def _installed_in(folder: str) -> set[str]:
    """Return the packages that `pip install --target` has put there."""
    import importlib.metadata  # slow to load

    records = (each.read_text("RECORD") or "" for each in importlib.metadata.distributions(path=[folder]))
    return {re.split("[/.]", line)[0] for record in records for line in record.splitlines()}
