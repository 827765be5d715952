"""What a pickle gets in place of a class or function that is gone, or must not be imported."""

from typing import Any


class _Anything(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls


class StandIn(metaclass=_Anything):
    """It takes any arguments and any state, and runs nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(StandIn, name)

    __call__ = __setstate__ = __setitem__ = __init__
