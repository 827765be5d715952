"""Put marks on the loops that may be training, as their module is compiled. Files, lines and variables stay.

    try:                                    enter(site)
        for x in enter(site, ITEMS):        try:
            breaking(); break                   while (no_heads or head()) and TEST:
            return returning(VALUE)                 ...
        else:
            if ended(site): THE LOOP'S OWN ELSE
            elif had_returned(): return had_returned().pop()
    finally:
        leave(site)

Names only choose what is worth marking. Which loops train is seen at an optimizer's step, and one that was missed is
marked from the next start on.
"""

import ast
import dis
import functools
import importlib.machinery
import inspect
import re
import runpy
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeVar

from hpcjobs.debug import ignoring
from hpcjobs.libraries.patching import around
from hpcjobs.training.frameworks.loop import marks
from hpcjobs.training.rank.own_code import is_scripts_module

Node = TypeVar("Node", bound=ast.AST)
Function = ast.FunctionDef | ast.AsyncFunctionDef
_TRAINS = re.compile(r"(?i)backward|step|train|epoch|optim|(^|_)fit|^opt$")
_COMPILERS = re.compile(r"(?i)jit|compile|script|vectorize|kernel")  # some read a function's bytecode
_JUMPS_BACK = {number for name, number in dis.opmap.items() if "BACKWARD" in name or name == "JUMP_ABSOLUTE"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)

_unmarked: dict[str, set[str]] | None = None  # by module, the functions that were missed; None while marking is off
names_should_stop = False  # a marked module names ours, which it may ask only now and then


def install(unmarked: Iterable[str]) -> None:
    global _unmarked
    _unmarked = {}
    for module, _, function in (each.partition(":") for each in unmarked):
        _unmarked.setdefault(module, set()).add(function)
    marks.install()
    for module in _unmarked.keys() & sys.modules.keys():
        _mark_imported(module)

    @around(importlib.machinery.SourceFileLoader, "get_code")
    def on_import(get: Callable[..., Any], loader: Any, name: str) -> Any:
        return with_marks(get(loader, name), name)

    @around(runpy, "_get_code_from_file")
    def as_main(get: Callable[..., Any], *args: Any) -> Any:
        """That is how multiprocessing runs the script in a process of `mp.spawn`."""
        found = get(*args)
        return (with_marks(found[0], "__main__"), *found[1:]) if type(found) is tuple else with_marks(found, "__main__")


def _mark_imported(module: str) -> None:
    """The launcher has imported it ahead of the script."""
    with ignoring(AttributeError, ImportError):  # it has no source
        plain = sys.modules[module].__loader__.get_code(module)  # type: ignore[union-attr]
        marked = {(each.co_name, each.co_firstlineno): each for each in _codes_in(with_marks(plain, module))}
        held = list(vars(sys.modules[module]).values())
        held += [each for cls in held if isinstance(cls, type) for each in vars(cls).values()]
        for function in (inspect.unwrap(each) for each in held if type(each) is FunctionType):
            code = getattr(function, "__code__", None)
            if code and code.co_filename == plain.co_filename and code.co_name in (_unmarked or {})[module]:
                function.__code__ = marked.get((code.co_name, code.co_firstlineno), code)


def with_marks(code: CodeType, module: str) -> CodeType:
    """Python's cache never gets marked code."""
    global names_should_stop
    if _unmarked is None or not (module in _unmarked or (module in sys.modules and is_scripts_module(module))):
        return code
    missed, codes = _unmarked.get(module, set()), list(_codes_in(code))
    training = _names_that_train(codes)
    likely = (each for each in codes if _may_train(each, training) and not _JUMPS_BACK.isdisjoint(each.co_code[::2]))
    if functions := missed | {each.co_name for each in likely}:
        names_should_stop |= {"hpcjobs", "should_stop"} <= {name for each in codes for name in each.co_names}
        # Too many blocks within each other are a syntax error. Any warning has been given once.
        with ignoring(OSError, SyntaxError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with open(code.co_filename, "rb") as source:
                tree = ast.parse(source.read(), code.co_filename)
            if _Marker(functions, training, missed).mark(tree):
                return compile(tree, code.co_filename, "exec", dont_inherit=True)
    return code


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _codes_in(constant)


@functools.cache
def _sounds_like_training(name: str) -> bool:
    return bool(_TRAINS.search(name))


def _may_train(code: CodeType, training: set[str]) -> bool:
    names = (*code.co_names, *code.co_freevars, *code.co_varnames)
    return any(map(_sounds_like_training, names)) or not training.isdisjoint(names)


def _names_that_train(codes: list[CodeType]) -> set[str]:
    """Return those of a module's functions and classes that lead to `backward` or `step`."""
    found = {"backward", "step"}
    while new := {each.co_name for each in codes if not found.isdisjoint(each.co_names + each.co_freevars)} - found:
        found |= new
    return found - {"__init__"}


class _Marker:
    def __init__(self, functions: set[str], training: set[str], missed: Collection[str]) -> None:
        self._functions, self._training, self._missed = functions, training, missed
        self._count = 0

    def mark(self, tree: ast.Module) -> bool:
        """Return whether there was anything to mark."""
        self._scope(tree, "<module>", "")
        return self._count > 0

    def _scope(self, scope: ast.Module | ast.ClassDef | Function, name: str, path: str) -> None:
        statements = list(_statements_in(scope.body))
        for each in statements:
            if isinstance(each, Function | ast.ClassDef) and not _is_compiled(each):
                self._scope(each, each.name, f"{path}{each.name}.")
        loops = [each for each in statements if isinstance(each, ast.For | ast.While)]
        if not loops or name not in self._functions or isinstance(scope, ast.ClassDef | ast.AsyncFunctionDef):
            return
        # A generator's loops are part of its state, like its variables.
        if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in _nodes_in(scope.body)):
            return
        chosen = {loop: f"{path}{n}" for n, loop in enumerate(loops) if name in self._missed or self._trains(loop)}
        self._count += len(chosen)
        if chosen:
            scope.body = _rewritten(scope.body, chosen, None, False)

    def _trains(self, loop: ast.For | ast.While) -> bool:
        if isinstance(loop, ast.For) and "epoch" in ast.unparse(loop.target):
            return True
        for call in (node for node in _nodes_in([loop]) if isinstance(node, ast.Call)):
            called = _last_name(call.func)
            given = (_last_name(each) for each in (*call.args, *(keyword.value for keyword in call.keywords)))
            if called in self._training or _sounds_like_training(called) or any("optim" in each for each in given):
                return True
        return False


def _is_compiled(definition: Function | ast.ClassDef) -> bool:
    decorators = (ast.unparse(getattr(each, "func", each)) for each in definition.decorator_list)
    return definition.name == "forward" or any(map(_COMPILERS.search, decorators))


def _last_name(node: ast.expr) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _blocks_of(statement: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    if not isinstance(statement, _SCOPES):
        for part in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            yield from ((part, field) for field in ("body", "orelse", "finalbody") if getattr(part, field, None))


def _statements_in(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Leave out what functions and classes hold."""
    for statement in block:
        yield statement
        for part, field in _blocks_of(statement):
            yield from _statements_in(getattr(part, field))


def _nodes_in(block: list[Any]) -> Iterator[ast.AST]:
    pending = list(block)
    for node in pending:
        yield node
        pending += () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)


def _rewritten(
    block: list[ast.stmt], chosen: dict[Any, str], innermost: ast.stmt | None, is_inside: bool
) -> list[ast.stmt]:
    """`innermost` is the loop that a `break` would leave. `is_inside` says that a marked one is around the block."""
    result: list[ast.stmt] = []
    for statement in block:
        site = _site_of(statement, chosen[statement]) if statement in chosen else None
        for part, field in _blocks_of(statement):
            is_body = isinstance(statement, ast.For | ast.While) and field == "body"
            around_it = (statement, is_inside or site is not None) if is_body else (innermost, is_inside)
            setattr(part, field, _rewritten(getattr(part, field), chosen, *around_it))
        if isinstance(statement, ast.Break) and innermost in chosen:
            result.append(_at(statement, ast.Expr(_call(statement, marks.breaking))))
        elif isinstance(statement, ast.Return) and is_inside:
            statement.value = _call(statement, marks.returning, statement.value or _at(statement, ast.Constant(None)))
        result += _marked(statement, site) if site and isinstance(statement, ast.For | ast.While) else [statement]
    return result


def _site_of(loop: Any, name: str) -> marks.Site:
    leaving = (ast.Break, ast.Continue, ast.Return, ast.Raise, ast.Assert)
    lines = (each.lineno for each in _statements_in(loop.body) if isinstance(each, leaving))
    return name, loop.lineno, min(lines, default=sys.maxsize)


def _marked(loop: ast.For | ast.While, site: marks.Site) -> list[ast.stmt]:
    header = loop.iter if isinstance(loop, ast.For) else loop.test

    def call(function: Callable[..., Any], *more: ast.expr) -> ast.expr:
        return _call(header, function, _at(header, ast.Constant(site)), *more)  # type: ignore[arg-type]

    first: list[ast.stmt] = []
    if isinstance(loop, ast.For):
        loop.iter = call(marks.enter, loop.iter)
    else:
        first.append(_at(header, ast.Expr(call(marks.enter))))
        head = ast.BoolOp(ast.Or(), [_at(header, ast.Name(marks.NO_HEADS, ast.Load())), _call(header, marks.head)])
        loop.test = _at(header, ast.BoolOp(ast.And(), [_at(header, head), loop.test]))
    instead: list[ast.stmt] = []
    if any(isinstance(each, ast.Return) for each in _statements_in(loop.body)):
        pop = _at(header, ast.Attribute(_call(header, marks.had_returned), "pop", ast.Load()))
        again: ast.stmt = _at(header, ast.Return(_at(header, ast.Call(pop, [], []))))
        instead.append(_at(header, ast.If(_call(header, marks.had_returned), [again], [])))
    loop.orelse = [_at(header, ast.If(call(marks.ended), loop.orelse or [_at(header, ast.Pass())], instead))]
    return [*first, _at(loop, ast.Try([loop], [], [], [_at(header, ast.Expr(call(marks.leave)))]))]


def _call(where: ast.AST, function: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
    return _at(where, ast.Call(_at(where, ast.Name(marks.name_of(function), ast.Load())), list(arguments), []))


def _at(where: ast.AST, node: Node) -> Node:
    return ast.copy_location(node, where)
