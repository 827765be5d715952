"""Whether a shell that has exited has completed the run. It goes on after a failure, and then often exits with 0."""

import math
import os
import time
from collections.abc import Sequence

import psutil

from hpcjobs import words
from hpcjobs.debug import ignoring
from hpcjobs.launcher.commands.command import Command
from hpcjobs.node.requests import Job
from hpcjobs.runs.commands import line_of
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.script_files.keeping import written_by
from hpcjobs.spec.commands import SHELLS
from hpcjobs.spec.job import JobSpec
from hpcjobs.training.takeover.bookkeeping import record_of

# For a process that the shell has left in the background to get as far as its first line.
BACKGROUND_SECONDS = 3


class Verdict:
    def __init__(self, run: RunFolder, spec: JobSpec, job: Job, name: str) -> None:
        self._run, self._spec, self._job, self._name = run, spec, job, name
        self._has_run_one = False
        self._training_began = -math.inf  # the last that has ended
        self._quiet_at: float | None = None

    def _tell(self, text: str, is_void_after_a_fit: bool = False) -> None:
        events = EventWriter(self._run, "launcher", attempt=self._job["attempt"])
        events.write(Notice, text=text, outside_fit=is_void_after_a_fit)

    def note_end(self, command: Command, is_a_training: bool) -> None:
        self._has_run_one = True
        self._training_began = max(self._training_began, command.since if is_a_training else -math.inf)

    def has_background_work(self, commands: Sequence[Command], callers: int) -> bool:
        """As after `nohup python train.py &`. A helper, such as a monitor, may never end, and is not waited for."""
        running = [command for command in commands if command.ranks]
        is_in_transit = callers > sum(len(command.callers) for command in running)  # starting, or recording its end
        if is_in_transit or any(map(self._is_work, running)):
            self._quiet_at = None
            return True
        self._quiet_at, left = self._quiet_at or time.monotonic(), []
        for each in psutil.Process().children(recursive=True):
            with ignoring(psutil.Error):
                left += [each.name()] if each.status() != psutil.STATUS_ZOMBIE else []
        # A wrapper may do nothing but start another in the background. Slurm would end that with a batch file.
        may_yet_begin = not (self._has_run_one or running or self._spec.is_batch_file or set(left).isdisjoint(SHELLS))
        if left and (may_yet_begin or time.monotonic() < self._quiet_at + BACKGROUND_SECONDS):
            return True
        if left:
            names = words.some(sorted(set(left)))
            self._tell(f"{self._name} left {names} in the background, which was ended with the job.")
        return False

    def _is_work(self, command: Command) -> bool:
        has_trained, is_a_wrapper = self._training_began > -math.inf, not self._spec.is_batch_file
        if command.may_train or (
            command.since > self._training_began if has_trained else is_a_wrapper and not self._has_run_one
        ):
            return True
        with ignoring(psutil.Error):
            maps = psutil.Process(command.ranks[0].pid).memory_maps() if is_a_wrapper or not has_trained else []
            return any(os.path.basename(each.path).startswith("libtorch") for each in maps)
        return False

    def say_if_unheard(self) -> None:
        record = record_of(self._job)
        if not (record.rows("began") or record.rows("left_alone")):
            self._tell(
                f"No Python of this job came to hpcjobs, so nothing can be resumed, and after an interruption "
                f"{self._name} runs again from the top. That needs Python 3.10 or later, with a script or -m, on the "
                "job's own nodes, and without -I, -E, `env -i`, ssh or a container that hides PYTHONPATH.",
                is_void_after_a_fit=True,
            )

    def failure(self, status: int) -> str | None:
        record = record_of(self._job)
        commands, trainings, passed = record.commands, record.trainings, []
        endings = [row for row in record.rows("ended") if row["attempt"] == self._job["attempt"]]
        programs = {commands[number]["program"] for number in trainings}
        for place, row in ((place, row) for place, row in enumerate(endings) if row["error"]):
            later, command = (
                [each["ended"] for each in endings[place + 1 :] if not each["status"]],
                commands[row["ended"]],
            )
            passed.append(f"{line_of(command)} {row['error']}")
            # As in `python check.py || python download.py`.
            is_an_answer = row["error"].startswith("exited") or not trainings.isdisjoint(later)
            if not (later and is_an_answer and command["program"] not in programs):
                return passed[-1]
        if passed and not status:
            self._tell(f"{self._name} went on after a command had failed: {words.some(passed, 2)}.")
        return f"{self._name} exited with status {status}" if status else None

    def what_was_left_out(self) -> str | None:
        record, run = record_of(self._job), self._run
        finished = [number for number in record.trainings if record.is_finished(number)]
        for number in record.left_out:
            # One with other arguments, such as the script's own for resuming, may have taken its place.
            if not any(written_by(run, number) & written_by(run, other) for other in finished if other > number):
                return (
                    f"{self._name} ran to its end, but left out {line_of(record.commands[number])}, which was "
                    "interrupted. It must give that the same arguments at each start, and not skip it for its folder"
                )
        return None
