import re

import click

from hpcjobs import words
from hpcjobs.cli import flags
from hpcjobs.cli.output import exit_unless_completed, print_log, report_ending, wait_for
from hpcjobs.errors import InputError
from hpcjobs.runs import index
from hpcjobs.runs.history import State
from hpcjobs.runs.logs.run_log import RunLog, ranks_of
from hpcjobs.status.observe import observe
from hpcjobs.status.run_status import RunStatus


@click.command()
@flags.run_or_last
@click.option("--follow", "-f", is_flag=True, help="Keep printing, through requeues, until the run has ended.")
@click.option("--rank", metavar="N|all", help="Only this rank, or all merged by time, with repeated lines shown once.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Only this attempt, from 1.")
@click.option("--tail", "-n", type=click.IntRange(0), metavar="N", help="Only the last N lines.")
@click.option("--grep", metavar="PATTERN", help="Only lines that match this regular expression.")
def logs(run: str, follow: bool, rank: str | None, attempt: int | None, tail: int | None, grep: str | None) -> None:
    """Print a run's output: rank 0 across attempts, and the error of any other rank that failed first.

    For a batch file, a wrapper or a launcher, it is all that this printed. Without RUN, it is the last run.

    \b
      hpcjobs logs --tail 20 --follow
      hpcjobs logs last --rank all --grep 'Warning|Error'
    """
    if rank not in (None, "all") and not re.fullmatch(r"[0-9]{1,9}", str(rank)):
        raise InputError(f"--rank takes a number or `all`, not {rank!r}.")
    number = int(rank) if rank and rank != "all" else None
    try:
        pattern = None if grep is None else re.compile(grep)
    except re.error as error:
        raise InputError(f"--grep takes a regular expression, but {grep!r} has an error: {error}.") from None
    entries = index.find_all(run, to_read=True)
    statuses = observe(entries)
    if len(statuses) == 1:
        _check(statuses[0], number, None if follow else attempt)
    run_logs = [RunLog(entry.folder, number, attempt, all_ranks=rank == "all", grep=pattern) for entry in entries]
    for status, run_log in zip(statuses, run_logs, strict=True):
        run_log.with_job_log = status.state in (State.FAILED, State.STOPPED) or not (follow or status.summary.attempts)
        prefix = f"[{status.entry.label}] " if entries[1:] else ""
        print_log(prefix + line for line in (run_log.new_lines() if tail is None else run_log.last_lines(tail)))
    if follow:
        statuses = wait_for(entries, run_logs)
        report_ending(statuses, err=True)
        exit_unless_completed(statuses)
    else:
        report_ending([status for status in statuses if not status.summary.attempts], err=True)


def _check(status: RunStatus, rank: int | None, attempt: int | None) -> None:
    attempts, run_id = status.history.attempts, status.entry.id
    ranks = max([status.run.read_spec().world_size, *(ranks_of(status.run, each) for each in attempts)])
    if rank is not None and rank >= ranks:
        raise InputError(f"Run {run_id} has no rank {rank}; its ranks are 0 to {ranks - 1}.")
    if attempt and attempt > len(attempts):
        raise InputError(
            f"Run {run_id} has had {words.count(len(attempts), 'attempt')}, so there is no attempt {attempt}."
        )
