"""Watch one attempt from its start to its end."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hpcjobs.launcher.protocol import Message, beat_seconds
from hpcjobs.schedulers.base import Allocation
from hpcjobs.supervisor.crew import Crew
from hpcjobs.supervisor.decisions import stop_lead_seconds
from hpcjobs.supervisor.monitor import Monitor, Scribe
from hpcjobs.supervisor.signals import Signals

TICK_SECONDS = 0.25
# For ranks that wait on a peer which has already left.
SHORT_PATIENCE = 10
# For a script's own SIGTERM handler, as under torchrun.
HANDLER_PATIENCE = 30
# A save that is under way is always waited for, but a dead node never answers.
SILENCE_SECONDS = 30
LAST_SECONDS = 5
DUMP_SECONDS = 5
# For a node to get ready: once another has, and before that.
LAGGARD_SECONDS, START_SECONDS = 600, 3600
# Once one node has failed its checks, for the others to show whether they all do.
VERDICT_SECONDS = 10
# A tick that takes this long may have been suspended.
LONG_TICK_SECONDS = 3


@dataclass
class Outcome:
    """What the launchers saw. The supervisor sets it beside what the scheduler says."""

    started: bool = False
    finished: bool = False
    out_of_time: bool = False
    out_of_budget: bool = False
    stop_asked_at: float | None = None
    faults: list[Message] = field(default_factory=list)
    silent_nodes: list[int] = field(default_factory=list)
    step: int = 0
    trained: bool = False
    hung_for: float | None = None
    stacks: list[Message] = field(default_factory=list)
    not_saved: str | None = None  # what the result needs and the shared disk lacks
    suspended: float = 0  # seconds


@dataclass(frozen=True)
class Terms:
    """What one attempt is held to, and whom it tells."""

    time_limit: int
    budget_seconds: float
    on_stop: Callable[[Outcome], None]
    on_slow_rank: Callable[[int, int], None]


class Watch:
    def __init__(
        self, crew: Crew, allocation: Allocation, signals: Signals, monitor: Monitor, scribe: Scribe, terms: Terms
    ) -> None:
        self._crew, self._allocation, self._signals, self._terms = crew, allocation, signals, terms
        self._monitor, self._scribe = monitor, scribe
        self._outcome = Outcome()
        self._suspended_before = allocation.suspended_seconds
        self._began = self._ticked_at = time.monotonic()
        self._done: dict[int, bool] = {}
        self._checked: set[int] = set()
        self._dumped: set[int] = set()
        self._abort_at = self._force_at = math.inf
        self._aborted = self._given_up = False
        self._next_look = self._stop_seconds = 0.0

    def run(self, **start: Any) -> Outcome:
        """Start the ranks once every launcher is ready, and return when all of them are gone."""
        crew, outcome, host = self._crew, self._outcome, self._allocation.rendezvous_host
        self._await_all(crew.ready)
        if self._undisturbed() and not crew.is_checked and crew.size > 1:
            crew.send("check", host=host, port=crew.ready[0]["port"])
            self._await_all(self._checked)
            crew.is_checked = self._undisturbed()
        if not self._undisturbed():
            outcome.silent_nodes = [n for n in range(crew.size) if not crew.intact and n not in crew.ready]
            return outcome
        crew.send("start", **start, host=host, port=crew.ready[0]["port"])
        crew.ready.clear()
        outcome.started = True
        self._monitor.heard_at = dict.fromkeys(range(crew.size), time.monotonic())
        while len(self._done) < crew.size and crew.intact and not self._given_up:
            self._tick()
        outcome.silent_nodes = [node for node in range(crew.size) if node not in self._done]
        outcome.finished = not outcome.silent_nodes and all(self._done.values())
        return outcome

    def _now(self) -> float:
        """Return the time on a clock that stands still while the job is suspended."""
        return time.monotonic() - self._outcome.suspended

    def _notice_suspension(self) -> None:
        if time.monotonic() - self._ticked_at > LONG_TICK_SECONDS:
            self._allocation.fate(terminated=False)
            self._outcome.suspended = self._allocation.suspended_seconds - self._suspended_before
        self._ticked_at = time.monotonic()

    def _undisturbed(self) -> bool:
        return self._crew.intact and not self._outcome.faults and self._outcome.stop_asked_at is None

    def _await_all(self, passed: set[int] | dict[int, Message]) -> None:
        outcome, began, first_passed_at = self._outcome, self._now(), math.inf
        while len(passed) + len(outcome.faults) < self._crew.size and self._crew.intact and not outcome.stop_asked_at:
            self._tick()
            now = self._now()
            first_passed_at = min(first_passed_at, now) if passed else first_passed_at
            if outcome.faults and time.time() - outcome.faults[0]["heard_at"] > VERDICT_SECONDS:
                return
            if now - first_passed_at > LAGGARD_SECONDS or now - began > START_SECONDS:
                for node in (node for node in range(self._crew.size) if node not in passed):
                    # One that stages keeps talking.
                    if time.monotonic() - self._monitor.heard_at.get(node, began) > LAGGARD_SECONDS:
                        self._take({"kind": "fault", "node": node, "fault": "node", "detail": "it does not get ready"})

    def _tick(self) -> None:
        outcome = self._outcome
        until_abort = math.inf if self._aborted else max(self._abort_at - self._now(), 0)
        for message in self._crew.receive(min(TICK_SECONDS, until_abort)):
            self._take(message)
        self._notice_suspension()
        now = self._now()
        if now >= self._next_look:
            self._next_look = now + beat_seconds(self._crew.size) / 2
            self._look()
        if outcome.stop_asked_at is None:
            outcome.out_of_time = self._signals.warned or self._time_is_short()
            outcome.out_of_budget = now - self._began >= self._terms.budget_seconds
            if outcome.out_of_time or outcome.out_of_budget or self._signals.any:
                self._ask_to_stop()
        if self._allocation.seconds_left() < LAST_SECONDS:
            outcome.out_of_time = True
            self._abort_within(0)
        if not self._aborted and self._now() >= self._abort_at:
            self._aborted = True
            self._crew.send("abort", force=False)

    def _look(self) -> None:
        """Do what takes a pass over all nodes."""
        monitor, outcome, now = self._monitor, self._outcome, self._now()
        monitor.look()
        self._stop_seconds = max((beat["stop_seconds"] for beat in monitor.beats.values()), default=0)
        left, each = self._allocation.seconds_left() - self._lead(), self._terms.time_limit - self._lead()
        self._scribe.note(monitor, left, each, outcome.suspended)
        if slow := monitor.slow_rank():
            self._terms.on_slow_rank(*slow)
        if self._signals.cancelled or outcome.out_of_budget:
            self._abort_within(self._patience())
        if monitor.is_hung and outcome.hung_for is None:
            outcome.hung_for, self._force_at = monitor.quiet, now + DUMP_SECONDS + SILENCE_SECONDS
            self._crew.send("dump")
            self._abort_within(DUMP_SECONDS)
        if now >= self._force_at:
            self._crew.send("abort", force=True)
        if self._aborted:
            heard_at = max((at for node, at in monitor.heard_at.items() if node not in self._done), default=math.inf)
            # A process that is stuck in the kernel outlives any signal.
            is_unkillable = monitor.quiet > 1 and now > self._force_at + SILENCE_SECONDS
            self._given_up = time.monotonic() - heard_at > SILENCE_SECONDS or is_unkillable

    def _take(self, message: Message) -> None:
        self._monitor.hear(message)
        outcome, node = self._outcome, message["node"]
        outcome.step = max(outcome.step, message.get("step", 0))
        outcome.trained |= message.get("trained", False)
        match message["kind"]:
            case "checked":
                self._checked.add(node)
            case "signalled":
                self._ask_to_stop()
            case "rank_stopped":
                self._ask_to_stop()
                self._abort_within(SHORT_PATIENCE)
            case "fault":
                outcome.faults.append({"time": time.time(), **message, "heard_at": time.time()})
                # The first to report is often a peer of the rank that died. Give that one time to be seen.
                self._abort_within(0 if message["fault"] in ("killed", "memory") else 0.2)
            case "not_saved":
                outcome.not_saved = message["detail"]
            case "stack":
                outcome.stacks.append(message)
            case "dumped":
                self._dumped.add(node)
                if len(self._dumped) + len(self._done) >= self._crew.size:
                    self._abort_within(0)
            case "done":
                self._done[node] = message["finished"]

    def _lead(self) -> float:
        return stop_lead_seconds(self._terms.time_limit, self._stop_seconds)

    def _time_is_short(self) -> bool:
        if self._allocation.seconds_left() > self._lead():
            return False
        self._allocation.fate(terminated=False)  # asking updates the limit, which an administrator may have raised
        return self._allocation.seconds_left() <= self._lead() + 2

    def _patience(self) -> float:
        """Return how long a cancel waits for the ranks."""
        beats = self._monitor.beats.values()
        if any(beat["listening"] for beat in beats):
            return max(600, 3 * self._stop_seconds)
        return 0 if beats and all(beat["deaf"] for beat in beats) else HANDLER_PATIENCE

    def _ask_to_stop(self) -> None:
        if self._outcome.stop_asked_at is None:
            self._outcome.stop_asked_at = time.time()
            self._crew.send("stop")
            self._terms.on_stop(self._outcome)

    def _abort_within(self, seconds: float) -> None:
        self._abort_at = min(self._abort_at, self._now() + seconds)
