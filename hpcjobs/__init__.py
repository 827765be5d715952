"""Run training scripts on Slurm so that they end as if nothing had interrupted them.

Scripts need nothing from here. Those that want it get `context()` and `data.shards(...)`.
`submit(...)` starts runs from Python, and `get(...)` finds them again.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpcjobs import data
    from hpcjobs.api import get, submit
    from hpcjobs.errors import HpcjobsError
    from hpcjobs.training.context import context

__all__ = ["HpcjobsError", "context", "data", "get", "submit"]
_HOMES = {"context": "training.context", "get": "api", "submit": "api", "HpcjobsError": "errors"}


def __getattr__(name: str) -> Any:
    # Imported on use: `data` needs torch, which the command line must never pay for.
    if name == "data":
        return importlib.import_module("hpcjobs.data")
    if name in _HOMES:
        return getattr(importlib.import_module(f"hpcjobs.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'hpcjobs' has no attribute {name!r}")
