"""The settings that a batch file's #SBATCH lines stand for."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hpcjobs import words
from hpcjobs.errors import InputError
from hpcjobs.spec.directives import Option, directive_lines, read_directives
from hpcjobs.spec.job import MAX_RUNS
from hpcjobs.spec.yaml_file import Entry

ARRAY_TASK = "SLURM_ARRAY_TASK_ID"
TASK_COUNTS = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE")
_SETTINGS = {"job-name": "name", "mail-user": "mail", **{name: name for name in ("partition", "account", "qos")}}
_SETTINGS["constraint"] = "constraint"
_REPLACED = ("signal", "requeue", "no-requeue", "open-mode", "no-kill")
_OF_SBATCH_ITSELF = ("parsable", "quiet", "verbose", "ignore-pbs")
_REFUSED = {
    "clusters": "submit on that cluster, or with `hpcjobs --host`",
    "test-only": "use --dry-run",
    "wait": "give --wait to `hpcjobs submit`",
    "wrap": "put the command in a file",
}
_ONE_OF = ("mem", "mem-per-cpu", "mem-per-gpu")


@dataclass
class BatchFile:
    """What sbatch would make of a file and its own options."""

    entries: list[Entry] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)  # what no setting can say, as fields of the spec
    array: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_batch_file(name: str, text: str, typed: Sequence[Option]) -> BatchFile:
    """`typed` are the options on sbatch's command line, which win."""
    try:
        given = {each.name: (each.value, f"{name}, line {each.line}") for each in read_directives(text)}
    except ValueError as error:
        raise InputError(f"{name}, line {error.args[1]}: {error.args[0]}.") from None
    if any(each.name in _ONE_OF for each in typed):
        given = {key: each for key, each in given.items() if key not in _ONE_OF}
    given |= {each.name: (each.value, f"sbatch's --{each.name}") for each in typed}
    batch = _Reader(given).read()
    if late := [str(number) for number, _, is_read in directive_lines(text) if not is_read]:
        batch.notes.append(
            f"{name} has #SBATCH after its first command, which sbatch ignores: line {words.some(late)}."
        )
    return batch


class _Reader:
    """It takes the options out of `given` one by one. What is left goes to sbatch as it is."""

    def __init__(self, given: dict[str, tuple[str | None, str]]) -> None:
        self._given, self._where = {name: each[0] for name, each in given.items()}, {k: v[1] for k, v in given.items()}
        self._shell_env: dict[str, str] = {}
        self._batch = BatchFile(values={"is_batch_file": True, "task_per_gpu": True, "shell_env": self._shell_env})

    def _set(self, key: str, value: Any, option: str) -> None:
        self._batch.entries.append(Entry(key, value if isinstance(value, dict) else str(value), self._where[option]))

    def _take(self, option: str, pattern: str, example: str) -> re.Match[str] | None:
        if option not in self._given:
            return None
        if not (match := re.fullmatch(pattern, text := self._given.pop(option) or "", re.ASCII | re.IGNORECASE)):
            hint = " #SBATCH lines have no variables; give it as a flag." if "$" in text else ""
            raise InputError(f"{self._where[option]}: --{option} must be like {example}, not {text!r}.{hint}")
        return match

    def _count(self, option: str) -> int:
        return int(match[1]) if (match := self._take(option, r"\+?(0*[1-9]\d{0,6})(-\d+)?", "4")) else 0

    def read(self) -> BatchFile:
        given, batch = self._given, self._batch
        for option in given.keys() & _REFUSED.keys():
            raise InputError(f"{self._where[option]}: hpcjobs cannot take --{option}; {_REFUSED[option]}.")
        if replaced := [f"--{option}" for option in _REPLACED if option in given]:
            batch.notes.append(f"hpcjobs handles warnings and requeueing itself, in place of {', '.join(replaced)}.")
        for option in (*_REPLACED, *_OF_SBATCH_ITSELF):
            given.pop(option, None)
        # Slurm mails nothing without a type, and with one it needs no address.
        if "mail-user" in given and "mail-type" not in given:
            del given["mail-user"]
        for option, key in _SETTINGS.items():
            if value := given.pop(option, None):
                self._set(key, value, option)
        self._read_size()
        self._read_limits()
        self._read_array()
        if folder := given.pop("chdir", None):
            if not os.path.isdir(folder):
                raise InputError(f"{self._where['chdir']}: there is no folder {folder}.")
            batch.values["workdir"] = os.path.abspath(folder)
        batch.values["streams"] = {name: given.pop(name) for name in ("input", "output", "error") if name in given}
        # These would bind our own step's one task to a part of the node.
        for option in ("gpu-bind", "tres-bind"):
            if value := given.pop(option, None):
                self._shell_env[f"SLURM_{option.upper().replace('-', '_')}"] = value
        for option, value in given.items():
            self._set("sbatch", {option: "true" if value is None else value}, option)
        return batch

    def _gpus(self) -> tuple[str, int, str]:
        """Return the option that asks for them, their number, and their model with a colon."""
        found = ("", 0, "")
        if listed := self._given.pop("gres", None):
            others = []
            for each in listed.split(","):
                if match := re.fullmatch(r"(?:gres[:/])?gpu(?::(?!\d+$)([\w.-]+))?(?::(\d{1,4}))?", each):
                    found = "gres", int(match[2] or 1), f"{match[1]}:" if match[1] else ""
                else:
                    others.append(each)
            self._given |= {"gres": ",".join(others)} if others else {}
        for option in ("gpus", "gpus-per-task", "gpus-per-node"):
            if match := self._take(option, r"([\w.-]+:)?(\d{1,5})", "4 or a100:4"):
                if option != "gpus-per-node":
                    self._shell_env[f"SLURM_{option.upper().replace('-', '_')}"] = match[2]
                if found[0] != "gres" or option == "gpus-per-node":
                    found = option, int(match[2]), match[1] or found[2]
        return found

    def _read_size(self) -> None:
        nodes, tasks, each, per_gpu = map(self._count, ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu"))
        option, gpus, model = self._gpus()
        if nodes:
            self._set("nodes", nodes, "nodes")
        elif tasks and each:
            self._set("nodes", nodes := math.ceil(tasks / each), "ntasks")
        nodes = nodes or 1
        if tasks:
            each = math.ceil(tasks / nodes)
            self._shell_env |= {"SLURM_NTASKS": str(tasks), "SLURM_NPROCS": str(tasks)} if tasks % nodes else {}
        gpus = (
            math.ceil(gpus / nodes) if option == "gpus" else gpus * (each or 1) if option == "gpus-per-task" else gpus
        )
        named, each = each or per_gpu * gpus, each or per_gpu * gpus or 1
        self._shell_env |= {} if named else dict.fromkeys(TASK_COUNTS, "")
        if option:
            self._set("gpus", f"{model}{gpus}", option)
        if option == "gpus-per-node":  # scripts read the variable that comes with it
            self._set("gpu_option", option, option)
        # A task for each GPU stays so under other flags. And sbatch has none of our defaults.
        self._batch.values |= {"tasks_per_node": None if named and named == gpus else each, "cpus": None, "mem": None}
        self._batch.values |= {} if option else {"gpus": (0, None)}
        if cpus := self._count("cpus-per-task"):
            self._set("cpus", cpus, "cpus-per-task")
        if cpus := self._count("cpus-per-gpu"):
            self._set("cpus", math.ceil(cpus * max(gpus, 1) / each), "cpus-per-gpu")

    def _read_limits(self) -> None:
        if size := self._take("mem", r"(\d{1,12})(?:([KMGT])B?)?", "64G"):
            self._set(
                "mem", f"{math.ceil(int(size[1]) * 1024.0 ** ('KMGT'.index((size[2] or 'M').upper()) - 1))}M", "mem"
            )
        for option in ("time", "time-min"):
            clock = r"infinite|unlimited|-1|(?:(\d{1,4})-)?(\d{1,7})(?::(\d{1,7}))?(?::(\d{1,7}))?"
            if match := self._take(option, clock, "12:00:00"):
                days, first, second, third = (int(part) for part in match.groups("0"))
                has_hours = match[1] is not None or match[4] is not None
                minutes = days * 1440 + first * 60 + second + third / 60 if has_hours else first + second / 60
                if minutes:  # with no limit, the run takes allocations of the default length
                    self._set(option.replace("-", "_"), math.ceil(minutes), option)

    def _read_array(self) -> None:
        part = r"\d{1,7}(?:-\d{1,7}(?::0*[1-9]\d{0,6})?)?"
        if not (match := self._take("array", rf"\[?({part}(?:,{part})*)\]?(?:%(\d{{1,7}}))?", "0-9, 1,3,5 or 0-99%4")):
            return
        bounds = re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", match[1])
        spans = [range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in bounds]
        if not all(spans) or sum(map(len, spans)) > MAX_RUNS:
            raise InputError(f"{self._where['array']}: --array must have from 1 to {MAX_RUNS} tasks, in rising ranges.")
        self._batch.array = tasks = sorted({task for span in spans for task in span})
        facts = {"COUNT": len(tasks), "MIN": tasks[0], "MAX": tasks[-1], "STEP": 1 if spans[1:] else spans[0].step}
        self._shell_env |= {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in facts.items()}
        if int(match[2] or 0):
            self._set("at_once", match[2], "array")
