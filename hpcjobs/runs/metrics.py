"""A run's metrics as curves: one value for a step, however often the step was redone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History

Curve = list[tuple[int, float]]


def loss_name(names: Iterable[str]) -> str | None:
    """Return the metric that is most likely the training loss."""
    losses = [name for name in names if "loss" in name.lower()]
    return min(losses, key=lambda name: (is_held_out(name), "epoch" in name, len(name)), default=None)


def is_held_out(name: str) -> bool:
    return name.lower().startswith(("val", "test", "eval"))


class Series:
    """One metric. Its extremes are of every value; its curve is thinned evenly as it grows, but keeps them."""

    def __init__(self, most_points: int) -> None:
        self.lowest, self.highest = math.inf, -math.inf
        self._most_points, self._points = most_points, dict[int, float]()
        self._last, self._at_lowest, self._at_highest = dict[int, float](), dict[int, float](), dict[int, float]()
        self._count, self._stride = 0, 1

    def add(self, step: int, value: float) -> None:
        if value < self.lowest:
            self.lowest, self._at_lowest = value, {step: value}
        if value > self.highest:
            self.highest, self._at_highest = value, {step: value}
        if self._count % self._stride == 0:
            self._points[step] = value
            if len(self._points) > self._most_points:
                self._points, self._stride = dict(list(self._points.items())[::2]), 2 * self._stride
        self._count, self._last = self._count + 1, {step: value}

    @property
    def curve(self) -> Curve:
        return sorted((self._at_lowest | self._at_highest | self._points | self._last).items())


def read_series(run: RunFolder, history: History, most_points: int) -> dict[str, Series]:
    series: dict[str, Series] = defaultdict(lambda: Series(most_points))
    for step, name, value in _values(run, history, None):
        series[name].add(step, value)
    return dict(series)


def sample_curve(run: RunFolder, history: History, metric: str, most_rows: int) -> Curve:
    """Read about so many rows, however long the history. That misses rare metrics, and is only good for a plot."""
    return sorted({step: value for step, name, value in _values(run, history, most_rows) if name == metric}.items())


def _values(run: RunFolder, history: History, most_rows: int | None) -> Iterator[tuple[int, str, float]]:
    begins = {a.number: a.first_step for a in history.attempts if a.first_step is not None}
    for attempt in history.attempts:
        redone_after = min((step for number, step in begins.items() if number > attempt.number), default=None)
        share = most_rows and max(most_rows // len(history.attempts), 20)
        for row in _rows(run.metrics(attempt.number), share):
            if redone_after is None or row["step"] <= redone_after:
                yield from ((row["step"], name, value) for name, value in row["metrics"].items() if value is not None)


def _rows(path: Path, most: int | None) -> Iterator[dict[str, Any]]:
    if not path.is_file():
        return
    size = path.stat().st_size
    with path.open("rb") as file:
        while line := file.readline():
            yield from (row for row in files.parse_json_lines(line.decode(errors="replace")) if "metrics" in row)
            # Never past the last rows, which hold where the curve ends.
            ahead = min(file.tell() + size // most, size - 2 * len(line)) if most else 0
            if ahead > file.tell() + 2 * len(line):
                file.seek(ahead)
                file.readline()
