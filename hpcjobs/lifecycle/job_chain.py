"""Which job carries the run: never two at once, and always a next one where requeue is not to be had."""

import itertools
import os
import threading
import time
from collections.abc import Mapping, Sequence

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError, SchedulerError
from hpcjobs.runs.event_types import Notice, Submitted, Superseded, Withdrawn
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.schedulers.base import Job, JobPhase, Scheduler
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resources import in_partition

RETRY_SECONDS = 60


def excluded_nodes(run: RunFolder, spec: JobSpec, further: Sequence[str] = ()) -> list[str]:
    ours = [*History.of(run).excluded_nodes, *further]
    # An option to sbatch replaces the script's own.
    return [*filter(None, [spec.sbatch.get("exclude")]), *ours] if ours else []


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
        self.avoid: list[str] = []  # dead nodes, which the scheduler may not know of yet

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
        while True:
            number = self._run.last_claimed_attempt() + 1
            if self.other_owner():
                return None
            if files.claim(self._run.attempt(number), {"job_id": self._job_id, "life": self._generation}):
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
        known = self._scheduler.jobs([(self._run, job_id) for job_id in self._successors()])
        if not any(job.alive for job in known.values()):
            exclude = excluded_nodes(self._run, self._spec, self.avoid)
            job_id = self._scheduler.submit(
                self._run, after=self._job_id, exclude=exclude, environment=self._environment
            )
            self._submitted.append(job_id)
            self._events.write(Submitted, job_id=job_id, after=self._job_id)

    def hold_behind(self, other: RunFolder) -> None:
        """Queue the run's next job, held until another run has ended."""
        files.write_text(other.waiters / self._run.id, str(self._run.path))
        exclude = excluded_nodes(self._run, self._spec)
        job_id = self._scheduler.submit(self._run, held=True, exclude=exclude, environment=self._environment)
        self._events.write(Submitted, job_id=job_id, held=True, behind=str(other.path))

    def try_successor(self, seconds: float) -> bool:
        """Return whether one is in the queue within so many seconds. sbatch may keep trying for minutes."""
        queued = threading.Event()

        def queue() -> None:
            with ignoring(HpcjobsError):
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
                except HpcjobsError as error:
                    if tries == 0:
                        text = (
                            f"No job could be queued to follow job {self._job_id}; hpcjobs keeps trying. If this job "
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
        self._events.write(Superseded, state=state)
        if not self._events.error:  # or the next job would take this for the user's cancel
            self._scheduler.cancel(self._job_id)

    def withdraw_successor(self) -> None:
        with self._lock:
            self._wanted.clear()
            successors, self._submitted = self._successors(), []
            for job_id in successors:
                self._events.write(Withdrawn, successor=job_id)
                # Only a courtesy: a job that finds itself withdrawn exits at once.
                with ignoring(SchedulerError):
                    self._scheduler.cancel(job_id)
