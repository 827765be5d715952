"""The nodes' latest heartbeats and metrics, and what they add up to."""

import json
import math
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from hpcjobs import files
from hpcjobs.node.protocol import Heartbeat, Report, Usage, heartbeat_seconds
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.folder import RunFolder
from hpcjobs.supervisor import hangs

WRITE_SECONDS = 30
# `status` calls a run stalled once this much of the hang timeout has passed.
STALLED = 0.25
SLOW_FOR_SECONDS = 10


class Monitor:
    """It tells whether an attempt is stalled or hangs, and which rank is slow."""

    def __init__(self, hosts: Sequence[str], timeout: float | None, timeout_multiplier: float) -> None:
        """`timeout` is None for auto, and infinite for off. The multiplier applies to an automatic one."""
        self._hosts, self._timeout = hosts, timeout
        self._timeout_multiplier = timeout_multiplier if timeout is None else 1
        self.heartbeats: dict[int, Heartbeat] = {}
        self.heard_at: dict[int, float] = {}
        self._usage: dict[int, Usage] = {}
        self._looked_at = self._awake_since = time.monotonic()
        self.quiet = 0.0
        self.is_stalled = self.is_hung = False
        self._slow: tuple[int | None, float] = (None, 0)

    def hear(self, message: Report) -> None:
        self.heard_at[message["node"]] = time.monotonic()
        if message["kind"] == "beat":
            self.heartbeats[message["node"]] = message
        elif message["kind"] == "usage":
            self._usage[message["node"]] = message
        elif message["kind"] == "done":
            self.heartbeats.pop(message["node"], None)
        elif message["kind"] == "busy" and message["node"] in self.heartbeats:  # it is copying results
            self.heartbeats[message["node"]] |= {"quiet": 0, "idle": 0, "frozen": 0, "phases": [(Phase.SAVE, 0)]}

    def look(self) -> None:
        now, silence = time.monotonic(), 5 + 3 * heartbeat_seconds(len(self._hosts))
        if now - self._looked_at > silence:  # the whole job was suspended, or we were kept from listening
            self._awake_since = now
        self._looked_at = now
        self.quiet, self.is_stalled, self.is_hung = 0, False, False
        heartbeats: list[Heartbeat] = []
        for node, heartbeat in self.heartbeats.items():
            if (unheard := now - self.heard_at[node]) > silence:
                heartbeat = {
                    **heartbeat,
                    "quiet": heartbeat["quiet"] + unheard,
                    "idle": heartbeat["idle"] + unheard,
                    "frozen": unheard,
                }
            if heartbeat["quiet"] < 1:
                return
            awake = now - self._awake_since
            heartbeats.append(
                {**heartbeat, "quiet": min(heartbeat["quiet"], awake), "idle": min(heartbeat["idle"], awake)}
            )
        if heartbeats:
            self.quiet = min(heartbeat["quiet"] for heartbeat in heartbeats)
            used = hangs.overdue(heartbeats, None if self._timeout == math.inf else self._timeout)
            self.is_stalled = used >= STALLED
            self.is_hung = used >= self._timeout_multiplier and self._timeout != math.inf

    def trains_without(self, nodes: Collection[int], seconds: float) -> bool:
        """Return whether another node has made progress within so many seconds."""
        others = (node for node in self.heartbeats if node not in nodes)
        return any(self.heartbeats[node]["quiet"] + time.monotonic() - self.heard_at[node] < seconds for node in others)

    def slow_rank(self) -> tuple[int, int] | None:
        """Return a rank that has held up its peers for a while, and the percentage of their time that it costs."""
        nodes = sorted(self.heartbeats) if len(self.heartbeats) == len(self._hosts) else []
        waiting = [share for node in nodes for share in self.heartbeats[node]["waiting"]]
        rank = hangs.slow_rank(waiting)
        if rank != self._slow[0] or self.is_stalled:
            self._slow = rank, time.monotonic()
        if rank is None or time.monotonic() - self._slow[1] < SLOW_FOR_SECONDS:
            return None
        return rank, sorted(waiting)[len(waiting) // 2] - waiting[rank]

    @property
    def error(self) -> str:
        """An error that a rank is stuck on, while nothing else makes progress."""
        return next((text for each in self.heartbeats.values() if self.quiet and (text := each.get("detail"))), "")

    def nodes(self) -> list[dict[str, Any]]:
        return [
            {
                "host": self._hosts[node],
                "memory": use["memory"],
                "memory_limit": use["memory_limit"],
                "gpus": use["gpus"],
            }
            for node, use in sorted(self._usage.items())
        ]


class MetricsWriter:
    """Writes an attempt's node metrics from a thread, so that a stalled disk does not stall the supervisor."""

    def __init__(
        self,
        run: RunFolder,
        attempt: int,
        generation: int,
        on_cancel: Callable[[], None],
        on_error: Callable[[OSError], None],
        after_write: Callable[[], None] = lambda: None,
    ) -> None:
        self._run, self._attempt, self._generation = run, attempt, generation
        self._on_cancel, self._on_error, self._after_write = on_cancel, on_error, after_write
        self._began = time.monotonic()
        self._next_at, self._trouble = 0.0, (False, "")
        self._writer: threading.Thread | None = None

    def note(self, monitor: Monitor, seconds_left: float, seconds_an_allocation: float, suspended: float) -> None:
        now = time.monotonic()
        trouble = monitor.is_stalled, monitor.error
        if (now < self._next_at and trouble == self._trouble) or (self._writer and self._writer.is_alive()):
            return
        self._next_at, self._trouble = now + min(2 + (now - self._began) / 4, WRITE_SECONDS), trouble
        node_metrics = {
            "time": time.time(),
            "stalled_seconds": monitor.quiet if monitor.is_stalled else 0,
            "error": monitor.error,
            "seconds_left": seconds_left if math.isfinite(seconds_left) else None,
            "seconds_an_allocation": seconds_an_allocation,
            "suspended": suspended,
            "nodes": monitor.nodes(),
        }
        self._writer = threading.Thread(target=self._write, args=(node_metrics,), daemon=True)
        self._writer.start()

    def _write(self, node_metrics: dict[str, Any]) -> None:
        try:
            if self._run.cancel_mark(self._generation).exists():
                self._on_cancel()
            files.write_text(self._run.node_metrics(self._attempt), json.dumps(node_metrics))
            self._after_write()
        except OSError as error:
            self._on_error(error)
