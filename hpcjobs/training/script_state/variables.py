"""The variables of the script's running functions, as one object. A plain loop keeps its state in them."""

import ast
import functools
import inspect
import math
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

from hpcjobs.training.rank.call_identity import parsed
from hpcjobs.training.script_state import interpreter

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_CLOCKS = {each for name in ("time", "monotonic", "perf_counter", "process_time") for each in (name, f"{name}_ns")}


class Variables:
    """A function's variable is named like `main.step`. Temporaries are left out."""

    def __init__(self) -> None:
        self.frames: dict[FrameType, int] = {}  # each with the line from which a resume goes on
        self.left_out: set[str] = set()

    def _by_prefix(self) -> dict[str, FrameType]:
        frames: dict[str, FrameType] = {}
        for frame in self.frames:
            prefix = f"{frame.f_code.co_name}." if interpreter.is_function(frame) else ""
            frames[prefix + "inner." * sum(each.startswith(prefix) for each in frames if prefix)] = frame
        return frames

    def modules(self) -> list[Any]:
        """Return the modules whose own code is running. Their globals count as variables."""
        return [
            sys.modules.get(frame.f_globals["__name__"]) for frame in self.frames if not interpreter.is_function(frame)
        ]

    def read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for prefix, frame in self._by_prefix().items():
            unused = temporaries(frame.f_code, self.frames[frame])
            used = {prefix + name: each for name, each in interpreter.variables_of(frame).items() if name not in unused}
            found |= {name: each for name, each in used.items() if name not in self.left_out}
        return found

    def write(self, name: str, value: Any) -> None:
        function, dot, name = name.rpartition(".")
        if frame := self._by_prefix().get(function + dot):
            interpreter.write_locals(frame, {name: value})
            interpreter.drop_copy(frame, frame.f_locals)


@functools.cache
def temporaries(code: CodeType, line: int) -> frozenset[str]:
    """Return the variables that a loop assigns, and whose value at this line nothing will read, such as logits."""
    scope: Any = parsed(code.co_filename)
    if code.co_flags & inspect.CO_OPTIMIZED:
        functions = (node for node in ast.walk(scope) if isinstance(node, ast.FunctionDef))
        around = [node for node in functions if node.name == code.co_name and node.lineno <= line <= _end(node)]
        if not around:
            return frozenset()
        scope = around[-1]
    in_loops: set[str] = set()
    needed = _read_by_functions(scope.body) | _shared(scope.body)

    def visit(block: list[ast.stmt], assigned: dict[str, list[float]], is_in_loop: bool) -> None:
        """`assigned` has, for a name that is sure to be assigned by now, the lines over which that value is held."""
        assigned, here = dict(assigned), list[list[float]]()
        for statement, blocks in _statements(block):
            for lines in here:
                lines[1] = _end(statement)
            for name in _reads(statement):
                first, last = assigned.get(name, (0, math.inf))
                needed.update([name] if first <= line <= last else [])
            is_loop = isinstance(statement, ast.For | ast.While)
            for inner in blocks:
                targets = (
                    _stored([statement.target]) if isinstance(statement, ast.For) and inner is statement.body else ()
                )
                in_loops.update(targets)
                span: list[float] = [inner[0].lineno, _end(statement)]
                visit(inner, assigned | dict.fromkeys(targets, span), is_in_loop or is_loop)
            if isinstance(statement, ast.Assign):
                here.append([_end(statement) + 1.0, 0])
                assigned |= dict.fromkeys(names := _stored(statement.targets), here[-1])
                in_loops.update(names if is_in_loop else ())

    visit(scope.body, {}, False)
    return frozenset(in_loops - needed)


def names_read_in_training(path: str, lines: Iterable[int]) -> set[str]:
    """Return the names that a file's code may read while it is at these lines: in its functions, and loops there."""
    names: set[str] = set()
    pending = [parsed(path)]
    for node in pending:
        is_running = isinstance(node, ast.stmt) and any(node.lineno <= line <= _end(node) for line in lines)
        is_a_loop = isinstance(node, ast.For | ast.While) and is_running
        if is_a_loop or (isinstance(node, _FUNCTIONS) and not is_running):
            code = node.body if isinstance(node, ast.For) else [node]
            names |= {each.id for each in _walk(code) if isinstance(each, ast.Name)}
        else:
            pending += ast.iter_child_nodes(node)
    return names


def assigned_together(path: str, name: str) -> set[str]:
    """Return the attributes and variables that a file assigns in the same block as this one."""
    blocks = (getattr(node, field, None) for node in ast.walk(parsed(path)) for field in ("body", "orelse"))
    found: set[str] = set()
    for block in (block for block in blocks if isinstance(block, list)):
        targets = _walk(target for statement in block for target in getattr(statement, "targets", ()))
        names = {_name_of(each) for each in targets if isinstance(each, ast.Attribute | ast.Name)}
        found |= names if name in names else set()
    return found


@functools.cache
def timers_in(path: str) -> set[str]:
    """Return the attributes, keys and variables to which a file assigns a clock's reading, or the time since one."""

    def is_timed(value: ast.AST) -> bool:
        subtracted = (
            each.left for each in ast.walk(value) if isinstance(each, ast.BinOp) and isinstance(each.op, ast.Sub)
        )
        return any(isinstance(each, ast.Call) and _name_of(each.func) in _CLOCKS for each in (value, *subtracted))

    pairs: list[tuple[Any, Any]] = []
    for node in ast.walk(parsed(path)):
        pairs += [(target, node.value) for target in node.targets] if isinstance(node, ast.Assign) else []
        pairs += zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else []
    for target, value in pairs:
        pairs += zip(getattr(target, "elts", ()), getattr(value, "elts", ()), strict=False)
    return {_name_of(target) for target, value in pairs if is_timed(value)}


def _name_of(node: Any) -> str:
    node = node.slice if isinstance(node, ast.Subscript) else node
    return str(getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", ""))


def _end(node: ast.stmt) -> int:
    return node.end_lineno or node.lineno


def _statements(block: list[ast.stmt]) -> Iterator[tuple[ast.stmt, list[list[ast.stmt]]]]:
    """Yield each statement with the blocks in it. A `with` block always runs, so it counts as part of this one."""
    for statement in block:
        if isinstance(statement, ast.With):
            yield statement, []
            yield from _statements(statement.body)
        elif not isinstance(statement, _FUNCTIONS):
            parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
            blocks = (getattr(part, field, None) for part in parts for field in ("body", "orelse", "finalbody"))
            yield statement, [each for each in blocks if each]


def _reads(node: ast.AST) -> Iterator[str]:
    """Yield what a statement itself reads, without the statements in it."""
    if isinstance(node, ast.AugAssign):
        yield from _stored([node.target])
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
        yield node.id
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from _reads(child)


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (each for node in nodes for each in ast.walk(node))


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    return {each.id for each in _walk(nodes) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}


def _shared(block: list[ast.stmt]) -> set[str]:
    return {name for each in _walk(block) if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names}


def _read_by_functions(block: list[ast.stmt]) -> set[str]:
    """They may be called at any time."""
    read = set()
    for function in (each for each in _walk(block) if isinstance(each, _FUNCTIONS)):
        statements = function.body if isinstance(function.body, list) else []
        own = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
        own |= _assigned_in(statements)
        read |= {each.id for each in ast.walk(function) if isinstance(each, ast.Name)} - own
    return read


def _assigned_in(block: list[ast.stmt]) -> set[str]:
    names: set[str] = set()
    for statement, blocks in _statements(block):
        names |= _stored(getattr(statement, "targets", ()) or filter(None, [getattr(statement, "target", None)]))
        names = names.union(*map(_assigned_in, blocks))
    return names
