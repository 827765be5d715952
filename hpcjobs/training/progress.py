"""Rank 0's running report: the step and the latest metrics for `status`, and their history."""

import contextlib
import json
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from hpcjobs import files
from hpcjobs.training.rank import Rank

WRITE_SECONDS = 1
SAY_SECONDS = 30


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    numbers: dict[str, float | None] = {}
    for name, value in metrics.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            number = float(value)
            numbers[name] = number if math.isfinite(number) else None  # JSON has no NaN
    return numbers


class Progress:
    """A thread reads the tensors and writes the files, so no step waits for the device or the disk."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._updates: deque[tuple[int, float, Mapping[str, Any]]] = deque()
        self._latest: tuple[int, float, Mapping[str, Any]] | None = None
        self._written: object = None
        self._metrics: dict[str, float | None] = {}
        self._said_at = time.monotonic()
        self._lock = threading.Lock()
        if rank.number == 0:
            threading.Thread(target=self._keep_writing, daemon=True).start()

    def update(self, step: int, metrics: Mapping[str, Any], keep: bool) -> None:
        """`keep` adds the values to the history too."""
        self._rank.slot.step = step
        if self._rank.number == 0:
            self._latest = (step, time.time(), dict(metrics))
            if keep and metrics:
                self._updates.append(self._latest)

    def _keep_writing(self) -> None:
        while True:
            time.sleep(WRITE_SECONDS)
            self.flush()

    def flush(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            latest = self._latest
            if latest is None or latest is self._written:
                return
            self._written = latest
            run, attempt = self._rank.run, self._rank.assignment.attempt
            rows = []
            while self._updates:
                step, when, metrics = self._updates.popleft()
                rows.append({"step": step, "time": when, "metrics": _numbers(metrics)})
                self._metrics |= _numbers(metrics)
            if rows:
                files.append_text(run.metrics(attempt), "".join(json.dumps(row) + "\n" for row in rows))
            step, when, metrics = latest
            self._metrics |= _numbers(metrics)
            files.write_json(run.progress(attempt), {"step": step, "time": when, "metrics": self._metrics})
            if time.monotonic() - self._said_at > SAY_SECONDS:
                self._said_at = time.monotonic()
                shown = [f"{name}={value:.4g}" for name, value in self._metrics.items() if value is not None]
                self._rank.say(" ".join([f"step {step}", *shown[:8]]))
