import dataclasses
import signal

import pytest

from hpcjobs.errors import ErrorCode
from hpcjobs.node.error_kinds import is_transient, judge_signal
from hpcjobs.runs.history import Attempt, Cause, State
from hpcjobs.schedulers.base import JobState
from hpcjobs.spec.job import JobSpec
from hpcjobs.supervisor.causes import find_cause
from hpcjobs.supervisor.decisions import Action, budget_seconds, decide, stop_lead_seconds
from hpcjobs.supervisor.watch import Outcome
from hpcjobs.training.resume.interval import automatic_interval

SPEC = JobSpec("n", "s", "c", "w", "s", "p", 0, "slurm", max_attempts=20)


def after(*causes, progress=(), has_queue=True, can_requeue=True, spare_nodes=True, **each):
    """Further keywords give a field of each attempt."""
    fields = [{name: values[n] for name, values in each.items()} for n in range(len(causes))]
    attempts = [Attempt(n, cause=cause, made_progress=n in progress, **fields[n]) for n, cause in enumerate(causes)]
    options = {"has_queue": has_queue, "can_requeue": can_requeue, "can_exclude": lambda hosts: spare_nodes}
    return decide(causes[-1], "", attempts, SPEC, **options)


@pytest.mark.parametrize(
    ("cause", "action", "state"),
    [
        (Cause.FINISHED, Action.FINISH, State.COMPLETED),
        (Cause.CANCELLED, Action.FINISH, State.CANCELLED),
        (Cause.SCRIPT_ERROR, Action.FINISH, State.FAILED),
        (Cause.CANNOT_LAUNCH, Action.FINISH, State.FAILED),
        (Cause.RANK_KILLED, Action.RESTART, State.RESTARTING),
        (Cause.NON_FINITE, Action.FINISH, State.FAILED),
        (Cause.BUDGET, Action.STOP, State.STOPPED),
        (Cause.HUNG, Action.RESTART, State.RESTARTING),
        (Cause.TRANSIENT, Action.RESTART, State.RESTARTING),
        (Cause.SIGNALLED, Action.RESTART, State.RESTARTING),
        (Cause.NODE_LOST, Action.REQUEUE, State.RESTARTING),
        (Cause.TIME_LIMIT, Action.REQUEUE, State.RESTARTING),
        (Cause.PREEMPTED, Action.REQUEUE, State.RESTARTING),
    ],
)
def test_the_table(cause, action, state):
    assert (after(cause).action, after(cause).state) == (action, state)


@pytest.mark.parametrize(
    ("cause", "dead", "spares", "action"),
    [
        (Cause.NODE_LOST, ["b"], 1, Action.REPLACE),
        (Cause.NODE_LOST, ["a", "b"], 1, Action.REQUEUE),
        (Cause.TIME_LIMIT, ["b"], 1, Action.REQUEUE),
        (Cause.RANK_KILLED, [], 1, Action.RESTART),
    ],
)
def test_spares_are_used_only_if_they_are_enough_and_the_allocation_goes_on(cause, dead, spares, action):
    options = {"has_queue": True, "can_requeue": True, "dead": dead, "spares": spares}
    decision = decide(cause, "", [Attempt(1, cause=cause)], SPEC, **options)
    assert (decision.action, list(decision.replace)) == (action, dead * (action is Action.REPLACE))


def test_spares_count_against_the_gpu_hours():
    spec = dataclasses.replace(SPEC, nodes=3, spare_nodes=1, gpus=2, max_gpu_hours=8)
    assert budget_seconds([], spec) == 3600
    assert budget_seconds([], dataclasses.replace(spec, scheduler="local")) == 4800


def test_where_there_is_no_requeue():
    assert after(Cause.TIME_LIMIT, can_requeue=False).action is Action.RESUBMIT
    assert after(Cause.TIME_LIMIT, can_requeue=False, has_queue=False).action is Action.RESTART


def test_a_script_that_saves_nothing_meets_the_time_limit_once():
    whole = [SPEC.time - 5]
    decision = after(Cause.TIME_LIMIT, seconds=whole)
    assert decision.state is State.STOPPED and "Raise --time" in decision.reason
    assert after(Cause.TIME_LIMIT, seconds=whole, progress=[0]).action is Action.REQUEUE
    assert after(Cause.TIME_LIMIT, seconds=whole, may_have_saved=[True]).action is Action.REQUEUE
    assert after(Cause.TIME_LIMIT, seconds=[SPEC.time / 2]).action is Action.REQUEUE


def test_budgets():
    assert after(*[Cause.RANK_KILLED] * 3).action is Action.RESTART
    assert after(*[Cause.RANK_KILLED] * 4).state is State.STOPPED
    assert after(*[Cause.RANK_KILLED] * 7, progress=[3]).action is Action.RESTART
    assert "Raise --time" in after(*[Cause.TIME_LIMIT] * 4).reason
    assert after(*[Cause.PREEMPTED] * 19).action is Action.REQUEUE
    assert "max_attempts" in after(*[Cause.PREEMPTED] * 20).reason
    assert after(*[Cause.PREEMPTED] * 19, Cause.FINISHED).state is State.COMPLETED


def test_a_bug_gets_one_confirming_retry():
    bug, trained = Cause.SCRIPT_ERROR, [True] * 3
    assert after(bug, trained=[False]).because == "it failed before its first step"
    assert after(bug, trained=trained).action is Action.RESTART
    assert (
        "same step" in after(bug, Cause.PREEMPTED, bug, progress=[1, 2], trained=trained, last_step=[9, 5, 9]).because
    )
    assert "no progress" in after(bug, bug, progress=[0], trained=trained, last_step=[9, 20]).because
    assert after(bug, bug, progress=[0, 1], trained=trained, last_step=[9, 20]).action is Action.RESTART
    assert after(bug, bug, progress=[0, 1]).action is Action.RESTART, "without a Trainer there are no steps"


def test_transient_faults_back_off():
    assert [after(*[Cause.TRANSIENT] * count).delay for count in (1, 2, 3)] == [5, 10, 20]


def test_nodes_are_excluded_while_there_are_others():
    killed, bad = [Cause.RANK_KILLED, Cause.HUNG, Cause.TRANSIENT], Cause.BAD_NODE
    assert after(*killed, suspects=[["a"]] * 3).exclude == ["a"]
    assert after(*killed, suspects=[["a"], ["b"], ["a"]]).action is Action.RESTART
    assert after(*killed, suspects=[["a"]] * 3, spare_nodes=False).action is Action.RESTART
    assert after(*killed, suspects=[["a"]] * 3, seconds=[9, 90000, 9]).action is Action.RESTART
    assert after(bad, suspects=[["a"]], hosts=[["a"]]).action is Action.RESUBMIT
    assert after(bad, bad, suspects=[["a"], ["b"]], hosts=[["a"], ["b"]]).state is State.FAILED


def test_a_network_that_keeps_failing_costs_the_nodes_that_noticed_first():
    again = {"code": [ErrorCode.NETWORK] * 3, "suspects": [["a"], ["c"], ["a"]]}
    assert after(*[Cause.TRANSIENT] * 3, hosts=[["a", "b", "c"]] * 3, **again).exclude == ["a", "c"]
    assert after(*[Cause.TRANSIENT] * 3, hosts=[["a", "b", "c"]] * 3, progress=[1], **again).action is Action.RESTART


def test_gpus_that_die_in_training_do_not_show_that_the_job_is_at_fault():
    lost = {"suspects": [["a"], ["b"]], "hosts": [["a"], ["b"]], "ran": [True, True]}
    assert after(Cause.BAD_NODE, Cause.BAD_NODE, **lost).exclude == ["b"]
    faults = [fault("error", 0, 1), *(fault("node", None, 2) | {"node": node} for node in (0, 1))]
    finding = find_cause(Outcome(started=True, faults=faults), JobState(), False, ["a", "b"])
    assert (finding.cause, finding.suspects) == (Cause.BAD_NODE, ["a", "b"])


def test_time_is_budgeted_over_all_attempts():
    assert "max_total_time" in after(Cause.TIME_LIMIT, Cause.TIME_LIMIT, seconds=[31 * 86400] * 2).reason


def test_the_stop_begins_early_enough_for_what_was_measured():
    assert stop_lead_seconds(4 * 3600, 0) == 288
    assert stop_lead_seconds(4 * 3600, 1000) == 1510
    assert stop_lead_seconds(60, 0) == 15


def test_the_interval_follows_the_cost_of_a_save_and_the_rate_of_faults():
    assert automatic_interval(stall=4, save=10, seconds_run=0, faults=0) == 480
    assert automatic_interval(stall=16, save=20, seconds_run=0, faults=0) == 960
    assert automatic_interval(stall=4, save=10, seconds_run=0, faults=3) == 240
    assert automatic_interval(stall=0.001, save=100, seconds_run=0, faults=0) == 300


def test_whose_fault_an_error_is():
    assert is_transient("OSError: [Errno 5] Input/output error") and not is_transient("ValueError: bad TimeoutError")
    timed_out = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9"
    cases = [(signal.SIGABRT, timed_out), (signal.SIGABRT, ""), (signal.SIGSEGV, ""), (signal.SIGKILL, timed_out)]
    assert [judge_signal(*case)[0] for case in cases] == ["lost_peer", "killed", "error", "killed"]
    assert judge_signal(signal.SIGABRT, "")[1] is ErrorCode.ABORTED


def fault(kind, rank, when, detail="", code=None):
    return {"fault": kind, "rank": rank, "node": 0, "time": when, "heard_at": when, "detail": detail, "code": code}


@pytest.mark.parametrize(
    ("outcome", "cause", "rank"),
    [
        (Outcome(faults=[fault("lost_peer", 0, 1), fault("killed", 1, 2)]), Cause.RANK_KILLED, 1),
        (Outcome(faults=[fault("lost_peer", 0, 1), fault("error", 1, 2)]), Cause.SCRIPT_ERROR, 1),
        (Outcome(faults=[fault("killed", 0, 1, code="aborted"), fault("error", 1, 2)]), Cause.SCRIPT_ERROR, 1),
        (Outcome(faults=[fault("error", 0, 3), fault("error", 1, 2, code="transient")]), Cause.TRANSIENT, 1),
        (Outcome(not_saved="could not write it: Disk quota exceeded"), Cause.NOT_SAVED, None),
        (Outcome(not_saved="could not write it: Stale file handle"), Cause.TRANSIENT, None),
        (Outcome(faults=[fault("lost_peer", 0, 1), fault("memory", 1, 2)]), Cause.OUT_OF_MEMORY, 1),
        (Outcome(faults=[fault("error", 1, 2)], stop_asked_at=1), Cause.SIGNALLED, None),
        (Outcome(faults=[fault("lost_peer", 0, 1)], silent_nodes=[1]), Cause.NODE_LOST, None),
    ],
)
def test_the_first_cause_is_blamed(outcome, cause, rank):
    finding = find_cause(outcome, JobState(), False, ["a", "b"], dead=["b"] if outcome.silent_nodes else [])
    assert (finding.cause, finding.rank) == (cause, rank)


@pytest.mark.parametrize(
    ("stages", "cause", "suspects"),
    [
        ({0: "together", 1: "reach", 2: "together"}, Cause.BAD_NODE, ["b"]),
        ({0: "together", 1: "reach", 2: "reach"}, Cause.BAD_NODE, ["a"]),
        ({0: "alone", 1: "alone", 2: "alone"}, Cause.CANNOT_LAUNCH, []),
        ({0: "together", 1: "together"}, Cause.TRANSIENT, []),
    ],
)
def test_who_is_to_blame_for_a_failed_collective(stages, cause, suspects):
    faults = [fault("node", None, 1) | {"node": node, "stage": stage} for node, stage in stages.items()]
    finding = find_cause(Outcome(faults=faults), JobState(), False, ["a", "b", "c"])
    assert (finding.cause, list(finding.suspects)) == (cause, suspects)
