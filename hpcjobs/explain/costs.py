"""Where a run's time went. The parts add up to the whole."""

import re
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from hpcjobs import files
from hpcjobs.runs.event_types import AllocationStarted, Decided, Ended, JobShared, NodeReleased, Released, Submitted
from hpcjobs.runs.events import of_kind
from hpcjobs.runs.history import Attempt, Cause, History, State
from hpcjobs.status.run_status import RunStatus

PARTS = {
    "training": "useful training",
    "validation": "validation and hooks",
    "data": "waiting for data",
    "checkpoints": "checkpoint stalls",
    "redone": "redone steps",
    "start_up": "start-up",
    "stalled": "hung, or on a dead node",
    "suspended": "suspended by Slurm",
    "other": "the script's other work, shutdown",
    "queue": "in the queue",
}
USEFUL = ("training", "validation")


class Span(NamedTuple):
    """One allocation."""

    job_id: str
    start: float
    end: float
    gpus: float
    generation: int


@dataclass(frozen=True)
class Costs:
    seconds: dict[str, float]
    spans: list[Span]
    is_measured: bool  # without a Trainer, nothing is known of what the script did with its time
    steps_per_second: float | None
    released_gpu_seconds: float = 0  # of nodes that left their job before it ended

    @property
    def allocated_seconds(self) -> float:
        return sum(span.end - span.start for span in self.spans)

    @property
    def gpu_hours(self) -> float:
        return (sum((span.end - span.start) * span.gpus for span in self.spans) - self.released_gpu_seconds) / 3600

    @property
    def useful_share(self) -> float | None:
        if not (self.is_measured and self.allocated_seconds):
            return None
        return sum(self.seconds[part] for part in USEFUL) / self.allocated_seconds


def costs_of(status: RunStatus, accounted: list[dict[str, str]]) -> Costs:
    history = status.history
    ends = {attempt.number: _end_of(attempt, status) for attempt in history.attempts}
    spans = _as_accounted(_spans(status, ends), accounted, history)
    is_measured = any(attempt.first_step is not None for attempt in history.attempts)
    parts: Counter[str] = Counter()
    lost = history.steps_lost
    for attempt in history.attempts:
        parts.update(_parts_of(attempt, ends[attempt.number], lost.get(attempt.number, 0), is_measured))
        parts.update({"suspended": _suspended(attempt, status)})
    seconds = {part: float(parts[part]) for part in PARTS}
    for span in spans:
        inside = [each for each in history.attempts if span.start - 2 <= each.started_at <= span.end + 2]
        seconds["start_up"] += max((inside[0].started_at if inside else span.end) - span.start, 0)
        if inside and inside[-1].cause is Cause.NODE_LOST:
            seconds["stalled"] += max(span.end - ends[inside[-1].number], 0)
    allocated, known = sum(span.end - span.start for span in spans), sum(seconds.values())
    if known > allocated:  # Slurm counts whole seconds
        seconds = {part: value * allocated / known for part, value in seconds.items()}
    seconds["other"], seconds["queue"] = max(allocated - known, 0), _queued(status, spans)
    steps = sum(a.last_step - a.first_step for a in history.attempts if a.first_step is not None and a.spent)
    stepping = sum(attempt.spent.get("steps", 0) for attempt in history.attempts)
    rate = steps / stepping if steps and stepping else None
    return Costs(seconds, spans, is_measured, rate, _released_gpu_seconds(history, spans))


def _released_gpu_seconds(history: History, spans: list[Span]) -> float:
    total = 0.0
    for event in history.all(NodeReleased):
        starts = [start for start in history.all(AllocationStarted) if start["time"] <= event["time"]]
        for span in (span for span in spans if starts and span.start <= event["time"] < span.end):
            total += (span.end - event["time"]) * span.gpus / len(starts[-1]["hosts"])
    return total


def _whole_allocations(accounted: list[dict[str, str]]) -> list[dict[str, str]]:
    """Slurm begins a new record when a job loses a node."""
    rows: list[dict[str, str]] = []
    latest: dict[str, dict[str, str]] = {}
    for row in (row for row in accounted if "." not in row["JobIDRaw"]):
        if (before := latest.get(row["JobIDRaw"])) and before["State"] == "RESIZING":
            before.update(State=row["State"], End=row["End"])
        else:
            rows.append(dict(row))
            latest[row["JobIDRaw"]] = rows[-1]
    return rows


def _end_of(attempt: Attempt, status: RunStatus) -> float:
    if attempt.cause:
        return attempt.started_at + attempt.seconds
    if status.state is State.RUNNING and not status.stale:
        return time.time()
    node_metrics = files.read_json(status.run.node_metrics(attempt.number)) or {}
    return float(max(attempt.started_at, attempt.reported_at, node_metrics.get("time", 0)))


def _suspended(attempt: Attempt, status: RunStatus) -> float:
    if attempt.cause:
        return attempt.suspended
    node_metrics = files.read_json(status.run.node_metrics(attempt.number)) or {}
    is_now = status.suspended and attempt is status.history.attempts[-1]
    last_seen = max(attempt.started_at, attempt.reported_at, node_metrics.get("time", 0))
    return float(node_metrics.get("suspended", 0) + (max(time.time() - last_seen, 0) if is_now else 0))


def _parts_of(attempt: Attempt, end: float, steps_lost: int, is_measured: bool) -> dict[str, float]:
    spent = attempt.spent
    if "began_at" not in spent:
        return {"start_up": (end - attempt.started_at) * (is_measured and attempt.cause is not Cause.FINISHED)}
    made = attempt.last_step - (attempt.first_step or 0)
    kept = 1 - min(steps_lost / made, 1) if made > 0 else 1
    data = min(spent["data"], spent["steps"])
    return {
        "start_up": max(spent["began_at"] - attempt.started_at, 0),
        "training": (spent["steps"] - data) * kept,
        "data": data * kept,
        "validation": spent["validation"] * kept,
        "redone": (spent["steps"] + spent["validation"]) * (1 - kept),
        "checkpoints": spent["saves"],
        "stalled": max(end - attempt.reported_at, 0) if attempt.cause in (Cause.HUNG, Cause.NODE_LOST) else 0,
    }


def _spans(status: RunStatus, ends: dict[int, float]) -> list[Span]:
    history, spans = status.history, []
    starts = history.all(AllocationStarted)
    for start, until in zip(starts, [*(event["time"] for event in starts[1:]), float("inf")], strict=False):
        own = (e for e in (*history.all(Decided), *history.all(Ended)) if e.get("job_id") == start["job_id"])
        signs = [e["time"] for e in own if start["time"] <= e["time"] < until]
        signs += [ends[each.number] for each in history.attempts if start["time"] <= each.started_at < until]
        began, end = float(start.get("since") or start["time"]), max([start["time"], *signs])
        gpus = start.get("gpus", 0)
        for share in (each for each in history.all(JobShared) if start["time"] <= each["time"] < until):
            end = max(end, share["time"])
            gpus = share["gpu_seconds"] / (end - began)
        spans.append(Span(start["job_id"], began, end, gpus, start.get("life", 0)))
    return spans


def _as_accounted(spans: list[Span], accounted: list[dict[str, str]], history: History) -> list[Span]:
    """Slurm knows better when a job died unseen, and of jobs that never got as far as our code."""
    generations = {event["job_id"]: event.get("life", 0) for event in history.all(Submitted)}
    spans = list(spans)
    for row in _whole_allocations(accounted):
        if not (row["Start"].isdecimal() and row["End"].isdecimal()):
            continue
        job_id, start, end = row["JobIDRaw"], float(row["Start"]), float(row["End"])
        ours = [span for span in spans if span.job_id == job_id and abs(span.start - start) < 3]
        if ours:
            spans[spans.index(ours[0])] = ours[0]._replace(start=start, end=max(end, start))
        elif end > start and not any(span.start < end and start < span.end - 2 for span in spans):
            gpus = re.search(r"gres/gpu=([0-9]+)", row["AllocTRES"])
            spans.append(Span(job_id, start, end, int(gpus[1]) if gpus else 0, generations.get(job_id, 0)))
    return sorted(spans, key=lambda span: span.start)


def _queued(status: RunStatus, spans: list[Span]) -> float:
    """Waiting for other runs does not count, nor does the time between an end and a resume."""
    history, total = status.history, 0.0
    for generation in range(history.generation + 1):
        events = [event for event in history.events if event.get("life") == generation]
        entered = [event["time"] for event in of_kind(events, Submitted) if not event.get("held")]
        entered = sorted(entered + [event["time"] for event in of_kind(events, Released)])
        own = [span for span in spans if span.generation == generation]
        if entered:
            is_live = generation == history.generation and not status.state.ended
            last = time.time() if is_live else own[-1].end if own else events[-1]["time"]
            total += max(last - min([entered[0], *(span.start for span in own)]) - sum(s.end - s.start for s in own), 0)
    return total
