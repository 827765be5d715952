"""Generators and loaders' iterators that the script reads from, such as an endless one around a DataLoader.

pickle cannot read them. A new generator is run to the same `yield`, and is then given the variables and the loops that
the old one had. If those cannot be saved, it is advanced until its counters are the same. A loader's iterator has a
record of its place (`loaders/iterators.py`), at which it is opened again.
"""

import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

from hpcjobs.debug import ignoring
from hpcjobs.tags import tagged
from hpcjobs.training.script_state import interpreter, known_types

RECORD = "_hpcjobs"  # the attribute of a loader's iterator
_MOST_STEPS, _STEPS_TO_A_YIELD = 1_000_000, 16
_COUNTING = tuple(map(type, (iter(range(1)), iter([0]), iter((0,)), iter("0"))))


@tagged("Suspended")
class Suspended(NamedTuple):
    instruction: int | None  # None once it has finished
    variables: dict[str, Any]
    loops: list[Any]


def is_a_bar(value: Any) -> bool:
    return known_types.is_among(type(value), "tqdm: tqdm")


def inside_a_bar(generator: Any) -> tuple[Any, Iterator[Any]] | None:
    """Return the progress bar of a suspended generator that only counts for it, and what that reads."""
    if type(generator) is not types.GeneratorType or generator.gi_frame is None or generator.gi_running:
        return None
    held, loops = interpreter.locals_of(generator), interpreter.loops_of(generator)
    if generator.gi_code is counting.__code__:
        return held["bar"], held["items"]
    is_tqdms = generator.gi_frame.f_globals["__name__"] == "tqdm.std" and generator.gi_code.co_name == "__iter__"
    return (held["self"], loops[0]) if is_tqdms and loops else None


@tagged("counting")
def counting(bar: Any, items: Iterator[Any]) -> Iterator[Any]:
    """It takes the place of tqdm's own generator, which cannot begin in the middle."""
    for item in items:
        yield item
        if bar is not None:
            bar.update()
    if bar is not None:
        bar.close()


def is_recorded(iterator: Any) -> bool:
    return isinstance(iterator, _BaseDataLoaderIter) and RECORD in vars(iterator)


def state_of(running: Any) -> Any:
    """Return what `put` takes, or None if there is no such state."""
    if not isinstance(running, types.GeneratorType):
        return vars(running)[RECORD].state_for_script(running) if is_recorded(running) else None
    if running.gi_frame is None:
        return Suspended(None, {}, [])
    if running.gi_running:
        return None
    return Suspended(running.gi_frame.f_lasti, interpreter.locals_of(running), interpreter.loops_of(running))


def recipe_for(running: Any, state: Any) -> tuple[Any, ...] | None:
    """Return a function and its arguments that make one like it, which is yet to be given that state."""
    if not isinstance(state, Suspended):
        return _empty_iterator, type(running)
    if state.instruction is None:
        return (_empty_generator,)
    if (function := interpreter.function_of(running)) is None:
        return None
    code, given = running.gi_code, state.variables
    names = iter(code.co_varnames)
    positional = [given.get(name) for name in itertools.islice(names, code.co_argcount)]
    keywords = {name: given.get(name) for name in itertools.islice(names, code.co_kwonlyargcount)}
    positional += given[next(names)] if code.co_flags & inspect.CO_VARARGS else ()
    keywords |= given[next(names)] if code.co_flags & inspect.CO_VARKEYWORDS else {}
    return _called, function, positional, keywords


@tagged("called")
def _called(function: Callable[..., Any], positional: list[Any], keywords: dict[str, Any]) -> Any:
    return function(*positional, **keywords)


@tagged("empty_generator")
def _empty_generator() -> Iterator[Any]:
    yield from ()


@tagged("empty_iterator")
def _empty_iterator(cls: Any) -> Any:
    iterator = cls.__new__(cls)
    vars(iterator)["_shutdown"] = True  # for its `__del__`
    return iterator


def run_to(generator: Any, state: Suspended, may_go_on: Callable[[], bool]) -> None:
    if state.instruction is None:
        return generator.close()
    with ignoring(Exception):  # StopIteration too
        for count in range(_MOST_STEPS):
            if generator.gi_frame.f_lasti == state.instruction or not may_go_on():
                break
            if count == _STEPS_TO_A_YIELD:  # then it is one for a loader's last batch, as Accelerate has
                held = interpreter.locals_of(generator)
                ended = {name: iter(()) for name, each in held.items() if is_recorded(each)}
                interpreter.write_locals(generator.gi_frame, ended)
            next(generator)
    return None


def put(generator: Any, state: Suspended) -> bool:
    """Return whether it now has that state."""
    if (now := state_of(generator)) is None or now.instruction != state.instruction:
        return False
    if state.instruction is None:
        return True
    interpreter.write_generator(generator, state.variables, state.loops)
    now = state_of(generator)
    are_written = all(now.variables.get(name) is value for name, value in state.variables.items())
    return are_written and all(map(operator.is_, now.loops, state.loops))


def held_by(generator: Any) -> list[Any]:
    return [*interpreter.locals_of(generator).values(), *interpreter.loops_of(generator)]


def counts_of(running: Any) -> tuple[Any, ...] | None:
    """Return how far it has come, in numbers that no random draw decides, so that a new one is sure to get there."""
    if issubclass(type(running), _BaseDataLoaderIter):
        return (running._num_yielded,)
    if type(running) is not types.GeneratorType:
        return None
    if running.gi_frame is None:
        return ("finished",)
    held = held_by(running)
    loops: list[Any] = [operator.length_hint(each) for each in held if type(each) in _COUNTING]
    loops += [repr(each) for each in held if type(each) is itertools.count]
    loops += [counts for each in held if (counts := counts_of(each))]
    return running.gi_frame.f_lasti, *(loops or [each for each in held if type(each) is int])


def advance(running: Iterator[Any], counts: tuple[Any, ...] | None, may_go_on: Callable[[], bool]) -> None:
    """Whether that has brought back all of its state is for the check to say."""
    with ignoring(Exception):  # StopIteration too
        for _ in range(_MOST_STEPS if counts else 0):
            if counts_of(running) == counts or not may_go_on():
                return
            next(running)
