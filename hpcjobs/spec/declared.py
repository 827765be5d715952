"""The arguments that a script declares, as far as its source shows them."""

import ast
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

# These make options of a function's parameters or a class's fields: Fire, Typer, tyro, jsonargparse, transformers.
_MAKES_OPTIONS = re.compile(r"(^|\.)(Fire|CLI|auto_cli|HfArgumentParser|TrlParser)$|^(typer\.run|tyro\.cli)$")
_DECLARES = re.compile(r"\.(add_argument|option|command)\(|DEFINE_|Fire|CLI|auto_cli|Parser|typer|tyro")
# With type=bool, argparse takes any text but an empty one as true. Fire takes `false` as a text, which is true too.
_FOR_TYPE_BOOL = dict.fromkeys(("false", "0", "no"), "")
_FOR_FIRE = {"true": "True", "false": "False"}


class Declared(NamedTuple):
    """One option, such as `--lr`."""

    dest: str  # the name under which the script gets the value
    sets: bool | None = None  # what a switch sets it to
    default: bool | None = None  # of a switch; None if the script computes it
    adds_up: bool = False  # it may be given several times
    spellings: Mapping[str, str] = {}  # of values that it would misread as they are typed
    as_default: str | None = None  # a value that changes nothing; only argparse's, where the source shows one


def dest_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def options_in(sources: Sequence[str]) -> dict[str, Declared]:
    """Return the options by flag. The script comes first among the sources, and outranks its modules."""
    return {flag: option for source in reversed(sources) for flag, option in _options_in(source).items()}


@functools.cache
def _options_in(source: str) -> dict[str, Declared]:
    try:
        nodes = list(ast.walk(ast.parse(source))) if _DECLARES.search(source) else []
    except (SyntaxError, ValueError, RecursionError):
        return {}
    calls = [(ast.unparse(node.func), node) for node in nodes if isinstance(node, ast.Call)]
    defaults = {k.arg: k.value for name, call in calls if name.endswith(".set_defaults") for k in call.keywords}
    spellings = _FOR_FIRE if any(name.endswith("Fire") for name, _ in calls) else {}
    options = {f"--{name}": Declared(name, spellings=spellings) for name in _fields(nodes, calls)}
    for name, call in calls:
        texts = [each.value for each in call.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        if name.endswith((".add_argument", ".option")):
            options |= _of_call(call, texts, defaults)
        elif "DEFINE_bool" in name and texts:  # Abseil
            options |= {f"--{texts[0]}": Declared(texts[0], True), f"--no{texts[0]}": Declared(texts[0], False)}
        elif "DEFINE_" in name and texts:
            options[f"--{texts[0]}"] = Declared(texts[0])
    return options


def _of_call(call: ast.Call, texts: list[str], defaults: dict[str | None, ast.expr]) -> dict[str, Declared]:
    given = {each.arg: ast.unparse(each.value).strip("'").rpartition(".")[2] for each in call.keywords}
    flags = [text.partition("/")[0].strip() for text in texts if text.startswith("-")]
    opposites = [text.partition("/")[2].strip() for text in texts if "/" in text]  # click's --amp/--no-amp
    if not flags:
        return {}
    action = given.get("action", "")
    dest = dest_of(next((flag for flag in flags if flag.startswith("--")), flags[0]))
    if action != "store_const":  # whose switches share a dest, but not a meaning
        dest = given.get("dest") or dest
    if action == "BooleanOptionalAction":
        opposites = [f"--no-{flag[2:]}" for flag in flags if flag.startswith("--")]
    if not (opposites or action in ("store_true", "store_false", "store_const") or given.get("is_flag") == "True"):
        adds_up = action in ("append", "extend") or given.get("multiple") == "True"
        is_argparse = ast.unparse(call.func).endswith(".add_argument")
        spellings = _FOR_TYPE_BOOL if is_argparse and given.get("type") == "bool" else {}
        node = next((each.value for each in call.keywords if each.arg == "default"), None)
        value = node.value if isinstance(node, ast.Constant) and dest not in defaults else None
        is_typed = isinstance(value, str) or (type(value) in (int, float) and "type" in given)
        as_default = str(value) if is_argparse and is_typed and not given.keys() & {"action", "nargs"} else None
        return dict.fromkeys(flags, Declared(dest, adds_up=adds_up, spellings=spellings, as_default=as_default))
    sets = action != "store_false"
    written = ast.unparse(defaults[dest]) if dest in defaults else given.get("default", str(not sets))
    default = (
        False if action == "store_const" else {"True": True, "False": False, "None": False, "0": False}.get(written)
    )
    switch = Declared(dest, sets, default)
    return dict.fromkeys(flags, switch) | dict.fromkeys(opposites, switch._replace(sets=False))


def _fields(nodes: list[ast.AST], calls: list[tuple[str, ast.Call]]) -> Iterator[str]:
    """Yield the parameters and fields that a library turns into options."""
    makers = [call for name, call in calls if _MAKES_OPTIONS.search(name)]
    named = {word for call in makers for each in call.args for word in re.findall(r"\w+", ast.unparse(each))}
    for node in nodes:
        if isinstance(node, ast.ClassDef) and node.name in named:
            yield from (ast.unparse(each.target) for each in node.body if isinstance(each, ast.AnnAssign))
        elif isinstance(node, ast.FunctionDef):
            is_command = any(re.match(r"(?!click\.)\w+\.command\(", ast.unparse(each)) for each in node.decorator_list)
            if is_command or node.name in named:
                yield from (each.arg for each in (*node.args.args, *node.args.kwonlyargs))
