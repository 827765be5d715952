"""Rank 0's running report: the step and the latest metrics for `status`, and their history."""

import json
import math
import threading
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.training.process.rank import Rank

WRITE_SECONDS = 1
SAY_SECONDS = 30
RATE_WINDOW = 600  # writes


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    numbers: dict[str, float | None] = {}
    for name, value in metrics.items():
        with ignoring(TypeError, ValueError, RuntimeError):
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
        self.total_steps: int | None = None
        self.batch_size: int | None = None
        self.step_in_memory: int | None = None
        self._marks: deque[tuple[int, float]] = deque(maxlen=RATE_WINDOW)
        self._latest_mark = (0, 0.0)
        self._kept_step = 0
        self._in_last_row: Mapping[str, Any] = {}
        self._unwritten = ""  # rows that the disk has refused so far
        if rank.number == 0:
            threading.Thread(target=self._keep_writing, daemon=True).start()

    def update(self, step: int, metrics: Mapping[str, Any], keep: bool) -> None:
        """`keep` adds the values to the history too."""
        self._rank.record.step = step
        if self._rank.number == 0:
            self._latest = (step, time.time(), dict(metrics))
            self._latest_mark = (step, self._rank.now())
            # A short run gets a curve too, however seldom the script logs.
            if metrics and (keep or step > 1.02 * self._kept_step):
                self._kept_step = step
                self._updates.append(self._latest)

    def note_recorded(self, metrics: Mapping[str, Any]) -> None:
        """These values came back with a checkpoint. The history has them, at the steps at which they were logged."""
        with self._lock:
            self._in_last_row = dict(metrics)

    def _keep_writing(self) -> None:
        while True:
            time.sleep(WRITE_SECONDS)
            self.flush(again=False)

    def _rate(self, step: int, when: float) -> float | None:
        """Return steps a second over the last minutes, validation and saves included."""
        self._marks.append((step, when))
        steps, seconds = step - self._marks[0][0], when - self._marks[0][1]
        return steps / seconds if steps > 0 and seconds > 0 else None

    def flush(self, again: bool = True) -> None:
        with self._lock, ignoring(OSError):
            latest = self._latest
            if latest is None or (latest is self._written and not again):
                return
            self._written = latest
            run, attempt = self._rank.run, self._rank.config.attempt
            while self._updates:
                step, when, metrics = self._updates.popleft()
                # Lightning keeps a value until it is logged again, which would draw a validation curve as stairs.
                numbers = _numbers({name: v for name, v in metrics.items() if v is not self._in_last_row.get(name)})
                self._in_last_row = metrics
                self._unwritten += json.dumps({"step": step, "time": when, "metrics": numbers}) + "\n"
                self._metrics |= numbers
            if rows := self._unwritten:
                self._unwritten = "\n" + rows.lstrip()  # a write that fails may leave half a line
                files.append_text(run.metrics(attempt), rows)
                self._unwritten = ""
            step, when, metrics = latest
            self._metrics |= _numbers(metrics)
            report = {"step": step, "time": when, "metrics": self._metrics, "rate": self._rate(*self._latest_mark)}
            report |= {"total_steps": self.total_steps, "batch_size": self.batch_size}
            report |= {"step_in_memory": self.step_in_memory}
            files.write_json(run.progress(attempt), {**report, "spent": self._rank.timer.account()})
            if time.monotonic() - self._said_at > SAY_SECONDS:
                self._said_at = time.monotonic()
                shown = [f"{name}={value:.4g}" for name, value in self._metrics.items() if value is not None]
                self._rank.say(" ".join([f"step {step}", *shown[:8]]))
