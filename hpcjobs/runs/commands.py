"""The Python commands that a run's shell has started, and which of them a new one is.

The shell runs from its first line in each attempt, and may take another path than before. So a command is known by all
that the shell has given it, and only then by its place in the order. To skip a training that was never run would be a
wrong result, so a finished one must be the same in everything but what is known to have changed with the job.
"""

import contextlib
import json
import os
import re
import shlex
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.redaction import Redactor, is_secret_name
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.script_files import claims
from hpcjobs.runs.script_files.frozen import LARGEST
from hpcjobs.runs.script_files.record import Record, Row

# Those of Slurm, of a shell's own bookkeeping and ours. `prelude.bash` exports the shell's loop variables.
_NOT_THE_USERS = re.compile(
    r"(SLURM|SRUN_|PMI|HPCJOBS_(?!LOOP_)|_).*|\w+_VISIBLE_DEVICES|(LD_LIBRARY_|PYTHON)?PATH|(OLD)?PWD|SHLVL|TMPDIR"
)
_A_PORT = re.compile(r"(?i)((?<![a-z])port\W{1,4}|\0host:)[0-9]+")


class Match(NamedTuple):
    number: int
    is_new: bool
    difference: str  # from the command as it first began; empty if there is none that matters


def checksum(name: str, value: str) -> int:
    return zlib.crc32(os.fsencode(f"{name}={value}"))


def with_ids(text: str, old: Sequence[str], new: Sequence[str]) -> str:
    """The ids are the job's and the shell's."""
    by_old = {then: now for then, now in zip(old, new, strict=True) if then}
    return re.sub(r"[0-9]+(\.[0-9]+)?", lambda match: by_old.get(match[0], match[0]), text)


def describe(
    words: Sequence[str], env: Mapping[str, str], inherited: Collection[int], hosts: Sequence[str], since: float
) -> Row:
    """Return what the record keeps of a command that starts in the current folder, in an attempt that began `since`."""
    ids, redactor = [env.get(name, "") for name in ("SLURM_JOB_ID", "HPCJOBS_SHELL")], Redactor()
    names = "".join(f"|{re.escape(host)}i?(\\.[a-z][\\w.-]*)?" for host in hosts)
    a_host = re.compile(rf"(?<![a-zA-Z0-9.])([0-9]+(\.[0-9]+){{3}}{names})(?![a-zA-Z0-9])")

    def forms(name: str, text: str) -> list[int]:
        """As it is, and without what tells where the job runs."""
        anywhere = _A_PORT.sub(r"\1", a_host.sub("\0host", f"{name}={text}"))
        return [checksum(name, text), checksum("", anywhere), checksum("", with_ids(anywhere, ids, ["\0", "\0\0"]))]

    length = 1 + (words[0] == "-m")
    program, args = " ".join(words[:length]) if length > 1 else os.path.abspath(words[0]), words[length:]
    users = [name for name in env if not (is_secret_name(name) or _NOT_THE_USERS.fullmatch(name))]
    given = {f"${name}": forms(name, env[name]) for name in users if checksum(name, env[name]) not in inherited}
    for path in (word.rpartition("=")[2] for word in args):  # as a loop may write a config before each training
        with ignoring(OSError, ValueError):
            if os.path.isfile(path) and (stat := os.stat(path)).st_size <= LARGEST and stat.st_ctime > since:
                given[os.path.realpath(path)] = forms("", files.read_text(path))
    options = (
        before if before.startswith("-") and "=" not in before + word else ""
        for before, word in zip(["", *args], args, strict=False)
    )
    return {
        "program": program,
        "args": [redactor.known(word) for word in args],
        "words": [forms("", program), forms("", os.getcwd()), *map(forms, options, args)],
        "given": given,
        "variables": [f"${name}" for name in users],
        "ids": ids,
    }


def has_ids(row: Row) -> bool:
    return any(forms[1] != forms[2] for forms in (*row["words"], *row["given"].values()))


def line_of(row: Row) -> str:
    program = row["program"] if row["program"].startswith("-m ") else os.path.basename(row["program"])
    line = f"{program} {shlex.join(row['args'])}".strip()
    return f"`{line if len(line) <= 100 else line[:99] + '…'}`"


def _changed(then: Row, now: Row, written: Collection[str]) -> Iterator[str]:
    """Yield the variables and files that differ. A `resume` may have inherited what the shell had to set before."""
    for name in sorted({*then["given"], *now["given"]}.difference(written)):
        if name in then["given"] and name in now["given"]:
            yield from [name] if set(then["given"][name]).isdisjoint(now["given"][name]) else []
        elif (name in then["variables"]) != (name in now["variables"]):
            yield name


def _likeness(then: Row, now: Row, may_differ: bool, written: Collection[str]) -> tuple[int, str] | None:
    """Return how far apart two starts are and in what, or None if they are not of one command."""
    changed = list(_changed(then, now, written))
    difference = f"{changed[0]} is different" if changed else ""
    # It may have more, as after `[ -f last.pt ] && RESUME=--resume`.
    present = iter(now["words"])
    if not all(any(not set(word).isdisjoint(each) for each in present) for word in then["words"]):
        return None
    if has_more := len(now["words"]) > len(then["words"]):
        difference = difference or "it has more arguments"
    distance = 4 * len(changed) + 2 * has_more + (then["args"] != now["args"])
    return (distance, difference) if may_differ or not difference else None


class CommandRecord:
    """`state` is the run's folder, or that of a rehearsal's pass."""

    def __init__(self, run: RunFolder, state: RunFolder, attempt: int) -> None:
        self._run, self.state, self._attempt = run, state, attempt

    @cached_property
    def _rows(self) -> list[Row]:
        return files.read_json_lines(self.state.command_record)

    def rows(self, what: str) -> list[Row]:
        return [row for row in self._rows if what in row]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with claims.locked(self._run, str(self.state.command_record)):
            vars(self).pop("_rows", None)
            yield

    def write(self, **row: Any) -> None:
        """Call this under the lock, as appends from two hosts can mix."""
        row |= {"attempt": self._attempt, "time": time.time()}
        files.append_text(self.state.command_record, f"\n{json.dumps(row)}\n", durably="trains" in row)
        vars(self).pop("_rows", None)

    @property
    def commands(self) -> dict[int, Row]:
        """Return each as it first began."""
        return {row["began"]: row for row in reversed(self.rows("began"))}

    @property
    def reached(self) -> set[int]:
        """Return those that this attempt has begun or skipped."""
        return {row["began"] for row in self.rows("began") if row["attempt"] == self._attempt}

    @property
    def trainings(self) -> set[int]:
        return {row["trains"] for row in self.rows("trains")}

    def is_finished(self, number: int) -> bool:
        """Only a training ever is. Any other command runs again."""
        return self.state.command_finished(number).exists()

    @property
    def left_out(self) -> list[int]:
        """Return the trainings that were interrupted, and that this attempt has not come back to."""
        return sorted(each for each in self.trainings - self.reached if not self.is_finished(each))

    def begin(self, now: Row) -> Match:
        with self.locked():
            known, reached, trainings, found = self.commands, self.reached, self.trainings, []
            for number in known.keys() - reached:
                # One that has never trained has nothing to go on from, and its number only gives it its seed.
                may_differ = number in trainings and not self.is_finished(number)
                if likeness := _likeness(known[number], now, may_differ, self._written):
                    found.append((likeness[0], number, likeness[1]))
            _, number, difference = min(found, default=(0, len(known), ""))
            self.write(began=number, **now)
        return Match(number, not found, difference)

    @cached_property
    def _written(self) -> Collection[str]:
        """An argument may also name one of the run's results."""
        return Record(self._run).written
