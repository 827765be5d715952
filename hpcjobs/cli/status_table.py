"""Runs, a line each, in 80 columns. A second line says what the first cannot."""

import itertools
import math
import os
import shutil
import sys
import textwrap
import time
from collections import Counter

import click

from hpcjobs import words
from hpcjobs.runs.history import State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.runs.metrics import loss_name
from hpcjobs.status.run_status import RunStatus, state_of_group

WIDTH = 80
_LEADERS = 3
_NAME_WIDTH, _BAR_WIDTH, _ORIGIN_WIDTH = 22, 6, 48
_COLOURS = {"running": "cyan", "completed": "green", "failed": "red", "stopped": "red", "restarting": "yellow"}
_FAILED, _LIVE = (State.FAILED, State.STOPPED), (State.RESTARTING, State.RUNNING)
_MOST_IN_NEED = (*_FAILED, *_LIVE, State.PENDING, State.CANCELLED, State.COMPLETED, State.PAUSED)


def table(statuses: list[RunStatus], fold: bool, screen: os.terminal_size | None = None, dated: bool = False) -> str:
    """With a `screen` to fit, what most needs attention comes first, and the last line counts the rest.

    With `dated`, it says when and where each run was submitted.
    """
    by_unit: dict[object, list[RunStatus]] = {}
    for status in statuses:
        by_unit.setdefault((fold and status.entry.group) or status.entry.id, []).append(status)
    units, on_terminal = list(by_unit.values()), sys.stdout.isatty()
    if screen:
        units.sort(key=lambda members: min(_MOST_IN_NEED.index(each.state) for each in members))
    head = _row(on_terminal, "RUN", "STATE", "PROGRESS", "STEP/S", "LOSS", "TRIES", "LEFT")
    is_wide = dated and on_terminal and shutil.get_terminal_size().columns >= WIDTH + 2 + _ORIGIN_WIDTH
    if is_wide:
        head[-1] += "  SUBMITTED"
    blocks = []
    for members in units:
        row, note = _group(members, on_terminal) if members[1:] else _run(members[0], on_terminal, not fold)
        if is_wide:
            row[-1] += " " * (WIDTH + 1 - len(click.unstyle(row[-1]))) + _origin(members[0].entry)
        elif dated:
            row.append(f"  {_origin(members[0].entry)}")
        blocks.append(row + _note(note))
    head = [*([] if fold else _standings(statuses)), *head]
    if screen is None:
        return "\n".join([*head, *(line for block in blocks for line in block)])
    return "\n".join(_fitted(head, blocks, units, screen))


def _standings(statuses: list[RunStatus]) -> list[str]:
    """For the runs of one halving: how many are at each rung, and which lead."""
    ladder = statuses[0].ladder
    if not ladder or any(status.ladder is not ladder for status in statuses):
        return []
    lines = [f"halving by {'highest' if ladder.is_max else 'lowest'} {ladder.metric}"]
    odd = [status for status in statuses if status.why_not_compared]
    lines += _note(f"{words.some((each.entry.id for each in odd), 1)}: {odd[0].why_not_compared}") if odd else []
    rungs, labels = ladder.rungs or [], {status.entry.id: status.entry.label for status in statuses}
    leaders: dict[int, str] = {}
    for rung in reversed(range(len(rungs))):
        for badness, setting in ladder.standings(rung):
            if badness < math.inf and len(leaders) < _LEADERS:
                run_id, value = ladder.runs_of[setting][0], words.number(ladder.value(setting, rung))
                leaders.setdefault(setting, f"{run_id}  {value} at rung {rung + 1}  {labels.get(run_id, '')}")
    for rung, place in enumerate(rungs):
        there = [each for each in ladder.entrants.values() if each.results[rung:]]
        gone_on = sum(ladder.passed[each.setting] > rung for each in there)
        where = f"step {place:.0f}" if place >= 1 else f"{100 * place:.2g}%"
        lines.append(f"  rung {rung + 1}, at {where}: {words.count(len(there), 'run')}, {gone_on} promoted")
    lines += [f"  {'' if place else 'leading:':8} {text}" for place, text in enumerate(leaders.values())]
    return [line if len(line) <= WIDTH else f"{line[: WIDTH - 1]}…" for line in map(words.plain, lines)]


def _fitted(
    head: list[str], blocks: list[list[str]], units: list[list[RunStatus]], screen: os.terminal_size
) -> list[str]:
    everything = [status for members in units for status in members]
    lines = [f"{words.count(len(everything), 'run')}: {_counts(everything)}", *head]
    room = screen.lines - len(lines) - 2  # the last line, and the cursor's
    if sum(map(len, blocks)) > room + 1:
        blocks = [_joined(block, screen.columns) for block in blocks]
    # Failures take at most half of the screen at first, so that running runs show too.
    failed = [number for number, members in enumerate(units) if any(each.state in _FAILED for each in members)]
    running = [n for n, members in enumerate(units) if n not in failed and any(m.state in _LIVE for m in members)]
    first = _that_fit(failed, blocks, room // 2)
    shown = sorted(_that_fit(list(dict.fromkeys([*first, *running, *range(len(units))])), blocks, room))
    if sum(map(len, blocks)) <= room + 1:
        shown = list(range(len(units)))
    lines += [line for number in shown for line in blocks[number]]
    if left_out := [status for number, members in enumerate(units) if number not in shown for status in members]:
        lines.append(f"and {len(left_out)} more: {_counts(left_out)}")
    return lines


def _joined(block: list[str], width: int) -> list[str]:
    """Return a run's lines with its note cut to one."""
    note = [line for line in block if line.startswith("  ") and not line.startswith("   ")]
    shortened = textwrap.shorten(" ".join(note), max(width, WIDTH) - 2, placeholder="…")
    return [line for line in block if line not in note] + ([f"  {shortened}"] if note else [])


def _that_fit(numbers: list[int], blocks: list[list[str]], room: int) -> list[int]:
    heights = itertools.accumulate(len(blocks[number]) for number in numbers)
    return [number for number, height in zip(numbers, heights, strict=True) if height <= room]


def _counts(statuses: list[RunStatus]) -> str:
    counts = Counter("stalled" if each.forecast.stalled else each.shown_state for each in statuses)
    return ", ".join(f"{count} {state}" for state, count in counts.items())


def _row(colour: bool, name: str, state: str, progress: str, rate: str, loss: str, tries: str, left: str) -> list[str]:
    # An id is never cut, as it is what you type next.
    above, name = ([name], "") if len(name) > _NAME_WIDTH else ([], name)
    state = click.style(f"{state:11}", fg=_COLOURS[state]) if colour and state in _COLOURS else f"{state:11}"
    return [*above, f"{name:{_NAME_WIDTH}} {state} {progress:13} {rate:>7} {loss:>9} {tries:>5} {left:>6}".rstrip()]


def _origin(entry: IndexEntry) -> str:
    text = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.created))
    if not entry.project:
        return text
    home = os.environ.get("HOME", "").rstrip("/")
    folder = f"~{entry.project[len(home) :]}" if home and f"{entry.project}/".startswith(f"{home}/") else entry.project
    room, folder = _ORIGIN_WIDTH - len(f"{text} in "), words.plain(folder)
    return f"{text} in {folder if len(folder) <= room else '…' + folder[1 - room :]}"


def _note(text: str) -> list[str]:
    if not text:
        return []
    if len(text) <= WIDTH - 2 and text.isprintable():  # textwrap is slow for thousands of runs
        return [f"  {text}"]
    width = max(shutil.get_terminal_size().columns, WIDTH) if sys.stdout.isatty() else WIDTH
    return textwrap.wrap(words.plain(text), width, initial_indent="  ", subsequent_indent="  ", max_lines=3)


def bar(done: float) -> str:
    filled = int(min(done, 1) * _BAR_WIDTH)
    return f"[{'#' * filled}{'.' * (_BAR_WIDTH - filled)}] {int(min(done, 1) * 100):3}%"


def _share_done(status: RunStatus) -> float | None:
    summary = status.summary
    if status.state is State.COMPLETED:
        return 1
    return summary.step / summary.total_steps if summary.total_steps else None


def _run(status: RunStatus, colour: bool, with_label: bool) -> tuple[list[str], str]:
    """Return its row, and what there is to say beyond that."""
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
    return row, "; ".join(filter(None, [label, remark(status), caution]))


def _group(members: list[RunStatus], colour: bool) -> tuple[list[str], str]:
    group = members[0].entry.group
    assert group is not None
    done = sum(member.state is State.PAUSED or _share_done(member) or 0 for member in members) / len(members)
    tries = str(max(member.summary.attempts for member in members))
    stale = next((member.stale for member in members if member.stale), None)
    text = f"a {group.kind} of {len(members)}: {_counts(members)}"
    if failed := next((member for member in members if member.state in _FAILED), None):
        text += f"; {failed.entry.label}: {failed.reason}"
    elif odd := next((member for member in members if member.why_not_compared), None):
        text += f"; {odd.entry.label}: {odd.why_not_compared}"
    row = _row(colour, group.id, state_of_group(members).value, bar(done), "", "", tries, "")
    if purge := members[0].purge_warning:
        text += f"; {purge}"
    needs_no_note = all(member.state is State.COMPLETED for member in members) and not (stale or purge)
    return row, "" if needs_no_note else f"last known state, as {stale}; {text}" if stale else text


def remark(status: RunStatus) -> str:
    """Return what there is to say beyond the state and the figures."""
    forecast = status.forecast
    parts = [f"last known state, as {status.stale}" if status.stale else ""]
    parts += [f"STALLED: {forecast.stalled}" if forecast.stalled else ""]
    parts += ["" if status.state in (State.COMPLETED, State.CANCELLED) else status.reason]
    parts += [status.purge_warning or ""]
    if forecast.expected_start:
        wait = forecast.expected_start - time.time()
        clock = time.strftime("%a %d %b %H:%M", time.localtime(forecast.expected_start))
        parts.append(f"expected to start in {words.duration(wait)}, {clock}" if wait > 0 else "expected to start now")
    if forecast.more_allocations is not None:
        more = words.count(forecast.more_allocations, "more allocation")
        parts.append(f"needs {more}" if forecast.more_allocations else "will finish in this allocation")
    return "; ".join(filter(None, parts))
