"""A report as plain text."""

from collections.abc import Sequence
from dataclasses import astuple

from hpcjobs import words
from hpcjobs.explain import tables
from hpcjobs.explain.comparison import ReportRow, percent
from hpcjobs.explain.costs import PARTS
from hpcjobs.explain.ranking import Ranking, described
from hpcjobs.explain.spare_costs import SpareCosts
from hpcjobs.runs.history import State

MOST_CELL = 60


def text_report(lines: Sequence[ReportRow], ranking: Ranking | None = None) -> str:
    if not lines[1:]:
        return _of_one(lines[0])
    parts = (tables.results(lines, ranking), tables.speeds(lines), tables.means(ranking))
    shown = [words.columns([list(map(_cut_short, row)) for row in table]) for table in parts if table]
    return "\n\n".join([*shown, "\n".join(conclusions(lines, ranking))])


def _cut_short(cell: str) -> str:
    """Paths and their kin differ at their ends. The CSV file has them whole."""
    return cell if len(cell) <= MOST_CELL else f"{cell[: MOST_CELL // 3]}…{cell[-MOST_CELL * 2 // 3 + 1 :]}"


def conclusions(lines: Sequence[ReportRow], ranking: Ranking | None) -> list[str]:
    hours = sum(line.costs.gpu_hours for line in lines)
    texts = [f"{words.count(len(lines), 'run')}, {words.number(hours, 3 if hours < 1000 else 6)} GPU-hours."]
    texts += filter(None, [_of_halving(lines), _of_gpu_memory(lines)])
    if spares := [each for line in lines if (each := line.spares)]:
        texts.append(SpareCosts(*map(sum, zip(*map(astuple, spares), strict=True))).text)
    if ranking:
        texts += [ranking.order, ranking.verdict]
        if names := ranking.without_effect:
            texts.append(words.plain(f"No loss changes with {words.some(names)}; check that the script uses that."))
        if ranking.repeats:
            texts.append(
                "Not counted as seeds, since they are the same training as another run: "
                f"{words.some(sorted(ranking.repeats))}. The script seems to set a seed of its own. Give it an "
                "argument for that, and sweep the argument."
            )
        if (means := ranking.means)[1:]:
            best = f"{described(means[0].parameters)}, with {ranking.metric} {words.number(means[0].mean)}"
            texts.append(words.plain(f"Best mean over seeds: {best}."))
    elif lines[1:] and not any(line.series for line in lines) and any(line.status.summary.attempts for line in lines):
        texts.append(
            "No run has a metric to rank by. hpcjobs records what a script sends to wandb.log, to TensorBoard's "
            "add_scalar or to a Trainer's log, in training that it can resume; `hpcjobs status RUN` says if it cannot."
        )
    return texts


def _of_halving(lines: Sequence[ReportRow]) -> str | None:
    if not (paused := [line for line in lines if line.status.state is State.PAUSED]):
        return None
    text, summaries = f"Halving has paused {words.count(len(paused), 'run')}", [each.status.summary for each in lines]
    if all(each.total_steps for each in summaries):
        made, whole = sum(each.step for each in summaries), sum(each.total_steps or 0 for each in summaries)
        text += f"; the sweep has made {percent(made / whole)} of its steps"
    saved = sum(line.gpu_hours_saved or 0 for line in paused)
    return (
        f"{text}. That saved about {words.number(saved, 2 if saved < 100 else 6)} GPU-hours." if saved else f"{text}."
    )


def _of_gpu_memory(lines: Sequence[ReportRow]) -> str | None:
    """By the run that needs most."""
    line = min((each for each in lines if each.runs_a_gpu_holds), key=lambda e: e.runs_a_gpu_holds or 0, default=None)
    if not (line and line.gpu_memory and line.runs_a_gpu_holds):
        return None
    most, size = map(words.size, line.gpu_memory)
    holds = words.count(line.runs_a_gpu_holds, "such run")
    return f"A run has used up to {most} of its GPU's {size}, so a GPU would hold about {holds} (--pack)."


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
        + (f"\n{spares.text}" if (spares := line.spares) else "")
    )


def _of_one(line: ReportRow) -> str:
    seconds = {part: value for part, value in line.costs.seconds.items() if value or line.costs.is_measured}
    whole = sum(seconds.values())

    def row(label: str, value: float) -> list[str]:
        return [
            label,
            f"{value:.1f}s" if whole < 600 else words.duration(value),
            percent(value / whole if whole else None),
        ]

    parts = [["", "TIME", "SHARE"], *(row(PARTS[part], value) for part, value in seconds.items()), row("in all", whole)]
    latest = line.status.summary.metrics
    best = [[name, words.number(value), words.number(latest.get(name, value))] for name, value in line.best.items()][
        :20
    ]
    sections = [f"{line.status.entry.id} {line.status.state.phrase}.\n{headline(line)}", words.columns(parts)]
    sections += filter(None, [_of_gpu_memory([line])])
    return "\n\n".join([*sections, *([words.columns([["METRIC", "BEST", "LATEST"], *best])] if best else [])])
