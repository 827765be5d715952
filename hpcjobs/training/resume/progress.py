"""Rank 0's running report: the step and the latest metrics for `status`, and their history."""

import json
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.rungs import Rungs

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


def _read_tensors(updates: Sequence[dict[str, Any]]) -> None:
    """Replace the scalar tensors by numbers. They are read together, as each read waits for the device."""
    places = defaultdict(list)
    for metrics in updates:
        for name, value in metrics.items():
            if type(value) is torch.Tensor and value.ndim == 0:
                places[value.device, value.dtype].append((metrics, name))
    for alike in places.values():
        with ignoring(RuntimeError), torch.no_grad():
            numbers = torch.stack([metrics[name] for metrics, name in alike]).tolist()
            for (metrics, name), number in zip(alike, numbers, strict=True):
                metrics[name] = number


class _Row(NamedTuple):
    step: int
    time: float
    metrics: dict[str, float | None]


class _Thinning:
    """Chooses the history's rows. Of a metric that changes at every step it keeps a sample, and the extremes."""

    def __init__(self) -> None:
        self._rows: list[_Row] = []
        self._with_extremes: dict[tuple[str, int], tuple[int, _Row]] = {}  # held back, as a later row may beat them
        self._extremes: dict[tuple[str, int], float] = {}
        self._left_out: dict[str, float | None] = {}
        self._logged_at: dict[str, int] = {}
        self._count = self._kept_step = self._step = self._step_before = 0

    def add(self, row: _Row, keep: bool) -> None:
        self._count += 1
        if row.step != self._step:
            self._step_before, self._step = self._step, row.step
        is_rare = any(self._logged_at.get(name, -1) < self._step_before for name in row.metrics)
        self._logged_at |= dict.fromkeys(row.metrics, row.step)
        self._left_out |= row.metrics
        for name, value in row.metrics.items():
            for sign in (1, -1):
                if value is not None and sign * value > self._extremes.get((name, sign), -math.inf):
                    self._extremes[name, sign], self._with_extremes[name, sign] = sign * value, (self._count, row)
        # A short run gets a curve too, however seldom the script logs.
        if self._left_out and (keep or is_rare or row.step > 1.02 * self._kept_step):
            self._rows += [each for each in self._take_extremes() if each is not row]
            self._rows.append(row._replace(metrics=self._left_out))
            self._kept_step, self._left_out = row.step, {}

    def _take_extremes(self) -> list[_Row]:
        rows, self._with_extremes = dict(self._with_extremes.values()), {}
        return [rows[count] for count in sorted(rows)]

    def take(self, with_extremes: bool) -> list[_Row]:
        rows, self._rows = self._rows, []
        return [*rows, *self._take_extremes()] if with_extremes else rows


class Progress:
    """A thread reads the tensors and writes the files, so no step waits for the device or the disk."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._updates: deque[tuple[int, float, dict[str, Any], bool]] = deque()
        self._latest: tuple[int, float, dict[str, Any]] | None = None
        self._written: object = None
        self._metrics: dict[str, float | None] = {}
        self._said_at = time.monotonic()
        self._lock = threading.Lock()
        self.total_steps: int | None = None
        self.batch_size: int | None = None
        self.step_in_memory: int | None = None
        self._marks: deque[tuple[int, float]] = deque(maxlen=RATE_WINDOW)
        self._latest_mark = (0, 0.0)
        self._thinning = _Thinning()
        self._known: dict[str, Any] = {}
        self._unwritten = ""  # rows that the disk has refused so far
        self._rungs = Rungs(rank) if rank.spec.halving and rank.spec.restart else None
        self._gpu_memory: tuple[int, int] | None = None
        if rank.number == 0:
            threading.Thread(target=self._keep_writing, daemon=True).start()

    def update(self, step: int, metrics: Mapping[str, Any], keep: bool, logged: Container[str] = ()) -> None:
        """With `keep`, the values are sure to get a row in the history. Those `logged` just now are new in any case."""
        self._rank.record.step = step
        if self._rank.number == 0:
            # Lightning keeps a value until it is logged again, which would draw a validation curve as stairs.
            new = {
                name: value for name, value in metrics.items() if name in logged or value is not self._known.get(name)
            }
            self._known, now = dict(metrics), time.time()
            self._updates.append((step, now, new, keep))
            self._latest = (step, now, self._known)
            self._latest_mark = (step, self._rank.now())
            if self._rungs and (name := self._rungs.metric) in new:
                self._rungs.note(step, self.total_steps, lambda: _numbers({name: metrics[name]}))

    def note_recorded(self, metrics: Mapping[str, Any]) -> None:
        """These values came back with a checkpoint. The history has them, at the steps at which they were logged."""
        self._known = dict(metrics)

    def _keep_writing(self) -> None:
        while True:
            time.sleep(WRITE_SECONDS)
            self.flush(again=False)

    def _rate(self, step: int, when: float) -> float | None:
        """Return steps a second over the last minutes, validation and saves included."""
        self._marks.append((step, when))
        steps, seconds = step - self._marks[0][0], when - self._marks[0][1]
        return steps / seconds if steps > 0 and seconds > 0 else None

    def _measure_gpu_memory(self) -> tuple[int, int] | None:
        """Return the most that torch has held, which a script may reset, and the GPU's size."""
        if self._rank.on_gpu and torch.cuda.is_initialized():
            with ignoring(RuntimeError):
                most, size = self._gpu_memory or (0, torch.cuda.get_device_properties(0).total_memory)
                self._gpu_memory = max(most, torch.cuda.max_memory_reserved(0)), size
        return self._gpu_memory

    def flush(self, again: bool = True) -> None:
        """Call this before each save: the steps up to it are not redone, so their extremes must be written."""
        with self._lock, ignoring(OSError):
            latest = self._latest
            if latest is None or (latest is self._written and not again):
                return
            self._written = latest
            run, attempt = self._rank.run, self._rank.config.attempt
            is_time_to_say = time.monotonic() - self._said_at > SAY_SECONDS
            updates = [self._updates.popleft() for _ in range(len(self._updates))]
            _read_tensors([metrics for _, _, metrics, _ in updates])
            for step, when, metrics, keep in updates:
                self._thinning.add(row := _Row(step, when, _numbers(metrics)), keep)
                self._metrics |= row.metrics
            for row in self._thinning.take(with_extremes=again or is_time_to_say):
                self._unwritten += json.dumps(row._asdict()) + "\n"
            if rows := self._unwritten:
                self._unwritten = "\n" + rows.lstrip()  # a write that fails may leave half a line
                files.append_text(run.metrics(attempt), rows)
                self._unwritten = ""
            step, when, metrics = latest
            self._metrics |= _numbers(metrics)
            report = {"step": step, "time": when, "metrics": self._metrics, "rate": self._rate(*self._latest_mark)}
            report |= {"total_steps": self.total_steps, "batch_size": self.batch_size}
            report |= {"step_in_memory": self.step_in_memory, "gpu_memory": self._measure_gpu_memory()}
            files.write_json(run.progress(attempt), {**report, "spent": self._rank.timer.account()})
            if is_time_to_say:
                self._said_at = time.monotonic()
                shown = [f"{name}={value:.4g}" for name, value in self._metrics.items() if value is not None]
                self._rank.say(" ".join([f"step {step}", *shown[:8]]))
