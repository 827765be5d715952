"""What CPython's own objects hold, but offer no way to read or set: a frame's variables, its loops, a function's cache.

Whatever is written here is read back by a resume's comparison, so an interpreter that differs makes a run `inexact`.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from typing import Any

# Until Python 3.13, `f_locals` is a copy of a function's variables.
LOCALS_ARE_A_COPY = sys.version_info < (3, 13)
_WORD = ctypes.sizeof(ctypes.c_void_p)


def variables_of(frame: types.FrameType) -> dict[str, Any]:
    held = frame.f_locals
    found = {name: each for name, each in list(held.items()) if each is not held}
    drop_copy(frame, held)
    return found


def is_function(frame: types.FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def drop_copy(frame: types.FrameType, held: dict[str, Any]) -> None:
    """It would keep this step's activations in memory. But it is also what `locals()` has given the script."""
    if LOCALS_ARE_A_COPY and is_function(frame) and "locals" not in frame.f_code.co_names:
        held.clear()


def write_locals(frame: types.FrameType, values: Mapping[str, Any]) -> None:
    held = frame.f_locals
    for name, value in values.items():
        held[name] = value
    if LOCALS_ARE_A_COPY:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _running_with_cells() -> Iterator[types.FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code.co_cellvars)


def variable_in(cell: Any) -> tuple[str, str] | None:
    """Return the running function and its variable, if that is what a closure's cell holds."""
    with contextlib.suppress(ValueError):  # it is empty
        value, probe = cell.cell_contents, object()
        for frame in _running_with_cells():
            names = [name for name in frame.f_code.co_cellvars if variables_of(frame).get(name, probe) is value]
            for name in names:
                cell.cell_contents = probe
                is_its, cell.cell_contents = variables_of(frame).get(name) is probe, value
                if is_its:
                    return frame.f_code.co_name, name
    return None


def cell_of(function: str, name: str) -> Any:
    """The reverse. Return None if no such function is running."""
    frames = (each for each in _running_with_cells() if each.f_code.co_name == function)
    for frame in (frame for frame in frames if name in frame.f_code.co_cellvars):
        before, probe = variables_of(frame).get(name), object()
        write_locals(frame, {name: probe})
        cells = [each for each in gc.get_referrers(probe) if type(each) is types.CellType]
        write_locals(frame, {name: before})
        return next(iter(cells), None)
    return None


def replace_reference(holder: Any, old: Any, new: Any) -> None:
    """Make the first pointer to `old` within `holder` point to `new`. The collector confirms that it is a reference."""
    if (count := sum(each is old for each in gc.get_referents(holder))) == 0 or old is new:
        return
    words = (ctypes.c_size_t * (holder.__sizeof__() // _WORD)).from_address(id(holder))
    for place in [place for place, word in enumerate(words) if word == id(old)]:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(new))
        words[place] = id(new)
        if sum(each is old for each in gc.get_referents(holder)) < count:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(old))
            return
        words[place] = id(old)  # it was left over, above the top of the stack
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(new))


def _holder_of_stack(generator: Any) -> Any:
    return generator if sys.version_info >= (3, 11) else generator.gi_frame


def locals_of(generator: Any) -> dict[str, Any]:
    variables = dict(held := generator.gi_frame.f_locals)
    if LOCALS_ARE_A_COPY and "locals" not in generator.gi_code.co_names:
        held.clear()  # it would keep a batch in memory
    return variables


def loops_of(generator: Any) -> list[Any]:
    """Return the iterators of the `for` and `yield from` statements that a generator is in, outermost first."""
    found = [each for each in gc.get_referents(_holder_of_stack(generator)) if issubclass(type(each), Iterator)]
    in_cells = (*generator.gi_code.co_cellvars, *generator.gi_code.co_freevars)
    variables = [each for name, each in locals_of(generator).items() if name not in in_cells]
    return found[sum(issubclass(type(each), Iterator) for each in variables) :]  # its variables come first


def write_generator(generator: Any, variables: Mapping[str, Any], loops: list[Any]) -> None:
    """It must be suspended at the same `yield` as the one that had these."""
    olds = loops_of(generator)
    write_locals(generator.gi_frame, dict.fromkeys(variables))  # so that only the stack refers to its iterators
    for old, new in zip(olds, loops, strict=True):
        replace_reference(_holder_of_stack(generator), old, new)
    write_locals(generator.gi_frame, variables)


def function_of(generator: Any) -> Any:
    code = generator.gi_code
    # Before Python 3.11 it does not hold its function. Which of several closures made it cannot be told there.
    near = gc.get_referents(generator) if sys.version_info >= (3, 11) or code.co_freevars else gc.get_referrers(code)
    functions = (each for each in near if type(each) is types.FunctionType)
    return next((each for each in functions if each.__code__ is code), None)


@functools.cache
def _keywords_follow() -> object:
    cached: Any = functools.cache(dict)
    cached(name=None)
    return next(iter(_table_of(cached)))[0]


def _table_of(cached: Any) -> dict[Any, Any]:
    return next(each for each in gc.get_referents(cached) if type(each) is dict and each is not vars(cached))


def cached_results(cached: Any) -> dict[Any, Any]:
    """Return an `lru_cache`'s results, oldest first, by their positional arguments and their keywords."""
    held, parameters = gc.get_referents(cached), cached.cache_parameters()
    if parameters["maxsize"] is None:
        pairs = list(_table_of(cached).items())
    else:  # each link of its list shows its key and its result, and in some versions its type
        end = next(place for place, each in enumerate(held) if each is _table_of(cached))
        links = [each for each in held[:end] if getattr(each, "__name__", "") != "_lru_list_elem"]
        links = links[len(links) % 2 :]
        pairs = list(zip(links[::2], links[1::2], strict=True))
    return {_arguments_in(key, parameters["typed"]): result for key, result in pairs}


def _arguments_in(key: Any, is_typed: bool) -> tuple[Any, Any]:
    if type(key) is not tuple:
        return (key,), ()
    mark = next((place for place, each in enumerate(key) if each is _keywords_follow()), None)
    if mark is None:
        return key[: len(key) // 2] if is_typed else key, ()
    rest = key[mark + 1 :]
    rest = rest[: (len(rest) - mark) // 3 * 2] if is_typed else rest
    return key[:mark], tuple(zip(rest[::2], rest[1::2], strict=True))


def fill_cache(cached: Any, results: Mapping[Any, Any]) -> None:
    """For a moment, the cache calls a function that has the answers."""
    answers, function = iter(results.values()), cached.__wrapped__

    def answer(*_: Any, **__: Any) -> Any:
        return next(answers)

    cached.cache_clear()
    replace_reference(cached, function, answer)
    try:
        for arguments, keywords in results:
            cached(*arguments, **dict(keywords))
    finally:
        replace_reference(cached, answer, function)
