import click

from hpcjobs.cli import flags
from hpcjobs.cli.output import report_ending
from hpcjobs.control import cancelling
from hpcjobs.runs import index


@click.command()
@flags.runs(required=True)
def cancel(runs: tuple[str, ...]) -> None:
    """Save and end runs, sweeps or pipelines. They do not come back unless you `resume` them.

    Cancelling a run a second time ends it without waiting for the save.

    \b
      hpcjobs cancel last
    """
    report_ending(cancelling.cancel(index.find_each(runs)))
