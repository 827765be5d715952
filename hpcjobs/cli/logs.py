import click

from hpcjobs.cli.output import exit_unless_completed, report_ending, wait_for
from hpcjobs.control.observe import observe
from hpcjobs.errors import InputError
from hpcjobs.runs import index
from hpcjobs.runs.history import State
from hpcjobs.runs.logs import Story


@click.command()
@click.argument("run")
@click.option("--follow", "-f", is_flag=True, help="Keep printing, through requeues, until the run has ended.")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="Only this rank.")
@click.option("--attempt", type=click.IntRange(1), metavar="N", help="Only this attempt, from 1.")
def logs(run: str, follow: bool, rank: int | None, attempt: int | None) -> None:
    """Print a run's output: rank 0 across attempts, and the error of any other rank that failed first."""
    entry = index.find(run)
    [status] = observe([entry])
    attempts = status.history.attempts
    ranks = max([entry.folder.read_spec().world_size, *(each.world_size or 0 for each in attempts)])
    if rank is not None and rank >= ranks:
        raise InputError(f"Run {entry.folder.id} has no rank {rank}; its ranks are 0 to {ranks - 1}.")
    if attempt and attempt > len(attempts) and not follow:
        raise InputError(f"Run {entry.folder.id} has had {len(attempts)} attempt(s), so there is no attempt {attempt}.")
    story = Story(entry.folder, rank, attempt)
    if follow:
        statuses = wait_for([entry], story)
        report_ending(statuses, err=True)
        exit_unless_completed(statuses)
        return
    for line in story.new_lines():
        click.echo(line)
    for line in story.job_lines() if status.state in (State.FAILED, State.STOPPED) or not attempts else ():
        click.echo(line)
    if not attempts:
        report_ending([status], err=True)
