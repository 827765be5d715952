"""A script's own arguments: writing a swept value in the form that the script takes, and reading values back."""

import ast
import functools
import re
from collections.abc import Mapping, Sequence

from hpcjobs.errors import InputError

_READS_OVERRIDES = re.compile(r"\bhydra\.main\b|\bfrom hydra import\b.*\bmain\b|OmegaConf\.from_cli\b")
_OVERRIDE = re.compile(r"~[\w./@]+|[+~]{0,2}\w[\w./@-]*=.*", re.DOTALL)
_OPTION = re.compile(r"--?[A-Za-z_][\w.+-]*(=.*)?", re.DOTALL)
_SWITCHES = ("store_true", "store_false", "store_const", "BooleanOptionalAction")
MULTIRUN_IN_ONE_RUN = (
    "Hydra's --multirun trains its trials one after another in this one run, and their curves are joined. For a run "
    "each, submit with --sweep KEY=A,B in its place, or run `python SCRIPT -m hydra/launcher=hpcjobs KEY=A,B`."
)


def is_hydra_script(source: str) -> bool:
    return bool(_READS_OVERRIDES.search(source)) and "hydra" in source


def split_values(text: str) -> list[str]:
    """Split at commas, but not at `\\,` or within brackets or quotes: `[1,2],[3]` is two values."""
    values: list[str] = []
    for piece in re.split(r"(?<!\\),", text):
        if values and _is_open(values[-1]):
            values[-1] += f",{piece}"
        else:
            values.append(piece)
    return re.split(r"(?<!\\),", text) if _is_open(values[-1]) else values


def _is_open(text: str) -> bool:
    if text[:1] in ("'", '"'):
        return len(text) < 2 or text[-1] != text[0]
    return sum(map(text.count, "([{")) > sum(map(text.count, ")]}"))


def with_values(args: Sequence[str], values: Mapping[str, str], sources: Sequence[str]) -> list[str]:
    """Return the arguments, followed by the values, so that those win. `sources` are the script and its modules."""
    args = list(args)
    for key, text in values.items():
        if _takes_overrides(key, args, sources):
            # Hydra takes its overrides only in one unbroken row.
            overrides = [place for place, word in enumerate(args, 1) if _OVERRIDE.fullmatch(word)]
            args.insert(max(overrides, default=len(args)), f"{key}={text}")
        else:
            end = args.index("--") if "--" in args else len(args)
            args[end:end] = _as_option(key, text.replace("\\,", ","), sources)
    return args


def with_more(args: Sequence[str], more: Sequence[str], sources: Sequence[str]) -> list[str]:
    """Return the arguments, followed by more. Hydra's overrides join its row of them, wherever that is."""
    joining = list(filter(_OVERRIDE.fullmatch, more)) if any(map(is_hydra_script, sources)) else []
    end = max((place for place, word in enumerate(args, 1) if _OVERRIDE.fullmatch(word)), default=len(args))
    return [*args[:end], *joining, *args[end:], *(word for word in more if word not in joining)]


def _takes_overrides(key: str, args: Sequence[str], sources: Sequence[str]) -> bool:
    if key.startswith("-") or any(word.partition("=")[0] == f"--{key}" for word in args):
        return False
    if re.search(r"^[+~]|[/@]", key) or any(word.startswith(f"{key}=") for word in args):
        return True
    if any(map(_READS_OVERRIDES.search, sources)):
        return not any(f"{quote}--{key}{quote}" in source for source in sources for quote in "'\"")
    # An installed program shows us no source, but its other arguments show their form.
    return bool(args) and all(map(_OVERRIDE.fullmatch, args))


def _as_option(key: str, text: str, sources: Sequence[str]) -> list[str]:
    declared = _declared_options(sources)
    spellings = [key] if key.startswith("-") else [f"--{key}", f"--{key.replace('_', '-')}", f"-{key}"]
    option = next((each for each in spellings if each in declared), spellings[0])
    if declared.get(option) not in _SWITCHES:
        # argparse takes a word such as -1e-3 for another option.
        return [f"{option}={text}"] if text.startswith("-") else [option, text]
    if text.lower() not in ("true", "false"):
        raise InputError(f"--sweep: the script's {option} takes no value; sweep it as {key}=true,false.")
    if text.lower() == "true":
        return [option]
    return [f"--no-{option[2:]}"] if declared[option] == "BooleanOptionalAction" else []


def _declared_options(sources: Sequence[str]) -> dict[str, str]:
    """Return the options that argparse or click is plainly given, each with its action."""
    declared: dict[str, str] = {}
    for source in (each for each in sources if re.search(r"\.(add_argument|option)\(", each)):
        declared |= _options_in(source)
    return declared


@functools.cache
def _options_in(source: str) -> dict[str, str]:
    try:
        calls = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError, RecursionError):
        return {}
    declared: dict[str, str] = {}
    for call in (each for each in calls if getattr(each.func, "attr", "") in ("add_argument", "option")):
        given = {each.arg: ast.unparse(each.value).strip("'").rpartition(".")[2] for each in call.keywords}
        action = "store_true" if given.get("is_flag") == "True" else given.get("action", "")
        declared |= {str(name.value): action for name in call.args if isinstance(name, ast.Constant)}
    return declared


def reads_a_seed(sources: Sequence[str]) -> bool:
    return any(re.search(r"""["']--seed["']|\b(cfg|config)(\.seed\b|(\.get\(|\[)["']seed)""", s) for s in sources)


def values_in(args: Sequence[str]) -> dict[str, str]:
    """Return the arguments by name, as far as their form tells. The others are named by their place."""
    values: dict[str, str] = {}
    option, place = None, 0
    for word in args:
        if _OPTION.fullmatch(word) or (_OVERRIDE.fullmatch(word) and not (option and values[option] == "yes")):
            key, equals, text = word.partition("=")
            values[key.lstrip("-")] = text if equals else "yes"
            option = key.lstrip("-") if word.startswith("-") and not equals else None
        elif option:
            values[option] = word if values[option] == "yes" else f"{values[option]} {word}"
        else:
            place += 1
            values[f"argument {place}"] = word
    return values
