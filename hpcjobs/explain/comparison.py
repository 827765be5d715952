"""The figures of a report, for one run or for several side by side."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hpcjobs.explain.costs import USEFUL, Costs, costs_of
from hpcjobs.explain.spare_costs import SpareCosts, spare_costs
from hpcjobs.runs.event_types import FitStarted, Returned, ScriptCheckpoint, Submitted
from hpcjobs.runs.history import State
from hpcjobs.runs.metrics import Curve, Series, is_held_out, loss_name, read_series
from hpcjobs.schedulers import scheduler_named
from hpcjobs.spec.arguments import values_in
from hpcjobs.spec.job import JobSpec
from hpcjobs.status.run_status import RunStatus

_HIGHER_IS_BETTER = re.compile(
    r"acc|accuracy|f1|auc|auroc|auprc|m?iou|dice|m?ap|bleu|rouge(l|lsum)?|psnr|ssim|scores?|rewards?|precision|recall"
    r"|top|r2|mcc|pearsonr?|spearmanr?|matthews|match|success|ndcg|mrr"
)
_LOWER_IS_BETTER = re.compile(r"loss|losses|err|errors?|perplexity|ppl|nll|r?mse|mae|mape|wer|cer|fid")
_SETTINGS = ("nodes", "gpus", "gpu_model", "strategy", "partition", "seed")
RETURNED = "return_value"  # of a Hydra script's main function, as a metric
# Allowed for what CUDA keeps for each process, which torch does not count.
CONTEXT_BYTES = 512 << 20


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    """`valLoss` and `top5` have the words `loss` and `top`, but `terrain` does not have `err`."""
    words = (word for form in (r"[A-Za-z]+", r"[A-Za-z]+\d", r"[A-Z]?[a-z]+\d?") for word in re.findall(form, name))
    return any(pattern.fullmatch(word.lower()) for word in words)


def is_loss(name: str) -> bool:
    return _has_word(name, _LOWER_IS_BETTER)


def higher_is_better(name: str) -> bool:
    """This and `is_loss` guess from the name. That is enough for what is shown, but not for what is removed."""
    return _has_word(name, _HIGHER_IS_BETTER) and not is_loss(name)


@dataclass
class ReportRow:
    """One run in a report: its status, its costs and its metrics."""

    status: RunStatus
    spec: JobSpec
    costs: Costs
    series: dict[str, Series]
    accounted: list[dict[str, str]]
    differs: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)  # what differs, with no repeats, and as it was typed
    speed_up: float | None = None
    efficiency: float | None = None

    @property
    def samples_per_second(self) -> float | None:
        size = next((each.batch_size for each in reversed(self.status.history.attempts) if each.batch_size), None)
        return size * self.costs.steps_per_second if size and self.costs.steps_per_second else None

    @property
    def spares(self) -> SpareCosts | None:
        return spare_costs(self.status.history, self.costs)

    @cached_property
    def curves(self) -> dict[str, Curve]:
        return {name: series.curve for name, series in self.series.items()}

    @cached_property
    def values_by_step(self) -> dict[str, dict[int, float]]:
        return {name: dict(curve) for name, curve in self.curves.items()}

    @cached_property
    def loss_name(self) -> str | None:
        return loss_name(self.series)

    @cached_property
    def objectives(self) -> dict[str, bool]:
        """Return the metrics that a sweeper or the script chooses by, each with whether higher is better."""
        history = self.status.history
        direction = next((event.get("direction") for event in history.all(Returned)), None)
        told = {halving["metric"]: halving["is_max"]} if (halving := history.halving) else {}
        told |= {RETURNED: direction == "maximize"} if direction else {}
        # The last fit's choice comes first.
        for event in sorted(history.all(ScriptCheckpoint), key=lambda event: -event["fit"]):
            if monitor := event.get("monitor"):
                told.setdefault(monitor, event.get("mode") == "max")
        return told

    @property
    def gpu_memory(self) -> list[int] | None:
        """Return the most bytes that torch has held on its one GPU, and that GPU's size."""
        measured = (attempt.gpu_memory for attempt in self.status.history.attempts if self.spec.world_size == 1)
        return max(filter(None, measured), default=None)

    @property
    def runs_a_gpu_holds(self) -> int | None:
        return max(memory[1] // (memory[0] + CONTEXT_BYTES), 1) if (memory := self.gpu_memory) else None

    @property
    def gpu_hours_saved(self) -> float | None:
        """For a paused run: what its other steps would have cost, at its own pace and without another start."""
        summary, costs = self.status.summary, self.costs
        if self.status.state is not State.PAUSED or not (
            summary.step and summary.total_steps and costs.allocated_seconds
        ):
            return None
        stepping = sum(costs.seconds[part] for part in (*USEFUL, "data")) / costs.allocated_seconds
        return costs.gpu_hours * stepping * max(summary.total_steps - summary.step, 0) / summary.step

    def knows_direction(self, name: str) -> bool:
        return name in self.objectives or is_loss(name) or higher_is_better(name)

    @cached_property
    def torch_seed(self) -> int | None:
        """Return the seed under which its training began, whoever set it."""
        return next((event.get("seed") for event in self.status.history.all(FitStarted)), None)

    def best_of(self, name: str) -> float | None:
        if (series := self.series.get(name)) is None:
            return None
        return series.highest if self.objectives.get(name, higher_is_better(name)) else series.lowest

    @property
    def best(self) -> dict[str, float | None]:
        """Of the metrics that tell how good the run is."""
        told = (*self.objectives, RETURNED)
        judged = (n for n in self.series if is_held_out(n) or is_loss(n) or higher_is_better(n) or n in told)
        return {name: self.best_of(name) for name in judged}

    def to_json(self) -> dict[str, Any]:
        costs = self.costs
        return {
            **self.status.to_json(),
            "seconds": costs.seconds,
            "total_seconds": sum(costs.seconds.values()),
            "allocated_seconds": costs.allocated_seconds,
            "gpu_hours": costs.gpu_hours,
            "gpu_hours_saved": self.gpu_hours_saved,
            "runs_a_gpu_holds": self.runs_a_gpu_holds,
            "spares": (spares := self.spares) and vars(spares),
            "useful_share": costs.useful_share,
            "steps_per_second": costs.steps_per_second,
            "samples_per_second": self.samples_per_second,
            "best": self.best,
            "differs": self.differs,
            "parameters": self.parameters,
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
        returned = next((each.get("value") for each in reversed(status.history.all(Returned))), None)
        if isinstance(returned, int | float) and math.isfinite(returned):
            series.setdefault(RETURNED, Series(1)).add(status.summary.step, returned)
        lines.append(ReportRow(status, spec, costs_of(status, rows), series, rows))
    _mark_differences(lines)
    _mark_scaling(lines)
    return lines


def _mark_differences(lines: list[ReportRow]) -> None:
    def without_its_id(line: ReportRow, values: dict[str, str]) -> dict[str, str]:
        return {name: text.replace(line.status.entry.id, "RUN") for name, text in values.items()}

    settings = [{name: _text(getattr(line.spec, name)) for name in _SETTINGS} for line in lines]
    named = _differing(
        [own | without_its_id(line, line.spec.params) for line, own in zip(lines, settings, strict=True)]
    )
    whole = _differing([{} if line.spec.params else {"args": shlex.join(line.spec.args)} for line in lines])
    if is_one_sweep(lines):
        shown = _differing([line.spec.swept for line in lines])
    else:
        shown = dict(named)
        for name, column in _differing([without_its_id(line, values_in(line.spec.args)) for line in lines]).items():
            # An argument that only passes on a parameter or the seed says nothing new.
            if column not in [texts for key, texts in named.items() if key not in _SETTINGS or key == name]:
                shown[f"args.{name}" if name in named else name] = column
    for number, line in enumerate(lines):
        line.parameters = {name: column[number] for name, column in shown.items()}
        line.differs = line.parameters | {name: column[number] for name, column in (named | whole).items()}


def _text(setting: object) -> str:
    return "-" if setting is None else str(setting)


def _differing(values: list[dict[str, str]]) -> dict[str, list[str]]:
    names = dict.fromkeys(name for each in values for name in each)
    columns = {name: [each.get(name, "-") for each in values] for name in names}
    return {name: column for name, column in columns.items() if len(set(column)) > 1}


def is_one_sweep(lines: Sequence[ReportRow]) -> bool:
    """Return whether the runs differ only in what one submit swept."""
    return all(line.spec.swept and line.spec.group for line in lines) and len({line.spec.group for line in lines}) == 1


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
