"""What checkpoints name of our own code. They name it by a tag in this module, so the code itself is free to move."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def tagged(tag: str) -> Callable[[T], T]:
    """A tag must never change, and what it names must go on taking the arguments that checkpoints hold."""

    def register(thing: Any) -> Any:
        thing.__module__, thing.__qualname__, globals()[tag] = __name__, tag, thing
        return thing

    return register
