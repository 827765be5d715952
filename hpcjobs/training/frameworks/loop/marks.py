"""What marked code calls. These are builtins, so no module gets a new global. Without a finder they change nothing.

`marking.py` shows where the calls are. Under `torch.compile` each is an expression that folds to a constant.
"""

import builtins
import sys
from _thread import get_ident
from collections.abc import Callable
from typing import Any

# A loop's name within its module, its line, and the first line from which its pass may be left early.
Site = tuple[str, int, int]

NO_HEADS = "__hpcjobs_no_heads__"
finder: Any = None
thread = 0  # the only one whose loops count
# torch's, once it is imported.
is_compiling: Callable[[], bool] = bool
swap_compiler: Callable[[Any], Any] = bool


def _counts() -> bool:
    """A compiled function may also run as plain Python. Then all that it calls is compiled, which we must not be."""
    if is_compiling() or get_ident() != thread:
        return False
    swap_compiler(compiler := swap_compiler(None))
    return not compiler


def enter(site: Site, iterable: Any = ...) -> Any:
    """Return what a `for` is to iterate over. A `while` has nothing."""
    return finder.enter(site, sys._getframe(1), iterable) if _counts() else iterable


def head() -> bool:
    """Return whether a `while` is to test its condition. Otherwise it ends."""
    return not _counts() or finder.head(sys._getframe(1))


def breaking() -> None:
    if _counts():
        finder.breaking(sys._getframe(1))


def returning(value: Any) -> Any:
    if _counts():
        finder.returning(sys._getframe(1), value)
    return value


def ended(site: Site) -> bool:
    """The loop has no further pass. Return whether it ran out, or else is one that an earlier attempt had left."""
    return not _counts() or finder.ended(site, sys._getframe(1))


def had_returned() -> list[Any]:
    """Return a list with the value that such a loop had returned, if it had."""
    return finder.returned if _counts() else []


def leave(site: Site) -> None:
    if _counts():
        finder.leave(site, sys._getframe(1))


def wants_heads(are_wanted: bool) -> None:
    """Only while the innermost loop is in a nest, and not idle. Any other `while` then makes no call."""
    vars(builtins)[NO_HEADS] = not are_wanted


def name_of(function: Callable[..., Any]) -> str:
    return f"__hpcjobs_{function.__name__}__"


def install() -> None:
    for function in (enter, head, breaking, returning, ended, had_returned, leave):
        setattr(builtins, name_of(function), function)
    wants_heads(False)
