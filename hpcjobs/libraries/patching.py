"""The three ways in which we change other libraries. Each takes only a name that `internals.py` lists."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from hpcjobs.libraries.internals import TABLE

Wrapper = Callable[..., Any]

_LISTED = {
    ((row.path or package).rpartition(".")[2], name)
    for package, rows in TABLE.items()
    for row in rows
    for name in f"{row.patched} {row.fields}".split()
}


def _check_listed(owner: Any, name: str) -> None:
    kinds = [owner] if isinstance(owner, ModuleType) else getattr(owner, "__mro__", type(owner).__mro__)
    if not any((kind.__name__.rpartition(".")[2], name) in _LISTED for kind in kinds):
        raise AssertionError(f"{name} of {owner} is patched, but internals.py does not list it")


def assign(owner: Any, name: str, value: Any) -> None:
    _check_listed(owner, name)
    setattr(owner, name, value)


def around(owner: Any, name: str) -> Callable[[Wrapper], None]:
    """Replace `owner.name` with the decorated function, which gets the original as its first argument.

    The signature stays the original's, as LightningCLI builds its flags from it.
    """
    original = getattr(owner, name)

    def install(wrapper: Wrapper) -> None:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        assign(owner, name, wrapped)

    return install


@contextlib.contextmanager
def temporarily(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    is_method_of_its_class = name not in vars(owner) and not isinstance(getattr(type(owner), name, None), property)
    assign(owner, name, value)
    try:
        yield
    finally:
        if is_method_of_its_class:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
