"""Run one attempt after another on an allocation's launchers, and record how each ended."""

import contextlib
import math
import time
from collections.abc import Callable

from hpcjobs import files
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.checkpoints import progress_mark
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Attempt, Cause, History
from hpcjobs.schedulers.base import Allocation, Fate
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.values import duration
from hpcjobs.supervisor.causes import Finding, find_cause, from_roll_call, plainly
from hpcjobs.supervisor.crew import Crew
from hpcjobs.supervisor.decisions import budget_seconds, lenience_with_hangs
from hpcjobs.supervisor.monitor import Monitor, Scribe
from hpcjobs.supervisor.rehearsal import Rehearsal
from hpcjobs.supervisor.signals import Signals
from hpcjobs.supervisor.watch import LAGGARD_SECONDS, Outcome, Terms, Watch


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"{time.strftime('%F %T')} hpcjobs: {text}", flush=True)


class Attempts:
    def __init__(
        self,
        run: RunFolder,
        spec: JobSpec,
        allocation: Allocation,
        signals: Signals,
        events: EventWriter,
        on_job_ending: Callable[[], None],
    ) -> None:
        """`on_job_ending` is called as soon as the scheduler ends the job without requeueing it."""
        self._on_job_ending = on_job_ending
        self._disk_errors: set[str | None] = set()
        self._run, self._spec, self._allocation, self._signals, self._events = run, spec, allocation, signals, events
        self.rehearsal = Rehearsal(run, events) if spec.rehearsal else None
        self._crew: Crew | None = None
        self._named_slow: set[int] = set()

    def close_open_ones(self) -> None:
        """Record the end of attempts whose job died under them."""
        for attempt in History.of(self._run).attempts:
            if attempt.cause is None:
                finding = Finding(Cause.NODE_LOST, "its job died without warning")
                if attempt.warned_of:
                    detail = f"{plainly(attempt.warned_of).detail}, and killed before it had saved"
                    finding = Finding(attempt.warned_of, detail)
                vitals = files.read_json(self._run.vitals(attempt.number)) or {}
                last_seen = max(attempt.started_at, attempt.reported_at, vitals.get("time", 0))
                self._record_end(attempt, finding, Outcome(suspended=vitals.get("suspended", 0)), last_seen=last_seen)

    def run(self, number: int) -> tuple[Finding, Fate]:
        allocation, history = self._allocation, History.of(self._run)
        attempt = Attempt(number, checkpoint_mark=self._progress_mark())
        say(f"attempt {number} starts")
        self._events.write(
            "attempt_started",
            attempt=number,
            hosts=allocation.hosts,
            world_size=len(allocation.hosts) * allocation.ranks_per_node,
            checkpoint_mark=attempt.checkpoint_mark,
        )
        try:
            self._crew = crew = self._crew or Crew(self._run, allocation, self._spec)
        except (HpcjobsError, OSError) as error:
            self._record_end(attempt, finding := Finding(Cause.CANNOT_LAUNCH, str(error)), Outcome())
            return finding, Fate()
        outcome = self._watch(crew, number, history).run(
            attempt=number,
            warning_seconds=allocation.warning_seconds,
            rehearsal_pass=self.rehearsal and self.rehearsal.folder.id,
        )
        if outcome.silent_nodes or not crew.intact:
            self.dismiss_crew(patience=0)
        elif any(fault["fault"] == "node" for fault in outcome.faults):
            self.dismiss_crew()
        fate = Fate() if outcome.finished else allocation.fate(self._signals.terminated)
        cancelled = self._signals.cancelled or History.of(self._run).cancel_requested
        finding = find_cause(outcome, fate, cancelled, allocation.hosts, allocation.nodes_answer)
        if finding.cause is Cause.RANK_KILLED and not outcome.started:
            # srun ends all launchers with the first that dies, so it takes another try to see which cannot start.
            heard = Crew(self._run, allocation, self._spec, "--kill-on-bad-exit=0").roll_call(LAGGARD_SECONDS)
            finding = from_roll_call(heard, allocation.hosts) or finding
        self._record_end(attempt, finding, outcome)
        return finding, fate

    def _watch(self, crew: Crew, number: int, history: History) -> Watch:
        allocation, spec, earlier = self._allocation, self._spec, history.recent_attempts

        def note_warning(so_far: Outcome) -> None:
            # If the save outlasts the warning we are killed with it, and the next job has only this to go by.
            fate = Fate(Cause.TIME_LIMIT) if so_far.out_of_time else allocation.fate(self._signals.terminated)
            if fate.cause:
                self._events.write("warned", attempt=number, cause=fate.cause)
            if fate.ended and fate.cause is not Cause.CANCELLED:
                self._on_job_ending()

        timeout = (
            None
            if spec.hang_timeout == "auto"
            else math.inf
            if spec.hang_timeout == "off"
            else duration(spec.hang_timeout)
        )
        return Watch(
            crew,
            allocation,
            self._signals,
            Monitor(allocation.hosts, timeout, lenience_with_hangs(earlier)),
            Scribe(self._run, number, history.life, lambda: setattr(self._signals, "cancelled", True), self._note_disk),
            Terms(spec.time, budget_seconds(earlier, spec), note_warning, self._name_slow_rank),
        )

    def _note_disk(self, error: OSError) -> None:
        if error.strerror not in self._disk_errors:
            self._disk_errors.add(error.strerror)
            text = (
                f"The run folder could not be written at {time.strftime('%F %T')}: {error.strerror}. Training goes on, "
                "but for as long as that lasts, no checkpoint is saved and `status` is behind."
            )
            self._events.write("notice", text=text)

    def _name_slow_rank(self, rank: int, percentage: int) -> None:
        if rank not in self._named_slow:
            self._named_slow.add(rank)
            host = self._allocation.hosts[rank // self._allocation.ranks_per_node]
            text = (
                f"Rank {rank} on {host} is persistently slow: the others spend about {percentage}% of their time "
                f"waiting for it. If its data or its work is no heavier, resume with --set sbatch.exclude={host}."
            )
            say(text)
            self._events.write("notice", text=text, slow_rank=rank)

    def _progress_mark(self) -> int:
        return progress_mark(self.rehearsal.folder if self.rehearsal else self._run)

    def _record_end(self, attempt: Attempt, finding: Finding, outcome: Outcome, last_seen: float | None = None) -> None:
        say(f"attempt {attempt.number} ended: {finding.detail}")
        self._events.write(
            "attempt_ended",
            attempt=attempt.number,
            **finding._asdict(),
            step=outcome.step,
            trained=outcome.trained,
            suspended=outcome.suspended,
            made_progress=self._progress_mark() != attempt.checkpoint_mark,
            last_seen=last_seen,
        )

    def dismiss_crew(self, patience: float | None = None) -> None:
        if self._crew:
            # Launchers remove what they staged as they leave.
            self._crew.dismiss((60 if self._spec.stage_in else 2) if patience is None else patience)
            self._crew = None
