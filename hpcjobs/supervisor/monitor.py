"""The latest word from each node, and what it adds up to."""

import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from hpcjobs import files
from hpcjobs.launcher.protocol import Message, beat_seconds
from hpcjobs.runs.folder import RunFolder
from hpcjobs.supervisor import hangs
from hpcjobs.training.board import Phase

WRITE_SECONDS = 30
# `status` calls a run stalled once this much of the patience with a hang is used up.
STALLED = 0.25
SLOW_FOR_SECONDS = 10


class Monitor:
    def __init__(self, hosts: Sequence[str], timeout: float | None, lenience: float) -> None:
        """`timeout` is None for auto, and infinite for off. `lenience` stretches an automatic one."""
        self._hosts, self._timeout, self._lenience = hosts, timeout, lenience if timeout is None else 1
        self.beats: dict[int, Message] = {}
        self.heard_at: dict[int, float] = {}
        self._usage: dict[int, Message] = {}
        self._looked_at = self._awake_since = time.monotonic()
        self.quiet = 0.0
        self.is_stalled = self.is_hung = False
        self._slow: tuple[int | None, float] = (None, 0)

    def hear(self, message: Message) -> None:
        self.heard_at[message["node"]] = time.monotonic()
        if message["kind"] == "beat":
            self.beats[message["node"]] = message
        elif message["kind"] == "usage":
            self._usage[message["node"]] = message
        elif message["kind"] == "done":
            self.beats.pop(message["node"], None)
        elif message["kind"] == "busy" and message["node"] in self.beats:  # it is copying results
            self.beats[message["node"]] |= {"quiet": 0, "idle": 0, "frozen": 0, "phases": [(Phase.SAVE, 0)]}

    def look(self) -> None:
        now, silence = time.monotonic(), 5 + 3 * beat_seconds(len(self._hosts))
        if now - self._looked_at > silence:  # the whole job was suspended, or we were kept from listening
            self._awake_since = now
        self._looked_at = now
        self.quiet, self.is_stalled, self.is_hung = 0, False, False
        beats = []
        for node, beat in self.beats.items():
            if (unheard := now - self.heard_at[node]) > silence:
                beat = {**beat, "quiet": beat["quiet"] + unheard, "idle": beat["idle"] + unheard, "frozen": unheard}
            if beat["quiet"] < 1:
                return
            awake = now - self._awake_since
            beats.append({**beat, "quiet": min(beat["quiet"], awake), "idle": min(beat["idle"], awake)})
        if beats:
            self.quiet = min(beat["quiet"] for beat in beats)
            used = hangs.overdue(beats, None if self._timeout == math.inf else self._timeout)
            self.is_stalled = used >= STALLED
            self.is_hung = used >= self._lenience and self._timeout != math.inf

    def slow_rank(self) -> tuple[int, int] | None:
        """Return a rank that has held up its peers for a while, and the percentage of their time that it costs."""
        nodes = sorted(self.beats) if len(self.beats) == len(self._hosts) else []
        waiting = [share for node in nodes for share in self.beats[node]["waiting"]]
        rank = hangs.slow_rank(waiting)
        if rank != self._slow[0] or self.is_stalled:
            self._slow = rank, time.monotonic()
        if rank is None or time.monotonic() - self._slow[1] < SLOW_FOR_SECONDS:
            return None
        return rank, sorted(waiting)[len(waiting) // 2] - waiting[rank]

    def nodes(self) -> list[dict[str, Any]]:
        kept = ("memory", "memory_limit", "gpus")
        return [
            {"host": self._hosts[node], **{key: use[key] for key in kept}} for node, use in sorted(self._usage.items())
        ]


class Scribe:
    """Writes an attempt's vitals from a thread, so that a stalled disk does not stall the supervisor."""

    def __init__(
        self,
        run: RunFolder,
        attempt: int,
        life: int,
        on_cancel: Callable[[], None],
        on_error: Callable[[OSError], None],
    ) -> None:
        self._run, self._attempt, self._life = run, attempt, life
        self._on_cancel, self._on_error = on_cancel, on_error
        self._began = time.monotonic()
        self._next_at, self._was_stalled = 0.0, False
        self._writer: threading.Thread | None = None

    def note(self, monitor: Monitor, seconds_left: float, seconds_an_allocation: float, suspended: float) -> None:
        now = time.monotonic()
        if (now < self._next_at and monitor.is_stalled == self._was_stalled) or (
            self._writer and self._writer.is_alive()
        ):
            return
        self._next_at, self._was_stalled = now + min(2 + (now - self._began) / 4, WRITE_SECONDS), monitor.is_stalled
        vitals = {
            "time": time.time(),
            "stalled_seconds": monitor.quiet if monitor.is_stalled else 0,
            "seconds_left": seconds_left if math.isfinite(seconds_left) else None,
            "seconds_an_allocation": seconds_an_allocation,
            "suspended": suspended,
            "nodes": monitor.nodes(),
        }
        self._writer = threading.Thread(target=self._write, args=(vitals,), daemon=True)
        self._writer.start()

    def _write(self, vitals: dict[str, Any]) -> None:
        try:
            if self._run.cancel_mark(self._life).exists():
                self._on_cancel()
            files.write_text(self._run.vitals(self._attempt), json.dumps(vitals))
        except OSError as error:
            self._on_error(error)
