"""One run's state, from its events and from what the scheduler says of its jobs."""

import os
import time

from hpcjobs import files
from hpcjobs.lifecycle.backlog import SUBMIT_SECONDS, failed_hand_over, pick_ups
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.event_types import Submitting
from hpcjobs.runs.history import History, State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.schedulers.base import Job, JobPhase
from hpcjobs.schedulers.slurm_reasons import explain
from hpcjobs.status.run_status import NO_SIGN_OF_LIFE_SECONDS, RunStatus, Summary

# How far accounting may be behind.
ACCOUNTING_SECONDS = 3600
# Jobs that may be queued from the login node with no attempt in between.
MOST_PICK_UPS = 3


def status_of(entry: IndexEntry, history: History, jobs: dict[str, Job] | None, stale: str | None) -> RunStatus:
    job_ids = history.job_ids
    alive = [job_id for job_id in job_ids if jobs and job_id in jobs and jobs[job_id].alive]
    job_id = alive[0] if alive else history.last_started_job or next(reversed(job_ids), None)
    state, reason = history.ending or _live_state(history, jobs.get(job_id) if jobs and job_id else None)
    status = RunStatus(entry, state, reason, job_id, Summary.of(history), history.generation, jobs, stale)
    status.history = history
    if history.is_too_new:
        status.stale = "it was made by a newer hpcjobs; upgrade to open it"
    elif not history.ending and entry.read_only:
        status.stale = "only its folder was read"
    elif not (history.ending or history.pack) and (ending := _ending_seen(status, bool(alive))):
        status.state, status.reason = ending
        status.needs_job = status.state is State.RESTARTING
    return status


def _live_state(history: History, job: Job | None) -> tuple[State, str]:
    attempts = history.recent_attempts
    queued = job is not None and job.phase is JobPhase.QUEUED
    waiting = "waiting in the queue"
    if job and queued and job.reason:
        waiting = f"{explain(job.reason).meaning} ({job.reason})"
    if job and job.phase is JobPhase.SUSPENDED:
        return State.RUNNING, "Slurm has suspended its job; it goes on where it stands when Slurm resumes that"
    if not attempts or attempts[-1].generation != history.generation:
        return (State.RUNNING, "setting up") if job and not queued else (State.PENDING, waiting)
    if attempts[-1].cause is None and not queued and attempts[-1].job_id not in history.superseded:
        return State.RUNNING, "saving, to be cancelled" if history.cancel_requested else ""
    detail = attempts[-1].detail or "its job was interrupted"
    if not queued and (refusal := failed_hand_over(history)):
        return State.RESTARTING, f"{detail}; no job could be queued yet to go on: {refusal}"
    return State.RESTARTING, detail + (f"; {waiting}" if queued else "")


def _was_ended_by_site(history: History, last: Job | None) -> bool:
    # A time limit that strikes before the supervisor has started would strike again.
    ran_out = last is not None and last.state == "TIMEOUT" and history.last_started_job == history.job_ids[-1]
    return last is not None and (last.ended_by_site or ran_out) and pick_ups(history) < MOST_PICK_UPS


def _ending_seen(status: RunStatus, any_alive: bool) -> tuple[State, str] | None:
    """Return the end of a run whose supervisor could not record it, or RESTARTING if it only lacks a job."""
    history, jobs, job = status.history, status.jobs, status.job
    if history.deferred and history.cancel_requested:
        status.ending_is_unrecorded = True
        return State.CANCELLED, "it was cancelled"
    if status.job_id is None:
        return None if history.deferred else _ending_without_a_job(status)
    if jobs is None:
        # A local run on another host, such as in an interactive job that has ended since.
        if (
            status.entry.scheduler == "local"
            and time.time() - status.node_metrics.get("time", 1e99) > 2 * NO_SIGN_OF_LIFE_SECONDS
        ):
            return State.FAILED, f"it has sent no heartbeat from {status.entry.cluster}"
        return None
    owner = jobs.get(history.last_started_job or "")
    # A successor that is still queued must not outlive a cancel of the job that it waits for.
    followed = [jobs.get(history.predecessors.get(job_id, "")) for job_id, each in jobs.items() if each.alive]
    if any_alive and not any(each and each.phase is JobPhase.CANCELLED for each in (owner, *followed)):
        return None
    last = jobs.get(history.job_ids[-1], owner)
    if history.cancel_requested or any_alive or (last and last.phase is JobPhase.CANCELLED):
        ending = State.CANCELLED, "it was cancelled"
    elif failed_hand_over(history) or _was_ended_by_site(history, last):
        detail = history.recent_attempts[-1].detail if history.recent_attempts else ""
        return State.RESTARTING, detail or f"job {status.job_id} ended as {last.state if last else 'unknown'}"
    else:
        how = f"ended as {job.state}" if job else "is gone"
        when = "without a word from its supervisor" if history.last_started_job else "before hpcjobs could start in it"
        ending = State.FAILED, f"job {status.job_id} {how} {when}"
        is_surely_ours = status.entry.cluster is not None
        may_yet_tell = status.entry.scheduler == "slurm" and _age(history) < ACCOUNTING_SECONDS
        if job is None and (may_yet_tell or not is_surely_ours):
            return ending
    status.ending_is_unrecorded = True
    return ending


def _age(history: History) -> float:
    return float(time.time() - history.events[-1]["time"])


def _seconds_since_submit(status: RunStatus) -> float:
    # A resume claims its generation before it writes any event.
    began = (files.claimed_value(status.run.generation(status.generation)) or {}).get("time", status.entry.created)
    return float(time.time() - began)


def submit_is_gone(status: RunStatus, runs_before: int) -> bool:
    """Return whether the command that submits or resumes the run has exited, or should have by now."""
    marks = status.history.in_this_generation(Submitting)
    if marks and marks[-1]["host"] == os.uname().nodename:
        import psutil

        return not psutil.pid_exists(marks[-1]["pid"]) or _seconds_since_submit(status) > 86400  # ids are reused
    return _seconds_since_submit(status) > SUBMIT_SECONDS + 2 * runs_before


def _ending_without_a_job(status: RunStatus) -> tuple[State, str] | None:
    # A submit lists its run just before it writes the first event.
    if not status.history.events and _seconds_since_submit(status) > 2 + status.entry.position:
        gone = "its records are" if list_checkpoints(status.run) else "its run folder is"
        return State.FAILED, f"{gone} gone; was scratch purged?"
    # It may have queued the job, and left, since its events were read.
    is_interrupted = submit_is_gone(status, status.entry.position) and not History.of(status.run).job_ids
    return (State.FAILED, "its submit was interrupted") if is_interrupted else None
