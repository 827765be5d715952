"""Fill a job file's values with Jinja's sandbox. A value is text, but counts as the number or truth that it spells."""

import functools
import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hpcjobs.errors import InputError, did_you_mean

if TYPE_CHECKING:
    import jinja2

MAX_VALUE_LENGTH = 100_000  # Linux takes no argument or variable much longer
# Jinja would read the name `batch-size` as a subtraction.
PLAIN = re.compile(r"\{\{\s*([\w.-]+)\s*\}\}")
TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}", re.DOTALL)
_TRUTHS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}
_TOO_LONG = f"a value grows to over {MAX_VALUE_LENGTH} characters; keep it in a file instead"


class _AsWritten:
    text: str

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__

    def __eq__(self, other: object) -> bool:
        return self.text == other if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.text)


class _Whole(_AsWritten, int):
    pass


class _Real(_AsWritten, float):
    pass


def _typed(text: str) -> object:
    value: _AsWritten
    if text.lower() in _TRUTHS or re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        value = _Whole(_TRUTHS.get(text.lower(), text))
    elif len(text) < 40 and re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", text):
        value = _Real(text)
    else:
        return text
    value.text = text
    return value


@functools.cache
def _sandbox() -> "jinja2.Environment":
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Sandbox(ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset(("*", "**"))

        def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
            if operator == "*" and not all(isinstance(each, int | float) for each in (left, right)):
                raise TypeError(f"{left!r} * {right!r} is not a product of numbers")
            return super().call_binop(context, operator, left, right) if operator == "*" else _power(left, right)

    # `${#list}` is no comment. No value holds a NUL.
    unused = {"comment_start_string": "\0", "comment_end_string": "\0\0"}
    sandbox = Sandbox(undefined=StrictUndefined, keep_trailing_newline=True, optimized=False, **unused)
    sandbox.globals.clear()
    sandbox.policies["json.dumps_function"] = lambda value, **how: json.dumps(_with_truths(value), **how)
    return sandbox


def _with_truths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_truths(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_truths, value))
    return bool(value) if isinstance(value, _Whole) and value.text.lower() in _TRUTHS else value


def _power(base: Any, exponent: Any) -> Any:
    float(base) ** exponent  # this overflows at once, where whole numbers would compute for hours
    return base**exponent


@functools.lru_cache(1024)
def _compiled(text: str, odd_names: frozenset[str]) -> "tuple[jinja2.Template, frozenset[str]]":
    """Return the template, and the names that it uses."""
    from jinja2 import TemplateError, meta, nodes

    tree = _sandbox().parse(PLAIN.sub(lambda m: f'{{{{ _all["{m[1]}"] }}}}' if m[1] in odd_names else m[0], text))
    if any(not isinstance(each, nodes.Output | nodes.If) for each in tree.find_all(nodes.Stmt)):
        raise TemplateError("a value may hold expressions and `if`, but no other statement")
    return _sandbox().from_string(tree), frozenset(meta.find_undeclared_variables(tree) - {"_all"}) | odd_names


def names_in(text: str) -> set[str]:
    """Return the placeholders that a value uses. A mistake in it shows when it is filled."""
    return {*PLAIN.findall(text), *re.findall(r"(?<![\w.'\"])[A-Za-z_]\w*", " ".join(TAG.findall(PLAIN.sub("", text))))}


def fill(text: str, known: Mapping[str, str], where: str) -> str:
    if "{{" not in text and "{%" not in text:
        return text
    from jinja2 import TemplateError

    plain = frozenset(name for name in PLAIN.findall(text) if name in known)
    if stage := next((name for name in PLAIN.findall(text) if name.startswith("stages.") and name not in known), None):
        hint = "A stage can use the best, final, outputs and run_dir of the stages that it comes after."
        raise InputError(f"{where}: {{{{ {stage} }}}} is not defined. {hint}")
    try:
        template, names = _compiled(text, plain)
        if missing := sorted(names - known.keys()):
            hint = did_you_mean(missing[0], known) or " Define it under `params`, above its use."
            raise InputError(f"{where}: {{{{ {missing[0]} }}}} is not defined.{hint}")
        filled = ""
        for piece in template.generate({name: _typed(known[name]) for name in names}, _all=known):
            if len(filled := filled + piece) > MAX_VALUE_LENGTH:
                raise InputError(f"{where}: {_TOO_LONG}.")
    except MemoryError:
        raise InputError(f"{where}: {_TOO_LONG}.") from None
    except (
        TemplateError,
        ArithmeticError,
        TypeError,
        ValueError,
        LookupError,
        AttributeError,
        RecursionError,
    ) as error:
        raise InputError(
            f"{where}: {text[:80]!r} cannot be filled in: {str(error).rstrip('.')}. "
            "Put braces that are meant as text between {% raw %} and {% endraw %}."
        ) from None
    return filled
