"""Run training scripts on Slurm so that they end as if nothing had interrupted them.

Scripts need nothing from here. Those that want it get `context()` and `data.shards(...)`.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpcjobs import data
    from hpcjobs.training.context import context

__all__ = ["context", "data"]


def __getattr__(name: str) -> Any:
    # Imported on use: `data` needs torch, which the command line must never pay for.
    if name == "context":
        return importlib.import_module("hpcjobs.training.context").context
    if name == "data":
        return importlib.import_module("hpcjobs.data")
    raise AttributeError(f"module 'hpcjobs' has no attribute {name!r}")
