import click

from hpcjobs.cli import flags
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs import index
from hpcjobs.wandb_sync import pending
from hpcjobs.words import plain


@click.command()
@flags.runs(required=False)
@click.pass_context
def sync(context: click.Context, runs: tuple[str, ...]) -> None:
    """Upload what wandb logged offline, by default for every run.

    It sends only what is new, so it can be repeated, and used while a job runs.

    \b
      hpcjobs sync last
    """
    said = failed = False
    for entry in index.find_each(runs) if runs else index.entries():
        try:
            for line in pending.sync(entry):
                click.echo(plain(f"{entry.id}: {line}"))
                said = True
        except HpcjobsError as error:
            click.echo(plain(f"Error: {entry.id}: {error}"), err=True)
            failed = True
    if failed:
        context.exit(1)
    if not said:
        click.echo("There is nothing new to upload.")
