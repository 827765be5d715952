"""The Python commands that a run's shell has started, and which of them a new one is.

The shell runs from its first line in each attempt, and may take another path than before. So a command is known by its
program, its arguments and the variables that the shell has set, and only then by its place in the order.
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
from hpcjobs.redaction import Redactor, is_secret_name
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.script_files import claims

Row = dict[str, Any]
# Names of options and variables that tell where a job runs. They only widen a match that would otherwise fail.
_OF_A_PLACE = re.compile(
    r"(?i)(^|[-_])(addr(ess)?|port|host(name)?s?|node(list|s)?|ip|url|rdzv|endpoint|master|init.method|rank|"
    r"restarts?|tmp(dir)?|slurmd?|srun|pmix?|visible|hpcjobs|pwd|oldpwd|shlvl)($|[-_])|path$|^_"
)
_JOB_ID = "\0job"


class Match(NamedTuple):
    number: int
    is_new: bool
    difference: str  # from the command as it first began; empty if there is none that matters


def checksum(name: str, value: str) -> int:
    return zlib.crc32(os.fsencode(f"{name}={value}"))


def with_job_id(text: str, old: str, new: str) -> str:
    return re.sub(rf"(?<![0-9])(?<![0-9]\.){re.escape(old)}(?![0-9]|\.[0-9])", lambda _: new, text) if old else text


def describe(words: Sequence[str], env: Mapping[str, str], inherited: Collection[int]) -> Row:
    """Return what the record keeps of a command that starts in the current folder."""
    job, length, redactor = env.get("SLURM_JOB_ID", ""), 1 + (words[0] == "-m"), Redactor()
    own = (name for name, value in env.items() if checksum(name, value) not in inherited)
    kept = [name for name in own if not (is_secret_name(name) or _OF_A_PLACE.search(name))]
    return {
        "program": " ".join(words[:length]) if length > 1 else os.path.abspath(words[0]),
        "args": [redactor.known(word) for word in words[length:]],
        "cwd": os.getcwd(),
        # Each as it is, and without the job's id.
        "variables": {
            name: [checksum(name, with_job_id(env[name], old, _JOB_ID)) for old in ("", job)] for name in kept
        },
        "job": job,
    }


def line_of(row: Row) -> str:
    program = row["program"] if row["program"].startswith("-m ") else os.path.basename(row["program"])
    line = f"{program} {shlex.join(row['args'])}".strip()
    return f"`{line if len(line) <= 100 else line[:99] + '…'}`"


def _same_words(then: Row, now: Row, loosely: bool) -> list[list[bool]]:
    """Return, for each earlier word, which of the present ones it equals."""

    def forms(row: Row) -> Iterator[set[str]]:
        args = [row["program"], row["cwd"], *row["args"]]
        for before, word in zip(["", *args], args, strict=False):
            key, equals, _ = word.partition("=")
            option = key if equals else before if before.startswith("-") and not word.startswith("-") else ""
            is_a_place = loosely and _OF_A_PLACE.search(option.replace("path", "")) and "=" not in option
            yield {word, with_job_id(word, row["job"], _JOB_ID), *([f"\0{option}"] if is_a_place else [])}

    present = list(forms(now))
    return [[not earlier.isdisjoint(each) for each in present] for earlier in forms(then)]


def _likeness(then: Row, now: Row, is_finished: bool) -> tuple[int, str] | None:
    """Return how far apart two starts are and in what, or None if they are not of one command."""
    both = sorted(then["variables"].keys() & now["variables"].keys())
    changed = [name for name in both if set(then["variables"][name]).isdisjoint(now["variables"][name])]
    if changed and is_finished:
        return None
    difference = f"${changed[0]} has another value" if changed else ""
    for distance, loosely in enumerate((False, True)):
        same = _same_words(then, now, loosely)
        if len(then["args"]) == len(now["args"]) and all(row[place] for place, row in enumerate(same)):
            return distance + 2 * bool(changed), difference
    # As in `if [ -f last.pt ]; then RESUME=--resume; fi`.
    places = iter(range(len(same[0])))
    if not is_finished and all(any(row[place] for place in places) for row in same):
        return 4, difference or "it has more arguments"
    return None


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
            for number, then in known.items():
                is_candidate = number not in reached and os.path.basename(then["program"]) == os.path.basename(
                    now["program"]
                )
                # One that has never trained has nothing to go on from, and its number only gives it its seed.
                is_closed = is_candidate and (number not in trainings or self.is_finished(number))
                if is_candidate and (likeness := _likeness(then, now, is_closed)):
                    found.append((likeness[0], number, likeness[1]))
            _, number, difference = min(found, default=(0, len(known), ""))
            self.write(began=number, **now)
        return Match(number, not found, difference)
