"""End a run for good, after it has saved."""

import dataclasses
import functools
import time
from collections.abc import Sequence

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import SchedulerError
from hpcjobs.runs import index
from hpcjobs.runs.event_types import CancelRequested
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.halving import Ladder, LadderFile
from hpcjobs.runs.history import History, State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import JobPhase
from hpcjobs.spec.places import user_name
from hpcjobs.status.observe import observe, observe_and_repair
from hpcjobs.status.run_status import RunStatus

TIMEOUT_SECONDS = 60


def cancel(entries: Sequence[IndexEntry]) -> list[RunStatus]:
    """Return the runs' status once they have ended, or after a minute if some are still saving."""
    statuses = observe(entries)
    asked_before = {status.entry for status in statuses if not status.state.ended and status.history.cancel_requested}
    _leave_halvings([status for status in statuses if status.ladder and not _is_over(status)])
    for status in statuses:
        # Recorded first: whichever job starts next finds it, however this races with a requeue.
        if not _is_over(status):
            _ask(status)
    cancel_unrecorded_jobs(statuses)
    told: set[tuple[str, JobPhase]] = set()
    began = time.monotonic()
    while not all(map(_is_over, statuses)) and time.monotonic() - began < TIMEOUT_SECONDS:
        for status in statuses:
            if not (_is_over(status) or History.of(status.run).cancel_requested):  # it was promoted just now
                _ask(status)
            _tell_jobs(status, told, insist=status.entry in asked_before)
        time.sleep(min(0.3 + (time.monotonic() - began) / 5, 5))
        statuses = observe_and_repair([index.by_id(entry.id) or entry for entry in entries])
    if stale := next((status for status in statuses if status.stale and not status.state.ended), None):
        raise SchedulerError(
            f"The cancel of {stale.entry.id} is recorded, but {stale.stale}. Its job will find it when it runs."
        )
    return statuses


def _is_over(status: RunStatus) -> bool:
    return status.state.ended and not status.may_be_promoted


def _leave_halvings(statuses: Sequence[RunStatus]) -> None:
    """All at once: one by one, the last to go would win."""
    for group in {status.entry.group.id for status in statuses if status.entry.group}:
        members = [status for status in statuses if status.entry.group and status.entry.group.id == group]
        states = {status.entry.id: (status.generation, State.CANCELLED.value) for status in members}
        with ignoring(OSError):
            LadderFile(members[0].run, group).change(functools.partial(Ladder.note, states=states))


def _ask(status: RunStatus) -> None:
    generation = status.history.generation
    if status.entry.summary:  # it is paused
        index.update(dataclasses.replace(status.entry, summary=None))
    EventWriter(status.run, "user", generation=generation).write(CancelRequested, by=user_name())
    with ignoring(OSError):
        files.write_text(status.run.cancel_mark(generation), "")


def cancel_unrecorded_jobs(statuses: Sequence[RunStatus]) -> None:
    """A run whose events are gone counts as failed, though its job may still be in the queue."""
    unknown = [status for status in statuses if status.state is State.FAILED and status.job_id is None]
    for name in {status.entry.scheduler for status in unknown}:
        with ignoring(SchedulerError):
            if job_ids := scheduler_named(name).jobs_in([each.run for each in unknown if each.entry.scheduler == name]):
                scheduler_named(name).cancel(*job_ids)


def _tell_jobs(status: RunStatus, told: set[tuple[str, JobPhase]], insist: bool) -> None:
    scheduler = scheduler_named(status.entry.scheduler)
    for job_id, job in (status.jobs or {}).items():
        if job.alive and (job_id, job.phase) not in told:
            has_supervisor = job.phase is JobPhase.RUNNING and job_id == status.history.last_started_job
            is_asked = status.history.pack or (has_supervisor and not insist)  # a shared job ends only this run
            with ignoring(SchedulerError):  # it ended or was requeued just now; the next round sees
                (scheduler.ask_to_cancel if is_asked else scheduler.cancel)(job_id)
                told.add((job_id, job.phase))
