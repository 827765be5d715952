"""Runs that wait for others sit in the queue, held, until someone sees that their turn has come.

That is the supervisor of the run that ends, or else whoever next looks at them. All reach the same
answer from the run folders, and releasing twice does no harm, so no lock is needed.

A run that Slurm had no room for is deferred: it has no job, and gets one in the same way. A packed run gets a ticket.
"""

import os
import time
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, InputError, QueueFull
from hpcjobs.lifecycle import backlog
from hpcjobs.runs.event_types import EndObserved, Released
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.halving import LadderFile
from hpcjobs.runs.history import History, State
from hpcjobs.runs.packs import Pack, Ticket
from hpcjobs.runs.script_files.separation import spec_for_queue
from hpcjobs.schedulers import scheduler_named
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resources import request_key

# How long a job that ends waits for those that end with it to leave the queue.
ROOM_SECONDS = 90


class Hold(Enum):
    SUBMIT = auto()  # its group is not fully queued
    EARLIER_RUNS = auto()
    AT_ONCE = auto()


def why_held(run: RunFolder, spec: JobSpec, has_unfinished_before: bool, places_taken: int) -> Hold | None:
    """`places_taken` counts the live runs of its group that are not held."""
    if spec.group and run.submitting(spec.group).exists():
        return Hold.SUBMIT
    if has_unfinished_before:
        return Hold.EARLIER_RUNS
    return Hold.AT_ONCE if spec.group and spec.at_once and places_taken >= spec.at_once else None


def unfinished_before(spec: JobSpec) -> list[RunFolder]:
    earlier = {run: History.of(run) for run in (RunFolder(Path(folder)) for folder in spec.after)}
    unfinished = [run for run, history in earlier.items() if not history.completed]
    # A halving's losers count as done beside its winner, once none of them can be promoted.
    losers: set[str] = set()
    winners = {run.id for run, history in earlier.items() if history.completed}
    paused = [run for run in unfinished if (ending := earlier[run].ending) and ending[0] is State.PAUSED]
    for run in (run for run in paused if len(paused) == len(unfinished) and winners):
        if run.id not in losers:
            ladder = LadderFile(run, run.read_spec().group).read()
            if not (ladder and ladder.is_settled and not winners.isdisjoint(ladder.entrants)):
                break
            losers.update(ladder.entrants)
    return [run for run in unfinished if run.id not in losers]


def held_by(history: History) -> RunFolder | None:
    """Return the run that writes the same files as this one, until that has ended or waits itself."""
    other = RunFolder(Path(history.held_behind)) if history.held_behind else None
    is_live = other and other.spec_file.exists() and not ((its := History.of(other)).ending or its.held)
    return other if is_live else None


def register_as_dependent(run: RunFolder, spec: JobSpec) -> None:
    for folder in spec.after:
        files.write_text(RunFolder(Path(folder)).waiters / run.id, str(run.path))


def waiters_of(run: RunFolder) -> list[RunFolder]:
    return [RunFolder(Path(entry.read_text())) for entry in run.waiters.glob("[!.]*")]


def release_behind(run: RunFolder, spec: JobSpec, job_id: str) -> None:
    """In a run's last job: release what was waiting for the run, and queue what its group has deferred."""
    spec = spec_for_queue(run, spec)
    if not (spec.group and run.backlog(spec.group).exists()):
        is_capped = spec.group and spec.at_once
        _release(each for each in waiters_of(run) if not (is_capped and each.id.startswith(f"{spec.group}-")))
        if is_capped:
            _fill_free_places(run, spec, job_id)
        return
    history = History.of(run)
    # With scancel the user may be emptying the queue, which must not fill again.
    if history.ending and history.ending[0] is State.CANCELLED and not history.cancel_requested:
        _release([*waiters_of(run), run])
    else:
        _pass_on(run, spec, spec.group)


def _fill_free_places(run: RunFolder, spec: JobSpec, job_id: str) -> None:
    """The scheduler tells which runs have a place. Reading them all would make a sweep's load grow with its square."""
    scheduler, leaving = scheduler_named(spec.scheduler), run.leaving(str(spec.group))
    with ignoring(OSError):  # then a job that ends at the same time may count this one's place as taken
        files.append_text(leaving / f"{run.id}-{job_id}", "")
    queue = scheduler.jobs_in(run.members_of(str(spec.group)))
    left = set(map(os.path.basename, files.paths_in(leaving)))
    staying = [
        (each, job) for its_id, (each, job) in queue.items() if f"{each.id}-{its_id}" not in left and each != run
    ]
    with_a_place = {each for each, job in staying if not job.is_held}
    for each in dict.fromkeys(queue[its_id][0] for its_id in sorted(queue, key=int) if queue[its_id][1].is_held):
        if len(with_a_place) >= (spec.at_once or 0):
            break
        history = History.of(each)
        if history.ending or not history.job_ids or not (own := _specs([each]).get(each)):
            continue
        if _is_due(each, own, history, len(with_a_place)):
            _let_go([(each, own, history)])
        elif history.held:
            continue
        with_a_place.add(each)


def _is_due(run: RunFolder, spec: JobSpec, history: History, places_taken: int) -> bool:
    is_waiting = history.held and not history.cancel_requested and not held_by(history)
    return is_waiting and not why_held(run, spec, bool(unfinished_before(spec)), places_taken)


def give_ticket(run: RunFolder, spec: JobSpec, history: History) -> Pack:
    pack = Pack.named(run, str(spec.group), str(history.pack))
    pack.add(Ticket(spec.position, history.generation, run.id))
    if history.held:
        EventWriter(run, "release", generation=history.generation).write(Released)
    return pack


def start_promoted(runs: Sequence[RunFolder], own_pack: str | None) -> None:
    """In a job: give them their tickets or jobs, without reading the whole sweep. It sees to its own pack anyway."""
    environment = backlog.submitted_environment()
    for run, spec in _specs(runs).items():
        if not (history := History.of(run)).held or history.ending:
            continue
        if history.pack:
            from hpcjobs.lifecycle.workers import Workers

            if (pack := give_ticket(run, spec, history)).path.name != own_pack:
                Workers(pack).tend(environment, is_ours=True)
        elif history.deferred and not run.backlog(str(spec.group)).exists():
            try:
                _queue_all({run: (spec, history)}, environment, held=bool(spec.at_once))
            except QueueFull:
                files.make_folder(run.backlog(str(spec.group)))


def _let_go(held: Sequence[tuple[RunFolder, JobSpec, History]]) -> None:
    for pack in {give_ticket(*each) for each in held if each[2].pack}:
        from hpcjobs.lifecycle.workers import Workers

        with ignoring(InputError):  # `status` tries again, and tells
            Workers(pack).tend(backlog.submitted_environment())
    held = [each for each in held if not each[2].pack]
    for name in {spec.scheduler for _, spec, _ in held}:
        scheduler_named(name).release([history.job_ids[-1] for _, spec, history in held if spec.scheduler == name])
    for run, _, history in held:
        EventWriter(run, "release", generation=history.generation, job_id=history.job_ids[-1]).write(Released)


def release_ready(runs: Iterable[RunFolder]) -> None:
    """On the login node: release or queue those of `runs`, and of their groups, whose turn has come."""
    with ignoring(QueueFull):
        for run, error in _queue_due(list(runs)):
            history = History.of(run)
            events = EventWriter(run, "release", generation=history.generation)
            events.write(EndObserved, state=State.FAILED, reason=f"no job could be queued for it. {error}")


def _pass_on(run: RunFolder, spec: JobSpec, group: str) -> None:
    """Fill the queue with the group's runs. This job itself counts against the limit until it exits.

    So do others that end with it. One of them stays until the rest have left, and fills their places.
    """
    scheduler, environment = scheduler_named(spec.scheduler), backlog.submitted_environment()
    others = [member for member in run.members_of(group) if member != run]
    deadline = time.monotonic() + ROOM_SECONDS
    while True:
        # Before the try: a job that ends after this look sees this one leave, and stays for it.
        alive = set(scheduler.jobs_in(others))
        queued = [history for history in map(History.of, others) if alive.intersection(history.job_ids)]
        with ignoring(QueueFull):
            # What Slurm rejects from here, it may take from the login node.
            list(_queue_due([*waiters_of(run), run], group, environment))
            return
        if time.monotonic() > deadline or not any(map(_is_leaving, queued)):
            break
        claim = run.backlog(group) / f"waiting-{time.time() // backlog.CLAIM_SECONDS:.0f}"
        if not files.claim(claim, {}):
            return
        try:
            time.sleep(2)
        finally:
            files.remove(claim)
    if not scheduler.jobs_in(others):
        raise QueueFull("Slurm's limit on submitted jobs leaves no room")


def _is_leaving(history: History) -> bool:
    return bool(history.ending or backlog.failed_hand_over(history))


def _queue_due(
    runs: Sequence[RunFolder], group: str | None = None, environment: Mapping[str, str] | None = None
) -> Iterator[tuple[RunFolder, InputError]]:
    """Yield the runs whose request Slurm rejects. Under `at_once`, their places go to the next ones."""
    rejected: set[RunFolder] = set()
    while True:
        due = {run: own for run, own in _release(runs, rejected).items() if group in (None, own[0].group)}
        if not (errors := _queue_all(due, environment)):
            return
        rejected.update(errors)
        yield from errors.items()


def _release(runs: Iterable[RunFolder], without: Container[RunFolder] = ()) -> dict[RunFolder, tuple[JobSpec, History]]:
    """Release the held jobs whose turn has come. Return the runs that lack only a job, those that have begun first."""
    specs = _specs(runs)
    capped = {spec.group for spec in specs.values() if spec.at_once}
    for group, run in {spec.group: run for run, spec in specs.items()}.items():
        if group and (group in capped or run.backlog(group).exists()):
            specs |= _specs(member for member in run.members_of(group) if member not in specs)
    histories = {
        run: History.of(run) for run in sorted(specs, key=lambda run: specs[run].position) if run not in without
    }
    live = {run: h for run, h in histories.items() if not h.ending and (h.job_ids or h.deferred or h.pack)}
    places_taken = Counter(specs[run].group for run, history in live.items() if not history.held)
    ready = []
    for run, history in live.items():
        if _is_due(run, specs[run], history, places_taken[specs[run].group]):
            ready.append(run)
            places_taken[specs[run].group] += 1
    held = [run for run in ready if not live[run].deferred]
    _let_go([(run, specs[run], live[run]) for run in held])
    stranded = [run for run, history in live.items() if _is_stranded(run, specs[run], history)]
    return {run: (specs[run], live[run]) for run in (*stranded, *ready) if run not in held}


def _is_stranded(run: RunFolder, spec: JobSpec, history: History) -> bool:
    """Return whether its job is gone and could queue no successor, as when its group had filled the queue."""
    if history.cancel_requested or not backlog.failed_hand_over(history):
        return False
    return not scheduler_named(spec.scheduler).jobs_in([run])


def _queue_all(
    runs: Mapping[RunFolder, tuple[JobSpec, History]], environment: Mapping[str, str] | None = None, held: bool = False
) -> dict[RunFolder, InputError]:
    """Queue runs until the queue is full, which raises. Return those whose request Slurm rejects."""
    from hpcjobs.lifecycle.job_chain import queue_job  # which `status` seldom needs

    errors: dict[str, InputError] = {}
    rejected = {}
    for run, (spec, history) in runs.items():
        request = request_key(spec)
        try:
            with backlog.right_to_queue(run, history) as is_ours:
                if request in errors:
                    raise errors[request]
                if is_ours:
                    events = EventWriter(run, "backlog", history.generation)
                    queue_job(run, spec, events, history, environment, held=held)
                if is_ours and not history.deferred:
                    backlog.note_pick_up(run, history)
        except QueueFull:
            raise
        except InputError as error:
            rejected[run] = errors[request] = error
    return rejected


def _specs(runs: Iterable[RunFolder]) -> dict[RunFolder, JobSpec]:
    specs = {}
    for run in runs:
        with ignoring(HpcjobsError):  # removed, or still being made
            specs[run] = spec_for_queue(run, run.read_spec())
    return specs
