from typing import Any

import click

from hpcjobs.cli import flags
from hpcjobs.cli.output import plain, report_queued
from hpcjobs.control import resume as control
from hpcjobs.runs import index


@click.command()
@click.argument("run")
@flags.setting_flags(leave_out=control.FIXED)
@click.option("--current-code", is_flag=True, help="Freeze today's code instead of keeping the run's.")
@flags.after_queueing
def resume(
    run: str,
    assignments: tuple[str, ...],
    current_code: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Continue a failed, cancelled or stopped run from its last checkpoint.

    Settings that you do not give stay as they were.

    \b
      hpcjobs resume last --current-code
      hpcjobs resume onset --nodes 4 --time 1-00:00:00
    """
    entry = index.find(run)
    for change in control.resume(entry, flags.given(settings), assignments, current_code):
        click.echo(f"Changed {plain(change)}", err=as_json)
    report_queued(entry, "Resumed", wait=wait, follow=follow, as_json=as_json)
