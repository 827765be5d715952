"""Make a project that is installed with `pip install -e` import from its snapshot.

Most such installs add to `sys.path`, which is mapped. Others add a finder that knows the live paths.
"""

import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from hpcjobs.runs.snapshot import CodeSnapshot


class _Redirect(importlib.abc.MetaPathFinder):
    def __init__(self, code: CodeSnapshot) -> None:
        self._code = code

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if path is None else ():
            if hasattr(finder, "find_spec") and (live := finder.find_spec(name, path, target)):
                copy = live.origin and self._code.copy_of(live.origin)
                return importlib.util.spec_from_file_location(name, copy) if copy else live
        return None


def redirect_editable_installs(code: CodeSnapshot) -> None:
    if PathFinder in sys.meta_path[:-1]:
        sys.meta_path.insert(sys.meta_path.index(PathFinder) + 1, _Redirect(code))
