"""What several commands print."""

import itertools
import json
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence

import click

from hpcjobs import words
from hpcjobs.remote import cluster
from hpcjobs.runs.history import History, State
from hpcjobs.runs.index import IndexEntry
from hpcjobs.runs.logs.run_log import RunLog
from hpcjobs.runs.packs import Pack
from hpcjobs.status.observe import observe, watch
from hpcjobs.status.run_status import RunStatus
from hpcjobs.words import plain

MOST_LISTED = 20


def width() -> int:
    return min(max(shutil.get_terminal_size().columns, 80), 120) if sys.stdout.isatty() else 80


def labelled(rows: Iterable[tuple[str, object]]) -> str:
    """Lay out labels and their texts, leaving out those that have none."""
    wrap = textwrap.TextWrapper(width(), subsequent_indent=" " * 12, break_long_words=False, break_on_hyphens=False)
    lines = []
    for label, text in rows:
        wrap.initial_indent = f"{label:11} "
        lines += wrap.wrap(plain(str(text))) if text else []
    return "\n".join(lines)


def print_log(lines: Iterable[str], err: bool = False) -> None:
    remaining = iter(lines)
    while batch := list(itertools.islice(remaining, 200)):
        click.echo("\n".join("\t".join(map(plain, line.split("\t"))) for line in batch), err=err)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def summary(status: RunStatus) -> str:
    reason = f": {status.reason}" if status.reason and status.state not in (State.COMPLETED, State.CANCELLED) else ""
    step = f" at step {status.summary.step}" if status.summary.steps_known else ""
    return plain(f"{status.entry.id} {status.phrase}{step}{reason}")


def next_step(status: RunStatus, group: str | None = None) -> str | None:
    name = group or status.entry.id
    if status.state is State.CANCELLED and status.summary.resumable is False:
        return f"`hpcjobs resume {name} -- ARGS` starts the script from the top; ARGS can make it load its checkpoint."
    if status.state is State.CANCELLED:
        return f"Go on with `hpcjobs resume {name}`."
    if status.state not in (State.FAILED, State.STOPPED) and (group or status.state is not State.PAUSED):
        return None
    if group:
        return f"See why with `hpcjobs why {name}`; go on with `hpcjobs resume {name}`."
    from hpcjobs.explain.diagnosis import diagnose

    return plain(f"{diagnose(status).next_step} More: `hpcjobs why {name}`.")


def wait_for(
    entries: Sequence[IndexEntry], run_logs: Sequence[RunLog] = (), timeout: float | None = None, err: bool = False
) -> list[RunStatus]:
    """Wait for runs to end, printing their logs as they grow."""
    cluster.only_watching()
    has_warned = False
    try:
        for statuses in watch(entries, timeout):
            if not has_warned and (odd := next((each for each in statuses if each.why_not_compared), None)):
                has_warned = True
                click.echo(plain(f"Note: {odd.entry.id}: {odd.why_not_compared}"), err=True)
            for status, run_log in zip(statuses, run_logs, strict=False):
                run_log.with_job_log = status.state in (State.FAILED, State.STOPPED)
                prefix = f"[{status.entry.label or status.entry.id}] " if entries[1:] else ""
                print_log((prefix + line for line in run_log.new_lines()), err)
    except KeyboardInterrupt:
        click.echo("\nNo longer waiting. The run goes on; `hpcjobs cancel` ends it.", err=True)
        sys.exit(130)
    return statuses


def report_ending(statuses: Sequence[RunStatus], err: bool = False) -> None:
    paused = [status for status in statuses if status.state is State.PAUSED and statuses[1:]]
    for status in (status for status in statuses if not (paused and status.state is State.PAUSED)):
        click.echo(summary(status), err=err)
    if paused:
        click.echo(f"Halving has paused {words.count(len(paused), 'run')}; `hpcjobs why RUN` says where.", err=err)
    advice = (next_step(s, s.entry.group.id if s.entry.group and statuses[1:] else None) for s in statuses)
    for line in dict.fromkeys(filter(None, advice)):
        click.echo(line, err=err)


def exit_unless_completed(statuses: Sequence[RunStatus]) -> None:
    """A halving's losers count as done beside its winner."""
    won = {status.entry.group for status in statuses if status.state is State.COMPLETED}
    lost = [each for each in statuses if each.state is State.PAUSED and each.is_done and each.entry.group in won]
    if sum(status.state is not State.COMPLETED for status in statuses) > len(lost):
        sys.exit(1)


def report_queued(
    entries: Sequence[IndexEntry], queued: Sequence[IndexEntry], verb: str, *, wait: bool, follow: bool, as_json: bool
) -> None:
    """Answer a submit or a resume of `entries`, and then do as --wait, --follow and --json ask."""
    statuses = observe(entries, ask_scheduler=False)
    group = entries[0].group if entries[1:] else None
    if group:
        click.echo(f"{verb} the {group.kind} {group.id}: {words.count(len(queued), 'run')}", err=as_json)
    queued_ids = {entry.id for entry in queued}
    listed = [status for status in statuses if status.entry.id in queued_ids]
    for status in listed[:MOST_LISTED]:
        lead = f"  {status.entry.id} ({plain(status.entry.label)})" if group else f"{verb} {status.entry.id}"
        click.echo(f"{lead} {_place_and_size(status)}", err=as_json)
    if listed[MOST_LISTED:]:
        click.echo(f"  and {len(listed) - MOST_LISTED} more", err=as_json)
    if deferred := sum(status.history.deferred for status in listed):
        click.echo(textwrap.fill(_of_backlog(deferred, len(listed), entries[0]), width()), err=as_json)
    spec = (listed or statuses)[0].run.read_spec()
    requests = [each.history.request_of(each.job_id) for each in listed]
    if spec.pack:
        workers = [History.of(folder) for folder in Pack.for_spec((listed or statuses)[0].run, spec).workers()]
        jobs = {each.job_ids[-1]: each for each in workers if each.job_ids and not each.ending}
        requests = [history.request_of(job_id) for job_id, history in jobs.items()]
        shared = f"Slurm {words.some(jobs, 8)}" if spec.scheduler == "slurm" else "one, on this machine"
        click.echo(f"  jobs:   {shared}", err=as_json)
    for request in dict.fromkeys(map(request_in_words, requests)):
        if request:
            click.echo(f"  with:   {plain(request)}", err=as_json)
    if spec.swept and spec.args:
        click.echo(f"  args:   {plain(shlex.join(spec.args))}  (of the first run)", err=as_json)
    if spec.borrowed_packages:
        click.echo(f"  python: {plain(spec.python)}", err=as_json)
    name = group.id if group else entries[0].id
    if not group:
        click.echo(f"  folder: {plain(entries[0].dir)}", err=as_json)
    program = cluster.program()
    click.echo(f"  next:   {program} status {name}\n          {program} logs {name} --follow", err=as_json)
    if wait or follow:
        statuses = wait_for(entries, [RunLog(entry.folder) for entry in entries if follow], err=as_json)
        report_ending(statuses, err=as_json)
    if as_json:
        print_json([status.to_json() for status in statuses])
    if wait or follow:
        exit_unless_completed(statuses)


def request_in_words(request: Mapping[str, str]) -> str:
    labels = {
        "account": "account",
        "qos": "QOS",
        "partition": "partition",
        "reservation": "reservation",
        "time": "time",
    }
    return ", ".join(f"{label} {request[name]}" for name, label in labels.items() if request.get(name))


def _of_backlog(deferred: int, runs: int, entry: IndexEntry) -> str:
    text = f"Slurm's limit on submitted jobs leaves no room yet for {words.count(deferred, 'run')}."
    if runs - deferred > 1:
        return f"{text} Each run that ends queues the next, so you can log out."
    # A job that ends still counts, so it needs a second place for the next one.
    return f"{text} With so little room they may need `hpcjobs wait {entry.group and entry.group.id}` to queue them."


def _place_and_size(status: RunStatus) -> str:
    spec = status.run.read_spec()
    total = f" = {spec.nodes * spec.gpus} GPUs in all" if spec.gpus and spec.nodes > 1 else ""
    size = f"{spec.nodes} node(s) x {f'{spec.gpus} GPU(s)' if spec.gpus else 'one CPU rank'}{total}"
    if spec.allocated_nodes > spec.nodes:
        size += f", and {words.count(spec.spare_nodes, 'spare node')}"
    here = f"in allocation {spec.allocation}" if spec.allocation else "on this machine"
    if spec.pack:
        return f"packed {spec.pack} to a {'GPU' if spec.gpus else 'job'}"
    if status.history.deferred:
        return f"once the queue has room: {size}"
    return (
        f"as Slurm job {status.job_id}: {size}" if spec.scheduler == "slurm" else f"{here}, in the background: {size}"
    )
