"""The figures of a report, for one run or for several side by side."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hpcjobs import words
from hpcjobs.explain.costs import Costs, costs_of
from hpcjobs.runs.event_types import Submitted
from hpcjobs.runs.metrics import Curve, Series, is_held_out, loss_name, read_series
from hpcjobs.schedulers import scheduler_named
from hpcjobs.spec.job import JobSpec
from hpcjobs.status.run_status import RunStatus

_MORE_IS_BETTER = re.compile(
    r"(?i)(^|[^a-z])(acc|accuracy|f1|auc|auroc|m?iou|dice|m?ap|bleu|rouge|psnr|ssim|score|reward|precision|recall|top)"
)
_SETTINGS = ("nodes", "gpus", "gpu_model", "strategy", "partition", "seed")


@dataclass
class ReportRow:
    """One run in a report: its status, its costs and its metrics."""

    status: RunStatus
    spec: JobSpec
    costs: Costs
    series: dict[str, Series]
    accounted: list[dict[str, str]]
    differs: dict[str, str] = field(default_factory=dict)
    speed_up: float | None = None
    efficiency: float | None = None

    @property
    def samples_per_second(self) -> float | None:
        size = next((each.batch_size for each in reversed(self.status.history.attempts) if each.batch_size), None)
        return size * self.costs.steps_per_second if size and self.costs.steps_per_second else None

    @cached_property
    def curves(self) -> dict[str, Curve]:
        return {name: series.curve for name, series in self.series.items()}

    @property
    def best(self) -> dict[str, float]:
        """Which way is up is read from a metric's name."""
        return {
            name: series.highest if _MORE_IS_BETTER.search(name) and not re.search("loss|err", name) else series.lowest
            for name, series in self.series.items()
            if is_held_out(name) or "loss" in name.lower() or _MORE_IS_BETTER.search(name)
        }

    def to_json(self) -> dict[str, Any]:
        costs = self.costs
        return {
            **self.status.to_json(),
            "seconds": costs.seconds,
            "total_seconds": sum(costs.seconds.values()),
            "allocated_seconds": costs.allocated_seconds,
            "gpu_hours": costs.gpu_hours,
            "useful_share": costs.useful_share,
            "steps_per_second": costs.steps_per_second,
            "samples_per_second": self.samples_per_second,
            "best": self.best,
            "differs": self.differs,
            "speed_up": self.speed_up,
            "efficiency": self.efficiency,
        }


def compare(statuses: Sequence[RunStatus]) -> list[ReportRow]:
    specs = [status.run.read_spec() for status in statuses]
    jobs = [(s.run, e["job_id"]) for s in statuses if s.entry.scheduler == "slurm" for e in s.history.all(Submitted)]
    accounted = scheduler_named("slurm").accounting(jobs)
    lines = []
    for status, spec in zip(statuses, specs, strict=True):
        own = {job_id for run, job_id in jobs if run == status.run}
        rows = [row for row in accounted if row["JobIDRaw"].partition(".")[0] in own]
        series = read_series(status.run, status.history, most_points=max(50_000 // len(statuses), 200))
        lines.append(ReportRow(status, spec, costs_of(status, rows), series, rows))
    _mark_differences(lines)
    _mark_scaling(lines)
    return lines


def _mark_differences(lines: list[ReportRow]) -> None:
    settings = [
        {
            **{name: str(getattr(line.spec, name) or "-") for name in _SETTINGS},
            **{name: text.replace(line.status.entry.id, "RUN") for name, text in line.spec.params.items()},
            **({} if line.spec.params else {"args": shlex.join(line.spec.args)}),
        }
        for line in lines
    ]
    for name in dict.fromkeys(name for each in settings for name in each):
        if len({each.get(name) for each in settings}) > 1:
            for line, each in zip(lines, settings, strict=True):
                line.differs[name] = each.get(name, "-")


def _mark_scaling(lines: list[ReportRow]) -> None:
    """Against the run with the fewest ranks. The stages of a pipeline do different work, and are not compared."""
    timed = [line for line in lines if line.costs.steps_per_second]
    if len(timed) < 2 or any(line.status.entry.group and line.status.entry.group.kind == "pipeline" for line in timed):
        return
    by_samples = all(line.samples_per_second for line in timed)
    speeds = [(line.samples_per_second if by_samples else line.costs.steps_per_second) or 0 for line in timed]
    base = min(range(len(timed)), key=lambda number: timed[number].spec.world_size)
    for line, speed in zip(timed, speeds, strict=True):
        line.speed_up = speed / speeds[base]
        line.efficiency = line.speed_up * timed[base].spec.world_size / line.spec.world_size


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def tables(lines: Sequence[ReportRow]) -> list[list[list[str]]]:
    """Return what differs and what came of it, and then what it cost. Each table's first row is its head."""

    def figure(value: float | None) -> str:
        return "-" if value is None else words.number(value, 3 if value < 1000 else 6)

    names = list(dict.fromkeys(name for line in lines for name in line.best))
    shown = [name for name in names if is_held_out(name)][:4] or list(filter(None, [loss_name(names)]))
    results = [["RUN", "STATE", *lines[0].differs, *(f"best {name}" for name in shown)]]
    speeds = [["RUN", "STEPS/S", "SAMPLES/S", "SPEED-UP", "EFFICIENCY", "GPU-H", "USEFUL"]]
    is_one_group = len({line.status.entry.group for line in lines}) == 1
    for line in lines:
        entry, best, costs = line.status.entry, line.best, line.costs
        name = entry.id.removeprefix(f"{entry.group.id}-") if entry.group and is_one_group else entry.id
        results.append(
            [
                name,
                line.status.state.value,
                *line.differs.values(),
                *(words.number(best[m]) if m in best else "-" for m in shown),
            ]
        )
        rates = map(figure, (costs.steps_per_second, line.samples_per_second, line.speed_up))
        speeds.append([name, *rates, percent(line.efficiency), figure(costs.gpu_hours), percent(costs.useful_share)])
    return [results, speeds]
