import fnmatch
import os
import shutil
import sys
import time
from collections.abc import Callable

import click

from hpcjobs import words
from hpcjobs.cli import flags
from hpcjobs.cli.output import print_json
from hpcjobs.cli.status_table import table
from hpcjobs.runs import index
from hpcjobs.runs.history import State
from hpcjobs.status.observe import observe_and_repair
from hpcjobs.status.run_status import RunStatus, days_to_purge

RECENT = 10
WATCH_SECONDS = 2


@click.command()
@flags.runs(required=False)
@click.option("--all", "show_all", is_flag=True, help=f"List every run, not only live ones and the last {RECENT}.")
@click.option("--state", "states", multiple=True, type=click.Choice([s.value for s in State]), help="Only these.")
@click.option("--name", metavar="PATTERN", help="Only runs whose name holds this, or matches it with * and ?.")
@click.option("--since", metavar="AGE", callback=flags.seconds, help="Only runs submitted within, say, 2d or 12h.")
@click.option("--watch", is_flag=True, help="Keep the view up to date, until the runs have ended.")
@flags.as_json
def status(
    runs: tuple[str, ...],
    show_all: bool,
    states: tuple[str, ...],
    name: str | None,
    since: float | None,
    watch: bool,
    as_json: bool,
) -> None:
    """Show where runs stand: a table of recent runs, or the detail of those you name.

    \b
      hpcjobs status --state failed --since 2d
      hpcjobs status last --watch
    """
    if watch and as_json:
        raise click.UsageError("--watch is for people and --json for programs; choose one.")
    named = index.find_each(runs, to_read=True)
    is_filtered = bool(states or name or since)

    def look() -> list[RunStatus]:
        current = (entry if entry.read_only or not watch else index.by_id(entry.id) for entry in named)
        entries = list(filter(None, current)) if runs else index.entries()
        entries = [e for e in entries if _is_called(e, name) and (not since or time.time() - e.created <= since)]
        if not (is_whole := runs or show_all or is_filtered):
            entries = _recent(entries, lambda entry: entry.summary is None)
        statuses = [each for each in observe_and_repair(entries) if not states or each.state.value in states]
        if not named or "last" in runs:
            index.store_catalog()
        live = {each.entry.id for each in statuses if not each.state.ended}
        shown = {entry.id for entry in (entries if is_whole else _recent(entries, lambda entry: entry.id in live))}
        return [each for each in statuses if each.entry.id in shown]

    def view(statuses: list[RunStatus]) -> str:
        if not statuses:
            return "No run matches." if is_filtered else "No runs yet. Try `hpcjobs submit onset`."
        screen = shutil.get_terminal_size() if watch and sys.stdout.isatty() else None
        if not runs or len(named) > len(runs):
            text = table(statuses, fold=not (runs or is_filtered), screen=screen, dated=not runs)
            text += "" if runs or show_all or is_filtered else _of_older_runs(statuses)
        else:
            from hpcjobs.cli.status_detail import detail

            text = "\n\n".join(map(detail, statuses))
        return _cropped(text, screen) if screen else text

    began, shown = time.monotonic(), None
    while True:
        statuses = look()
        if as_json:
            return print_json([each.to_json() | {"outputs": each.outputs if runs else None} for each in statuses])
        if (text := view(statuses)) != shown:
            home_and_clear = "\x1b[H\x1b[J" if watch and sys.stdout.isatty() else "" if shown is None else "\n"
            click.echo(home_and_clear + (click.unstyle(text) if os.environ.get("NO_COLOR") else text))
            shown = text
        if not watch or all(each.is_done for each in statuses):
            return None
        try:
            # A view that is left open must not weigh on Slurm.
            time.sleep(min(WATCH_SECONDS + (time.monotonic() - began) / 30, 30))
        except KeyboardInterrupt:
            return None


def _cropped(text: str, screen: os.terminal_size) -> str:
    """A line that wraps, or one too many, would push the top off the screen."""
    lines = text.split("\n")
    lines = [each if len(bare := click.unstyle(each)) <= screen.columns else bare[: screen.columns] for each in lines]
    return "\n".join(lines if len(lines) < screen.lines else [*lines[: screen.lines - 2], "…"])


def _is_called(entry: index.IndexEntry, pattern: str | None) -> bool:
    if pattern is None or pattern in entry.name:
        return True
    return any(fnmatch.fnmatchcase(text, pattern) for text in (entry.name, entry.id, *(entry.group or ())[:2]))


def _recent(entries: list[index.IndexEntry], is_live: Callable[[index.IndexEntry], bool]) -> list[index.IndexEntry]:
    """A sweep or pipeline counts as one."""
    units = [entry.group or entry.id for entry in entries]
    kept = set(list(dict.fromkeys(units))[-RECENT:])
    kept.update(unit for unit, entry in zip(units, entries, strict=True) if is_live(entry))
    return [entry for unit, entry in zip(units, entries, strict=True) if unit in kept]


def _of_older_runs(shown: list[RunStatus]) -> str:
    ids = {each.entry.id for each in shown}
    near = [entry for entry in index.entries() if entry.id not in ids and (days_to_purge(entry) or 0) > 0]
    text = f"\nThe site may soon purge {words.count(len(near), 'older run')}; `hpcjobs status --all` has them."
    return text if near else ""
