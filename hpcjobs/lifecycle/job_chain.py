"""The one place where a run gets a job: never two at once, and always a next one where requeue is not to be had."""

import itertools
import math
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, InputError, QueueFull, Replaced, SchedulerError
from hpcjobs.runs.event_types import Accepted, NodeReleased, Notice, RequestChanged, Submitted, Superseded, Withdrawn
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.ownership import check_owner
from hpcjobs.schedulers import scheduler_named
from hpcjobs.schedulers.base import Allocation, Job, JobPhase, Scheduler
from hpcjobs.schedulers.slurm_commands import parse_duration
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resources import in_partition, request_key

RETRY_SECONDS = 60
NO_SUCCESSOR = "No job could be queued to follow job"
_accepted: dict[tuple[str | None, str], dict[str, str]] = {}  # the runs of a sweep that ask alike get the same


def queue_job(
    run: RunFolder,
    spec: JobSpec,
    events: EventWriter,
    history: History | None = None,
    environment: Mapping[str, str] | None = None,
    *,
    after: str | None = None,
    held: bool = False,
    behind: RunFolder | None = None,
    avoid: Sequence[str] = (),
) -> str:
    """`history` is None for the first job of a generation. The job inherits `environment`, or else this process's."""
    scheduler, changes = scheduler_named(spec.scheduler), history.changed_options if history else {}
    if history and not run.batch_script.exists():
        raise InputError(f"{run.batch_script} is gone; was scratch purged? `hpcjobs resume {run.id}` writes it again.")
    if history and files.may_be_swapped(run.path) and not files.is_own(run.path):
        raise InputError(f"Someone else has put a folder in the place of {run.path}, so its job is not queued.")
    excluded = [*(history.excluded_nodes if history else []), *avoid]

    def submit(options: Mapping[str, str]) -> str:
        # An option to sbatch replaces the script's own.
        nodes = ",".join(filter(None, [options.get("exclude", spec.sbatch.get("exclude")), *excluded]))
        return scheduler.submit(run, after, held, {**options, "exclude": nodes} if excluded else options, environment)

    try:
        job_id = submit(changes)
    except InputError as error:
        if not changes or isinstance(error, QueueFull):
            raise
        job_id = submit({})  # an administrator may have given what the user cannot ask for
        events.write(Notice, text=f"Job {job_id} lacks what `scontrol update` had changed of the one before. {error}")
    if after:
        events.write(Submitted, job_id=job_id, after=after)
    elif behind:
        events.write(Submitted, job_id=job_id, held=True, behind=str(behind.path))
    else:
        events.write(Submitted, job_id=job_id, held=held)
    key = spec.group, request_key(spec)
    if history or not spec.group or key not in _accepted:
        _accepted[key] = scheduler.request_of(job_id)
    if _accepted[key]:
        events.write(Accepted, job_id=job_id, request=_accepted[key])
    return job_id


def queue_again(run: RunFolder, spec: JobSpec, history: History, is_known: bool) -> str:
    """From the login node, for a run that has lost its job. `is_known` says that Slurm still has the last one."""
    job_id, events = history.job_ids[-1], EventWriter(run, "observer", generation=history.generation)
    may_have_shrunk = spec.spare_nodes or history.all(NodeReleased)
    needs_new_job = history.excluded_nodes or may_have_shrunk or job_id in history.superseded
    if needs_new_job or not (is_known and scheduler_named(spec.scheduler).requeue(job_id)):
        job_id = queue_job(run, spec, events, history)
        events.write(Notice, text=f"Job {job_id} was queued from the login node, with that shell's environment.")
    return job_id


def _changed_by_hand(history: History, job_id: str, now: Mapping[str, str]) -> dict[str, str]:
    """What the site had chosen by then, such as a partition, it will choose again, and may refuse to be asked for."""
    before = history.request_of(job_id)
    changed = {name: text for name, text in now.items() if name in before and text != before[name]}
    requests = [each["request"] for each in history.all(Accepted) if each["job_id"] == job_id]
    for name in ("partition", "qos", "reservation"):
        several = next((each[name] for each in reversed(requests) if "," in each.get(name, "")), "")
        if several and changed.get(name) in (several, *several.split(",")):
            changed.pop(name)  # Slurm names only the one in which a job runs
    # Slurm shortens a job that has a least time. More time, which only an administrator can give, is for this job.
    limits = [parse_duration(each.get("time", "")) or math.inf for each in (now, before)]
    if now.get("time-min") or limits[0] >= limits[1]:
        changed.pop("time", None)
    return changed


class JobChain:
    """One job's dealings with the run's other jobs: the one before it, its successor, and any duplicate."""

    def __init__(
        self,
        run: RunFolder,
        scheduler: Scheduler,
        job_id: str,
        events: EventWriter,
        spec: JobSpec,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Successors get `environment`, or else this process's."""
        self._spec, self._environment = spec, environment
        self._run, self._scheduler, self._job_id, self._events = run, scheduler, job_id, events
        self._generation = run.current_generation()
        self._lock = threading.Lock()
        self._wanted = threading.Event()  # whether a successor is being queued in the background
        self._submitted: list[str] = []  # in case the events could not be written
        # Unlike the job's id, the token changes with a requeue.
        self._claim = {"job_id": job_id, "life": self._generation, "supervisor": os.urandom(4).hex()}
        self._is_superseded = False  # by itself
        self.attempt: int | None = None  # the last that it has claimed
        self.avoid: list[str] = []  # dead nodes, which the scheduler may not know of yet

    def check_owner(self) -> None:
        """Raise `Replaced` if the run has gone on without this job, as when its node was cut off for a while."""
        if self.attempt is not None:
            check_owner(self._run, self.attempt)
            with ignoring(OSError):
                if not self._is_superseded and self._job_id in History.of(self._run).superseded:
                    raise Replaced(f"job {self._job_id} has been ended to make way for another")

    def _look_up(self, job_id: str) -> Job | None:
        """Wait out a controller that is down, and a job that is still shutting down."""
        while True:
            with ignoring(SchedulerError):
                job = self._scheduler.jobs([(self._run, job_id)]).get((self._run, job_id))
                if job is None or job.phase is not JobPhase.ENDING:
                    return job
            time.sleep(2)

    def other_owner(self) -> str | None:
        """Return the job that claimed the latest attempt, if it is another one and still alive."""
        owner = files.claimed_value(self._run.attempt(self._run.last_claimed_attempt()))
        # A job from before a resume has ended the run, and is at most on its way out.
        if owner is None or owner["job_id"] == self._job_id or owner["life"] != self._generation:
            return None
        job = self._look_up(owner["job_id"])
        return str(owner["job_id"]) if job and job.alive else None

    def claim_attempt(self) -> int | None:
        """Return the number of a new attempt that is ours alone, or None if another job has the run."""
        history = History.of(self._run)
        while True:
            # A purge may have removed the folders of earlier ones.
            number = max([self._run.last_claimed_attempt(), *(each.number for each in history.attempts)]) + 1
            self.check_owner()
            if self.other_owner():
                return None
            if files.claim(self._run.attempt(number), self._claim):
                self.attempt = number
                return number

    def is_left_over(self, history: History) -> bool:
        """Return whether this job was withdrawn, or queued before the run was resumed."""
        return self._job_id not in history.job_ids and any(e["job_id"] == self._job_id for e in history.all(Submitted))

    def predecessor(self, history: History) -> Job | None:
        """Return the job that this one follows, once it is over."""
        started = history.last_started_job
        previous = None if started == self._job_id else history.predecessors.get(self._job_id, started)
        job = self._look_up(previous) if previous else None
        return job and job.unless_superseded(history.superseded.get(previous or ""))

    def _successors(self) -> list[str]:
        """This job may have queued one before its set-up lines, or before it was requeued."""
        recorded = [job_id for job_id, after in History.of(self._run).predecessors.items() if after == self._job_id]
        return list(dict.fromkeys([*recorded, *self._submitted]))

    def ensure_successor(self) -> None:
        """Have a job wait in the queue for this one to end. This raises what a submit does."""
        with self._lock:
            self._ensure_successor()

    def _ensure_successor(self) -> None:
        self.check_owner()
        if self.note_changes():
            self._withdraw()
        known = self._scheduler.jobs([(self._run, job_id) for job_id in self._successors()])
        if not any(job.alive for job in known.values()):
            self._submitted.append(self._queue(after=self._job_id, avoid=self.avoid))

    def _queue(self, **how: Any) -> str:
        self.check_owner()  # Slurm may have kept us waiting for minutes
        return queue_job(self._run, self._spec, self._events, History.of(self._run), self._environment, **how)

    def note_changes(self) -> bool:
        """Record what `scontrol update` has changed of this job since the last look; return whether anything."""
        history, now = History.of(self._run), self._scheduler.request_of(self._job_id)
        if changed := _changed_by_hand(history, self._job_id, now):
            self._events.write(RequestChanged, options=changed)
        if now and now != history.request_of(self._job_id):
            self._events.write(Accepted, request=now)
        return bool(changed)

    def hold_behind(self, other: RunFolder | None) -> None:
        """Queue the run's next job, held until another run has ended, or else until those before it have."""
        if other:
            files.write_text(other.waiters / self._run.id, str(self._run.path))
        self.note_changes()
        self._queue(held=True, behind=other)

    def requeue(self, allocation: Allocation) -> bool:
        """The job's id may by now be that of a newer allocation."""
        self.check_owner()
        return allocation.requeue()

    def try_successor(self, seconds: float) -> bool:
        """Return whether one is in the queue within so many seconds. sbatch may keep trying for minutes."""
        queued = threading.Event()

        def queue() -> None:
            with ignoring(HpcjobsError, Replaced):
                self.ensure_successor()
                queued.set()

        (thread := threading.Thread(target=queue, daemon=True)).start()
        thread.join(seconds)
        return queued.is_set()

    def keep_successor(self) -> None:
        """Do the same in the background, and keep trying."""
        if not self._wanted.is_set():
            self._wanted.set()
            threading.Thread(target=self._keep_trying, daemon=True).start()

    def _keep_trying(self) -> None:
        for tries in itertools.count():
            with self._lock:
                try:
                    if self._wanted.is_set():
                        self._ensure_successor()
                    break
                except Replaced:
                    break
                except HpcjobsError as error:
                    if tries == 0:
                        text = (
                            f"{NO_SUCCESSOR} {self._job_id}; hpcjobs keeps trying. If this job "
                            f"ends first, the run goes on at the next `hpcjobs status` or `wait`. {error}"
                        )
                        self._events.write(Notice, text=text)
            time.sleep(RETRY_SECONDS)

    def can_do_without(self, hosts: Sequence[str]) -> bool:
        """Slurm would take a job that too few nodes are left for, and keep it waiting for ever."""
        spec = self._spec
        if "nodelist" in spec.sbatch:
            return False
        try:
            kinds = self._scheduler.node_kinds()
        except SchedulerError:
            return False
        able = [kind for kind in kinds if kind.gpus >= spec.gpus and kind.has_model(spec.gpu_model)]
        left_out = {*hosts, *History.of(self._run).excluded_nodes}
        # The next job may run in any of the partitions that were asked for. A site may also have chosen its own.
        names = ",".join(filter(None, [spec.partition, os.environ.get("SLURM_JOB_PARTITION")]))
        most = max(sum(kind.count for kind in in_partition(able, name)) for name in names.split(","))
        return most - len(left_out) >= spec.allocated_nodes

    def cancel_for_successor(self, state: str) -> None:
        """`state` is how the job would have ended by itself."""
        self.check_owner()
        self._is_superseded = True
        self._events.write(Superseded, state=state)
        if not self._events.error:  # or the next job would take this for the user's cancel
            self._scheduler.cancel(self._job_id)

    def withdraw_successor(self) -> None:
        with self._lock:
            self._wanted.clear()
            self._withdraw()

    def _withdraw(self) -> None:
        successors, self._submitted = self._successors(), []
        for job_id in successors:
            self.check_owner()
            self._events.write(Withdrawn, successor=job_id)
            # Only a courtesy: a job that finds itself withdrawn exits at once.
            with ignoring(SchedulerError):
                self._scheduler.cancel(job_id)
