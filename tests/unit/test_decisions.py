import pytest

from hpcjobs.runs.history import Attempt, Cause, State
from hpcjobs.schedulers.base import Fate
from hpcjobs.spec.job import JobSpec
from hpcjobs.supervisor.causes import find_cause
from hpcjobs.supervisor.decisions import Action, decide, stop_lead_seconds
from hpcjobs.supervisor.watch import Outcome
from hpcjobs.training.cadence import automatic_interval

SPEC = JobSpec("n", "s", "c", "w", "s", "p", 0, "slurm", max_attempts=20)


def after(*causes, progress=(), has_queue=True, can_requeue=True):
    attempts = [Attempt(n, cause=cause, made_progress=n in progress) for n, cause in enumerate(causes)]
    return decide(causes[-1], "", attempts, SPEC, has_queue=has_queue, can_requeue=can_requeue)


@pytest.mark.parametrize(
    ("cause", "action", "state"),
    [
        (Cause.FINISHED, Action.FINISH, State.COMPLETED),
        (Cause.CANCELLED, Action.FINISH, State.CANCELLED),
        (Cause.SCRIPT_ERROR, Action.FINISH, State.FAILED),
        (Cause.CANNOT_LAUNCH, Action.FINISH, State.FAILED),
        (Cause.RANK_KILLED, Action.RESTART, State.RESTARTING),
        (Cause.SIGNALLED, Action.RESTART, State.RESTARTING),
        (Cause.NODE_LOST, Action.REQUEUE, State.RESTARTING),
        (Cause.TIME_LIMIT, Action.REQUEUE, State.RESTARTING),
        (Cause.PREEMPTED, Action.REQUEUE, State.RESTARTING),
    ],
)
def test_the_table(cause, action, state):
    assert (after(cause).action, after(cause).state) == (action, state)


def test_where_there_is_no_requeue():
    assert after(Cause.TIME_LIMIT, can_requeue=False).action is Action.RESUBMIT
    assert after(Cause.TIME_LIMIT, can_requeue=False, has_queue=False).action is Action.RESTART


def test_budgets():
    assert after(*[Cause.RANK_KILLED] * 3).action is Action.RESTART
    assert after(*[Cause.RANK_KILLED] * 4).state is State.STOPPED
    assert after(*[Cause.RANK_KILLED] * 7, progress=[3]).action is Action.RESTART
    assert "Raise --time" in after(*[Cause.TIME_LIMIT] * 4).reason
    assert after(*[Cause.PREEMPTED] * 19).action is Action.REQUEUE
    assert "max_attempts" in after(*[Cause.PREEMPTED] * 20).reason
    assert after(*[Cause.PREEMPTED] * 19, Cause.FINISHED).state is State.COMPLETED


def test_the_stop_begins_early_enough_for_what_was_measured():
    assert stop_lead_seconds(4 * 3600, 0) == 288
    assert stop_lead_seconds(4 * 3600, 1000) == 1510
    assert stop_lead_seconds(60, 0) == 15


def test_the_interval_follows_the_cost_of_a_save_and_the_rate_of_faults():
    assert automatic_interval(stall=4, save=10, seconds_run=0, faults=0) == 480
    assert automatic_interval(stall=16, save=20, seconds_run=0, faults=0) == 960
    assert automatic_interval(stall=4, save=10, seconds_run=0, faults=3) == 240
    assert automatic_interval(stall=0.001, save=100, seconds_run=0, faults=0) == 300


def fault(kind, rank, when, detail=""):
    return {"fault": kind, "rank": rank, "node": 0, "time": when, "heard_at": when, "detail": detail}


@pytest.mark.parametrize(
    ("outcome", "cause", "rank"),
    [
        (Outcome(faults=[fault("lost_peer", 0, 1), fault("killed", 1, 2)]), Cause.RANK_KILLED, 1),
        (Outcome(faults=[fault("lost_peer", 0, 1), fault("error", 1, 2)]), Cause.SCRIPT_ERROR, 1),
        (Outcome(faults=[fault("killed", 0, 1, "SIGABRT"), fault("error", 1, 2)]), Cause.SCRIPT_ERROR, 1),
        (Outcome(faults=[fault("error", 1, 2)], stop_asked_at=1), Cause.SIGNALLED, None),
        (Outcome(faults=[fault("lost_peer", 0, 1)], silent_nodes=[1]), Cause.NODE_LOST, None),
    ],
)
def test_the_first_cause_is_blamed(outcome, cause, rank):
    finding = find_cause(outcome, Fate(), False, ["a", "b"], nodes_answer=lambda: False)
    assert (finding.cause, finding.rank) == (cause, rank)
