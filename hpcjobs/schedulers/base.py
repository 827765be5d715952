"""What the rest of hpcjobs needs from a scheduler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import IO, NamedTuple, Protocol

from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Cause
from hpcjobs.spec.job import JobSpec
from hpcjobs.spec.resources import NodeKind


class JobPhase(Enum):
    QUEUED = auto()
    RUNNING = auto()
    SUSPENDED = auto()
    ENDING = auto()  # the scheduler is done with it, but its processes may still be saving
    CANCELLED = auto()
    OVER = auto()


@dataclass(frozen=True)
class Job:
    phase: JobPhase
    state: str  # in the scheduler's own words
    reason: str = ""
    starts_at: float | None = None  # when it is expected to, while it is queued

    @property
    def alive(self) -> bool:
        return self.phase not in (JobPhase.CANCELLED, JobPhase.OVER)

    @property
    def is_held(self) -> bool:
        return self.state == "HELD" or (self.phase is JobPhase.QUEUED and self.reason.startswith("JobHeld"))

    @property
    def ended_by_site(self) -> bool:
        """Return whether it was ended from outside, through no fault of its own."""
        return self.state in ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")

    def unless_superseded(self, state: str | None) -> "Job":
        """`state` is what the cancel stands for, if it was hpcjobs that cancelled the job."""
        return Job(JobPhase.OVER, state) if state and self.phase is JobPhase.CANCELLED else self


@dataclass(frozen=True)
class JobState:
    """What the scheduler has in mind for the job that we are in."""

    cause: Cause | None = None  # None while the allocation is ours to keep
    requeued: bool = False  # the scheduler will start this job again by itself
    ended: bool = False  # it is too late to requeue
    answered: bool = True  # otherwise the rest is a guess


class Sharing(NamedTuple):
    """The most runs that have been there at once."""

    on_gpu: int = 1
    in_job: int = 1


class Process(Protocol):
    """As much of `subprocess.Popen` as a supervisor needs of its launchers."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None
    stderr: IO[bytes] | None

    def poll(self) -> int | None: ...
    def wait(self) -> int: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


class Allocation(Protocol):
    """The scheduler as seen from inside a job."""

    job_id: str
    key: str  # unlike the job's id, it changes with a requeue
    hosts: list[str]  # without those that were left out
    spare_nodes: int  # of the hosts that it began with
    ranks_per_node: int
    keepalive_seconds: int | None  # after which a node that does not answer counts as dead
    notices: list[str]
    can_requeue: bool
    needs_successor: bool  # the job may be killed and not requeued, so another must wait for it from the start
    prefers_successor: bool  # a new job would start sooner than a requeued one, or run for longer
    time_limit: int  # seconds, as granted
    suspended_seconds: float  # as of the last call of `job_state`
    has_queue: bool  # without one, the run goes on right here
    warning_seconds: float | None  # from a preemption's signal to the kill
    started_at: float
    local_disk: str | None  # where the site says that a node's own disk is

    def address_of(self, host: str) -> str:
        """Return the name at which ranks reach it."""

    def launch(
        self, command: Sequence[str], env: Mapping[str, str], srun_options: Sequence[str] = ()
    ) -> Sequence[Process]:
        """Start `command` once a node. The processes' stdin reaches, and their stdout carries, every node."""

    def ended_tasks(self, error_line: bytes) -> list[int]:
        """Return the tasks of whose end a line from `launch` tells."""

    def leave_out(self, host: str) -> None:
        """Launch nothing more on it."""

    def release(self, hosts: Sequence[str]) -> list[str]:
        """Take nodes out of the job; return those that it no longer has."""

    def sharing(self) -> Sharing:
        """Return how crowded it has been since the last call."""

    def seconds_left(self) -> float: ...

    def job_state(self, terminated: bool) -> JobState:
        """`terminated` tells whether the supervisor has had a SIGTERM."""

    def nodes_answer(self, hosts: Sequence[str]) -> bool: ...

    def requeue(self) -> bool:
        """Put this job back in the queue; return whether that took effect."""

    def forbid_requeue(self) -> None:
        """See that this job does not come back once it has exited."""


class Scheduler(Protocol):
    """The scheduler as seen from the login node. Queries raise SchedulerError when it does not answer."""

    def cluster_name(self, ask: bool = True, remember: bool = True) -> str | None:
        """Return what tells this scheduler from others that share the disk. Without `ask`, it makes no call.

        Without `remember`, it does not store the answer.
        """

    def node_kinds(self) -> list[NodeKind]:
        """Return the kinds of node in every partition."""

    def submit(
        self,
        run: RunFolder,
        after: str | None = None,
        held: bool = False,
        options: Mapping[str, str] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> str:
        """Queue the run's script, to start once job `after` has ended in any way; return the job's id.

        `options` replace the script's own. The job inherits `environment`, or else this process's.
        """

    def request_of(self, job_id: str) -> dict[str, str]:
        """Return a job's account, QOS, time limit and so on, as they are now; nothing if that is not known."""

    def longest_time(self, spec: JobSpec) -> int | None:
        """Return the seconds that the job's QOS or account allows."""

    def release(self, job_ids: Sequence[str]) -> None:
        """Let held jobs start. It does no harm to one that was released before."""

    def jobs(self, wanted: Sequence[tuple[RunFolder, str]]) -> dict[tuple[RunFolder, str], Job]:
        """Look up runs' jobs by id, leaving out those that the scheduler no longer knows."""

    def accounting(self, jobs: Sequence[tuple[RunFolder, str]]) -> list[dict[str, str]]:
        """Return what was recorded of each allocation of these jobs, and of its steps, by sacct's field names."""

    def jobs_in(self, runs: Sequence[RunFolder]) -> dict[str, tuple[RunFolder, Job]]:
        """Return the live jobs of these runs by id, without reading their folders."""

    def has_lost_first_node(self, job_id: str) -> bool:
        """Return whether a job runs on without the node of its batch script."""

    def ask_to_cancel(self, job_id: str) -> None:
        """Tell the job's supervisor to save and end the run, taking as long as the save needs."""

    def cancel(self, *job_ids: str) -> None: ...

    def requeue(self, job_id: str) -> bool:
        """Put a job that has ended back in the queue, with its own environment; return whether that was allowed."""

    def allocation(self, run: RunFolder, spec: JobSpec) -> Allocation:
        """Return the allocation that this process runs in."""
