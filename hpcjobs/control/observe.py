"""Where runs stand: what their events say, checked against the scheduler."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hpcjobs.errors import SchedulerError
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History, State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import Job, Phase

# How long a run may be without a job, while its submit or resume is still talking to the scheduler.
SUBMIT_SECONDS = 200


@dataclass(frozen=True)
class RunStatus:
    entry: IndexEntry
    history: History
    state: State
    reason: str
    job_id: str | None
    # The jobs that the scheduler knows, or None if it was not asked or gave no answer.
    jobs: dict[str, Job] | None = None

    @property
    def run(self) -> RunFolder:
        return self.entry.folder

    def to_json(self) -> dict[str, Any]:
        history = self.history
        return {
            "id": self.run.id,
            "name": self.entry.name,
            "state": self.state.value,
            "reason": self.reason,
            "job_id": self.job_id,
            "dir": str(self.run.path),
            "step": history.step,
            "attempts": len(history.attempts),
            "steps_redone": history.steps_redone,
            "metrics": history.metrics,
            "exactness": history.exactness,
            "notices": history.notices,
        }


def observe(entries: Sequence[IndexEntry], ask_scheduler: bool = True) -> list[RunStatus]:
    """Return each run's status, with one round of questions to each scheduler however many there are."""
    histories = {entry: History.of(entry.folder) for entry in entries}
    live = [entry for entry, history in histories.items() if not history.ending] if ask_scheduler else []
    jobs: dict[IndexEntry, dict[str, Job]] = {}
    for name in {entry.scheduler for entry in live}:
        ours = [entry for entry in live if entry.scheduler == name]
        try:
            known = scheduler_named(name).jobs([(e.folder, job_id) for e in ours for job_id in histories[e].job_ids])
        except SchedulerError:
            continue
        for entry in ours:
            found = {job_id: job for (run, job_id), job in known.items() if run == entry.folder}
            # The run may have ended, or queued another job, while we asked.
            asked_about, histories[entry] = histories[entry].job_ids, History.of(entry.folder)
            if histories[entry].job_ids == asked_about:
                jobs[entry] = found
    return [_status(entry, histories[entry], jobs.get(entry)) for entry in entries]


def _status(entry: IndexEntry, history: History, jobs: dict[str, Job] | None) -> RunStatus:
    job_ids = history.job_ids
    alive = [job_id for job_id in job_ids if jobs and job_id in jobs and jobs[job_id].alive]
    job_id = alive[0] if alive else history.last_started_job or next(reversed(job_ids), None)
    if history.ending:
        state, reason = history.ending
    elif not entry.folder.spec_file.exists():
        state, reason = State.FAILED, "its run folder is gone; was scratch purged?"
    elif jobs is not None and (ending := _ending_seen(entry, history, jobs, job_id, bool(alive))):
        state, reason = ending
    else:
        state, reason = _live_state(history, jobs[job_id] if jobs and job_id in jobs else None)
    return RunStatus(entry, history, state, reason, job_id, jobs)


def _live_state(history: History, job: Job | None) -> tuple[State, str]:
    attempts = [attempt for attempt in history.attempts if attempt.life == history.life]
    queued = job is not None and job.phase is Phase.QUEUED
    waiting = f"waiting in the queue ({job.reason})" if job and queued and job.reason else "waiting in the queue"
    if not attempts:
        return (State.RUNNING, "setting up") if job and not queued else (State.PENDING, waiting)
    if attempts[-1].cause is None and not queued:
        return State.RUNNING, "saving, to be cancelled" if history.cancel_requested else ""
    return State.RESTARTING, (attempts[-1].detail or "its job was interrupted") + (f"; {waiting}" if queued else "")


def _ending_seen(
    entry: IndexEntry, history: History, jobs: dict[str, Job], job_id: str | None, any_alive: bool
) -> tuple[State, str] | None:
    """Return the end of a run whose supervisor could not record it."""
    carrier = jobs.get(history.last_started_job or "")
    if any_alive and not (carrier and carrier.phase is Phase.CANCELLED):
        return None
    if job_id is None:
        began = max([entry.created, *(event["time"] for event in history.in_this_life("resumed"))])
        return None if time.time() - began < SUBMIT_SECONDS else (State.FAILED, "its submit was interrupted")
    if history.cancel_requested or any_alive or jobs.get(history.job_ids[-1], carrier) in _cancelled(jobs):
        ending = State.CANCELLED, "it was cancelled"
    else:
        job = jobs.get(job_id)
        how = f"ended as {job.state}" if job else "is gone"
        when = "without a word from its supervisor" if history.last_started_job else "before hpcjobs could start in it"
        ending = State.FAILED, f"job {job_id} {how} {when}"
        if job is None:
            return ending  # not recorded: it may be alive on another cluster or host
    # Slurm forgets a job within minutes.
    EventWriter(entry.folder, "observer", life=history.life).write("end_observed", state=ending[0], reason=ending[1])
    return ending


def _cancelled(jobs: dict[str, Job]) -> list[Job]:
    return [job for job in jobs.values() if job.phase is Phase.CANCELLED]


def watch(entries: Sequence[IndexEntry], timeout: float | None = None) -> Iterator[list[RunStatus]]:
    """Yield the runs' status about twice a second, until all have ended or the time is up."""
    began = time.monotonic()
    next_question = began
    ended: dict[IndexEntry, RunStatus] = {}
    while True:
        now = time.monotonic()
        timed_out = timeout is not None and now - began >= timeout
        ask = now >= next_question or timed_out
        if ask:
            # Events tell of most endings at once, so the scheduler is asked less and less often.
            next_question = now + min(2 + (now - began) / 10, 60)
        current = {status.entry: status for status in observe([e for e in entries if e not in ended], ask)}
        ended |= {entry: status for entry, status in current.items() if status.state.ended}
        yield [ended.get(entry) or current[entry] for entry in entries]
        if timed_out or all(entry in ended for entry in entries):
            return
        time.sleep(min(0.25 + (now - began) / 600, 5))
