"""What the script has put around our iterators: its functions, and iterators of its own.

Our iterator is given by its id. A frame may outlive its call, and a reference in it would keep `break` from closing it.
"""

import ast
import ctypes
import dis
import gc
import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

from hpcjobs.training.frameworks.loop.nest import frames_from
from hpcjobs.training.rank.call_identity import parsed, statement_at
from hpcjobs.training.script_state.kinds import is_scripts_module

# The iterators that count, or that move another one on. `map` and `filter` keep nothing.
_WITH_A_POSITION = (enumerate, zip, itertools.islice, itertools.cycle, itertools.pairwise, itertools.accumulate)
_DEPTH = 6


def scripts_frames() -> dict[FrameType, int]:
    """Return the script's running functions, outermost first, with the lines that they are at."""
    frames = [
        frame
        for frame in frames_from(sys._getframe(1))
        if is_scripts_module(frame.f_globals.get("__name__")) and not frame.f_code.co_filename.startswith("<")
    ]
    return {frame: frame.f_lineno for frame in reversed(frames)}


def for_statement(frames: dict[FrameType, int]) -> ast.For | None:
    """Return the loop that asks for our items. There is none if the script calls `next`, or has a library iterate."""
    frame = next((frame for frame in reversed(frames) if not _is_an_iterators(frame)), None)
    if frame is None:
        return None
    loops = (node for node in ast.walk(parsed(frame.f_code.co_filename)) if isinstance(node, ast.For))
    return next((loop for loop in loops if loop.lineno <= frames[frame] <= (loop.iter.end_lineno or 0)), None)


def skips_what_follows(frames: dict[FrameType, int]) -> bool:
    """Return, as the script leaves its loop early, whether it goes on elsewhere than after a loop that has run out."""
    if (loop := for_statement(frames)) is None:
        return False
    is_break = isinstance(statement_at(next(reversed(frames))), ast.Break)
    return bool(loop.orelse) or (not is_break and any(isinstance(node, ast.Return) for node in ast.walk(loop)))


def has_left_normally(consumer: FrameType) -> bool:
    """Return, as an iterator is closed, whether that is by `break` or `return` in its consumer, not by an error."""
    is_running = list(scripts_frames())[-1:] == [consumer]
    return is_running and dis.opname[consumer.f_code.co_code[consumer.f_lasti]] in ("POP_TOP", "POP_ITER")


def names_around(ours: int, variables: dict[str, Any]) -> set[str]:
    """Return the variables that hold our iterator, which is running, or one around it."""
    running = {ours: True, **dict(_running_around())}
    iterators = {name: each for name, each in variables.items() if issubclass(type(each), Iterator)}
    return {name for name, each in iterators.items() if _reads((each,), running, _DEPTH) is not None}


def advance_counters(ours: int, count: int) -> list[str]:
    """Add to each `enumerate` around our iterator, which is running. Return the kinds that have lost their place."""
    return _advance({ours: True, **dict(_running_around())}, count)


def _advance(running: dict[int, bool], count: int) -> list[str]:
    lost = []
    for outer in (each for each in gc.get_objects() if type(each) in _WITH_A_POSITION):
        if (is_one_to_one := _reads(outer, running, _DEPTH)) is None:
            continue
        # Python has no way to set the count. It is the first field, after the object's header.
        field = ctypes.c_ssize_t.from_address(id(outer) + object.__basicsize__)
        if is_one_to_one and type(outer) is enumerate and field.value == outer.__reduce__()[1][1]:
            field.value += count
        else:
            lost.append(type(outer).__name__)
    return lost


def _running_around() -> Iterator[tuple[int, bool]]:
    """Yield the ids of the iterators that have called ours, or of their frames, as the collector cannot see into them.

    With each comes whether it gives an item for each of ours. A library's, such as a progress bar, is taken to.
    """
    frame, is_one_to_one = inspect.currentframe(), True
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    while frame and _is_an_iterators(frame):
        is_one_to_one &= not is_scripts_module(frame.f_globals.get("__name__"))
        yield id(frame.f_locals.get("self") if frame.f_code.co_name == "__next__" else frame), is_one_to_one
        frame = frame.f_back


def _is_an_iterators(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__next__"


def _reads(outer: Any, running: dict[int, bool], depth: int) -> bool | None:
    """Return None if it does not read from us, and else whether it gets an item for each of ours."""
    for inner in gc.get_referents(outer) if depth else ():
        for key in (id(inner), id(inner.gi_frame) if type(inner) is GeneratorType else 0):
            if key in running:
                return running[key]
        is_between = type(inner) in (tuple, map, filter, *_WITH_A_POSITION)
        if is_between and (found := _reads(inner, running, depth - 1)) is not None:
            return found and type(inner) is not filter
    return None
