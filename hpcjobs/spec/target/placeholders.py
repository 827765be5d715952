"""Whether a job file passes a parameter on, so that its value reaches the run."""

import re
from collections.abc import Sequence

from hpcjobs.spec.settings import Settings
from hpcjobs.spec.target.arguments import names_set_by

_LISTS = ("args", "prepare", "on_end", "restart_args", "stage_in", "stage_out", "container_mounts")


def placeholders_of(name: str, settings: Settings) -> re.Pattern[str]:
    """Match the placeholder of that name, and those of the parameters that are made from it."""

    def any_of(names: list[str]) -> re.Pattern[str]:
        return re.compile(r"\{\{\s*(" + "|".join(map(re.escape, names)) + r")\s*\}\}")

    names = [name]
    for other, text in settings.values.get("params", {}).items():
        if other not in settings.literal_params and any_of(names).search(text):
            names.append(other)
    return any_of(names)


def uses(name: str, settings: Settings) -> list[str]:
    """Return the values that hold the parameter."""
    given = settings.values
    texts = [text for key in _LISTS for text in given.get(key, [])]
    texts += [text for key, text in given.get("env", {}).items() if key not in settings.literal_env]
    found = list(filter(placeholders_of(name, settings).search, texts))
    return [*found, given["template"]] if given.get("template") else found  # which sees all parameters


def replaced_argument(name: str, settings: Settings, later: Sequence[str], sources: Sequence[str]) -> str | None:
    """Return the script's argument that would pass the parameter on, if one of the `later` arguments sets it anew."""
    written, pattern = settings.values.get("args", []), placeholders_of(name, settings)
    names = names_set_by([*written, *later], sources)
    set_again = set(names[len(written) :]) - {None}
    replaced = [
        (word, its) for word, its in zip(written, names, strict=False) if its in set_again and pattern.search(word)
    ]
    for word, its_name in replaced:
        # `--out runs/{{ lr }}` may be replaced, as long as something else passes the value on.
        if word.rpartition("=")[2].strip("{} ") == name or len(replaced) == len(uses(name, settings)):
            return its_name
    return None
