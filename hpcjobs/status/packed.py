"""Where packed runs stand: by their tickets, and by the jobs that they share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hpcjobs.errors import HpcjobsError, InputError, SchedulerError
from hpcjobs.lifecycle.release import give_ticket
from hpcjobs.runs.history import History, State
from hpcjobs.runs.packs import Pack, Ticket
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.slurm_reasons import explain
from hpcjobs.spec.packing import job_spec
from hpcjobs.status.run_status import RunStatus
from hpcjobs.status.state import status_of

if TYPE_CHECKING:
    from hpcjobs.lifecycle.workers import Workers

WAITING = "waiting for a place in its sweep's jobs"


def _ticket(status: RunStatus) -> Ticket:
    return Ticket(status.entry.position, status.generation, status.entry.id)


@dataclass
class PackView:
    workers: "Workers"
    statuses: list[RunStatus]

    def repair(self) -> None:
        from hpcjobs.lifecycle.workers import Workers

        workers, pack, is_changed = self.workers, self.workers.pack, False
        if not pack.spec_file.exists():  # after a purge
            pack.create(self.statuses[0].run, self.statuses[0].spec)
        for status in self.statuses:
            if status.state.ended and _ticket(status) in workers.waiting:
                pack.remove(_ticket(status))
                is_changed = True
            # It was purged, or only moving just now.
            is_missing = not (status.state.ended or status.history.held or _ticket(status) in workers.tickets)
            if is_missing and not (history := History.of(status.run)).ending and history.pack:
                give_ticket(status.run, status.spec, history)
                is_changed = True
        workers = Workers(pack) if is_changed else workers
        if any(status.state.ended and status.history.held for status in self.statuses):
            members = map(History.of, pack.run("any").members_of(str(workers.spec.group)))
            if not any(each.pack == pack.path.name and not each.ending for each in members):
                workers.withdraw_held()
        try:
            workers.tend()
        except InputError as error:
            Workers(pack).give_up(f"no job could be queued for it. {error}")


def look_at_packs(read: dict[str, RunStatus], ask_scheduler: bool) -> list[PackView]:
    """Bring the statuses of packed runs up to date."""
    by_pack: dict[Pack, list[RunStatus]] = {}
    for status in read.values():
        group, name = status.entry.group, status.history.pack
        if group and name and not (status.history.ending or status.stale):
            by_pack.setdefault(Pack.named(status.run, group.id, name), []).append(status)
    views = []
    for pack, statuses in by_pack.items():
        workers, stale = _ask(pack, statuses[0]) if ask_scheduler else (None, None)
        if workers:
            views.append(PackView(workers, []))
        for status in statuses:
            read[status.entry.id] = status = _with_jobs(status, workers) if workers else _without_jobs(status, stale)
            if workers:
                views[-1].statuses.append(status)
    return views


def _ask(pack: Pack, first: RunStatus) -> tuple["Workers | None", str | None]:
    from hpcjobs.lifecycle.workers import Workers

    entry = first.entry
    if (here := scheduler_named(entry.scheduler).cluster_name(ask=False)) and entry.cluster not in (None, here):
        return None, f"it is on {'cluster' if entry.scheduler == 'slurm' else 'host'} {entry.cluster}"
    try:
        return Workers(pack, None if pack.spec_file.exists() else job_spec(first.spec)), None
    except SchedulerError:
        return None, "Slurm does not answer"
    except HpcjobsError as error:
        return None, str(error)


def _without_jobs(status: RunStatus, stale: str | None) -> RunStatus:
    status.stale, status.reason = stale, WAITING if status.state is State.PENDING else status.reason
    return status


def _with_jobs(status: RunStatus, workers: "Workers") -> RunStatus:
    from hpcjobs.lifecycle.workers import Standing

    place, history = workers.places.get(_ticket(status)), status.history
    if not place and (_ticket(status) not in workers.tickets or workers.given_up) and not history.held:
        history = History.of(status.run)  # it may have ended while we asked
    status = status_of(status.entry, history, dict([place] if place else []), None)
    if history.ending:
        return status
    if place:
        status.job_id = place[0]
        if status.state is not State.RUNNING and not history.recent_attempts[-1:]:
            status.state, status.reason = State.RUNNING, "setting up"
        return status
    live, last = workers.that_are(Standing.LIVE), history.recent_attempts[-1:]
    waiting = WAITING
    if live and all(each.is_queued for each in live):
        job = min((each.job for each in live if each.job), key=lambda job: job.starts_at or float("inf"))
        waiting += f": {explain(job.reason).meaning} ({job.reason})" if job.reason else ", which are in the queue"
    status.job_id = None
    if history.cancel_requested:
        status.state, status.reason, status.ending_is_unrecorded = State.CANCELLED, "it was cancelled", True
    elif worker := workers.given_up:
        is_cancelled = worker.standing is Standing.CANCELLED
        status.state = State.CANCELLED if is_cancelled else State.FAILED
        status.reason = "the jobs of its sweep were cancelled" if is_cancelled else worker.problem
        status.ending_is_unrecorded = True
    elif last and last[0].generation == history.generation:
        status.state, status.reason = State.RESTARTING, f"{last[0].detail or 'its job was interrupted'}; {waiting}"
    else:
        status.state, status.reason = State.PENDING, waiting
    return status
