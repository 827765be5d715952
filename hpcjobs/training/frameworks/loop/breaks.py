"""A loop that the script leaves with `if CONDITION: break`, and what it takes to go on from there.

`submit --continue` may have raised the limit in the condition. So a checkpoint is saved at the break, and a run that
continues from it tests the condition again.
"""

import ast
from collections.abc import Iterable
from types import FrameType
from typing import Any

from hpcjobs.training.frameworks.loop import callers
from hpcjobs.training.rank.call_identity import statement_at

# For a checkpoint, in plain values.
Break = dict[str, Any]
_WITHOUT_EFFECTS = ("print", "len", "min", "max", "int", "float", "abs", "round")


def describe(loop: ast.For | ast.While, frame: FrameType, has_worked: bool | None) -> Break | None:
    """Return the `break` that the script is running. Return None if the loop cannot go on from it.

    After the turn's work the loop would go on with the next turn. Before it, the same turn would begin again.
    `has_worked` is None where no optimizer tells.
    """
    if loop.orelse or not isinstance(statement := statement_at(frame), ast.Break):
        return None
    guard = next((each for each in ast.walk(loop) if isinstance(each, ast.If) and statement in each.body), None)
    if guard is None or (sides := _around(guard, loop.body)) is None:
        return None
    if has_worked is None and all(sides):
        return None
    is_after_work = bool(sides[0]) if has_worked is None else has_worked
    flags = dict(filter(None, map(_as_flag, guard.body)))
    # What one longer run would have run in another way: never, or else once.
    uneven = [each for each in guard.body if not _as_flag(each)]
    uneven += [*guard.orelse, *sides[1]] if is_after_work else sides[0]
    if any(isinstance(node, ast.AugAssign) for node in _walk(uneven)):
        return None  # a count would be wrong
    # A checkpoint leaves out what the loop assigns before it reads it, such as its index.
    assigned = {node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    read = {node.id for node in ast.walk(guard.test) if isinstance(node, ast.Name)}
    values = {name: frame.f_locals.get(name) for name in read & assigned}
    # A flag was computed from the old limit.
    compares = any(isinstance(node, ast.Compare) for node in ast.walk(guard.test))
    is_testable = compares and not _has_effects([guard.test]) and bool not in map(type, values.values())
    return {
        "line": statement.lineno,
        "is_after_work": is_after_work,
        "condition": ast.unparse(guard.test) if is_testable else None,
        "values": {name: each for name, each in values.items() if isinstance(each, int | float)},
        "flags": flags,
        "is_even": not _has_effects(uneven),
    }


def still_holds(left: Break, frame: FrameType) -> bool | None:
    """Test the condition, once the script's state is restored. Return None if that cannot be done."""
    try:
        return bool(eval(left["condition"], frame.f_globals, {**frame.f_locals, **left["values"]}))
    except Exception:  # it has none, or reads what no checkpoint holds
        return None


def is_made_in_its_header(frames: dict[FrameType, int]) -> bool:
    """Return whether the `for` itself calls `steps`. Then no variable keeps `break` from closing our iterator."""
    loop = callers.for_statement(frames)
    return loop is not None and any(getattr(node, "attr", None) == "steps" for node in ast.walk(loop.iter))


def _around(target: ast.stmt, block: list[ast.stmt]) -> tuple[list[ast.stmt], list[ast.stmt]] | None:
    """Return the statements of a block that run before and after one in it."""
    for number, statement in enumerate(block):
        found = (list[ast.stmt](), list[ast.stmt]()) if statement is target else None
        if not found and isinstance(statement, ast.If | ast.With):
            found = _around(target, statement.body) or _around(target, getattr(statement, "orelse", []))
        if found:
            return [*block[:number], *found[0]], [*found[1], *block[number + 1 :]]
    return None


def _as_flag(statement: ast.stmt) -> tuple[str, bool] | None:
    """Such as `done = True`, which makes an outer loop end too."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=bool(value))):
            return name, value
    return None


def _has_effects(code: Iterable[ast.AST]) -> bool:
    return any(
        isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) not in _WITHOUT_EFFECTS)
        for node in _walk(code)
    )


def _walk(code: Iterable[ast.AST]) -> Iterable[ast.AST]:
    return (node for each in code for node in ast.walk(each))
