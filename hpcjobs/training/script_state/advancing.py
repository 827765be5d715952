"""A generator's state cannot be saved. But a new one can be advanced until it is in the same state."""

import gc
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from hpcjobs.debug import ignoring

_MOST_STEPS = 1_000_000
_COUNTING = tuple(map(type, (iter(range(1)), iter([0]), iter((0,)), iter("0"))))


def held_by(generator: Any) -> list[Any]:
    """Unlike its frame's locals, these include the iterators of its loops."""
    held = gc.get_referents(generator)
    held = [each for one in held for each in (gc.get_referents(one) if isinstance(one, types.FrameType) else [one])]
    return [each for each in held if not (isinstance(each, dict) and "__name__" in each)]  # and no module's globals


def counts_of(running: Any) -> tuple[Any, ...] | None:
    """Return how far it has come, in numbers that no random draw decides, so that a new one is sure to get there."""
    if isinstance(running, _BaseDataLoaderIter):
        return (running._num_yielded,)
    if not isinstance(running, types.GeneratorType):
        return None
    if running.gi_frame is None:
        return ("finished",)
    held = held_by(running)
    loops: list[Any] = [operator.length_hint(each) for each in held if isinstance(each, _COUNTING)]
    loops += [repr(each) for each in held if isinstance(each, itertools.count)]
    loops += [counts_of(each) for each in held if isinstance(each, types.GeneratorType | _BaseDataLoaderIter)]
    return running.gi_frame.f_lasti, *(loops or [each for each in held if type(each) is int])


def advance(running: Iterator[Any], counts: tuple[Any, ...] | None, may_go_on: Callable[[], bool]) -> None:
    """Whether that has brought back all of its state is for the check to say."""
    with ignoring(Exception):  # StopIteration too
        for _ in range(_MOST_STEPS if counts else 0):
            if counts_of(running) == counts or not may_go_on():
                return
            next(running)
