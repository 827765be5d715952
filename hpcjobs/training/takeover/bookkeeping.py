"""What the first process of a command does in the run folder, before and after its script.

The disk may stall, and copies take long, so the launcher leaves this to it.
"""

import fcntl
import os
import stat
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.node.requests import Decision, Job, Result
from hpcjobs.runs import commands
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.script_files.keeping import KeptFiles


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
    line = commands.line_of(commands.describe(words, {}, ()))
    with (record := record_of(job)).locked():
        record.write(left_alone=line)
    Reason.LEFT_ALONE.record(_events(job), command=line, why=why)
    print(f"hpcjobs: {Reason.LEFT_ALONE.text(command=line, why=why)}", file=sys.stderr, flush=True)


class Command:
    def __init__(self, job: Job, words: Sequence[str], env: Mapping[str, str], is_under_srun: bool) -> None:
        self._job, self._run, self._record = job, RunFolder(Path(job["run"])), record_of(job)
        self._is_under_srun, self._is_skipped = is_under_srun, False
        self._row = commands.describe(_without(words, self._run.read_spec().restart_args), env, set(job["inherited"]))
        self._line = commands.line_of(self._row)

    def begin(self) -> Decision:
        record, job = self._record, self._job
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
            then, now = record.commands[number], self._row
            follows_job = any(then[key] != now[key] for key in ("args", "cwd", "variables"))
            self._kept.give_back(now["job"], follows_job, job["attempt"])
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
            with record.locked():
                record.write(never_the_same=self._number)
            os._exit(1)

    def _replay(self, copy: Path) -> None:
        """`| tee log` and `> log` have begun their files again. What srun passes on mostly ends in our own log."""
        output = os.fstat(1)
        adds_to_a_file = stat.S_ISREG(output.st_mode) and fcntl.fcntl(1, fcntl.F_GETFL) & os.O_APPEND and output.st_size
        if not adds_to_a_file and (self._is_skipped or not self._is_under_srun):
            with ignoring(OSError), open(1, "wb", closefd=False) as stdout, copy.open("rb") as earlier:
                stdout.writelines(line.partition(b" ")[2] for line in earlier)

    def end(self, result: Result) -> None:
        record, number = self._record, self._number
        with record.locked():
            record.write(ended=number, status=result["status"], error=result.get("error", ""))
        if number not in record.trainings:
            record.state.command_output(number).unlink(missing_ok=True)
        elif not (self._is_skipped or result["status"] or result.get("is_not_saved")):
            with ignoring(OSError):  # then it runs again
                self._kept.keep(is_before_restart=False)
                files.write_text(record.state.command_finished(number), "")
        with ignoring(OSError):
            if os.readlink(turn := self._run.training_turn(self._job["attempt"])) == str(number):
                turn.unlink()


def _without(words: Sequence[str], part: list[str]) -> list[str]:
    start = next((at for at in range(1, len(words)) if part and list(words[at : at + len(part)]) == part), len(words))
    return [*words[:start], *words[start + len(part) :]]
