"""End a run for good, after it has saved."""

import contextlib
import time
from collections.abc import Sequence

from hpcjobs.control.observe import RunStatus, observe
from hpcjobs.errors import SchedulerError
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.index import IndexEntry
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import Phase

PATIENCE_SECONDS = 60


def cancel(entries: Sequence[IndexEntry]) -> list[RunStatus]:
    """Return the runs' status once they have ended, or after a minute if some are still saving."""
    statuses = observe(entries)
    asked_before = {status.entry for status in statuses if status.history.cancel_requested}
    for status in statuses:
        # Recorded first: whichever job starts next finds it, however this races with a requeue.
        if not status.state.ended:
            EventWriter(status.run, "user", life=status.history.life).write("cancel_requested")
    told: set[tuple[str, Phase]] = set()
    began = time.monotonic()
    while not all(status.state.ended for status in statuses) and time.monotonic() - began < PATIENCE_SECONDS:
        for status in statuses:
            _tell_jobs(status, told, insist=status.entry in asked_before)
        time.sleep(min(0.3 + (time.monotonic() - began) / 5, 5))
        statuses = observe(entries)
    if any(status.jobs is None and not status.state.ended for status in statuses):
        raise SchedulerError("Slurm does not answer. The cancel is recorded; run this again once it is back.")
    return statuses


def _tell_jobs(status: RunStatus, told: set[tuple[str, Phase]], insist: bool) -> None:
    scheduler = scheduler_named(status.entry.scheduler)
    for job_id, job in (status.jobs or {}).items():
        if job.alive and (job_id, job.phase) not in told:
            has_supervisor = job.phase is Phase.RUNNING and job_id == status.history.last_started_job
            with contextlib.suppress(SchedulerError):  # it ended or was requeued just now; the next round sees
                (scheduler.ask_to_cancel if has_supervisor and not insist else scheduler.cancel)(job_id)
                told.add((job_id, job.phase))
