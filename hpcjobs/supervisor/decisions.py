"""What follows an attempt. Everything here is a pure function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import takewhile

from hpcjobs import words
from hpcjobs.errors import ErrorCode
from hpcjobs.runs.event_types import Resumed
from hpcjobs.runs.history import Attempt, Cause, History, State
from hpcjobs.spec.job import JobSpec


class Action(str, Enum):
    FINISH = "finish"  # the run is over: completed, failed or cancelled
    STOP = "stop"  # a budget ran out
    RESTART = "restart"  # in this allocation
    REPLACE = "replace"  # the same, with spares in the place of some nodes
    REQUEUE = "requeue"  # this job, in a new allocation
    RESUBMIT = "resubmit"  # a new job


@dataclass(frozen=True)
class Rule:
    action: Action
    state: State
    because: str = ""
    # Whether an attempt that ends this way without a new checkpoint counts against `max_restarts`.
    counts_as_restart: bool = False
    # It may be a bug, so it is tried again only until it has shown that it repeats.
    until_confirmed: bool = False
    back_off: float = 0  # seconds, doubled for each attempt without progress
    may_be_the_node: bool = False


_AGAIN = State.RESTARTING
RULES = {
    Cause.FINISHED: Rule(Action.FINISH, State.COMPLETED),
    Cause.CANCELLED: Rule(Action.FINISH, State.CANCELLED),
    Cause.CANNOT_LAUNCH: Rule(Action.FINISH, State.FAILED, "another try would fail in the same way"),
    Cause.NON_FINITE: Rule(Action.FINISH, State.FAILED, "an exact resume would diverge again"),
    Cause.NOT_SAVED: Rule(Action.FINISH, State.STOPPED, "another try would fail in the same way"),
    Cause.PAUSED: Rule(Action.FINISH, State.PAUSED),
    Cause.SQUEEZED: Rule(Action.REQUEUE, _AGAIN, "it goes on with fewer runs beside it"),
    Cause.BUDGET: Rule(Action.STOP, State.STOPPED),
    Cause.SCRIPT_ERROR: Rule(
        Action.RESTART, _AGAIN, "one retry shows whether the error repeats", True, until_confirmed=True
    ),
    Cause.OUT_OF_MEMORY: Rule(Action.RESTART, _AGAIN, "a restart frees what has leaked", True, until_confirmed=True),
    Cause.TRANSIENT: Rule(Action.RESTART, _AGAIN, "such errors often pass", True, back_off=5, may_be_the_node=True),
    Cause.RANK_KILLED: Rule(Action.RESTART, _AGAIN, "the nodes still answer", True, may_be_the_node=True),
    Cause.HUNG: Rule(Action.RESTART, _AGAIN, "waiting would waste the allocation", True, may_be_the_node=True),
    Cause.SIGNALLED: Rule(Action.RESTART, _AGAIN, "the allocation is still ours", True),
    Cause.COLLIDED: Rule(Action.RESTART, _AGAIN, "each run keeps its own files"),
    Cause.OWN_RANKS: Rule(Action.RESTART, _AGAIN, "it then runs once, and its ranks become the job's"),
    Cause.LOOP: Rule(Action.RESTART, _AGAIN, "the next start goes by what this one found out", True),
    Cause.BAD_NODE: Rule(Action.RESUBMIT, _AGAIN, "other nodes may pass", True),
    Cause.NODE_LOST: Rule(Action.REQUEUE, _AGAIN, "it needs another node", True, may_be_the_node=True),
    Cause.TIME_LIMIT: Rule(Action.REQUEUE, _AGAIN, "it needs another allocation", True),
    Cause.PREEMPTED: Rule(Action.REQUEUE, _AGAIN, "it needs another allocation"),
    Cause.REQUEUED: Rule(Action.REQUEUE, _AGAIN, "it needs another allocation"),
}
_WITHOUT_RESTART_ARGS = Rule(Action.RESTART, _AGAIN, "it has no checkpoint yet, and so starts without restart_args")
FAULTS_OF_A_BAD_NODE = 3
STREAK_SECONDS = 3600  # faults that lie further apart are cheaper than another turn in the queue
LONGEST_BACK_OFF = 300
SAME_COLLISIONS = 5
_TIME_ADVICE = "Raise --time, or have the script go on from a checkpoint of its own, as with --restart-args"


@dataclass(frozen=True)
class Decision:
    action: Action
    state: State
    reason: str
    because: str = ""
    delay: float = 0
    exclude: Sequence[str] = ()
    replace: Sequence[str] = ()


def decide(
    cause: Cause,
    detail: str,
    attempts: Sequence[Attempt],
    spec: JobSpec,
    *,
    has_queue: bool,
    can_requeue: bool,
    can_exclude: Callable[[Sequence[str]], bool] = lambda hosts: True,
    dead: Sequence[str] = (),
    spares: int = 0,
) -> Decision:
    """`attempts` are those since the run was submitted or last resumed, the one that just ended included."""
    rule = _WITHOUT_RESTART_ARGS if attempts[-1].code == ErrorCode.NO_CHECKPOINT else RULES[cause]
    if cause is Cause.NON_FINITE and spec.halving:
        return Decision(Action.FINISH, State.PAUSED, detail, "in a halving, that only loses")
    if rule.action is Action.FINISH:
        return Decision(rule.action, rule.state, detail, rule.because)
    if rule.until_confirmed and (proof := _proof_of_a_bug(attempts, spec)):
        return Decision(Action.FINISH, State.FAILED, detail, proof)
    bad = _bad_nodes(attempts) if has_queue else []
    exclude = bad if bad and can_exclude(bad) else []
    unfit = list(dict.fromkeys([*dead, *bad]))
    keeps_allocation = rule.action is Action.RESTART or cause in (Cause.NODE_LOST, Cause.BAD_NODE)
    replace = unfit if keeps_allocation and len(unfit) <= spares else []
    if cause is Cause.BAD_NODE and not (exclude or replace):
        return Decision(Action.FINISH, State.FAILED, detail, "no other nodes are left that could do better")
    if spent := spent_budget(attempts, spec, at_least_one=rule.action is Action.STOP):
        return Decision(Action.STOP, State.STOPPED, spent, "it has reached one of its limits")
    how = "failed its check" if cause is Cause.BAD_NODE else f"failed {FAULTS_OF_A_BAD_NODE} times in a row"
    if replace:
        because = f"{words.some(bad)} {how}" if bad else "a spare node stood by"
        return Decision(Action.REPLACE, rule.state, detail, because, exclude=exclude, replace=replace)
    if exclude:
        return Decision(Action.RESUBMIT, rule.state, detail, f"{words.some(exclude)} {how}", exclude=exclude)
    if rule.action is Action.RESTART or not (has_queue or spec.pack):
        delay = min(rule.back_off * 2 ** min(max(len(_without_progress(attempts)) - 1, 0), 10), LONGEST_BACK_OFF)
        return Decision(Action.RESTART, rule.state, detail, rule.because, delay)
    return Decision(Action.REQUEUE if can_requeue else Action.RESUBMIT, rule.state, detail, rule.because)


def _proof_of_a_bug(attempts: Sequence[Attempt], spec: JobSpec) -> str | None:
    *earlier, last = attempts
    if before := next((attempt for attempt in reversed(earlier) if attempt.cause is last.cause), None):
        # Ranks that did not fail may have got one step further.
        if last.last_step and abs(before.last_step - last.last_step) <= 1:
            return "it failed twice at the same step"
        if not any(attempt.made_progress for attempt in attempts if attempt.number > before.number):
            return "it failed twice with no progress in between"
    if not (last.trained or last.made_progress):
        return "it failed before its first step"
    return "it may not be restarted" if spec.max_restarts == 0 or not spec.restart or spec.rehearsal else None


def _bad_nodes(attempts: Sequence[Attempt]) -> list[str]:
    last = attempts[-1]
    if last.cause is Cause.BAD_NODE:
        # If two whole allocations fail their checks, the fault lies in what the job asks of them.
        unstarted = [each for each in attempts[-2:] if each.cause is Cause.BAD_NODE and not each.ran]
        all_failed = [each for each in unstarted if set(each.suspects) == set(each.hosts)]
        return [] if len(all_failed) == 2 else last.suspects
    recent = [each for each in attempts[-FAULTS_OF_A_BAD_NODE:] if each.cause and RULES[each.cause].may_be_the_node]
    is_a_streak = len(recent) == FAULTS_OF_A_BAD_NODE and all(each.seconds < STREAK_SECONDS for each in recent[1:])
    if any(each.code == ErrorCode.NETWORK for each in recent):
        # Who noticed first may be at either end of a bad link, or may only have waited. So this is the last resort.
        is_stuck = is_a_streak and not any(each.made_progress or each.hosts != recent[0].hosts for each in recent[1:])
        return [host for host in last.hosts if is_stuck and any(host in each.suspects for each in recent)]
    return last.suspects if is_a_streak and all(attempt.suspects == last.suspects for attempt in recent) else []


def _without_progress(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Return the attempts that count against max_restarts, since the last progress, newest first."""
    since = takewhile(lambda each: not each.made_progress and each.cause is not Cause.FINISHED, reversed(attempts))
    return [attempt for attempt in since if attempt.cause and RULES[attempt.cause].counts_as_restart]


def _real(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Leave out one that has only shown how the script must be started, or that there is no room for it."""
    return [a for a in attempts if a.cause is not Cause.OWN_RANKS and (a.trained or a.cause is not Cause.SQUEEZED)]


def adds_restart_args(history: History, spec: JobSpec) -> bool:
    """Return whether the next attempt gets them."""
    if not spec.restart_args or spec.rehearsal:
        return False
    if history.recent_attempts and history.recent_attempts[-1].code == ErrorCode.NO_CHECKPOINT:
        return False
    is_asked_for = any(event.get("with_args") for event in history.all(Resumed))
    has_begun = (each.ran and (each.trained or each.cause is not Cause.COLLIDED) for each in _real(history.attempts))
    return is_asked_for or any(has_begun)


def hang_timeout_multiplier(attempts: Sequence[Attempt]) -> float:
    """A hang that comes back before any progress may be honest waiting, so each gets longer than the last."""
    return float(4 ** sum(attempt.cause is Cause.HUNG for attempt in _without_progress(attempts)))


def _budgets(attempts: Sequence[Attempt], spec: JobSpec) -> list[tuple[float, str]]:
    """Return the seconds that each budget leaves, and what to say when it leaves none."""
    used = sum(attempt.seconds - attempt.suspended for attempt in attempts)
    budgets = [(spec.max_total_time - used, f"it has used its {words.duration(spec.max_total_time)} (max_total_time)")]
    if spec.max_gpu_hours and spec.gpus:
        seconds = spec.max_gpu_hours * 3600 / (spec.gpus * spec.allocated_nodes)
        budgets.append((seconds - used, f"it has used its {spec.max_gpu_hours:g} GPU-hours (max_gpu_hours)"))
    return budgets


def budget_seconds(attempts: Sequence[Attempt], spec: JobSpec) -> float:
    return min(_budgets(attempts, spec))[0]


def spent_budget(attempts: Sequence[Attempt], spec: JobSpec, at_least_one: bool = False) -> str | None:
    """Return why the run may not start again, if that is so."""
    seconds, all_used = min(_budgets(attempts, spec))
    if seconds <= 0 or at_least_one:
        return all_used
    if not spec.restart and not spec.rehearsal and any(attempt.ran for attempt in _real(attempts)):
        return f"{attempts[-1].detail}, and was not started again, as restart is false"
    without_progress = _without_progress(attempts)
    if without_progress and _saved_nothing_in_a_whole_allocation(without_progress[0], spec):
        return (
            f"no progress: it ran into its time limit of {words.duration(spec.time)} without a checkpoint to go on "
            f"from, so another attempt would end in the same way. {_TIME_ADVICE}"
        )
    if len(without_progress) > spec.max_restarts:
        advice = _TIME_ADVICE if without_progress[0].cause is Cause.TIME_LIMIT else "Fix that, or raise max_restarts"
        return (
            f"no progress: {len(without_progress)} attempts in a row got no further than the last checkpoint, "
            f"the last as {without_progress[0].detail}. {advice}"
        )
    if sum(each.cause is Cause.COLLIDED and each.detail == attempts[-1].detail for each in attempts) > SAME_COLLISIONS:
        return f"again and again, {attempts[-1].detail}. Give each run its own path"
    if len(attempts) >= spec.max_attempts:
        return f"it has used all of its {spec.max_attempts} attempts (max_attempts)"
    return None


def _saved_nothing_in_a_whole_allocation(attempt: Attempt, spec: JobSpec) -> bool:
    """A restart late in an allocation, or a limit that Slurm has shortened, proves nothing."""
    had_all_the_time = attempt.seconds - attempt.suspended >= 0.9 * (spec.time - stop_lead_seconds(spec.time, 0))
    return attempt.cause is Cause.TIME_LIMIT and had_all_the_time and not attempt.may_have_saved


def stop_lead_seconds(time_limit: float, stop_seconds: float) -> float:
    """Return how long before the time limit to ask for a stop that was measured to take `stop_seconds`."""
    unmeasured = min(time_limit / 4, max(120, time_limit / 50), 600)
    return min(max(unmeasured, 1.5 * stop_seconds + 10), time_limit * 0.75)
