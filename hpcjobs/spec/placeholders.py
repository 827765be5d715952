"""Whether a job file passes a parameter on, so that its value reaches the run."""

from collections.abc import Callable, Sequence

from hpcjobs.spec.arguments import names_set_by
from hpcjobs.spec.filling import names_in
from hpcjobs.spec.settings import Settings

_LISTS = ("args", "prepare", "on_end", "restart_args", "stage_in", "stage_out", "container_mounts")


def holding(name: str, settings: Settings) -> Callable[[str], bool]:
    """Return a test for whether a value uses that placeholder, or a parameter that is made from it."""
    names = {name}
    for other, text in settings.values.get("params", {}).items():
        if other not in settings.literal_params and names & names_in(text):
            names.add(other)
    return lambda text: bool(names & names_in(text))


def uses(name: str, settings: Settings) -> list[str]:
    """Return the values that hold the parameter."""
    given = settings.values
    texts = [text for key in _LISTS for text in given.get(key, [])]
    texts += [text for key, text in given.get("env", {}).items() if key not in settings.literal_env]
    texts += [*given.get("setup", []), *given.get("sbatch", {}).values()]
    found = list(filter(holding(name, settings), texts))
    return [*found, given["batch_script"]] if given.get("batch_script") else found  # which sees all parameters


def replaced_argument(name: str, settings: Settings, later: Sequence[str], sources: Sequence[str]) -> str | None:
    """Return the script's argument that would pass the parameter on, if one of the `later` arguments sets it anew."""
    written, holds_it = settings.values.get("args", []), holding(name, settings)
    names = names_set_by([*written, *later], sources)
    set_again = set(names[len(written) :]) - {None}
    replaced = [(word, its) for word, its in zip(written, names, strict=False) if its in set_again and holds_it(word)]
    for word, its_name in replaced:
        # `--out runs/{{ lr }}` may be replaced, as long as something else passes the value on.
        if word.rpartition("=")[2].strip("{} ") == name or len(replaced) == len(uses(name, settings)):
            return its_name
    return None
