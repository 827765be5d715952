import click

from hpcjobs.cli.output import report_ending
from hpcjobs.control import cancel as control
from hpcjobs.runs import index


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
def cancel(runs: tuple[str, ...]) -> None:
    """Save and end runs. They do not come back unless you `resume` them.

    Cancelling a run a second time ends it without waiting for the save.
    """
    report_ending(control.cancel([index.find(run) for run in runs]))
