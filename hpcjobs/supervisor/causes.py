"""Why an attempt ended: the first cause, not the errors that it set off on other ranks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpcjobs import words
from hpcjobs.launcher.protocol import Message
from hpcjobs.runs.history import Cause
from hpcjobs.schedulers.base import Fate
from hpcjobs.supervisor import hangs
from hpcjobs.supervisor.watch import Outcome
from hpcjobs.training.error_kinds import is_transient

_DETAILS = {
    Cause.FINISHED: "the script ran to its end",
    Cause.CANCELLED: "it was cancelled",
    Cause.PREEMPTED: "it was preempted",
    Cause.REQUEUED: "it was requeued from outside",
    Cause.TIME_LIMIT: "the time limit was reached",
    Cause.NODE_LOST: "a node was lost",
    Cause.SIGNALLED: "it was signalled to stop",
    Cause.BUDGET: "a budget ran out",
}
_OF_A_FAULT = {
    "memory": Cause.OUT_OF_MEMORY,
    "non_finite": Cause.NON_FINITE,
    "error": Cause.SCRIPT_ERROR,
    "transient": Cause.TRANSIENT,
}
_KILLED = ("killed", "aborted")
# Each kind tends to set off the later ones on other ranks. Errors of both kinds count by their time.
_BLAME = {"launch": 0, "node": 1, "memory": 2, "killed": 3, "non_finite": 4, "error": 5, "transient": 5}
_BLAME |= {"aborted": 6, "lost_peer": 7}


class Finding(NamedTuple):
    cause: Cause
    detail: str
    rank: int | None = None
    suspects: Sequence[str] = ()  # hosts
    followers: int = 0  # ranks that failed only because this one had


def plainly(cause: Cause) -> Finding:
    return Finding(cause, _DETAILS[cause])


def find_cause(
    outcome: Outcome, fate: Fate, cancelled: bool, hosts: Sequence[str], nodes_answer: Callable[[], bool]
) -> Finding:
    if outcome.finished:
        return plainly(Cause.FINISHED)
    if cancelled:
        return plainly(Cause.CANCELLED)
    if outcome.not_saved and not is_transient(outcome.not_saved):
        return Finding(Cause.NOT_SAVED, outcome.not_saved)
    if fate.cause:
        # A requeued job shows no trace of why, but a preemption would have warned the ranks first.
        unwarned = fate.requeued and outcome.silent_nodes and outcome.faults and not _after_stop(outcome)
        return plainly(Cause.NODE_LOST if unwarned else fate.cause)
    fault = min(outcome.faults, key=_blame_order, default=None)
    if fault and fault["fault"] in ("launch", "non_finite"):
        return _from_fault(fault, outcome, hosts)
    if outcome.out_of_time or outcome.out_of_budget:
        return plainly(Cause.BUDGET if outcome.out_of_budget else Cause.TIME_LIMIT)
    if fault and fault["fault"] == "node":
        return _from_checks(outcome.faults, hosts)
    if fault and fault["fault"] in _OF_A_FAULT and not _after_stop(outcome):
        return _from_fault(fault, outcome, hosts)
    if outcome.silent_nodes:
        silent = [hosts[node] for node in outcome.silent_nodes]
        if outcome.hung_for is not None or not nodes_answer():
            return Finding(
                Cause.NODE_LOST,
                f"node {words.some(silent)} stopped answering",
                suspects=silent[:1] * (len(silent) == 1),
            )
        return Finding(Cause.RANK_KILLED, "a node's launcher died (see the job's log)")
    if outcome.hung_for is not None and not (fault and fault["fault"] in _KILLED):
        odd = hangs.odd_ones(outcome.stacks)
        detail = f"no progress for {words.duration(outcome.hung_for)}: {hangs.describe(outcome.stacks, odd, hosts)}"
        return Finding(Cause.HUNG, detail, odd[0]["rank"] if odd else None, [hosts[each["node"]] for each in odd[:1]])
    if fault and (fault["fault"] in (*_KILLED, "memory") or not _after_stop(outcome)):
        return _from_fault(fault, outcome, hosts)
    return Finding(Cause.TRANSIENT, outcome.not_saved) if outcome.not_saved else plainly(Cause.SIGNALLED)


def _blame_order(fault: Message) -> tuple[int, float]:
    return _BLAME[fault["fault"]], fault["time"]


def _after_stop(outcome: Outcome) -> bool:
    """Return whether a stop came before every fault. Errors on the way out prove nothing."""
    asked_at = outcome.stop_asked_at
    return asked_at is not None and all(asked_at <= fault["heard_at"] for fault in outcome.faults)


def _from_fault(fault: Message, outcome: Outcome, hosts: Sequence[str]) -> Finding:
    host = hosts[fault["node"]]
    if fault["fault"] == "launch":
        return Finding(Cause.CANNOT_LAUNCH, f"{host}: {fault['detail']}")
    cause = _OF_A_FAULT.get(fault["fault"], Cause.RANK_KILLED)
    followers = sum(other is not fault and _BLAME[other["fault"]] >= _BLAME["aborted"] for other in outcome.faults)
    # A rank that only lost a peer says nothing about its own node.
    suspects = [host] if fault["fault"] != "lost_peer" or "DataLoader" in fault["detail"] else []
    return Finding(cause, f"rank {fault['rank']} on {host} {fault['detail']}", fault["rank"], suspects, followers)


def _from_checks(faults: Sequence[Message], hosts: Sequence[str]) -> Finding:
    stages = ("alone", "reach", "together")
    earliest = min((fault.get("stage", "alone") for fault in faults), key=stages.index)
    failed = sorted((fault for fault in faults if fault.get("stage", "alone") == earliest), key=lambda f: f["node"])
    names, detail = [hosts[fault["node"]] for fault in failed], failed[0]["detail"]
    if earliest == "together":
        return Finding(Cause.TRANSIENT, f"the nodes failed their check: {detail}")
    if earliest == "alone" and len(failed) == len(hosts) > 1:
        return Finding(Cause.CANNOT_LAUNCH, f"every node failed its check alike: {detail}")
    if earliest == "reach" and len(failed) == len(hosts) - 1 > 1:
        return Finding(Cause.BAD_NODE, f"{hosts[0]} failed its check: no node can reach it", suspects=hosts[:1])
    return Finding(Cause.BAD_NODE, f"{words.some(names)} failed its check: {detail}", suspects=names)


def from_roll_call(heard: set[int], hosts: Sequence[str]) -> Finding | None:
    if not heard:
        return Finding(Cause.CANNOT_LAUNCH, "no node could start its launcher (see the job's log)")
    absent = [host for node, host in enumerate(hosts) if node not in heard]
    detail = f"{words.some(absent)} failed its check: the job's Python does not start there"
    return Finding(Cause.BAD_NODE, detail, suspects=absent) if absent else None
