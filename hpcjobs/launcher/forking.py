"""Whether ranks may be forked, and what to import before they are."""

import ast
import gc
import importlib
import re
import sys
from pathlib import Path

from hpcjobs.debug import ignoring
from hpcjobs.spec.job import is_installed_program
from hpcjobs.training.script_files import wrappers

# Importing any of these loads torch.
_TORCH = {"torch", "lightning", "pytorch_lightning"}
_SETS_VARIABLES = re.compile(
    r"environ\[[^\n]*\] [+|]?= |environ\.(setdefault|update|pop)\(|putenv\(|load_dotenv\(|dotenv=True"
)


def may_fork(start_method: str, script: Path) -> bool:
    if start_method != "auto":
        return start_method == "fork"
    source = b"" if is_installed_program(script) else script.read_bytes()
    return sys.platform == "linux" and not sets_variables_before_torch(source)


def sets_variables_before_torch(source: bytes) -> bool:
    """Return whether a script counts on setting variables that torch has yet to read."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return False  # the rank will show the error
    has_set = False
    for statement in statements:
        imported = {
            name.partition(".")[0]
            for node in ast.walk(statement)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for name in [getattr(node, "module", None) or alias.name for alias in node.names]
        }
        has_set = has_set or bool(_SETS_VARIABLES.search(ast.unparse(statement)))
        # Any package might import torch in its turn.
        if has_set and imported - sys.stdlib_module_names - {"dotenv"}:
            return True
        if imported & _TORCH:
            return False
    return False


def preload(frameworks: list[str]) -> None:
    """Import once what every rank would import for itself. None of it starts CUDA or a thread pool."""
    wrappers.install()
    gc.disable()  # nothing that an import makes is garbage, and looking for some takes a quarter of the time
    # The first optimizer that a script builds imports torch._dynamo, which takes as long as torch itself.
    for name in [*frameworks, "torch._dynamo"] if frameworks else ():
        with ignoring(Exception):  # the rank will meet the same error, and show it in its place
            importlib.import_module(name)
    # Spares each rank a walk over, and so a private copy of, every imported object.
    gc.freeze()
    gc.enable()
