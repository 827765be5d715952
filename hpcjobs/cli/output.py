"""How runs are shown."""

import json
import sys
from collections.abc import Sequence

import click

from hpcjobs.control.observe import RunStatus, observe, watch
from hpcjobs.runs.history import State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.runs.logs import Story


def plain(text: str) -> str:
    """Keep a script's text from acting on the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def print_json(statuses: Sequence[RunStatus]) -> None:
    click.echo(json.dumps([status.to_json() for status in statuses], indent=2))


def summary(status: RunStatus) -> str:
    reason = f": {status.reason}" if status.reason and status.state not in (State.COMPLETED, State.CANCELLED) else ""
    return plain(f"{status.run.id} is {status.state.value} at step {status.history.step}{reason}")


def next_step(status: RunStatus) -> str | None:
    run_id = status.run.id
    return {
        State.FAILED: f"See why with `hpcjobs logs {run_id}`; go on with `hpcjobs resume {run_id}`.",
        State.STOPPED: f"Go on with `hpcjobs resume {run_id}`.",
        State.CANCELLED: f"Go on with `hpcjobs resume {run_id}`.",
    }.get(status.state)


def wait_for(
    entries: Sequence[IndexEntry], story: Story | None = None, timeout: float | None = None, err: bool = False
) -> list[RunStatus]:
    """Wait for runs to end, printing `story` as it grows."""
    try:
        for statuses in watch(entries, timeout):  # noqa: B007
            for line in story.new_lines() if story else ():
                click.echo(line, err=err)
    except KeyboardInterrupt:
        click.echo("\nNo longer waiting. The run goes on; `hpcjobs cancel` ends it.", err=True)
        sys.exit(130)
    if story and statuses[0].state in (State.FAILED, State.STOPPED):
        for line in story.job_lines():
            click.echo(line, err=err)
    return statuses


def report_ending(statuses: Sequence[RunStatus], err: bool = False) -> None:
    for status in statuses:
        click.echo(summary(status), err=err)
        if advice := next_step(status):
            click.echo(advice, err=err)


def exit_unless_completed(statuses: Sequence[RunStatus]) -> None:
    if any(status.state is not State.COMPLETED for status in statuses):
        sys.exit(1)


def report_queued(entry: IndexEntry, verb: str, *, wait: bool, follow: bool, as_json: bool) -> None:
    """Answer a submit or a resume, and then do as --wait, --follow and --json ask."""
    statuses = observe([entry], ask_scheduler=False)
    spec, run = entry.folder.read_spec(), entry.folder
    total = f" = {spec.world_size} GPUs in all" if spec.gpus and spec.nodes > 1 else ""
    size = f"{spec.nodes} node(s) x {f'{spec.gpus} GPU(s)' if spec.gpus else 'one CPU rank'}{total}"
    place = f"as Slurm job {statuses[0].job_id}" if spec.scheduler == "slurm" else "on this machine, in the background"
    click.echo(f"{verb} {run.id} {place}: {size}", err=as_json)
    click.echo(f"  folder: {plain(str(run.path))}", err=as_json)
    click.echo(f"  next:   hpcjobs status {run.id}\n          hpcjobs logs {run.id} --follow", err=as_json)
    if wait or follow:
        statuses = wait_for([entry], Story(run) if follow else None, err=as_json)
        report_ending(statuses, err=as_json)
    if as_json:
        print_json(statuses)
    if wait or follow:
        exit_unless_completed(statuses)
