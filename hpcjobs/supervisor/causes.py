"""Why an attempt ended: the first cause, not the errors that it set off on other ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpcjobs.launcher.protocol import Message
from hpcjobs.runs.history import Cause
from hpcjobs.schedulers.base import Fate
from hpcjobs.supervisor.watch import Outcome

_DETAILS = {
    Cause.FINISHED: "the script ran to its end",
    Cause.CANCELLED: "it was cancelled",
    Cause.PREEMPTED: "it was preempted",
    Cause.TIME_LIMIT: "the time limit was reached",
    Cause.NODE_LOST: "a node was lost",
    Cause.SIGNALLED: "it was signalled to stop",
}


class Finding(NamedTuple):
    cause: Cause
    detail: str
    rank: int | None = None


def plainly(cause: Cause) -> Finding:
    return Finding(cause, _DETAILS[cause])


def find_cause(
    outcome: Outcome, fate: Fate, cancelled: bool, hosts: Sequence[str], nodes_answer: Callable[[], bool]
) -> Finding:
    if outcome.finished:
        return plainly(Cause.FINISHED)
    if cancelled:
        return plainly(Cause.CANCELLED)
    if fate.cause:
        # A requeued job shows no trace of why, but a preemption would have warned the ranks first.
        unwarned = fate.requeued and outcome.silent_nodes and outcome.faults and not _after_stop(outcome)
        return plainly(Cause.NODE_LOST if unwarned else fate.cause)
    if outcome.out_of_time:
        return plainly(Cause.TIME_LIMIT)
    fault = min(outcome.faults, key=_blame_order, default=None)
    if fault and fault["fault"] == "launch":
        return Finding(Cause.CANNOT_LAUNCH, f"{hosts[fault['node']]}: {fault['detail']}")
    if fault and fault["fault"] == "error" and not _after_stop(outcome):
        return _from_fault(Cause.SCRIPT_ERROR, fault, hosts)
    if outcome.silent_nodes:
        if not nodes_answer():
            return Finding(Cause.NODE_LOST, f"node {hosts[outcome.silent_nodes[0]]} stopped answering")
        return Finding(Cause.RANK_KILLED, "a node's launcher died (see the job's log)")
    if fault and (fault["fault"] == "killed" or not _after_stop(outcome)):
        return _from_fault(Cause.RANK_KILLED, fault, hosts)
    return plainly(Cause.SIGNALLED)


def _blame_order(fault: Message) -> tuple[bool, bool, bool, float]:
    # NCCL's watchdog aborts the peers of a rank that failed.
    killed = fault["fault"] == "killed" and "SIGABRT" not in fault["detail"]
    return fault["fault"] != "launch", not killed, fault["fault"] != "error", fault["time"]


def _after_stop(outcome: Outcome) -> bool:
    """Return whether a stop came before every fault. Errors on the way out prove nothing."""
    asked_at = outcome.stop_asked_at
    return asked_at is not None and all(asked_at <= fault["heard_at"] for fault in outcome.faults)


def _from_fault(cause: Cause, fault: Message, hosts: Sequence[str]) -> Finding:
    return Finding(cause, f"rank {fault['rank']} on {hosts[fault['node']]} {fault['detail']}", fault["rank"])
