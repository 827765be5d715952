"""What follows an attempt. Everything here is a pure function."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from hpcjobs.runs.history import Attempt, Cause, State
from hpcjobs.spec.job import JobSpec


class Action(str, Enum):
    FINISH = "finish"  # the run is over: completed, failed or cancelled
    STOP = "stop"  # a budget ran out
    RESTART = "restart"  # in this allocation
    REQUEUE = "requeue"  # this job, in a new allocation
    RESUBMIT = "resubmit"  # a new job


@dataclass(frozen=True)
class Rule:
    action: Action
    state: State
    # Whether an attempt that ends this way without a new checkpoint counts against `max_restarts`.
    charged: bool = False


RULES = {
    Cause.FINISHED: Rule(Action.FINISH, State.COMPLETED),
    Cause.CANCELLED: Rule(Action.FINISH, State.CANCELLED),
    Cause.SCRIPT_ERROR: Rule(Action.FINISH, State.FAILED),
    Cause.CANNOT_LAUNCH: Rule(Action.FINISH, State.FAILED),
    Cause.RANK_KILLED: Rule(Action.RESTART, State.RESTARTING, charged=True),
    Cause.SIGNALLED: Rule(Action.RESTART, State.RESTARTING, charged=True),
    Cause.NODE_LOST: Rule(Action.REQUEUE, State.RESTARTING, charged=True),
    Cause.TIME_LIMIT: Rule(Action.REQUEUE, State.RESTARTING, charged=True),
    Cause.PREEMPTED: Rule(Action.REQUEUE, State.RESTARTING),
}


@dataclass(frozen=True)
class Decision:
    action: Action
    state: State
    reason: str


def decide(
    cause: Cause,
    detail: str,
    attempts: Sequence[Attempt],
    spec: JobSpec,
    *,
    has_queue: bool,
    can_requeue: bool,
) -> Decision:
    """`attempts` are those since the run was submitted or last resumed, the one that just ended included."""
    rule = RULES[cause]
    if rule.action is Action.FINISH:
        return Decision(rule.action, rule.state, detail)
    if spent := spent_budget(attempts, spec):
        return Decision(Action.STOP, State.STOPPED, spent)
    if rule.action is Action.RESTART or not has_queue:
        return Decision(Action.RESTART, rule.state, detail)
    return Decision(Action.REQUEUE if can_requeue else Action.RESUBMIT, rule.state, detail)


def spent_budget(attempts: Sequence[Attempt], spec: JobSpec) -> str | None:
    """Return why the run may not start again, if that is so."""
    fruitless = []
    for attempt in reversed(attempts):
        if attempt.made_progress or attempt.cause is Cause.FINISHED:
            break
        if attempt.cause and RULES[attempt.cause].charged:
            fruitless.append(attempt)
    if len(fruitless) > spec.max_restarts:
        advice = (
            "Raise --time or, without a Trainer, save to hpcjobs.context().checkpoint_dir"
            if fruitless[0].cause is Cause.TIME_LIMIT
            else "Mend that, or raise max_restarts"
        )
        return (
            f"no progress: {len(fruitless)} attempts in a row saved no checkpoint, "
            f"the last as {fruitless[0].detail}. {advice}"
        )
    if len(attempts) >= spec.max_attempts:
        return f"it has used all of its {spec.max_attempts} attempts (max_attempts)"
    return None


def stop_lead_seconds(time_limit: float, stop_seconds: float) -> float:
    """Return how long before the time limit to ask for a stop that was measured to take `stop_seconds`."""
    unmeasured = min(time_limit / 4, max(120, time_limit / 50), 600)
    return min(max(unmeasured, 1.5 * stop_seconds + 10), time_limit * 0.75)
