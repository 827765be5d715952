import click

from hpcjobs.cli import flags
from hpcjobs.cli.output import exit_unless_completed, report_ending, wait_for
from hpcjobs.runs import index


@click.command()
@flags.runs(required=True)
@click.option("--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Give up after this long.")
def wait(runs: tuple[str, ...], timeout: float | None) -> None:
    """Wait until runs have ended. The exit status is 0 only if all of them completed.

    \b
      hpcjobs wait last && hpcjobs export last --out model.pt
    """
    statuses = wait_for(index.find_each(runs, to_read=True), timeout=timeout)
    report_ending(statuses)
    exit_unless_completed(statuses)
