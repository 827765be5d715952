"""Where one run stands, as it is shown."""

import math
import os
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from hpcjobs import files, words
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, did_you_mean
from hpcjobs.runs.event_types import ResultsKept
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.halving import FACTOR, Ladder
from hpcjobs.runs.history import History, State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.runs.metrics import is_held_out
from hpcjobs.schedulers.base import Job, JobPhase
from hpcjobs.spec.job import JobSpec

# A supervisor writes its node metrics far more often than this.
NO_SIGN_OF_LIFE_SECONDS = 300
OVERDUE_SECONDS = 45
DAY, WARNING_DAYS = 86400, 7
NEVER_PAUSED = "Halving never pauses this run"


class Summary(NamedTuple):
    step: int = 0
    total_steps: int | None = None
    attempts: int = 0
    steps_redone: int = 0
    metrics: dict[str, float | None] = {}  # noqa: RUF012
    exactness: str | None = None
    notices: list[str] = []  # noqa: RUF012
    checked: dict[str, Any] | None = None
    resumable: bool | None = None
    kept_in: str | None = None  # the copy on lasting storage
    loop: str | None = None  # the script's own, if hpcjobs has found it

    @property
    def steps_known(self) -> bool:
        """Only a fit counts steps. Summaries that earlier releases stored lack `resumable`."""
        return bool(self.resumable or self.step)

    @classmethod
    def of(cls, history: History) -> "Summary":
        if not history.attempts:
            return cls(notices=history.notices)
        notices = [*history.notices, *filter(None, [_why_not_compared(history)])]
        counts = (history.step, history.total_steps, len(history.attempts), history.steps_redone)
        kept_in = next((event["folder"] for event in history.in_this_generation(ResultsKept)), None)
        verdicts = (history.exactness, notices, history.checked, history.resumable)
        return cls(*counts, history.metrics, *verdicts, kept_in, history.loop)


def _why_not_compared(history: History) -> str | None:
    if not (halving := history.halving):
        return None
    if history.resumable is False:
        return f"{NEVER_PAUSED}, as hpcjobs cannot resume it."
    metric, names, total = halving["metric"], history.metrics, history.total_steps
    is_late = history.completed or (total and FACTOR * history.step > total)
    if metric in names or not (is_late or any(map(is_held_out, names))):
        return None
    logged = f"It has logged {words.some(names, 12)}" if names else "It has logged nothing that hpcjobs records"
    return f"{NEVER_PAUSED} while it has no metric {metric!r}.{did_you_mean(metric, names)} {logged}."


def days_to_purge(entry: IndexEntry) -> float | None:
    """Return how soon a purge may take a run's oldest files, once that is near. Long after, it has, or never will."""
    if not entry.purge_after or (entry.summary or {}).get("kept_in"):
        return None
    left = entry.created + entry.purge_after - time.time()
    return left / DAY if -entry.purge_after < left < min(WARNING_DAYS * DAY, entry.purge_after / 2) else None


class Forecast(NamedTuple):
    steps_per_second: float | None = None
    seconds_left: float | None = None  # of training, to the end of the current fit
    more_allocations: int | None = None
    expected_start: float | None = None
    stalled: str | None = None


@dataclass
class RunStatus:
    """All that the login node knows of one run: its stored history, and what the scheduler says of its jobs."""

    entry: IndexEntry
    state: State
    reason: str
    job_id: str | None
    summary: Summary
    generation: int  # as of this look; `history` may be read later
    # The jobs that the scheduler knows, or None if it was not asked or gave no answer.
    jobs: dict[str, Job] | None = None
    stale: str | None = None  # why this is only the last known state
    blocker: str | None = None  # the run that it waits for, and that has ended without completing
    half_queued: bool = False  # its group's submit was interrupted
    needs_job: bool = False  # it was left without one, through no fault of its own
    ending_is_unrecorded: bool = False  # only the scheduler has told of it
    is_due: bool = False  # it is held or has no job yet, though its turn has come
    may_be_promoted: bool = False  # it is paused, and its halving is not over
    ladder: Ladder | None = None

    @property
    def blocked(self) -> bool:
        return self.blocker is not None or self.half_queued

    @property
    def suspended(self) -> bool:
        return self.state is State.RUNNING and self.job is not None and self.job.phase is JobPhase.SUSPENDED

    @property
    def may_lack_supervisor(self) -> bool:
        if self.state.ended or self.job is None or self.job.phase is not JobPhase.RUNNING or self.history.pack:
            return False
        return bool(
            time.time() - max(self.node_metrics.get("time", 0), self.history.events[-1]["time"]) > OVERDUE_SECONDS
        )

    @property
    def phrase(self) -> str:
        return self.state.phrase if self.state.ended else f"is {self.shown_state}"

    @property
    def shown_state(self) -> str:
        return "suspended" if self.suspended else self.state.value

    @property
    def run(self) -> RunFolder:
        return self.entry.folder

    @cached_property
    def history(self) -> History:
        return History.of(self.run)

    @cached_property
    def spec(self) -> JobSpec:
        return self.run.read_spec()

    @property
    def outputs(self) -> list[str]:
        from hpcjobs.runs.outputs import output_paths  # which a list of runs does not need

        with ignoring(HpcjobsError):  # the run folder is gone
            return output_paths(self.run, self.spec, self.history)
        return []

    @property
    def purge_warning(self) -> str | None:
        if (days := days_to_purge(self.entry)) is None or self.summary.kept_in or not os.path.isdir(self.entry.dir):
            return None
        when = f"in {words.duration(days * DAY)}" if days > 0 else "at any time now"
        what = "copy what you need to lasting storage" if self.state.ended else "it then needs `resume --current-code`"
        return f"the site may purge its oldest files {when}; {what}"

    @property
    def why_not_compared(self) -> str | None:
        return next((text for text in self.summary.notices if text.startswith(NEVER_PAUSED)), None)

    @property
    def is_done(self) -> bool:
        """Return whether nothing more will happen without the user."""
        return (self.state.ended and not self.may_be_promoted) or self.blocked

    @property
    def job(self) -> Job | None:
        return self.jobs.get(self.job_id) if self.jobs and self.job_id else None

    @cached_property
    def node_metrics(self) -> dict[str, Any]:
        attempts = self.history.recent_attempts if self.state is State.RUNNING else []
        return (files.read_json(self.run.node_metrics(attempts[-1].number)) if attempts else None) or {}

    @cached_property
    def forecast(self) -> Forecast:
        if self.state is not State.RUNNING or self.suspended or not self.history.recent_attempts:
            return Forecast(
                expected_start=self.job.starts_at if self.job and self.job.phase is JobPhase.QUEUED else None
            )
        node_metrics, rate = self.node_metrics, self.history.attempts[-1].steps_per_second
        silence = time.time() - node_metrics.get("time", math.inf)
        if silence > NO_SIGN_OF_LIFE_SECONDS:
            return Forecast(stalled=f"no heartbeat for {words.duration(silence)}")
        if node_metrics.get("stalled_seconds"):
            return Forecast(
                stalled=f"no progress for {words.duration(node_metrics['stalled_seconds'] + max(silence, 0))}"
            )
        if not rate or self.summary.total_steps is None:
            return Forecast(rate)
        left = max(self.summary.total_steps - self.summary.step, 0) / rate
        if node_metrics.get("seconds_left") is None:
            return Forecast(rate, left)
        beyond = left - max(node_metrics["seconds_left"] - max(silence, 0), 0)
        return Forecast(rate, left, max(math.ceil(beyond / max(node_metrics["seconds_an_allocation"], 1)), 0))

    def to_json(self) -> dict[str, Any]:
        entry = self.entry
        return {
            "id": entry.id,
            "name": entry.name,
            "state": self.state.value,
            "reason": self.reason,
            "job_id": self.job_id,
            "dir": entry.dir,
            **self.summary._asdict(),
            "steps_known": self.summary.steps_known,
            **self.forecast._asdict(),
            "group": entry.group and entry.group.id,
            "label": entry.label,
            "cluster": entry.cluster,
            "created": entry.created,
            "project": entry.project,
            "stale": self.stale,
            "purge_warning": self.purge_warning,
            "suspended": self.suspended,
        }


def state_of_group(statuses: list[RunStatus]) -> State:
    """A halving is completed when its winners are."""
    states = {State.PENDING if each.may_be_promoted else each.state for each in statuses if not each.blocked}
    first = (State.RUNNING, State.RESTARTING, State.PENDING, State.FAILED, State.STOPPED, State.CANCELLED)
    return next((state for state in (*first, State.COMPLETED, State.PAUSED) if state in states), State.PENDING)
