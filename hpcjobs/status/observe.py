"""Where runs stand: what their events say, checked against the scheduler."""

import dataclasses
import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, SchedulerError
from hpcjobs.lifecycle.release import Hold, held_by, release_ready, unfinished_before, why_held
from hpcjobs.runs import index
from hpcjobs.runs.event_types import Ended, Promoted, Resumed, Submitted
from hpcjobs.runs.halving import PROMOTED
from hpcjobs.runs.history import History, State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.runs.script_files.separation import spec_for_queue, takes_turns
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import Job, JobPhase
from hpcjobs.spec.job import MAX_RUNS, JobSpec
from hpcjobs.status.halving import HalvingView, look_at_halvings, may_be_promoting
from hpcjobs.status.packed import PackView, look_at_packs
from hpcjobs.status.run_status import RunStatus, Summary
from hpcjobs.status.state import status_of, submit_is_gone

WAITS_FOR_ROOM = "waiting for room under the site's limit on submitted jobs"
MANY_RUNS = 30


def observe(entries: Sequence[IndexEntry], ask_scheduler: bool = True) -> list[RunStatus]:
    """Return each run's status, with one round of questions to each scheduler. Nothing is written, queued or run."""
    remembered, read, _ = _look(entries, ask_scheduler)
    return [remembered.get(entry.id) or read[entry.id] for entry in entries]


def observe_and_repair(entries: Sequence[IndexEntry], ask_scheduler: bool = True) -> list[RunStatus]:
    """Also finish what no supervisor was there to: record endings, queue runs that lack a job, release held ones."""
    remembered, read, sweeps = _look(entries, ask_scheduler)
    for status in read.values():
        if status.ending_is_unrecorded or status.needs_job or status.may_lack_supervisor:
            from hpcjobs.status.repair import repair  # seldom needed, and slow to import

            repair(status)
        if status.history.ending and not (status.history.is_too_new or status.may_be_promoted):
            _remember(status)
    if due := [status.run for status in read.values() if status.is_due]:
        with ignoring(HpcjobsError):
            release_ready(due)
    for each in sweeps:
        with ignoring(HpcjobsError, OSError):
            each.repair()
    return [remembered.get(entry.id) or read[entry.id] for entry in entries]


def _look(
    entries: Sequence[IndexEntry], ask_scheduler: bool
) -> tuple[dict[str, RunStatus], dict[str, RunStatus], list[PackView | HalvingView]]:
    """Return, by id, the runs whose ending the index holds, and the others with the runs that they wait for.

    The last is what such runs share.
    """
    listed = functools.cache(_runs_in) if entries[MANY_RUNS:] else None
    remembered = {entry.id: status for entry in entries if (status := _remembered(entry, listed))}
    histories = {entry: History.of(entry.folder) for entry in entries if entry.id not in remembered}
    held = _add_what_they_wait_for(histories, remembered)
    live = [entry for entry, history in histories.items() if not history.ending and not history.is_too_new]
    live = [entry for entry in live if not entry.read_only and not histories[entry].pack]
    jobs, stale = _ask(live, histories) if ask_scheduler else ({}, {})
    read = {entry.id: status_of(entry, each, jobs.get(entry), stale.get(entry)) for entry, each in histories.items()}
    sweeps: list[PackView | HalvingView] = [*look_at_packs(read, ask_scheduler), *look_at_halvings(remembered | read)]
    held = {run_id: spec for run_id, spec in held.items() if read[run_id].state in (State.PENDING, State.RESTARTING)}
    _explain_holds(held, remembered | read)
    return remembered, read, sweeps


def _runs_in(folder: str) -> set[str]:
    with ignoring(OSError):
        return set(files.paths_in(Path(folder)))
    return set()


def _remember(status: RunStatus) -> None:
    ending = {
        "state": status.state,
        "reason": status.reason,
        "job_id": status.job_id,
        "life": status.history.generation,
    }
    # What the login node concluded may yet be overruled by a supervisor that was only slow.
    verdicts, newest = status.history.in_this_generation(Ended), status.run.last_claimed_attempt()
    if verdicts and all(each.get("after_attempt", newest) < newest for each in verdicts):
        return  # the attempt that has just been claimed will overrule it
    if verdicts or time.time() - status.history.events[-1]["time"] > 600:
        index.update(dataclasses.replace(status.entry, summary=ending | status.summary._asdict()))
        if status.run.current_generation() != status.history.generation:  # it was resumed just now
            index.update(dataclasses.replace(status.entry, summary=None))


def _remembered(entry: IndexEntry, listed: Callable[[str], set[str]] | None) -> RunStatus | None:
    """With `listed`, which gives a folder's paths, there are too many runs to look into each one's folder."""
    if (stored := entry.summary) is None:
        return None
    if stored["state"] == State.PAUSED and entry.folder.current_generation() != stored["life"]:
        return None  # a job has promoted it, and jobs do not write to the index
    if not listed and stored["state"] != State.COMPLETED and entry.folder.generation(stored["life"] + 1).exists():
        return None
    summary = Summary(**{name: stored[name] for name in Summary._fields if name in stored})
    is_there = entry.dir in listed(os.path.dirname(entry.dir)) if listed else os.path.isdir(entry.dir)
    stale = None if is_there else "its run folder is gone; was scratch purged?"
    state = State(stored["state"])
    return RunStatus(entry, state, stored["reason"], stored["job_id"], summary, stored["life"], stale=stale)


def _add_what_they_wait_for(histories: dict[IndexEntry, History], done: dict[str, RunStatus]) -> dict[str, JobSpec]:
    """Bring in the runs on which held and paused ones depend. Return the held runs' specs."""
    held: dict[str, JobSpec] = {}
    seen = {entry.id for entry in histories} | done.keys()
    groups: set[str] = set()
    halvings: set[str] = set()
    pending = list(histories)

    def add(run_ids: Iterable[str]) -> None:
        for other in filter(None, (index.by_id(run_id) for run_id in run_ids if run_id not in seen)):
            seen.add(other.id)
            histories[other] = History.of(other.folder)
            pending.append(other)

    while pending:
        entry = pending.pop()
        history = histories[entry]
        is_paused = history.ending and history.ending[0] is State.PAUSED
        if is_paused and entry.group and entry.group.id not in halvings and not entry.read_only:
            halvings.add(entry.group.id)
            add(member.id for member in entry.folder.members_of(entry.group.id))
        if not history.held or history.ending or entry.read_only:
            continue
        with ignoring(HpcjobsError):
            spec = held[entry.id] = spec_for_queue(entry.folder, entry.folder.read_spec())
            others = [os.path.basename(folder) for folder in (*spec.after, histories[entry].held_behind) if folder]
            if spec.group and (spec.at_once or histories[entry].deferred) and spec.group not in groups:
                groups.add(spec.group)
                others += [member.id for member in entry.folder.members_of(spec.group)]
            add(others)
    return held


def _ask(
    live: list[IndexEntry], histories: dict[IndexEntry, History]
) -> tuple[dict[IndexEntry, dict[str, Job]], dict[IndexEntry, str]]:
    """Return the jobs of the runs that could be asked about, and for the others why not."""
    jobs: dict[IndexEntry, dict[str, Job]] = {}
    stale: dict[IndexEntry, str] = {}
    for name in {entry.scheduler for entry in live}:
        scheduler = scheduler_named(name)
        here, place = scheduler.cluster_name(ask=False), "cluster" if name == "slurm" else "host"
        theirs = [entry for entry in live if entry.scheduler == name]
        stale |= {e: f"it is on {place} {e.cluster}" for e in theirs if here and e.cluster not in (None, here)}
        ours = [entry for entry in theirs if entry not in stale]
        try:
            known = scheduler.jobs([(entry.folder, job_id) for entry in ours for job_id in histories[entry].job_ids])
        except SchedulerError:
            stale |= dict.fromkeys(ours, "Slurm does not answer")
            continue
        for entry in ours:
            asked_about = histories[entry].job_ids
            found = {job_id: job for job_id in asked_about if (job := known.get((entry.folder, job_id)))}
            if not found or any(job.phase not in (JobPhase.QUEUED, JobPhase.RUNNING) for job in found.values()):
                # The run may have ended, or queued another job, while we asked.
                histories[entry] = History.of(entry.folder)
            if histories[entry].job_ids == asked_about:
                superseded = histories[entry].superseded
                jobs[entry] = {job_id: job.unless_superseded(superseded.get(job_id)) for job_id, job in found.items()}
    return jobs, stale


def _explain_holds(held: dict[str, JobSpec], statuses: dict[str, RunStatus]) -> None:
    """Say what each held run waits for, and mark those whose turn has come."""
    live = (status for run_id, status in statuses.items() if run_id not in held and not status.state.ended)
    places_taken = Counter(status.entry.group.id for status in live if status.entry.group)
    stalled = {spec.group for run_id, spec in held.items() if statuses[run_id].history.deferred} - places_taken.keys()
    cancelled = {group for group in stalled if _was_emptied_by_scancel(group, statuses.values())}
    for run_id in sorted(held, key=lambda run_id: (statuses[run_id].entry.created, held[run_id].position)):
        status, spec = statuses[run_id], held[run_id]
        before = {name: statuses.get(name) for name in map(os.path.basename, spec.after)}
        unfinished = {name: each for name, each in before.items() if not (each and each.state is State.COMPLETED)}
        if all(each and each.state is State.PAUSED for each in unfinished.values()):
            unfinished = {run.id: before[run.id] for run in unfinished_before(spec)} if unfinished else {}
        hold = why_held(status.run, spec, bool(unfinished), places_taken[spec.group or ""])
        if hold is Hold.SUBMIT:
            # It may have finished since the first look.
            status.half_queued = submit_is_gone(status, MAX_RUNS) and why_held(status.run, spec, False, 0) is hold
            status.reason = f"the submit of {spec.group} {'was interrupted' if status.half_queued else 'is not done'}"
        elif blockers := [name for name, each in unfinished.items() if _blocks(each, before.values())]:
            first = before[blockers[0]]
            status.blocker = (first and first.blocker) or blockers[0]
            status.reason = _blocked_by(blockers[0], first)
        elif hold is Hold.EARLIER_RUNS:
            status.reason = f"waiting for {next(iter(unfinished))} to complete"
        elif (other := held_by(status.history)) and not (other.id in statuses and statuses[other.id].state.ended):
            status.reason = f"waiting for {other.id} to end, as both write the same files"
        elif hold is Hold.AT_ONCE and takes_turns(status.run, spec):
            status.reason = "waiting for its turn, as the sweep's runs write the same files"
        elif hold is Hold.AT_ONCE:
            status.reason = f"waiting for its turn, {spec.at_once} at once"
        elif (
            status.history.deferred and places_taken[spec.group or ""] and status.run.backlog(str(spec.group)).exists()
        ):
            status.reason = WAITS_FOR_ROOM  # the next of its group to end queues it
        elif status.history.deferred and spec.group in cancelled:
            status.state, status.reason = State.CANCELLED, "the jobs of its group were cancelled"
            status.ending_is_unrecorded = True
        elif status.history.in_this_generation(Promoted) and may_be_promoting(status):
            status.reason = PROMOTED
        elif status.jobs is not None:
            status.is_due = True
            status.reason = WAITS_FOR_ROOM if status.history.deferred else status.reason


def _blocks(earlier: RunStatus | None, all_earlier: Iterable[RunStatus | None]) -> bool:
    """A halving's loser does not, beside a run of that halving which has won or may yet."""
    if earlier and earlier.state is State.PAUSED and earlier.ladder:
        rivals = (each for each in all_earlier if each and each.entry.group == earlier.entry.group)
        return earlier.is_done and all(each.is_done and each.state is not State.COMPLETED for each in rivals)
    return earlier is None or earlier.is_done


def _was_emptied_by_scancel(group: str | None, statuses: Iterable[RunStatus]) -> bool:
    """Runs that have no job are out of scancel's reach, and must not take the cancelled ones' places."""
    members = [status for status in statuses if status.entry.group and status.entry.group.id == group]
    queued = [(event["time"], status) for status in members for event in status.history.all(Submitted)]
    resumed = [event["time"] for status in members for event in status.history.all(Resumed)]
    when, newest = max(queued, key=lambda pair: pair[0], default=(0, None))
    if newest is None or when < max(resumed, default=0):
        return False
    return newest.state is State.CANCELLED and not newest.history.cancel_requested


def _blocked_by(run_id: str, blocker: RunStatus | None) -> str:
    if blocker is None:
        return f"it waits for {run_id}, which has been removed"
    if blocker.blocked:
        return blocker.reason
    return f"it waits for {run_id}, which {blocker.state.phrase}: {blocker.reason}"


def watch(entries: Sequence[IndexEntry], timeout: float | None = None) -> Iterator[list[RunStatus]]:
    """Yield the runs' status a few times a second, until all are done or the time is up. It repairs them too."""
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
        current = {status.entry: status for status in observe_and_repair([e for e in entries if e not in ended], ask)}
        ended |= {entry: status for entry, status in current.items() if status.state.ended and status.is_done}
        yield (statuses := [ended.get(entry) or current[entry] for entry in entries])
        if timed_out or all(status.is_done for status in statuses):
            return
        time.sleep(min(0.25 + (now - began) / 600 + len(current) / 100, 10))
