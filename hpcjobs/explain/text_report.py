"""A report as plain text."""

from collections.abc import Sequence

from hpcjobs import words
from hpcjobs.explain.comparison import ReportRow, percent, tables
from hpcjobs.explain.costs import PARTS


def text_report(lines: Sequence[ReportRow]) -> str:
    return "\n\n".join(map(words.columns, tables(lines))) if lines[1:] else _of_one(lines[0])


def headline(line: ReportRow) -> str:
    costs, summary = line.costs, line.status.summary
    useful = "the useful share is known only for training that hpcjobs can resume"
    if costs.useful_share is not None:
        useful = f"{percent(costs.useful_share)} of it useful"
    allocations = words.count(len(costs.spans), "allocation")
    if len(costs.spans) > summary.attempts:
        allocations += " (some ended before the script started)"
    attempts = words.count(summary.attempts, "attempt")
    steps = f"{attempts}; the steps, and how many were redone, are not known"
    if summary.steps_known:
        steps = f"{words.count(summary.step, 'step')} in {attempts}, {summary.steps_redone} redone"
    return (
        f"{words.duration(costs.allocated_seconds)} in {allocations}, "
        f"{costs.gpu_hours:.3g} GPU-hours; {useful}.\n"
        + steps
        + (f"; {costs.steps_per_second:.3g} steps a second." if costs.steps_per_second else ".")
    )


def _of_one(line: ReportRow) -> str:
    seconds = line.costs.seconds
    whole = sum(seconds.values())

    def row(label: str, value: float) -> list[str]:
        return [
            label,
            f"{value:.1f}s" if whole < 600 else words.duration(value),
            percent(value / whole if whole else None),
        ]

    parts = [["", "TIME", "SHARE"], *(row(PARTS[part], value) for part, value in seconds.items()), row("in all", whole)]
    latest = line.status.summary.metrics
    best = [[name, words.number(value), words.number(latest.get(name))] for name, value in line.best.items()][:20]
    sections = [f"{line.status.entry.id} {line.status.state.phrase}.\n{headline(line)}", words.columns(parts)]
    return "\n\n".join([*sections, *([words.columns([["METRIC", "BEST", "LATEST"], *best])] if best else [])])
