"""The one way in which we step into other libraries' code."""

import functools
from collections.abc import Callable
from typing import Any

Wrapper = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Wrapper], None]:
    """Replace `owner.name` with the decorated function, which gets the original as its first argument.

    The signature stays the original's, as LightningCLI builds its flags from it.
    """
    original = getattr(owner, name)

    def install(wrapper: Wrapper) -> None:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)

    return install
