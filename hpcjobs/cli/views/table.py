"""Runs, a line each, in 80 columns. A second line says what the first cannot."""

import sys
import textwrap
import time
from collections import Counter

import click

from hpcjobs import words
from hpcjobs.runs.history import State
from hpcjobs.runs.metrics import loss_name
from hpcjobs.status.run_status import RunStatus, state_of_group

WIDTH = 80
_NAME_WIDTH, _BAR_WIDTH = 22, 6
_COLOURS = {"running": "cyan", "completed": "green", "failed": "red", "stopped": "red", "restarting": "yellow"}


def table(statuses: list[RunStatus], fold: bool) -> str:
    units: dict[object, list[RunStatus]] = {}
    for status in statuses:
        units.setdefault((fold and status.entry.group) or status.entry.id, []).append(status)
    on_terminal = sys.stdout.isatty()
    lines = _row(on_terminal, "RUN", "STATE", "PROGRESS", "STEP/S", "LOSS", "TRIES", "LEFT")
    for members in units.values():
        lines += _group(members, on_terminal) if members[1:] else _run(members[0], on_terminal, with_label=not fold)
    return "\n".join(lines)


def _row(colour: bool, name: str, state: str, progress: str, rate: str, loss: str, tries: str, left: str) -> list[str]:
    # An id is never cut, as it is what you type next.
    above, name = ([name], "") if len(name) > _NAME_WIDTH else ([], name)
    state = click.style(f"{state:11}", fg=_COLOURS[state]) if colour and state in _COLOURS else f"{state:11}"
    return [*above, f"{name:{_NAME_WIDTH}} {state} {progress:13} {rate:>7} {loss:>9} {tries:>5} {left:>6}".rstrip()]


def _note(text: str) -> list[str]:
    if not text:
        return []
    return textwrap.wrap(words.plain(text), WIDTH, initial_indent="  ", subsequent_indent="  ", max_lines=3)


def bar(done: float) -> str:
    filled = int(min(done, 1) * _BAR_WIDTH)
    return f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}] {int(min(done, 1) * 100):3}%"


def _share_done(status: RunStatus) -> float | None:
    summary = status.summary
    if status.state is State.COMPLETED:
        return 1
    return summary.step / summary.total_steps if summary.total_steps else None


def _run(status: RunStatus, colour: bool, with_label: bool) -> list[str]:
    summary, forecast, done = status.summary, status.forecast, _share_done(status)
    loss = loss_name(summary.metrics)
    row = _row(
        colour,
        status.entry.id,
        status.shown_state + ("?" if status.stale and not status.state.ended else ""),
        bar(done) if done is not None else f"step {summary.step}" if summary.step else "",
        words.number(forecast.steps_per_second, 3) if forecast.steps_per_second else "",
        "" if loss is None else "nan" if summary.metrics[loss] is None else words.number(summary.metrics[loss], 3),
        str(summary.attempts),
        "" if forecast.seconds_left is None else words.duration(forecast.seconds_left),
    )
    label = status.entry.label if with_label and not status.entry.id.endswith(status.entry.label) else ""
    caution = "hpcjobs cannot resume it" if summary.resumable is False and status.state is not State.COMPLETED else ""
    return row + _note("; ".join(filter(None, [label, remark(status), caution])))


def _group(members: list[RunStatus], colour: bool) -> list[str]:
    group = members[0].entry.group
    assert group is not None
    done = sum(_share_done(member) or 0 for member in members) / len(members)
    tries = str(max(member.summary.attempts for member in members))
    stale = next((member.stale for member in members if member.stale), None)
    counts = Counter("stalled" if m.forecast.stalled else m.shown_state for m in members)
    text = f"a {group.kind} of {len(members)}: " + ", ".join(f"{count} {state}" for state, count in counts.items())
    if failed := next((member for member in members if member.state in (State.FAILED, State.STOPPED)), None):
        text += f"; {failed.entry.label}: {failed.reason}"
    row = _row(colour, group.id, state_of_group(members).value, bar(done), "", "", tries, "")
    needs_no_note = counts.keys() == {"completed"} and not stale
    return row + _note("" if needs_no_note else f"last known state, as {stale}; {text}" if stale else text)


def remark(status: RunStatus) -> str:
    """Return what there is to say beyond the state and the figures."""
    forecast = status.forecast
    parts = [f"last known state, as {status.stale}" if status.stale else ""]
    parts += [f"STALLED: {forecast.stalled}" if forecast.stalled else ""]
    parts += ["" if status.state in (State.COMPLETED, State.CANCELLED) else status.reason]
    if forecast.expected_start:
        wait = forecast.expected_start - time.time()
        clock = time.strftime("%a %d %b %H:%M", time.localtime(forecast.expected_start))
        parts.append(f"expected to start in {words.duration(wait)}, {clock}" if wait > 0 else "expected to start now")
    if forecast.more_allocations is not None:
        more = words.count(forecast.more_allocations, "more allocation")
        parts.append(f"needs {more}" if forecast.more_allocations else "will finish in this allocation")
    return "; ".join(filter(None, parts))
