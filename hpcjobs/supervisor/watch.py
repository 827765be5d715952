"""Watch one attempt from its start to its end."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hpcjobs.launcher.protocol import Message
from hpcjobs.schedulers.base import Allocation
from hpcjobs.supervisor.crew import Crew
from hpcjobs.supervisor.decisions import stop_lead_seconds
from hpcjobs.supervisor.signals import Signals

TICK_SECONDS = 0.25
# For ranks that wait on a peer which has already left.
SHORT_PATIENCE = 10
# For a script's own SIGTERM handler, as under torchrun.
HANDLER_PATIENCE = 30
# A save that is under way is always waited for, but a dead node never answers.
SILENCE_SECONDS = 30
LAST_SECONDS = 5


@dataclass
class Outcome:
    """What the launchers saw. The supervisor sets it beside what the scheduler says."""

    finished: bool = False
    out_of_time: bool = False
    stop_asked_at: float | None = None
    faults: list[Message] = field(default_factory=list)
    silent_nodes: list[int] = field(default_factory=list)
    step: int = 0


class Watch:
    def __init__(
        self, crew: Crew, allocation: Allocation, signals: Signals, time_limit: int, on_stop: Callable[[Outcome], None]
    ) -> None:
        self._crew, self._allocation, self._signals, self._time_limit = crew, allocation, signals, time_limit
        self._on_stop = on_stop
        self._outcome = Outcome()
        self._done: dict[int, bool] = {}
        self._beats: dict[int, Message] = {}
        self._heard_at: dict[int, float] = {}
        self._abort_at = math.inf
        self._aborted = False

    def run(self, **start: Any) -> Outcome:
        """Start the ranks once every launcher is ready, and return when all of them are gone."""
        while len(self._crew.ready) < self._crew.size and self._undisturbed():
            self._tick()
        if not self._undisturbed():
            gone = not self._crew.intact
            self._outcome.silent_nodes = [n for n in range(self._crew.size) if gone and n not in self._crew.ready]
            return self._outcome
        self._crew.send("start", **start, host=self._allocation.rendezvous_host, port=self._crew.ready[0]["port"])
        self._crew.ready.clear()
        self._heard_at = dict.fromkeys(range(self._crew.size), time.monotonic())
        while self._waiting_for_nodes():
            self._tick()
        self._outcome.silent_nodes = [node for node in range(self._crew.size) if node not in self._done]
        self._outcome.finished = not self._outcome.silent_nodes and all(self._done.values())
        return self._outcome

    def _undisturbed(self) -> bool:
        return self._crew.intact and not self._outcome.faults and self._outcome.stop_asked_at is None

    def _waiting_for_nodes(self) -> bool:
        heard_at = [at for node, at in self._heard_at.items() if node not in self._done]
        if not heard_at or not self._crew.intact:
            return False
        return not self._aborted or time.monotonic() - max(heard_at) < SILENCE_SECONDS

    def _tick(self) -> None:
        for message in self._crew.receive(TICK_SECONDS):
            self._take(message)
        if self._outcome.stop_asked_at is None:
            self._outcome.out_of_time = self._signals.warned or self._time_is_short()
            if self._outcome.out_of_time or self._signals.any:
                self._ask_to_stop()
        if self._signals.cancelled:
            self._abort_within(self._patience())
        if self._allocation.seconds_left() < LAST_SECONDS:
            self._outcome.out_of_time = True
            self._abort_within(0)
        if not self._aborted and time.monotonic() >= self._abort_at:
            self._aborted = True
            self._crew.send("abort")

    def _take(self, message: Message) -> None:
        self._heard_at[message["node"]] = time.monotonic()
        self._outcome.step = max(self._outcome.step, message.get("step", 0))
        match message["kind"]:
            case "beat":
                self._beats[message["node"]] = message
            case "signalled":
                self._ask_to_stop()
            case "rank_stopped":
                self._ask_to_stop()
                self._abort_within(SHORT_PATIENCE)
            case "fault":
                self._outcome.faults.append({**message, "heard_at": time.time()})
                # The first to report is often a peer of the rank that died. Give that one time to be seen.
                self._abort_within(0.2)
            case "done":
                self._done[message["node"]] = message["finished"]

    def _stop_seconds(self) -> float:
        return max((beat["stop_seconds"] for beat in self._beats.values()), default=0)

    def _time_is_short(self) -> bool:
        lead = stop_lead_seconds(self._time_limit, self._stop_seconds())
        if self._allocation.seconds_left() > lead:
            return False
        self._allocation.fate(terminated=False)  # asking updates the limit, which an administrator may have raised
        return self._allocation.seconds_left() <= lead + 2

    def _patience(self) -> float:
        """Return how long a cancel waits for the ranks."""
        beats = [beat for node, beat in self._beats.items() if node not in self._done]
        if any(beat["listening"] for beat in beats):
            return max(600, 3 * self._stop_seconds())
        return 0 if beats and all(beat["deaf"] for beat in beats) else HANDLER_PATIENCE

    def _ask_to_stop(self) -> None:
        if self._outcome.stop_asked_at is None:
            self._outcome.stop_asked_at = time.time()
            self._crew.send("stop")
            self._on_stop(self._outcome)

    def _abort_within(self, seconds: float) -> None:
        self._abort_at = min(self._abort_at, time.monotonic() + seconds)
