"""Which of the earlier attempts' fits is this one?

Usually the one in the same position. But a script may skip work whose result it finds on disk, as in
`if exists(f"fold{k}.pt"): continue`, and the next fold must not be handed a finished one's weights.
So a call is also known by its place in the script and the values of the loops around it.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import re
import traceback
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any


def choose_number(call: str, expected: int, earlier: Mapping[int, str], finished: Collection[int]) -> int:
    same_call = [number for number, known in earlier.items() if known == call and number >= expected]
    if same_call:
        return min(same_call)
    while expected in earlier and expected in finished:
        expected += 1
    return expected


def identify_call(code: Path, is_of_an_old_run: bool) -> str:
    """Return a fingerprint of how the code snapshot under `code` came to make the current call."""
    places = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if Path(frame.f_code.co_filename).is_relative_to(code):
            places.append(_place(frame, is_of_an_old_run))
    return hashlib.blake2b(repr(places).encode(), digest_size=8).hexdigest()


def _place(frame: FrameType, is_of_an_old_run: bool) -> list[Any]:
    """Run folders hold digests of this, so it goes by lines."""
    line = frame.f_lineno
    around = list(_statements_around(parsed(frame.f_code.co_filename), line))
    # `if resuming: fit(ckpt_path=…) else: fit()` is one fit, whichever branch an attempt takes.
    line = next((node.lineno for node in around if isinstance(node, ast.If) and node.orelse), line)
    # A loop that is only being entered has the value that an earlier one left, unless an attempt has skipped that.
    loops = [node for node in around if isinstance(node, ast.For)]
    loops = [
        node
        for node in loops
        if is_of_an_old_run or frame.f_lineno > (node.iter.end_lineno or 0) or node.body[0].lineno == frame.f_lineno
    ]
    targets = [name for node in loops for name in ast.walk(node.target)]
    values = [frame.f_locals.get(name.id) for name in targets if isinstance(name, ast.Name)]
    return [frame.f_code.co_name, line, [value for value in values if isinstance(value, int | float | str)]]


def statement_at(frame: FrameType) -> ast.stmt | None:
    """Return the innermost statement that a frame is running."""
    return next(reversed(list(_statements_around(parsed(frame.f_code.co_filename), frame.f_lineno))), None)


def loops_at(frame: FrameType) -> list[ast.For | ast.While]:
    """Return the loops of its own function that a frame is in, outermost first."""
    loops: list[ast.For | ast.While] = []
    for each in _statements_around(parsed(frame.f_code.co_filename), frame.f_lineno):
        if isinstance(each, ast.FunctionDef | ast.ClassDef):
            loops = []
        elif isinstance(each, ast.For | ast.While) and frame.f_lineno <= (each.body[-1].end_lineno or 0):
            loops.append(each)
    return loops


def is_expected(error: BaseException, frame: FrameType | None) -> bool:
    """Return whether a `try` around this frame, or around a caller, names the error's very class."""
    for each, line in traceback.walk_stack(frame):
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # it has no source
            for node in _statements_around(parsed(each.f_code.co_filename), line):
                is_inside = isinstance(node, ast.Try) and line <= (node.body[-1].end_lineno or 0)
                types = [one.type for one in getattr(node, "handlers", ()) if is_inside and one.type]
                if any(type(error).__name__ in re.findall(r"\w+", ast.unparse(one)) for one in types):
                    return True
    return False


def _statements_around(node: ast.AST, line: int) -> Iterator[ast.stmt]:
    """Yield the statements that hold a line, outermost first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and child.lineno <= line <= (child.end_lineno or 0):
            yield child
            yield from _statements_around(child, line)


@functools.cache
def parsed(path: str) -> ast.AST:
    return ast.parse(Path(path).read_bytes())
