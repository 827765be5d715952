"""Read a batch script's #SBATCH lines as sbatch does."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

_SHORT = {
    "A": "account",
    "a": "array",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "O": "overcommit",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "S": "core-spec",
    "s": "oversubscribe",
    "t": "time",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
# sbatch takes any beginning of a name that only one option has. These are those that we must recognise.
_LONG = {
    *_SHORT.values(),
    *("cpus-per-gpu", "gpus-per-node", "gpus-per-task", "gres", "mail-user", "mem", "no-requeue", "ntasks-per-node"),
    *("open-mode", "requeue", "signal", "test-only", "time-min", "wrap", "exclusive"),
}


class Directive(NamedTuple):
    name: str  # the long one
    value: str | None  # None for a switch
    line: int
    is_read: bool  # sbatch stops reading at the first command


def read_directives(script: str) -> Iterator[Directive]:
    """This raises ValueError, with the line's text, for one that cannot be split into words."""
    is_read = True
    for number, line in enumerate(script.split("\n"), 1):
        if line.startswith("#SBATCH"):
            yield from (Directive(name, value, number, is_read) for name, value in _options(line))
        elif line.strip() and not line.lstrip().startswith("#"):
            is_read = False


def _options(line: str) -> Iterator[tuple[str, str | None]]:
    try:
        words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
    except ValueError as error:
        raise ValueError(f"`{line}` cannot be split into words: {str(error).lower()}") from None
    while words:
        if (word := words.pop(0)).startswith("--"):
            name, has_value, value = word[2:].partition("=")
            longer = [each for each in _LONG if each.startswith(name)]
            name = longer[0] if len(longer) == 1 else name
        elif word.startswith("-"):
            name, has_value, value = _SHORT.get(word[1:2], word[1:2]), word[2:], word[2:]
        else:
            raise ValueError(f"`{line}` has {word!r} where an option should be")
        if not has_value and words and not words[0].startswith("-"):
            has_value = value = words.pop(0)
        yield name, value if has_value else None
