"""A script's own arguments: writing a swept value in the form that the script takes, and reading values back."""

import re
from collections.abc import Mapping, Sequence

from hpcjobs.errors import InputError
from hpcjobs.spec.declared import Declared, dest_of, options_in

_READS_OVERRIDES = re.compile(r"\bhydra\.main\b|\bfrom hydra import\b.*\bmain\b|OmegaConf\.from_cli\b")
_OVERRIDE = re.compile(r"~[\w./@]+|[+~]{0,2}\w[\w./@-]*=.*", re.DOTALL)
_OPTION = re.compile(r"--?[A-Za-z_][\w.+-]*(=.*)?", re.DOTALL)
MULTIRUN_IN_ONE_RUN = (
    "Hydra's --multirun trains its trials one after another in this one run, and their curves are joined. For a run "
    "each, submit with --sweep KEY=A,B in its place, or run `python SCRIPT -m hydra/launcher=hpcjobs KEY=A,B`."
)


def is_hydra_script(source: str) -> bool:
    return bool(_READS_OVERRIDES.search(source)) and "hydra" in source


def reads_overrides(sources: Sequence[str]) -> bool:
    return any(map(_READS_OVERRIDES.search, sources))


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
            args[:end] = _with_option(args[:end], key, text.replace("\\,", ","), options_in(sources))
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
    if reads_overrides(sources):
        return not any(f"{quote}--{key}{quote}" in source for source in sources for quote in "'\"")
    if any(option.dest == dest_of(key) for option in options_in(sources).values()):
        return False
    # Where the source does not tell, the other arguments show their form.
    return bool(args) and all(map(_OVERRIDE.fullmatch, args))


def _with_option(args: list[str], key: str, text: str, declared: Mapping[str, Declared]) -> list[str]:
    spellings = [key] if key.startswith("-") else [f"--{key}", f"--{key.replace('_', '-')}", f"-{key}"]
    by_dest = (flag for flag, option in declared.items() if option.dest == key)
    flag = next((each for each in (*spellings, *by_dest) if each in declared), spellings[0])
    option = declared.get(flag, Declared(key))
    if option.sets is None:
        text = option.spellings.get(text.lower(), text)
        # argparse takes a word such as -1e-3 for another option.
        return [*args, f"{flag}={text}"] if text.startswith("-") else [*args, flag, text]
    if text.lower() not in ("true", "false"):
        raise InputError(f"--sweep: the script's {flag} takes no value; sweep it as {key}=true,false.")
    wanted = text.lower() == "true"
    if dest_of(key) != option.dest:  # as `no_amp` is for `amp`, and then true means that the switch is given
        wanted = wanted == option.sets
    switches = {name: each.sets for name, each in declared.items() if each.dest == option.dest}
    setting_it = [name for name in (flag, *switches) if switches[name] == wanted]
    if not setting_it and option.default != wanted:
        raise InputError(
            f"--sweep: no argument gives the script {key}={text}, as that is not the default of {flag}. "
            "Declare the option with action=argparse.BooleanOptionalAction."
        )
    return [*(word for word in args if _in_full(word, declared) not in switches), *setting_it[:1]]


def _in_full(word: str, declared: Mapping[str, Declared]) -> str:
    """argparse takes the start of an option for the whole."""
    matches = [flag for flag in declared if flag.startswith(word)] if word.startswith("--") else []
    return matches[0] if len(matches) == 1 else word


def names_set_by(args: Sequence[str], sources: Sequence[str]) -> list[str | None]:
    """Return, for each word that holds a value, the name of what it sets. A later value for that name replaces it."""
    declared = options_in(sources)

    def name(before: str, word: str) -> str | None:
        flag, _, value = word.partition("=") if _OPTION.fullmatch(word) else (before, "", word)
        if _OVERRIDE.fullmatch(value):
            return dest_of(value.partition("=")[0].lstrip("+~"))
        if not value or "=" in flag or not _OPTION.fullmatch(flag):
            return None
        # LightningCLI merges its config files, and `--callbacks+` adds to a list.
        may_add_up = flag.endswith("+") or value.endswith((".yaml", ".yml", ".json"))
        option = declared.get(_in_full(flag, declared), Declared(dest_of(flag), adds_up=may_add_up))
        return None if option.adds_up else option.dest

    return list(map(name, ["", *args], args))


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
