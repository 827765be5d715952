"""When standing still is a hang, and which rank is to blame. Everything here is a pure function."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hpcjobs import words
from hpcjobs.node.protocol import Heartbeat, Stack
from hpcjobs.node.shared_state import Phase

SHORTEST = 60
TIMES_THE_USUAL = 10
UNKNOWN_PHASE, OUTSIDE_A_FIT, WHILE_BUSY = 600, 1800, 1800
DISK_FAILOVER = 900  # a restart would only wait for the same file server
SLOW_RANK_GAP = 35  # percentage points less waiting than its peers
_REPEATED = (Phase.STEP, Phase.VALIDATION, Phase.OWN_LOOP)


class Timeouts(NamedTuple):
    idle: float  # for ranks that show no sign of work: no CPU time, no output, no change of stack
    busy: float


def timeouts(phase: Phase, usual: float, timeout: float | None) -> Timeouts:
    """`usual` is the longest that the phase has taken, or 0. `timeout` is the user's, or None for auto."""
    learned = TIMES_THE_USUAL * usual
    if phase is Phase.SCRIPT:
        return Timeouts(max(timeout, UNKNOWN_PHASE) if timeout else OUTSIDE_A_FIT, math.inf)
    if phase is Phase.SAVE:
        idle = max(timeout or 0, UNKNOWN_PHASE / 2, learned) if usual else max(timeout or 0, OUTSIDE_A_FIT)
    elif timeout:
        idle = timeout if phase in _REPEATED else max(timeout, 2 * usual)
    else:
        idle = max(SHORTEST, learned) if usual else UNKNOWN_PHASE
    if phase is not Phase.STEP:
        return Timeouts(idle, math.inf)  # compiling, evaluating, or whatever follows a script's own loop
    return Timeouts(idle, timeout if timeout and usual else max(WHILE_BUSY, idle))


def overdue(heartbeats: Sequence[Heartbeat], timeout: float | None) -> float:
    """Return the share of their timeout for which these nodes have stood still. At 1 they hang."""
    phases = [pair for heartbeat in heartbeats for pair in heartbeat["phases"]]
    # A rank that waits for a peer in another phase waits as long as that one may take.
    each = [timeouts(Phase(phase), usual, timeout) for phase, usual in phases]
    if not each:
        return 0
    quiet, idle = min(each["quiet"] for each in heartbeats), min(each["idle"] for each in heartbeats)
    # No phase has a reason to wait for a process that is stopped.
    frozen = min(idle, max(heartbeat["frozen"] for heartbeat in heartbeats)) / (timeout or SHORTEST)
    least = DISK_FAILOVER if timeout is None and any(heartbeat.get("waits_for_disk") for heartbeat in heartbeats) else 0
    return float(max(idle / max(least, *(one.idle for one in each)), quiet / max(one.busy for one in each), frozen))


def outliers(stacks: Sequence[Stack]) -> list[Stack]:
    """Return the ranks that the others wait for, or none if all are alike."""
    crowd = Counter(stack["place"] for stack in stacks)
    for is_odd in (
        lambda stack: stack["frozen"],
        lambda stack: stack["condition"] and not stack["waits"],
        lambda stack: not stack["waits"] and crowd[stack["place"]] < max(crowd.values()),
        lambda stack: not stack["waits"],
        lambda stack: crowd[stack["place"]] < max(crowd.values()),
    ):
        odd = sorted(filter(is_odd, stacks), key=lambda stack: stack["rank"])
        if odd and (len(odd) < len(stacks) or len(stacks) == 1):
            return odd
    return []


def describe(stacks: Sequence[Stack], odd: Sequence[Stack], hosts: Sequence[str]) -> str:
    if not stacks:
        return "no rank gave its stack"
    if not odd:
        places = Counter(stack["detail"] for stack in stacks)
        return f"{'all ranks are' if len(places) == 1 else 'the ranks wait for each other, some'} {next(iter(places))}"
    first = odd[0]
    text = f"rank {first['rank']} on {hosts[first['node']]} {first['condition'] or 'is stuck'} {first['detail']}"
    if odd[1:]:
        text += f", and so are ranks {words.some(words.ranges(stack['rank'] for stack in odd[1:]).split(','))}"
    return f"{text}, while the others wait" if len(stacks) > len(odd) else text


def slow_rank(waiting: Sequence[int]) -> int | None:
    """Given each rank's percentage of waiting for its peers, return the one that they all wait for."""
    if len(waiting) < 2 or min(waiting) < 0:
        return None
    least, *others = sorted(waiting)
    return waiting.index(least) if others[len(others) // 4] - least >= SLOW_RANK_GAP else None
