"""Which of several runs is the best. `report`, `export` and `clean` all ask here."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hpcjobs import words
from hpcjobs.errors import InputError, did_you_mean
from hpcjobs.explain.comparison import RETURNED, ReportRow, higher_is_better, is_loss
from hpcjobs.runs.history import State
from hpcjobs.runs.metrics import is_held_out, loss_name
from hpcjobs.spec.seed import is_seed


class Mean(NamedTuple):
    """Of the completed runs that differ only in their seed, and are not equal."""

    parameters: dict[str, str]
    mean: float
    deviation: float | None
    runs: int


@dataclass(frozen=True)
class Ranking:
    """Runs by the best value of one metric. After the others come paused runs, failed ones, and those with no value."""

    metric: str
    highest_first: bool
    basis: str  # where the direction comes from; empty if the user gave it
    unsorted: Sequence[ReportRow]
    is_guess: bool = False  # neither the user nor the script gave the direction

    def value(self, row: ReportRow) -> float | None:
        series = row.series.get(self.metric)
        return None if series is None else series.highest if self.highest_first else series.lowest

    def _badness(self, value: float) -> float:
        return -value if self.highest_first else value

    @property
    def rows(self) -> list[ReportRow]:
        def place(row: ReportRow) -> tuple[bool, int, float]:
            value, tier = self.value(row), {State.PAUSED: 1, State.FAILED: 2}.get(row.status.state, 0)
            return value is None, 0 if value is None else tier, self._badness(value or 0)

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
        text += ". Paused runs follow the others" * any(row.status.state is State.PAUSED for row in self.unsorted)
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

    @cached_property
    def _by_setting(self) -> dict[tuple[tuple[str, str], ...], list[ReportRow]]:
        """Return the completed runs by their parameters other than the seed, if they differ in that."""
        if not any(map(is_seed, self.unsorted[0].parameters)):
            return {}
        rows: dict[tuple[tuple[str, str], ...], list[ReportRow]] = {}
        for row in self.unsorted:
            if row.status.state is State.COMPLETED and self.value(row) is not None:
                rows.setdefault(tuple(pair for pair in row.parameters.items() if not is_seed(pair[0])), []).append(row)
        return rows

    @cached_property
    def repeats(self) -> set[str]:
        """Return the ids of the runs that are the same training as an earlier one with the same setting."""
        return {
            row.status.entry.id
            for rows in self._by_setting.values()
            for place, row in enumerate(rows)
            if any(_are_equal(row, other, self.metric) for other in rows[:place])
        }

    @property
    def without_effect(self) -> list[str]:
        """Return the parameters, other than seeds, with which only the label of a run changes and no loss."""
        trained = [row for row in self.unsorted if row.status.state is State.COMPLETED and row.loss_name]
        curves = [
            hash(tuple(tuple(row.curves.get(name or "", ())) for name in (row.loss_name, self.metric)))
            for row in trained
        ]

        def has_no_effect(name: str) -> bool:
            others = [tuple(text for key, text in row.parameters.items() if key != name) for row in trained]
            return len(set(zip(others, curves, strict=True))) == len(set(others)) < len(trained)

        return [name for name in self.unsorted[0].parameters if not is_seed(name) and has_no_effect(name)]

    @property
    def means(self) -> list[Mean]:
        """Return the means over seeds, best first, or nothing unless a setting was run with several."""
        values = {
            key: [self.value(row) or 0 for row in rows if row.status.entry.id not in self.repeats]
            for key, rows in self._by_setting.items()
        }
        if all(len(each) < 2 for each in values.values()):
            return []
        return sorted((_mean(dict(key), each) for key, each in values.items()), key=lambda m: self._badness(m.mean))


def _are_equal(one: ReportRow, other: ReportRow, metric: str) -> bool:
    """Return whether two runs are one training. Only the loss and the metric count, as times always differ."""
    loss = one.loss_name
    knows_seeds = one.torch_seed is not None and other.torch_seed is not None
    if knows_seeds and one.torch_seed != other.torch_seed and loss is None:
        return False  # an accuracy may tie by chance
    start = next(_at_same_steps(one, other, loss), None)
    if start and knows_seeds and one.torch_seed == other.torch_seed and one.status.summary.exactness != "bitwise":
        # A GPU's sums differ a little each time, so two equal trainings agree only at their start.
        return math.isclose(*start, rel_tol=1e-4)
    are_same = (ours == theirs for name in (loss, metric) for ours, theirs in _at_same_steps(one, other, name))
    return next(are_same, False) and all(are_same)


def _at_same_steps(one: ReportRow, other: ReportRow, name: str | None) -> Iterator[tuple[float, float]]:
    theirs = other.values_by_step.get(name or "", {})
    return ((value, theirs[step]) for step, value in one.curves.get(name or "", []) if step in theirs)


def _mean(parameters: dict[str, str], values: list[float]) -> Mean:
    mean = math.fsum(value / len(values) for value in values)
    deviation = math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1) if values[1:] else None
    return Mean(parameters, mean, deviation, len(values))


def described(parameters: dict[str, str]) -> str:
    return ", ".join(f"{name}={text}" for name, text in parameters.items())


def rank(rows: Sequence[ReportRow], sort: str | None) -> Ranking | None:
    """Return None if no metric was asked for and none stands out. `sort` is METRIC, METRIC:min or METRIC:max."""
    names = list(dict.fromkeys(name for row in rows for name in row.series))
    declared = [(name, highest) for row in rows for name, highest in row.objectives.items() if name in names]
    told = {name: highest for name, highest in declared if (name, not highest) not in declared}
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
        is_halved = (halving := rows[0].status.history.halving) and halving["metric"] == metric
        whose = "halving" if is_halved else "the sweeper" if metric == RETURNED else "the script"
        return Ranking(metric, told[metric], f"as {whose} ranks it", rows)
    basis = "going by its name" if is_loss(metric) or higher_is_better(metric) else "which is only a guess"
    return Ranking(metric, higher_is_better(metric), basis, rows, is_guess=True)


def required_ranking(rows: Sequence[ReportRow], sort: str | None) -> Ranking:
    """Return a ranking by which files may be removed or chosen."""
    ranking = rank(rows, sort)
    if ranking and ranking.is_guess:
        raise InputError(
            f"The script does not say whether a higher or a lower {ranking.metric} is better. "
            f"Give --sort {ranking.metric}:max or --sort {ranking.metric}:min."
        )
    if ranking:
        return ranking
    if names := list(dict.fromkeys(name for row in rows for name in row.series)):
        raise InputError(f"Rank these runs with --sort METRIC:min or METRIC:max. They have {words.some(names, 12)}.")
    raise InputError("None of these runs has recorded a metric, so none of them is the best.")


def _likely_objective(names: list[str]) -> str | None:
    """Validation comes before the test set, which is not for choosing."""
    held_out = [name for name in names if is_held_out(name) and (is_loss(name) or higher_is_better(name))]
    held_out.sort(key=lambda name: (name.lower().startswith("test"), not is_loss(name), len(name)))
    return next(iter(held_out), None) or loss_name(names) or (RETURNED if RETURNED in names else None)
