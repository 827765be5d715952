"""What a run's events add up to.

The clocks of login and compute nodes disagree, so nothing here relies on the order of two writers'
events. Events name their attempt and their generation instead: a run starts in generation 0, and each
`hpcjobs resume`, or promotion in a halving, begins the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from itertools import pairwise
from typing import Any, TypedDict

from hpcjobs import files
from hpcjobs.errors import ErrorCode
from hpcjobs.runs.event_types import (
    Accepted,
    AllocationStarted,
    AttemptEnded,
    AttemptStarted,
    CancelRequested,
    CheckpointSaved,
    Deferred,
    Ended,
    EndObserved,
    Event,
    FitCalled,
    FitStarted,
    InHalving,
    LoopFound,
    LoopNotEntered,
    LoopUnmarked,
    NodeExcluded,
    NodeGivenUp,
    NodeReplaced,
    Notice,
    OwnCheckpointLoaded,
    OwnCheckpointsKept,
    OwnLoopBegan,
    Packed,
    Promoted,
    Released,
    RequestChanged,
    ResumeChecked,
    Resumed,
    Submitted,
    Superseded,
    Warned,
    Withdrawn,
)
from hpcjobs.runs.events import E, of_kind, read_events
from hpcjobs.runs.folder import FORMAT, RunFolder


class State(str, Enum):
    PENDING = "pending"
    RUNNING = "running"
    RESTARTING = "restarting"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    STOPPED = "stopped"
    PAUSED = "paused"  # by halving, which may yet promote it

    @property
    def phrase(self) -> str:
        """What follows the run's name in a sentence."""
        return "has failed" if self is State.FAILED else f"is {self.value}"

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
    COLLIDED = "collided"  # it was stopped before it touched another run's file
    NOT_SAVED = "not_saved"  # something that the result needs did not reach the disk
    OWN_RANKS = "own_ranks"  # the script starts them, so from now on it runs as a command
    LOOP = "loop"  # the next start goes by what this one has found out about the script's own loop
    PAUSED = "paused"
    SQUEEZED = "squeezed"  # out of the memory that it shared with other runs


_OTHER_ARGS = "After a restart the script got restart_args, which an uninterrupted run would not have had."
_CAUSES = {cause.value: cause for cause in Cause}
_ENDINGS = {state.value: state for state in State if state.ended}


class KnownLoops(TypedDict, total=False):
    """What earlier attempts have found out about the script's own loops. All ranks are told the same."""

    training: list[str]  # as `FitCalled` names them
    unmarked: list[str]  # functions whose loops need marks too
    are_given_up: bool  # two attempts could not get back to one checkpoint


@dataclass
class Attempt:
    """One start of a run's ranks."""

    number: int
    generation: int = 0
    job_id: str | None = None
    hosts: list[str] = field(default_factory=list)
    world_size: int | None = None
    checkpoint_mark: int = 0  # of the newest checkpoint when it began
    started_at: float = 0
    seconds: float = 0  # known once it has ended
    suspended: float = 0  # of those
    warned_of: Cause | None = None
    cause: Cause | None = None
    code: str | None = None  # an ErrorCode
    detail: str = ""
    made_progress: bool = False
    may_have_saved: bool = False  # in a way of its own, which a restart may go on from
    first_step: int | None = None
    last_step: int = 0
    metrics: dict[str, float | None] = field(default_factory=dict)
    total_steps: int | None = None  # at the end of the fit that it was in
    steps_per_second: float | None = None
    batch_size: int | None = None  # samples in a step, over all ranks
    spent: dict[str, float] = field(default_factory=dict)  # rank 0's seconds in each phase
    reported_at: float = 0
    step_in_memory: int | None = None  # of its last memory checkpoint
    gpu_memory: list[int] | None = None  # the most bytes that torch has held on rank 0's GPU, and that GPU's size
    ran: bool = False  # whether the script was started; known once it has ended
    with_restart_args: bool = False
    as_command: bool = False  # its first node ran the target once, and that started the ranks
    loaded_own_checkpoint: bool = False
    trained: bool = False  # whether it made a step before it ended
    fewer_than: int | None = None  # so many runs on its GPU have left it too little memory
    rank: int | None = None  # the one that failed first
    suspects: list[str] = field(default_factory=list)  # the hosts that may be to blame

    @property
    def known_step(self) -> int | None:
        """Return the step that it reached, if a fit was counting."""
        return self.last_step if self.first_step is not None or self.last_step else None


@dataclass
class History:
    """A run's events, read once, and the attempts that they describe."""

    events: list[Event]
    attempts: list[Attempt]
    generation: int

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
                attempt.step_in_memory, attempt.gpu_memory = progress.get("step_in_memory"), progress.get("gpu_memory")
        return cls(events, attempts, run.current_generation())

    def all(self, kind: type[E]) -> list[E]:
        return of_kind(self.events, kind)

    def in_this_generation(self, kind: type[E]) -> list[E]:
        return [event for event in self.all(kind) if event.get("life") == self.generation]

    @property
    def code_version(self) -> int:
        """Return how many resumes have brought new code. After one, places in the script say nothing."""
        refused = {event.get("life") for event in self.all(Ended) if event.get("refused")}
        return sum(event["current_code"] for event in self.all(Resumed) if event.get("life") not in refused)

    @property
    def is_too_new(self) -> bool:
        return any(event.get("format", 0) > FORMAT for event in self.events)

    @property
    def recent_attempts(self) -> list[Attempt]:
        """Return those since the run was submitted or last resumed. A promotion starts no budget afresh."""
        promoted = {each.get("life") for each in self.all(Promoted)} - {each.get("life") for each in self.all(Resumed)}
        first = next(each for each in range(self.generation, -1, -1) if each not in promoted or not each)
        return [attempt for attempt in self.attempts if first <= attempt.generation <= self.generation]

    @property
    def pack(self) -> str | None:
        """Return the name of the pack whose jobs it shares."""
        return next((event["pack"] for event in reversed(self.in_this_generation(Packed))), None)

    @property
    def halving(self) -> InHalving | None:
        return next(iter(self.all(InHalving)), None)

    @property
    def excluded_nodes(self) -> list[str]:
        return list(dict.fromkeys(event["host"] for event in self.in_this_generation(NodeExcluded)))

    @property
    def standing_by(self) -> list[str]:
        """Return the spare nodes that the latest allocation has left."""
        for start in self.in_this_generation(AllocationStarted)[-1:]:
            used = [event["spare"] for event in self.all(NodeReplaced) if event["time"] >= start["time"]]
            used += [event["host"] for event in self.all(NodeGivenUp) if event["time"] >= start["time"]]
            return [spare for spare in start.get("spares", []) if spare not in used]
        return []

    def given_up_in(self, allocation: str) -> set[str]:
        return {event["host"] for event in self.all(NodeGivenUp) if event.get("allocation") == allocation}

    @property
    def superseded(self) -> dict[str, str]:
        """Return the jobs that hpcjobs itself has cancelled, each with the state that it stands for."""
        started = {event["job_id"]: event["time"] for event in self.all(AllocationStarted)}
        # A job that has started since was not cancelled after all.
        held = (e for e in self.in_this_generation(Superseded) if e["time"] > started.get(e["job_id"], 0))
        return {event["job_id"]: event["state"] for event in held}

    @cached_property
    def job_ids(self) -> list[str]:
        """Return this generation's jobs, oldest first."""
        withdrawn = {event.get("successor") for event in self.in_this_generation(Withdrawn)}
        events: list[Event] = [*self.in_this_generation(Submitted), *self.in_this_generation(AllocationStarted)]
        named = (event["job_id"] for event in sorted(events, key=lambda event: event["time"]))
        return [job_id for job_id in dict.fromkeys(named) if job_id not in withdrawn]

    @cached_property
    def predecessors(self) -> dict[str, str]:
        """Return, for each job that was queued to follow another, that other."""
        chained = (event for event in self.in_this_generation(Submitted) if event.get("after"))
        return {event["job_id"]: event["after"] for event in chained if event["job_id"] in self.job_ids}

    def request_of(self, job_id: str | None) -> dict[str, str]:
        """Return a job's account, QOS and so on, as they were last seen."""
        request: dict[str, str] = {}
        for accepted in (event for event in self.all(Accepted) if event["job_id"] == job_id):
            request |= accepted["request"]
        return request

    @property
    def changed_options(self) -> dict[str, str]:
        return {
            name: text for each in self.in_this_generation(RequestChanged) for name, text in each["options"].items()
        }

    @property
    def last_started_job(self) -> str | None:
        started = self.in_this_generation(AllocationStarted)
        return started[-1]["job_id"] if started else None

    @property
    def cancel_requested(self) -> bool:
        return bool(self.in_this_generation(CancelRequested))

    @property
    def deferred(self) -> bool:
        """Return whether it has yet to get a job, as the site's limit on submitted jobs was reached."""
        return not self.job_ids and bool(self.in_this_generation(Deferred))

    @property
    def held(self) -> bool:
        """Return whether it waits for other runs, and not yet for the scheduler."""
        if self.deferred or self.held_behind:
            return True
        is_held = bool(self.pack) or any(event.get("held") for event in self.in_this_generation(Submitted))
        return is_held and not (self.in_this_generation(Released) or self.in_this_generation(AllocationStarted))

    @property
    def held_behind(self) -> str | None:
        """Return the folder of the run that it waits for, since both write the same files."""
        holds = [event for event in self.in_this_generation(Submitted) if event.get("behind")]
        since: list[Event] = [*self.in_this_generation(Released), *self.in_this_generation(AllocationStarted)]
        is_held = holds and holds[-1]["job_id"] == self.job_ids[-1]
        return holds[-1]["behind"] if is_held and all(e.get("job_id") != self.job_ids[-1] for e in since) else None

    @property
    def has_trained(self) -> bool:
        """Return whether the script has been seen to train, in a fit or in a loop of its own."""
        return bool(self.step or self.all(OwnLoopBegan))

    @property
    def completed(self) -> bool:
        return self.ending is not None and self.ending[0] is State.COMPLETED

    @cached_property
    def ending(self) -> tuple[State, str] | None:
        # The supervisor's own word outranks what the login node gathered from the scheduler.
        newest = max((event.get("attempt", 0) for event in self.in_this_generation(AttemptStarted)), default=0)
        of_the_owner = [each for each in self.in_this_generation(Ended) if each.get("after_attempt", newest) >= newest]
        endings: Sequence[EndObserved] = of_the_owner or self.in_this_generation(EndObserved)
        if endings and endings[0]["state"] == State.PAUSED and self.cancel_requested:
            return State.CANCELLED, "it was cancelled"
        return (_ENDINGS.get(endings[0]["state"], State.FAILED), endings[0]["reason"]) if endings else None

    @cached_property
    def has_fits(self) -> bool:
        """Return whether any training has run as a fit, under whichever framework."""
        return bool(self.all(FitCalled) or self.all(FitStarted))

    @property
    def known_loops(self) -> KnownLoops:
        failures = {(event["checkpoint"], event["attempt"]) for event in self.all(LoopNotEntered)}
        return KnownLoops(
            training=sorted({event["loop"] for event in self.all(FitCalled) if event.get("loop")}),
            unmarked=sorted({name for event in self.all(LoopUnmarked) for name in event["functions"]}),
            are_given_up=len(failures) > len({checkpoint for checkpoint, _ in failures})
            or any(event.get("is_final") for event in self.all(LoopNotEntered)),
        )

    @property
    def loop(self) -> str | None:
        return next((event["text"] for event in reversed(self.all(LoopFound)) if self.resumable), None)

    @property
    def resumable(self) -> bool | None:
        """Return whether hpcjobs can resume the script; None while that has yet to show."""
        if self.has_fits:
            return not self.known_loops["are_given_up"]
        ran_to_its_end = any(attempt.cause is Cause.FINISHED for attempt in self.attempts)
        is_told = any(event.get("outside_fit") for event in self.all(Notice))
        return False if ran_to_its_end or is_told or self.all(OwnCheckpointsKept) else None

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
        current = (event for event in self.all(Notice) if not (event.get("outside_fit") and self.has_fits))
        texts = list(dict.fromkeys(event["text"] for event in current))
        return [*texts, _OTHER_ARGS] if self._has_other_args else texts

    @property
    def _has_other_args(self) -> bool:
        return self.has_fits and any(attempt.with_restart_args for attempt in self.attempts)

    @property
    def checked(self) -> dict[str, Any] | None:
        """Return what the resumes have compared with the attempts before them, in all; None if there was none."""
        latest = {(event.get("attempt"), event.get("fit")): event for event in self.all(ResumeChecked)}.values()
        if not latest:
            return None
        return {
            "resumes": len({event.get("attempt") for event in latest}),
            "objects": max(event.get("objects", 0) for event in latest),
            "batches": sum(event.get("batch", False) for event in latest),
            "losses": sum(event.get("losses", 0) for event in latest),
            "epochs": sum(event.get("epochs", 0) for event in latest),
            "in_part": list(dict.fromkeys(name for event in latest for name in event.get("in_part", []))),
        }

    @property
    def exactness(self) -> str | None:
        """Return how the result compares with an uninterrupted run's; None until a fit has started."""
        if any(event.get("inexact") for event in self.all(Notice)):
            return "inexact"
        fits = self.all(FitStarted)
        if not fits:
            return None
        is_sampled = any(event.get("in_part") for event in self.all(ResumeChecked))
        if self._has_other_args or is_sampled or any(event.get("unverified") for event in self.all(Notice)):
            return "unverified"
        return "bitwise" if all(event["deterministic"] for event in fits) else "state"


def _attempts(events: list[Event]) -> list[Attempt]:
    events = [event for event in events if "attempt" in event]
    attempts = {number: Attempt(number) for number in sorted({event["attempt"] for event in events})}
    for start in of_kind(events, AttemptStarted):
        attempt = attempts[start["attempt"]]
        attempt.generation, attempt.job_id, attempt.hosts = start["life"], start["job_id"], start["hosts"]
        attempt.world_size, attempt.checkpoint_mark = start["world_size"], start["checkpoint_mark"]
        attempt.started_at, attempt.with_restart_args = start["time"], start.get("with_restart_args", False)
        attempt.as_command = start.get("as_command", False)
    for load in of_kind(events, OwnCheckpointLoaded):
        attempts[load["attempt"]].loaded_own_checkpoint = True
    for fit in reversed(of_kind(events, FitStarted)):
        attempt = attempts[fit["attempt"]]
        attempt.first_step, attempt.last_step = fit["step"], max(attempt.last_step, fit["step"])
    for save in of_kind(events, CheckpointSaved):
        attempt = attempts[save["attempt"]]
        attempt.last_step = max(attempt.last_step, save["step"])
    for warning in of_kind(events, Warned):
        attempts[warning["attempt"]].warned_of = _CAUSES.get(warning["cause"])
    for end in of_kind(events, AttemptEnded):
        attempt = attempts[end["attempt"]]
        attempt.cause, attempt.detail = _CAUSES.get(end["cause"], Cause.SIGNALLED), end["detail"]
        attempt.code = end["code"] if "code" in end else _code_before_codes(end["detail"])
        attempt.ran, attempt.may_have_saved = end.get("ran", True), end.get("may_have_saved", True)
        attempt.fewer_than = end.get("fewer_than")
        attempt.rank, attempt.suspects = end.get("rank"), end.get("suspects", [])
        attempt.trained, attempt.suspended = end.get("trained", False), end.get("suspended", 0)
        attempt.made_progress, attempt.last_step = end["made_progress"], max(attempt.last_step, end["step"])
        # An attempt whose job died is closed by the next job, which may start days later.
        ended_at = end.get("last_seen") or end["time"]
        attempt.seconds = max(ended_at - attempt.started_at, 0) if attempt.started_at else 0
    return list(attempts.values())


def _code_before_codes(detail: str) -> str | None:
    """Events of the first release have no `code`. Their text is stored, and so can no longer change."""
    return ErrorCode.NO_GPUS if "GPUs a node, but torch sees" in detail else None
