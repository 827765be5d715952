"""Read #SBATCH lines, and the options of sbatch and srun, as Slurm does."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Each is a long name, with its letter after a slash. As in getopt, `:` takes a value, and `::` one that is attached.
_OF_BOTH = """
    account/A: acctg-freq: bb: bbf: begin/b: chdir/D: cluster-constraint: cluster: clusters/M: comment: constraint/C:
    container: container-id: contiguous core-spec/S: cores-per-socket: cpu-freq: cpus-per-gpu: cpus-per-task/c:
    deadline: delay-boot: dependency/d: distribution/m: error/e: exclude/x: exclusive:: export: extra: gid:
    extra-node-info/B: gpu-bind: gpu-freq: gpus/G: gpus-per-node: gpus-per-socket: gpus-per-task: gres: gres-flags:
    help/h hint:
    hold/H input/i: job-name/J: licenses/L: mail-type: mail-user: mcs-label: mem: mem-bind: mem-per-cpu: mem-per-gpu:
    mincpus: network: nice:: no-kill/k:: nodefile/F: nodelist/w: nodes/N: ntasks/n: ntasks-per-core: ntasks-per-gpu:
    ntasks-per-node: ntasks-per-socket: oom-kill-step:: open-mode: output/o: overcommit/O oversubscribe/s partition/p:
    power: prefer: priority: profile: propagate:: qos/q: quiet/Q reboot reservation: resv-ports:: segment: signal:
    sockets-per-node: spread-job switches: tasks-per-node: test-only thread-spec: threads-per-core: time/t: time-min:
    tmp: tres-bind: tres-per-task: uid: usage use-min-nodes verbose/v version/V wckey:
"""
SBATCH = f"""{_OF_BOTH} array/a: batch: export-file: get-user-env:: ignore-pbs kill-on-invalid-dep: no-requeue parsable
    requeue wait/W wait-all-nodes: wrap:"""
SRUN = f"""{_OF_BOTH} accel-bind: bcast:: compress:: cpu-bind: cpu_bind: disable-status/X epilog: exact het-group:
    immediate/I:: jobid: kill-on-bad-exit/K:: label/l mpi: multi-prog overlap preserve-env/E prolog: pty:: relative/r:
    quit-on-interrupt slurmd-debug: task-epilog: task-prolog: threads/T: unbuffered/u wait/W:"""
_SAME_AS = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
_NEXT_COMPONENT = ("hetjob", "packjob")
_PIECE = r"""\\(\S?)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s"'#\\]+)"""


class Option(NamedTuple):
    name: str  # the long one
    value: str | None  # None for a switch
    place: int  # of its word


class Directive(NamedTuple):
    name: str
    value: str | None
    line: int


def read_options(words: Sequence[str], table: str, is_all_options: bool = False) -> tuple[list[Option], list[str]]:
    """Return the leading options, and the other words. A ValueError has the problem, and the place of its word.

    Sites add options of their own. One of those has a value after `=` or, if `is_all_options`, in the next word.
    """
    rows = re.findall(r"([\w-]+)(?:/(\w))?(:*)", table)
    takes, by_letter = {name: colons for name, _, colons in rows}, {letter: name for name, letter, _ in rows}
    options, pending, place = [], list(words), -1
    while pending and pending[0].startswith("-") and pending[0] != "-":
        place, word = len(words) - len(pending), pending.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            typed, equals, text = word[2:].partition("=")
            names = [typed] if typed in takes else [name for name in takes if name.startswith(typed)]
            if len({_SAME_AS.get(name, name) for name in names}) > 1:
                raise ValueError(f"--{typed} could be --{names[0]} or --{names[1]}", place)
            name, value = next(iter(names), typed), text if equals else None
        elif word[1] not in by_letter:
            raise ValueError(f"there is no option -{word[1]}", place)
        else:
            name, value = by_letter[word[1]], word[2:] or None
            if value and not takes[name]:  # further letters
                pending.insert(0, f"-{value}")
                value = None
        may_have_one = name not in takes and is_all_options and pending and not pending[0].startswith("-")
        if value is None and (takes.get(name) == ":" or may_have_one):
            if not pending:
                raise ValueError(f"--{name} needs a value", place)
            value = pending.pop(0)
        elif value is not None and takes.get(name) == "":
            raise ValueError(f"--{name} takes no value", place)
        options.append(Option(_SAME_AS.get(name, name), value, place))
    return options, pending


def directive_lines(script: str) -> Iterator[tuple[int, str, bool]]:
    """Yield each #SBATCH line with its number, and whether sbatch reads it: it stops at the first command."""
    is_read = True
    for number, line in enumerate(script.split("\n"), 1):
        if line.startswith("#SBATCH"):
            yield number, line, is_read
        elif line.strip(" \t\v\f") and not line.lstrip(" \t\v\f").startswith("#"):
            is_read = False


def read_directives(script: str) -> list[Directive]:
    """A ValueError has the problem, and the number of its line."""
    lines = [(number, line) for number, line, is_read in directive_lines(script) if is_read]
    words = [(word, number) for number, line in lines for word in _words(line.removeprefix("#SBATCH"), number)]
    try:
        options, rest = read_options([word for word, _ in words], SBATCH, is_all_options=True)
    except ValueError as error:
        raise ValueError(error.args[0], words[error.args[1]][1]) from None
    if rest:
        is_next = rest[0].lower() in _NEXT_COMPONENT
        problem = "a heterogeneous job cannot be resumed, so use sbatch" if is_next else f"{rest[0]!r} is no option"
        raise ValueError(problem, words[-len(rest)][1])
    return [Directive(name, value, words[place][1]) for name, value, place in options]


def _words(text: str, number: int) -> Iterator[str]:
    """This is not shell: a backslash works in either kind of quotes, and `#` begins a comment anywhere outside them."""
    while True:
        text = text.lstrip(" \t\v\f")
        end = re.match(f"(?:{_PIECE})*", text, re.ASCII).end()  # type: ignore[union-attr]
        pieces, text = re.findall(_PIECE, text[:end], re.ASCII), text[end:]
        if text[:1] in ("'", '"'):
            raise ValueError(f"a {text[0]} is not closed", number)
        if not (word := "".join(a + re.sub(r"\\(.)", r"\1", b + c) + d for a, b, c, d in pieces)):
            return
        yield word
