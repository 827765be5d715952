"""A report as one page that needs nothing else: no script, no font, no request."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from hpcjobs import words
from hpcjobs.explain.comparison import ReportRow, percent, tables
from hpcjobs.explain.costs import PARTS
from hpcjobs.explain.text_report import headline
from hpcjobs.runs.history import Cause
from hpcjobs.runs.metrics import Curve, is_held_out

WIDTH, HEIGHT = 440, 170
MOST_POINTS, MOST_CHARTS = 400, 24
COLOURS = ("#2a6fdb", "#e07b00", "#1a9850", "#a23bc6", "#00a0b0", "#8c6d31", "#d6336c", "#666666")


def html_report(lines: Sequence[ReportRow]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(duration=words.duration, percent=percent, plain=words.plain)
    names = sorted(
        {name for line in lines for name in line.curves}, key=lambda n: ("loss" not in n and not is_held_out(n), n)
    )
    groups = {line.status.entry.group for line in lines}
    group = groups.pop() if len(groups) == 1 and lines[1:] else None
    return environment.get_template("report.html.j2").render(
        title=group.id if group else words.some(line.status.entry.id for line in lines),
        tables=tables(lines) if lines[1:] else [],
        charts=[_chart(name, lines) for name in names[:MOST_CHARTS]],
        charts_left_out=names[MOST_CHARTS:],
        runs=[_run(line, COLOURS[number % len(COLOURS)]) for number, line in enumerate(lines)],
        parts=PARTS,
        width=WIDTH,
        height=HEIGHT,
    )


def _thinned(curve: Curve) -> Curve:
    every = -(-len(curve) // MOST_POINTS)
    groups = (curve[start : start + every] for start in range(0, len(curve), every))
    return [(group[-1][0], sum(value / len(group) for _, value in group)) for group in groups]


def _chart(name: str, lines: Sequence[ReportRow]) -> dict[str, Any]:
    drawn = [(n, line, _thinned(line.curves[name])) for n, line in enumerate(lines) if name in line.curves]
    values = [value for _, _, curve in drawn for _, value in curve]
    low, high, last = (
        min(values),
        max(values),
        max(max(line.status.summary.step, curve[-1][0], 1) for _, line, curve in drawn),
    )

    def point(step: int, value: float) -> tuple[float, float]:
        height = (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5
        return round(step / last * WIDTH, 1), round((1 - height) * HEIGHT, 1)

    return {
        "name": name,
        "labels": [words.number(value, 3) for value in (high, low / 2 + high / 2, low)],
        "last_step": last,
        "curves": [
            {"colour": COLOURS[number % len(COLOURS)], "points": [point(*each) for each in curve]}
            for number, _, curve in drawn
        ],
        "marks": [
            {"x": point(min(attempt.last_step, last), low)[0], "text": f"step {attempt.last_step}: {attempt.detail}"}
            for _, line, _ in drawn
            for attempt in line.status.history.attempts
            if attempt.cause not in (None, Cause.FINISHED)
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
