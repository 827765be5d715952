"""Why an attempt ended: the first cause, not the errors that it set off on other ranks."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hpcjobs import words
from hpcjobs.errors import ErrorCode
from hpcjobs.node.error_kinds import GPU_IS_TAKEN, GPU_MEMORY, is_transient
from hpcjobs.node.protocol import Fault, FaultKind
from hpcjobs.runs.history import Cause
from hpcjobs.schedulers.base import JobState, Sharing
from hpcjobs.supervisor import hangs
from hpcjobs.supervisor.watch import Outcome

_DETAILS = {
    Cause.FINISHED: "the script ran to its end",
    Cause.CANCELLED: "it was cancelled",
    Cause.PREEMPTED: "it was preempted",
    Cause.REQUEUED: "it was requeued from outside",
    Cause.TIME_LIMIT: "the time limit was reached",
    Cause.NODE_LOST: "a node was lost",
    Cause.SIGNALLED: "it was signalled to stop",
    Cause.BUDGET: "a budget ran out",
    Cause.OWN_RANKS: "the script starts its ranks itself",
}
_OF_A_FAULT = {
    FaultKind.MEMORY: Cause.OUT_OF_MEMORY,
    FaultKind.NON_FINITE: Cause.NON_FINITE,
    FaultKind.ERROR: Cause.SCRIPT_ERROR,
}
# Each tends to set off the later ones on other ranks.
_BLAME = (
    *(FaultKind.LAUNCH, FaultKind.NODE, FaultKind.MEMORY, FaultKind.KILLED, FaultKind.NON_FINITE, FaultKind.ERROR),
    *(ErrorCode.ABORTED, FaultKind.LOST_PEER),
)


class RootCause(NamedTuple):
    """Why an attempt ended."""

    cause: Cause
    detail: str
    rank: int | None = None
    suspects: Sequence[str] = ()  # hosts
    followers: int = 0  # ranks that failed only because this one had
    code: str | None = None
    fewer_than: int | None = None


def with_usual_detail(cause: Cause) -> RootCause:
    return RootCause(cause, _DETAILS[cause])


def find_cause(
    outcome: Outcome, job_state: JobState, cancelled: bool, hosts: Sequence[str], dead: Sequence[str] = ()
) -> RootCause:
    """`dead` are the hosts that no longer answer."""
    if outcome.finished:
        return with_usual_detail(Cause.FINISHED)
    if cancelled:
        return with_usual_detail(Cause.CANCELLED)
    if outcome.not_saved and not is_transient(outcome.not_saved):
        return RootCause(Cause.NOT_SAVED, outcome.not_saved)
    if job_state.cause:
        # A requeued job shows no trace of why, but a preemption would have warned the ranks first.
        was_first = outcome.unreachable or (outcome.faults and not _after_stop(outcome))
        unwarned = job_state.requeued and outcome.silent_nodes and was_first
        return with_usual_detail(Cause.NODE_LOST if unwarned else job_state.cause)
    fault = min(outcome.faults, key=_blame_order, default=None)
    if fault and fault.get("code") == ErrorCode.COLLISION and not outcome.out_of_time:
        return RootCause(Cause.COLLIDED, f"it {fault['detail']}")
    if any(each.get("code") == ErrorCode.OWN_RANKS for each in outcome.faults) and not outcome.out_of_time:
        return with_usual_detail(Cause.OWN_RANKS)
    if (asked := [each for each in outcome.faults if each.get("code") == ErrorCode.LOOP]) and not outcome.out_of_time:
        return RootCause(Cause.LOOP, asked[0]["detail"])
    if fault and fault["fault"] in (FaultKind.LAUNCH, FaultKind.NON_FINITE):
        return _from_fault(fault, outcome, hosts)
    if outcome.out_of_time or outcome.out_of_budget:
        return with_usual_detail(Cause.BUDGET if outcome.out_of_budget else Cause.TIME_LIMIT)
    if dead:
        return RootCause(
            Cause.NODE_LOST, f"node {words.some(dead)} stopped answering", suspects=[] if dead[1:] else dead
        )
    if fault and fault["fault"] == FaultKind.NODE:
        return _from_checks(
            [each for each in outcome.faults if each["fault"] == FaultKind.NODE], hosts, outcome.started
        )
    if fault and fault["fault"] in _OF_A_FAULT and not _after_stop(outcome):
        return _from_fault(fault, outcome, hosts)
    if outcome.silent_nodes:
        return RootCause(Cause.RANK_KILLED, "a node's launcher died (see the job's log)")
    if outcome.hung_for is not None and not (fault and fault["fault"] == FaultKind.KILLED):
        odd = hangs.outliers(outcome.stacks)
        detail = f"no progress for {words.duration(outcome.hung_for)}: {hangs.describe(outcome.stacks, odd, hosts)}"
        return RootCause(Cause.HUNG, detail, odd[0]["rank"] if odd else None, [hosts[each["node"]] for each in odd[:1]])
    if fault and (fault["fault"] in (FaultKind.KILLED, FaultKind.MEMORY) or not _after_stop(outcome)):
        return _from_fault(fault, outcome, hosts)
    return RootCause(Cause.TRANSIENT, outcome.not_saved) if outcome.not_saved else with_usual_detail(Cause.SIGNALLED)


def unless_squeezed(root: RootCause, sharing: Sharing) -> RootCause:
    """Running out of a memory that other runs use too proves nothing about this one."""
    may_be_gpu = root.cause in (Cause.SCRIPT_ERROR, Cause.TRANSIENT, Cause.BAD_NODE)
    if may_be_gpu and sharing.on_gpu > 1 and GPU_IS_TAKEN in root.detail:
        return RootCause(Cause.SQUEEZED, "its GPU serves only one process at a time", fewer_than=2)
    is_of_gpu = may_be_gpu and re.search(GPU_MEMORY, root.detail)
    others = sharing.on_gpu - 1 if is_of_gpu else sharing.in_job - 1 if root.cause is Cause.OUT_OF_MEMORY else 0
    if others < 1:
        return root
    detail = f"it ran out of {'GPU' if is_of_gpu else 'host'} memory, beside {words.count(others, 'other run')}"
    return RootCause(Cause.SQUEEZED, detail, fewer_than=sharing.on_gpu)


def _blame_order(fault: Fault) -> tuple[int, float]:
    return _BLAME.index(ErrorCode.ABORTED if fault.get("code") == ErrorCode.ABORTED else fault["fault"]), fault["time"]


def _after_stop(outcome: Outcome) -> bool:
    """Return whether a stop came before every fault. Errors on the way out prove nothing."""
    asked_at = outcome.stop_asked_at
    return asked_at is not None and all(asked_at <= fault["heard_at"] for fault in outcome.faults)


def _from_fault(fault: Fault, outcome: Outcome, hosts: Sequence[str]) -> RootCause:
    host, code = hosts[fault["node"]], fault.get("code")
    if fault["fault"] == FaultKind.LAUNCH:
        return RootCause(Cause.CANNOT_LAUNCH, f"{host}: {fault['detail']}", code=code)
    cause = Cause.TRANSIENT if code == ErrorCode.TRANSIENT else _OF_A_FAULT.get(fault["fault"], Cause.RANK_KILLED)
    if "rank" not in fault:  # the shell's
        return RootCause(cause, fault["detail"], code=code)
    others = (other for other in outcome.faults if other is not fault)
    followers = sum(_blame_order(other)[0] >= _BLAME.index(ErrorCode.ABORTED) for other in others)
    if fault["fault"] == FaultKind.LOST_PEER and code != ErrorCode.WORKER_DIED:
        cause, code, followers = Cause.TRANSIENT, ErrorCode.NETWORK, 0  # no peer has died
    return RootCause(cause, f"rank {fault['rank']} on {host} {fault['detail']}", fault["rank"], [host], followers, code)


def _from_checks(faults: Sequence[Fault], hosts: Sequence[str], has_started: bool) -> RootCause:
    stages = ("alone", "reach", "together")
    earliest = min((fault.get("stage", "alone") for fault in faults), key=stages.index)
    failed = sorted((fault for fault in faults if fault.get("stage", "alone") == earliest), key=lambda f: f["node"])
    names, detail = [hosts[fault["node"]] for fault in failed], failed[0]["detail"]
    root = RootCause(Cause.BAD_NODE, "", code=failed[0].get("code"))
    if earliest == "together":
        return root._replace(cause=Cause.TRANSIENT, detail=f"the nodes failed their check: {detail}")
    if earliest == "alone" and len(failed) == len(hosts) > 1 and not has_started:
        return root._replace(cause=Cause.CANNOT_LAUNCH, detail=f"every node failed its check alike: {detail}")
    if earliest == "reach" and len(failed) == len(hosts) - 1 > 1:
        return root._replace(detail=f"{hosts[0]} failed its check: no node can reach it", suspects=hosts[:1])
    return root._replace(detail=f"{words.some(names)} failed its check: {detail}", suspects=names)


def from_start_check(heard: set[int], hosts: Sequence[str]) -> RootCause | None:
    if not heard:
        detail = "no node could start its launcher (see the job's log)"
        return RootCause(Cause.CANNOT_LAUNCH, detail, code=ErrorCode.INTERPRETER)
    absent = [host for node, host in enumerate(hosts) if node not in heard]
    detail = f"{words.some(absent)} failed its check: the job's Python does not start there"
    return RootCause(Cause.BAD_NODE, detail, suspects=absent, code=ErrorCode.INTERPRETER) if absent else None
