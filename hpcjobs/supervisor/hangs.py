"""When standing still is a hang, and which rank is to blame. Everything here is a pure function."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hpcjobs import words
from hpcjobs.launcher.protocol import Message
from hpcjobs.training.board import Phase

SHORTEST = 60
TIMES_THE_USUAL = 10
UNKNOWN_PHASE, OUTSIDE_A_FIT, WHILE_BUSY = 600, 1800, 1800
DISK_FAILOVER = 900  # a restart would only wait for the same file server
SLOW_RANK_GAP = 35  # percentage points less waiting than its peers
_REPEATED = (Phase.STEP, Phase.VALIDATION, Phase.OWN_LOOP)


class Patience(NamedTuple):
    idle: float  # for ranks that show no sign of work: no CPU time, no output, no change of stack
    busy: float


def patience(phase: Phase, usual: float, timeout: float | None) -> Patience:
    """`usual` is the longest that the phase has taken, or 0. `timeout` is the user's, or None for auto."""
    learned = TIMES_THE_USUAL * usual
    if phase is Phase.SCRIPT:
        return Patience(max(timeout, UNKNOWN_PHASE) if timeout else OUTSIDE_A_FIT, math.inf)
    if phase is Phase.SAVE:
        idle = max(timeout or 0, UNKNOWN_PHASE / 2, learned) if usual else max(timeout or 0, OUTSIDE_A_FIT)
    elif timeout:
        idle = timeout if phase in _REPEATED else max(timeout, 2 * usual)
    else:
        idle = max(SHORTEST, learned) if usual else UNKNOWN_PHASE
    if phase is not Phase.STEP:
        return Patience(idle, math.inf)  # compiling, evaluating, or whatever follows a script's own loop
    return Patience(idle, timeout if timeout and usual else max(WHILE_BUSY, idle))


def overdue(beats: Sequence[Message], timeout: float | None) -> float:
    """Return how much of the patience with these nodes is used up. At 1 they hang."""
    phases = [pair for beat in beats for pair in beat["phases"]]
    # A rank that waits for a peer in another phase waits as long as that one may take.
    each = [patience(Phase(phase), usual, timeout) for phase, usual in phases]
    if not each:
        return 0
    quiet, idle = (min(beat[key] for beat in beats) for key in ("quiet", "idle"))
    # Waiting for a process that is stopped has no honest explanation, in any phase.
    frozen = min(idle, max(beat["frozen"] for beat in beats)) / (timeout or SHORTEST)
    least = DISK_FAILOVER if timeout is None and any(beat.get("waits_for_disk") for beat in beats) else 0
    return float(max(idle / max(least, *(one.idle for one in each)), quiet / max(one.busy for one in each), frozen))


def odd_ones(stacks: Sequence[Message]) -> list[Message]:
    """Return the ranks that the others wait for, or none if all are alike."""
    crowd = Counter(stack["place"] for stack in stacks)
    for is_odd in (
        lambda stack: "frozen" in stack["condition"],
        lambda stack: stack["condition"] and not stack["waits"],
        lambda stack: not stack["waits"] and crowd[stack["place"]] < max(crowd.values()),
        lambda stack: not stack["waits"],
        lambda stack: crowd[stack["place"]] < max(crowd.values()),
    ):
        odd = sorted(filter(is_odd, stacks), key=lambda stack: stack["rank"])
        if odd and (len(odd) < len(stacks) or len(stacks) == 1):
            return odd
    return []


def describe(stacks: Sequence[Message], odd: Sequence[Message], hosts: Sequence[str]) -> str:
    if not stacks:
        return "no rank gave its stack"
    if not odd:
        places = Counter(stack["detail"] for stack in stacks)
        return f"{'all ranks are' if len(places) == 1 else 'the ranks wait for each other, some'} {next(iter(places))}"
    first = odd[0]
    text = f"rank {first['rank']} on {hosts[first['node']]} {first['condition'] or 'is stuck'} {first['detail']}"
    if odd[1:]:
        text += f", and so are ranks {words.some(words.ranges(stack['rank'] for stack in odd[1:]).split(','))}"
    return text + ", while the others wait" * (len(stacks) > len(odd))


def slow_rank(waiting: Sequence[int]) -> int | None:
    """Given each rank's percentage of waiting for its peers, return the one that they all wait for."""
    if len(waiting) < 2 or min(waiting) < 0:
        return None
    least, *others = sorted(waiting)
    return waiting.index(least) if others[len(others) // 4] - least >= SLOW_RANK_GAP else None
