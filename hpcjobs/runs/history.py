"""What a run's events add up to.

The clocks of login and compute nodes disagree, so nothing here relies on the order of two writers'
events. Events name their attempt and their life instead: a run starts in life 0, and each
`hpcjobs resume` begins the next.
"""

from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import pairwise

from hpcjobs import files
from hpcjobs.runs.events import Event, read_events
from hpcjobs.runs.folder import FORMAT, RunFolder


class State(str, Enum):
    PENDING = "pending"
    RUNNING = "running"
    RESTARTING = "restarting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    STOPPED = "stopped"

    @property
    def ended(self) -> bool:
        return self not in (State.PENDING, State.RUNNING, State.RESTARTING)


class Cause(str, Enum):
    """Why an attempt ended."""

    FINISHED = "finished"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    TIME_LIMIT = "time_limit"
    NODE_LOST = "node_lost"
    RANK_KILLED = "rank_killed"
    SIGNALLED = "signalled"  # asked to stop, though Slurm leaves us the allocation
    SCRIPT_ERROR = "script_error"
    CANNOT_LAUNCH = "cannot_launch"
    BAD_NODE = "bad_node"  # it failed the checks before training
    HUNG = "hung"
    TRANSIENT = "transient"  # an error of the network, the disk or a device, rather than of the script
    OUT_OF_MEMORY = "out_of_memory"  # the host's; a GPU's is an error that the script raises
    NON_FINITE = "non_finite"
    BUDGET = "budget"
    REQUEUED = "requeued"  # by `scontrol requeue`
    NOT_SAVED = "not_saved"  # something that the result needs did not reach the disk


_CAUSES = {cause.value: cause for cause in Cause}
_ENDINGS = {state.value: state for state in State if state.ended}


@dataclass
class Attempt:
    number: int
    life: int = 0
    job_id: str | None = None
    hosts: list[str] = field(default_factory=list)
    world_size: int | None = None
    checkpoint_mark: int = 0  # of the newest checkpoint when it began
    started_at: float = 0
    seconds: float = 0  # known once it has ended
    suspended: float = 0  # of those
    warned_of: Cause | None = None
    cause: Cause | None = None
    detail: str = ""
    made_progress: bool = False
    first_step: int | None = None
    last_step: int = 0
    metrics: dict[str, float | None] = field(default_factory=dict)
    total_steps: int | None = None  # at the end of the fit that it was in
    steps_per_second: float | None = None
    batch_size: int | None = None  # samples in a step, over all ranks
    spent: dict[str, float] = field(default_factory=dict)  # rank 0's seconds in each phase
    reported_at: float = 0
    trained: bool = False  # whether it made a step before it ended
    rank: int | None = None  # the one that failed first
    suspects: list[str] = field(default_factory=list)  # the hosts that may be to blame


@dataclass
class History:
    events: list[Event]
    attempts: list[Attempt]
    life: int

    @classmethod
    def of(cls, run: RunFolder) -> "History":
        events = read_events(run)
        attempts = _attempts(events)
        for attempt in attempts:
            if isinstance(progress := files.read_json(run.progress(attempt.number)), dict):
                attempt.last_step = max(attempt.last_step, progress.get("step", 0))
                attempt.metrics, attempt.spent = progress.get("metrics", {}), progress.get("spent", {})
                attempt.total_steps, attempt.batch_size = progress.get("total_steps"), progress.get("batch_size")
                attempt.steps_per_second, attempt.reported_at = progress.get("rate"), progress.get("time", 0)
        return cls(events, attempts, run.current_life())

    def all(self, kind: str) -> list[Event]:
        return [event for event in self.events if event["event"] == kind]

    def in_this_life(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["event"] in kinds and event.get("life") == self.life]

    @property
    def is_too_new(self) -> bool:
        return any(event.get("format", 0) > FORMAT for event in self.events)

    @property
    def recent_attempts(self) -> list[Attempt]:
        """Return those since the run was submitted or last resumed."""
        return [attempt for attempt in self.attempts if attempt.life == self.life]

    @property
    def excluded_nodes(self) -> list[str]:
        return list(dict.fromkeys(event["host"] for event in self.in_this_life("node_excluded")))

    @cached_property
    def job_ids(self) -> list[str]:
        """Return this life's jobs, oldest first."""
        withdrawn = {event.get("successor") for event in self.in_this_life("withdrawn")}
        named = (event["job_id"] for event in self.in_this_life("submitted", "allocation_started"))
        return [job_id for job_id in dict.fromkeys(named) if job_id not in withdrawn]

    @cached_property
    def predecessors(self) -> dict[str, str]:
        """Return, for each job that was queued to follow another, that other."""
        chained = (event for event in self.in_this_life("submitted") if event.get("after"))
        return {event["job_id"]: event["after"] for event in chained if event["job_id"] in self.job_ids}

    @property
    def last_started_job(self) -> str | None:
        started = self.in_this_life("allocation_started")
        return started[-1]["job_id"] if started else None

    @property
    def cancel_requested(self) -> bool:
        return bool(self.in_this_life("cancel_requested"))

    @property
    def held(self) -> bool:
        """Return whether its job waits for other runs, and not yet for the scheduler."""
        is_held = any(event.get("held") for event in self.in_this_life("submitted"))
        return is_held and not self.in_this_life("released", "allocation_started")

    @property
    def completed(self) -> bool:
        return self.ending is not None and self.ending[0] is State.COMPLETED

    @cached_property
    def ending(self) -> tuple[State, str] | None:
        # The supervisor's own word outranks what an onlooker gathered from the scheduler.
        endings = self.in_this_life("ended") or self.in_this_life("end_observed")
        return (_ENDINGS.get(endings[0]["state"], State.FAILED), endings[0]["reason"]) if endings else None

    @property
    def step(self) -> int:
        trained = [attempt for attempt in self.attempts if attempt.first_step is not None or attempt.last_step]
        if not trained:
            return 0
        # An attempt that only walks through finished fits has not gone back.
        if trained[-1].first_step is None:
            return max(attempt.last_step for attempt in trained)
        return trained[-1].last_step

    @property
    def total_steps(self) -> int | None:
        return next((attempt.total_steps for attempt in reversed(self.attempts) if attempt.reported_at), None)

    @property
    def steps_lost(self) -> dict[int, int]:
        """Return, by attempt, how far the next one went back."""
        trained = [attempt for attempt in self.attempts if attempt.first_step is not None]
        return {one.number: max(0, one.last_step - (after.first_step or 0)) for one, after in pairwise(trained)}

    @property
    def steps_redone(self) -> int:
        return sum(self.steps_lost.values())

    @property
    def metrics(self) -> dict[str, float | None]:
        return {name: value for attempt in self.attempts for name, value in attempt.metrics.items()}

    @property
    def notices(self) -> list[str]:
        return list(dict.fromkeys(event["text"] for event in self.all("notice")))

    @property
    def exactness(self) -> str | None:
        """Return how the result compares with an uninterrupted run's; None until a Trainer fits."""
        if any(event.get("inexact") for event in self.all("notice")):
            return "inexact"
        fits = self.all("fit_started")
        if not fits:
            return None
        if any(event.get("unverified") for event in self.all("notice")):
            return "unverified"
        return "bitwise" if all(event["deterministic"] for event in fits) else "state"


def _attempts(events: list[Event]) -> list[Attempt]:
    attempts: dict[int, Attempt] = {}
    for event in events:
        if "attempt" not in event:
            continue
        attempt = attempts.setdefault(event["attempt"], Attempt(event["attempt"]))
        match event["event"]:
            case "attempt_started":
                attempt.life, attempt.job_id, attempt.hosts = event["life"], event["job_id"], event["hosts"]
                attempt.world_size, attempt.checkpoint_mark = event["world_size"], event["checkpoint_mark"]
                attempt.started_at = event["time"]
            case "fit_started":
                if attempt.first_step is None:
                    attempt.first_step = event["step"]
                attempt.last_step = max(attempt.last_step, event["step"])
            case "checkpoint_saved":
                attempt.last_step = max(attempt.last_step, event["step"])
            case "warned":
                attempt.warned_of = _CAUSES.get(event["cause"])
            case "attempt_ended":
                attempt.cause, attempt.detail = _CAUSES.get(event["cause"], Cause.SIGNALLED), event["detail"]
                attempt.rank, attempt.suspects = event.get("rank"), event.get("suspects", [])
                attempt.trained, attempt.suspended = event.get("trained", False), event.get("suspended", 0)
                attempt.made_progress = event["made_progress"]
                # An attempt whose job died is closed by the next job, which may start days later.
                ended_at = event.get("last_seen") or event["time"]
                attempt.seconds = max(ended_at - attempt.started_at, 0) if attempt.started_at else 0
                attempt.last_step = max(attempt.last_step, event["step"])
    return [attempts[number] for number in sorted(attempts)]
