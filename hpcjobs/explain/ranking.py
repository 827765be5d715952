"""Which of several runs is the best. `report`, `export` and `clean` all ask here."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hpcjobs import words
from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.explain.comparison import RETURNED, ReportRow, higher_is_better, is_loss
from hpcjobs.runs.history import State
from hpcjobs.runs.metrics import is_held_out, loss_name

_SEED = re.compile(r"(?i)(^|[^a-z])(seed(_everything)?|random[_-]state)$")


class Mean(NamedTuple):
    """Of the completed runs that differ only in their seed."""

    parameters: dict[str, str]
    mean: float
    deviation: float | None
    runs: int


@dataclass(frozen=True)
class Ranking:
    """Runs by the best value of one metric. Failed runs come after the others, and runs with no value last."""

    metric: str
    highest_first: bool
    basis: str  # where the direction comes from; empty if the user gave it
    unsorted: Sequence[ReportRow]

    def value(self, row: ReportRow) -> float | None:
        series = row.series.get(self.metric)
        return None if series is None else series.highest if self.highest_first else series.lowest

    def _badness(self, value: float) -> float:
        return -value if self.highest_first else value

    @property
    def rows(self) -> list[ReportRow]:
        def place(row: ReportRow) -> tuple[bool, bool, float]:
            value = self.value(row)
            return value is None, value is not None and row.status.state is State.FAILED, self._badness(value or 0)

        return sorted(self.unsorted, key=place)

    @property
    def winner(self) -> ReportRow:
        return self.rows[0]

    @property
    def order(self) -> str:
        text = f"Ranked by each run's {'highest' if self.highest_first else 'lowest'} {self.metric}"
        if self.basis:
            text += f", {self.basis}; --sort {self.metric}:{'min' if self.highest_first else 'max'} reverses that"
        has_failed = any(row.status.state is State.FAILED and self.metric in row.series for row in self.unsorted)
        return words.plain(f"{text}. Failed runs come last." if has_failed else f"{text}.")

    @property
    def verdict(self) -> str:
        winner, status = self.winner, self.winner.status
        is_open = any(not row.status.is_done for row in self.unsorted)
        tied = [row for row in self.unsorted if row is not winner and self.value(row) == self.value(winner)]
        text = f"Winner{' so far' if is_open else ''}: {status.entry.id}"
        text += f" ({described(winner.parameters)})" if winner.parameters else ""
        text += f", with {self.metric} {words.number(self.value(winner))}."
        text += f" It {status.phrase}." if status.state is not State.COMPLETED else ""
        return words.plain(f"{text} It is tied with {words.count(len(tied), 'other run')}." if tied else text)

    @property
    def means(self) -> list[Mean]:
        """Return the means over seeds, best first, or nothing unless a setting was run with several."""
        values: dict[tuple[tuple[str, str], ...], list[float]] = {}
        for row in self.unsorted:
            if row.status.state is State.COMPLETED and (value := self.value(row)) is not None:
                key = tuple(pair for pair in row.parameters.items() if not is_seed(pair[0]))
                values.setdefault(key, []).append(value)
        if not any(map(is_seed, self.unsorted[0].parameters)) or all(len(each) < 2 for each in values.values()):
            return []
        return sorted((_mean(dict(key), each) for key, each in values.items()), key=lambda m: self._badness(m.mean))


def _mean(parameters: dict[str, str], values: list[float]) -> Mean:
    mean = math.fsum(value / len(values) for value in values)
    deviation = math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1) if values[1:] else None
    return Mean(parameters, mean, deviation, len(values))


def is_seed(name: str) -> bool:
    return bool(_SEED.search(name))


def described(parameters: dict[str, str]) -> str:
    return ", ".join(f"{name}={text}" for name, text in parameters.items())


def rank(rows: Sequence[ReportRow], sort: str | None) -> Ranking | None:
    """Return None if no metric was asked for and none stands out. `sort` is METRIC, METRIC:min or METRIC:max."""
    names = list(dict.fromkeys(name for row in rows for name in row.series))
    told = {name: highest for row in rows for name, highest in row.objectives.items() if name in names}
    metric, _, direction = sort.rpartition(":") if sort and sort not in names else ("", "", "")
    if direction not in ("min", "max"):
        metric, direction = sort or "", ""
    if metric and metric not in names:
        known = f" They have {words.some(names, 12)}." if names else ""
        raise InputError(f"--sort: these runs have no metric {metric!r}.{did_you_mean(metric, names)}{known}")
    if not (metric := metric or next(iter(told), None) or _likely_objective(names) or ""):
        return None
    if direction:
        return Ranking(metric, direction == "max", "", rows)
    if metric in told:
        return Ranking(metric, told[metric], f"as the {'sweeper' if metric == RETURNED else 'script'} ranks it", rows)
    return Ranking(metric, higher_is_better(metric), "going by its name", rows)


def required_ranking(rows: Sequence[ReportRow], sort: str | None) -> Ranking:
    if ranking := rank(rows, sort):
        return ranking
    if names := list(dict.fromkeys(name for row in rows for name in row.series)):
        raise InputError(f"Name the metric that ranks these runs, with --sort. They have {words.some(names, 12)}.")
    raise InputError("None of these runs has recorded a metric, so none of them is the best.")


def _likely_objective(names: list[str]) -> str | None:
    """Validation comes before the test set, which is not for choosing."""
    held_out = [name for name in names if is_held_out(name) and (is_loss(name) or higher_is_better(name))]
    held_out.sort(key=lambda name: (name.lower().startswith("test"), not is_loss(name), len(name)))
    return next(iter(held_out), None) or loss_name(names) or (RETURNED if RETURNED in names else None)
