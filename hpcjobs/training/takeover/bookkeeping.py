"""What the first process of a command does in the run folder, before and after its script.

The disk may stall, and copies take long, so the launcher leaves this to it.
"""

import math
import os
import re
import stat
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.node.requests import Decision, Job, Result
from hpcjobs.runs import commands
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files.keeping import KeptFiles
from hpcjobs.runs.snapshot import follow_edits
from hpcjobs.words import some


def record_of(job: Job) -> commands.CommandRecord:
    run = RunFolder(Path(job["run"]))
    return commands.CommandRecord(
        run, run.rehearsal_pass(name) if (name := job["rehearsal_pass"]) else run, job["attempt"]
    )


def _events(job: Job) -> EventWriter:
    return EventWriter(RunFolder(Path(job["run"])), "command", attempt=job["attempt"])


def tell(job: Job, text: str) -> None:
    print(f"hpcjobs: {text}", file=sys.stderr, flush=True)
    _events(job).write(Notice, text=text)


def note_left_alone(job: Job, words: Sequence[str], why: str) -> None:
    line = commands.line_of(commands.describe(words, {}, (), (), math.inf))
    with (record := record_of(job)).locked():
        record.write(left_alone=line)
    Reason.LEFT_ALONE.record(_events(job), command=line, why=why)
    print(f"hpcjobs: {Reason.LEFT_ALONE.text(command=line, why=why)}", file=sys.stderr, flush=True)


class Command:
    def __init__(self, job: Job, words: Sequence[str], env: Mapping[str, str], is_under_srun: bool) -> None:
        self._job, self._run, self._record = job, RunFolder(Path(job["run"])), record_of(job)
        self._is_under_srun, self._is_skipped = is_under_srun, False
        attempt, words = History.of(self._run).attempts[-1], _without(words, self._run.read_spec().restart_args)
        self._row = commands.describe(words, env, set(job["inherited"]), attempt.hosts, attempt.started_at - 1)
        self._line, self._attempt_began = commands.line_of(self._row), attempt.started_at

    def begin(self) -> Decision:
        record, job = self._record, self._job
        ends = (row["time"] for row in record.rows("ended") if row["attempt"] == job["attempt"])
        if edited := follow_edits(self._run, max(ends, default=self._attempt_began)):
            tell(job, f"The job has changed {some(edited)} itself, so the run's copy follows that.")
        match = record.begin(self._row)
        self._number = number = match.number
        self._kept, has_trained = KeptFiles(self._run, record, number), number in record.trainings
        if match.is_new:
            self._check_replacement()
        elif match.difference and has_trained:
            Reason.COMMAND_CHANGED.record(_events(job), command=self._line, difference=match.difference)
        if record.is_finished(number) and (lost := self._kept.what_is_lost()):
            tell(job, f"{self._line} had finished, but {lost} is no longer as it left it, so it runs again.")
            record.state.command_finished(number).unlink()
        self._is_skipped = record.is_finished(number)
        if has_trained:
            self._kept.give_back(self._row["ids"] if commands.has_ids(self._row) else None, job["attempt"])
        decision = Decision(number=number, has_trained=has_trained, is_skipped=self._is_skipped)
        if os.fstat(1).st_ino != job["log"]:
            decision["output_copy"] = str(copy := record.state.command_output(number))
            self._replay(copy)
        if self._is_skipped:
            print(f"hpcjobs: {self._line} finished in an earlier attempt, and is skipped", file=sys.stderr)
        return decision

    def _check_replacement(self) -> None:
        record = self._record
        alike = [
            record.commands[each]
            for each in record.left_out
            if record.commands[each]["program"] == self._row["program"]
        ]
        if alike:
            Reason.COMMAND_REPLACED.record(_events(self._job), command=self._line, earlier=commands.line_of(alike[-1]))
        if len(alike) > 1:
            raise HpcjobsError(
                f"{self._line} has other arguments at each start, so it can never resume. Make them the same"
            )

    def _replay(self, copy: Path) -> None:
        """`| tee log` and `> log` have begun their files again. What srun passes on mostly ends in our own log."""
        lines = (line.partition(" ")[2] for line in files.read_text(copy).splitlines(keepends=True))
        text = "".join(line for line in lines if not line.startswith("hpcjobs: "))
        with ignoring(OSError, psutil.Error):
            if text and (self._is_skipped or not self._is_under_srun) and not _output_still_has(text):
                with open(1, "w", encoding="utf-8", closefd=False) as stdout:
                    stdout.write(text)

    def end(self, result: Result) -> None:
        record, number = self._record, self._number
        with ignoring(OSError):
            if os.readlink(turn := self._run.training_turn(self._job["attempt"])) == str(number):
                turn.unlink()
        with record.locked():
            record.write(ended=number, status=result["status"], error=result.get("error", ""))
        if number not in record.trainings:
            record.state.command_output(number).unlink(missing_ok=True)
        elif not (self._is_skipped or result["status"] or result.get("is_not_saved")):
            self._kept.keep(is_before_restart=False)
            files.write_text(record.state.command_finished(number), "")


def _output_still_has(text: str) -> bool:
    """As after `>> log` and `| tee -a log`."""
    if stat.S_ISREG((output := os.fstat(1)).st_mode):
        return text.rstrip().rpartition("\n")[2] in files.read_text("/proc/self/fd/1")
    tees = (each for each in psutil.Process(os.getppid()).children() if each.name() == "tee")
    readers = (each.cmdline() for each in tees if os.stat(f"/proc/{each.pid}/fd/0").st_ino == output.st_ino)
    return any(re.fullmatch(r"-i?ai?|--append", word) for words in readers for word in words)


def _without(words: Sequence[str], part: list[str]) -> list[str]:
    start = next((at for at in range(1, len(words)) if part and list(words[at : at + len(part)]) == part), len(words))
    return [*words[:start], *words[start + len(part) :]]
