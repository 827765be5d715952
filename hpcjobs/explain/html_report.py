"""A report as one page that needs nothing else: no script, no font, no request."""

import math
import time
from collections.abc import Sequence
from typing import Any

import jinja2

from hpcjobs import words
from hpcjobs.explain import tables
from hpcjobs.explain.axes import Axis
from hpcjobs.explain.comparison import RETURNED, ReportRow, percent
from hpcjobs.explain.costs import PARTS
from hpcjobs.explain.ranking import Ranking, described
from hpcjobs.explain.text_report import conclusions, headline
from hpcjobs.package import INSTALLED
from hpcjobs.runs.history import Cause, State
from hpcjobs.runs.metrics import Curve, is_held_out

WIDTH, HEIGHT = 440, 170
MOST_POINTS, MOST_CHARTS = 400, 24
COLOURS = ("#2a6fdb", "#e07b00", "#1a9850", "#a23bc6", "#00a0b0", "#8c6d31", "#d6336c", "#555555")
OTHER_RUNS = "#c5ccd8"
MOST_TICKS = 8


def html_report(lines: Sequence[ReportRow], ranking: Ranking | None = None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(INSTALLED / "explain"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(duration=words.duration, percent=percent, plain=words.plain)
    names = sorted(
        {name for line in lines for name in line.curves} - {RETURNED},
        key=lambda n: (n != (ranking and ranking.metric), "loss" not in n and not is_held_out(n), n),
    )
    groups = {line.status.entry.group for line in lines}
    group = groups.pop() if len(groups) == 1 and lines[1:] else None
    return environment.get_template("report.html.j2").render(
        title=group.id if group else words.some(line.status.entry.id for line in lines),
        conclusions=conclusions(lines, ranking) if lines[1:] else [],
        tables=[table for table in (tables.results(lines, ranking), tables.speeds(lines)) if table and lines[1:]],
        means=tables.means(ranking),
        plots=[_plot(name, lines, ranking) for name in lines[0].parameters][:MOST_CHARTS] if ranking else [],
        metric=ranking and ranking.metric,
        charts=[_chart(name, lines) for name in names[:MOST_CHARTS]],
        charts_left_out=names[MOST_CHARTS:],
        runs=[_run(line, _colour(number)) for number, line in enumerate(lines)],
        has_pauses=any(line.status.state is State.PAUSED for line in lines),
        other_runs=OTHER_RUNS,
        parts=PARTS,
        width=WIDTH,
        height=HEIGHT,
    )


def _colour(place: int) -> str:
    """No colour stands for two runs: after the first few, which are the best, all are grey."""
    return COLOURS[place] if place < len(COLOURS) else OTHER_RUNS


def _height(axis: Axis, value: float) -> float:
    return round((1 - axis.share(value)) * HEIGHT, 1)


def _grid(axis: Axis) -> dict[str, float]:
    return {label: round((1 - share) * HEIGHT, 1) for label, share in axis.ticks.items()}


def _plot(parameter: str, lines: Sequence[ReportRow], ranking: Ranking) -> dict[str, Any]:
    """The metric that ranks the runs, against one parameter."""
    drawn = [(n, line, value) for n, line in enumerate(lines) if (value := ranking.value(line)) is not None]
    upright = Axis.around(ranking.metric, [value for *_, value in drawn])
    places, ticks, is_log = _along(parameter, [line.parameters[parameter] for line in ranking.unsorted])
    return {
        "name": parameter,
        "is_log": is_log,
        "grid": _grid(upright),
        "ticks": ticks,
        "tick_length": max(70 // len(ticks), 9),
        "points": [
            {
                "x": places[line.parameters[parameter]],
                "y": _height(upright, value),
                "colour": _colour(number),
                "is_paused": line.status.state is State.PAUSED,
                "text": f"{line.status.entry.id}: {described(line.parameters)}: {words.number(value)}",
            }
            for number, line, value in reversed(drawn)
        ],
    }


def _along(name: str, texts: list[str]) -> tuple[dict[str, float], dict[str, float], bool]:
    """Return where each value is, the ticks, and whether the scale is logarithmic.

    Words stand in the order of the sweep. A few short values are their own ticks.
    """
    is_numeric = all(tables.is_number(text) and math.isfinite(float(text)) for text in texts)
    at = {text: float(text) if is_numeric else number for number, text in enumerate(dict.fromkeys(texts))}
    axis = Axis.around(name, at.values())
    shares = {text: axis.share(value) for text, value in at.items()}
    is_listed = not is_numeric or (len(at) <= MOST_TICKS and all(len(text) <= 6 for text in at))

    def place(share: float) -> float:
        return round((0.1 + 0.8 * share) * WIDTH, 1)

    ticks: dict[str, float] = {}
    for text, share in sorted((shares if is_listed else axis.ticks).items(), key=lambda pair: pair[1]):
        if place(share) - max(ticks.values(), default=-WIDTH) >= WIDTH / (MOST_TICKS + 1):
            ticks[text] = place(share)
    return {text: place(share) for text, share in shares.items()}, ticks, axis.is_log


def _thinned(curve: Curve) -> Curve:
    every = -(-len(curve) // MOST_POINTS)
    groups = (curve[start : start + every] for start in range(0, len(curve), every))
    return [(group[-1][0], sum(value / len(group) for _, value in group)) for group in groups]


def _chart(name: str, lines: Sequence[ReportRow]) -> dict[str, Any]:
    drawn = [(n, line, _thinned(line.curves[name])) for n, line in enumerate(lines) if name in line.curves]
    upright = Axis.around(name, [value for _, _, curve in drawn for _, value in curve])
    last = max(max(line.status.summary.step, curve[-1][0], 1) for _, line, curve in drawn)
    steps = Axis(0, last)

    def along(step: int) -> float:
        return round(steps.share(min(step, last)) * WIDTH, 1)

    return {
        "name": name,
        "is_log": upright.is_log,
        "grid": _grid(upright),
        "ticks": {text: round(share * WIDTH, 1) for text, share in steps.ticks.items() if float(text).is_integer()},
        "curves": [
            {
                "colour": _colour(number),
                "points": [(along(step), _height(upright, value)) for step, value in curve],
                "text": line.status.entry.name,
                "pause": line.status.state is State.PAUSED and f"{line.status.entry.id}: {line.status.reason}",
            }
            for number, line, curve in reversed(drawn)  # the best on top
        ],
        "marks": [
            {"x": along(attempt.last_step), "text": f"step {attempt.last_step}: {attempt.detail}"}
            for _, line, _ in drawn[: len(COLOURS)]
            for attempt in line.status.history.attempts
            if attempt.cause not in (None, Cause.FINISHED, Cause.PAUSED)
        ],
    }


def _run(line: ReportRow, colour: str) -> dict[str, Any]:
    attempts, spans = line.status.history.attempts, line.costs.spans
    start = min([line.status.entry.created, *(span.start for span in spans)])
    length = max([start + 1, *(span.end for span in spans)]) - start

    def box(began: float, ended: float) -> str:
        return f"left:{(began - start) / length:.2%};width:{max(ended - began, 0) / length:.2%}"

    return {
        "line": line,
        "colour": colour,
        "headline": headline(line),
        "whole": sum(line.costs.seconds.values()) or 1,
        "allocations": [box(span.start, span.end) for span in spans],
        "attempts": [
            (each, box(each.started_at, each.started_at + each.seconds if each.cause else start + length))
            for each in attempts
        ],
        "began": time.strftime("%F %T %Z", time.localtime(start)),
        "length": length,
    }
