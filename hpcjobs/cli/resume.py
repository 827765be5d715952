from typing import Any

import click

from hpcjobs.cli import flags
from hpcjobs.cli.output import report_queued
from hpcjobs.control import resuming
from hpcjobs.control.adopt import own_runs
from hpcjobs.runs import index
from hpcjobs.words import plain


@click.command()
@flags.run
@click.argument("script_args", nargs=-1, metavar="[-- SCRIPT ARGS]")
@flags.setting_flags(leave_out=resuming.FIXED)
@click.option("--current-code", is_flag=True, help="Take a new snapshot of the code, instead of keeping the run's.")
@flags.after_queueing
def resume(
    run: str,
    script_args: tuple[str, ...],
    assignments: tuple[str, ...],
    current_code: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Continue a failed, cancelled or stopped run from its last checkpoint.

    Of a sweep or pipeline, it continues every such run. Settings that you do not give stay as they were.
    RUN may be the path of a run that you have moved, or of your copy of someone else's.
    Arguments after `--` are added to restart_args: the script gets them now and at every later restart.

    \b
      hpcjobs resume last --current-code
      hpcjobs resume last -- --init_from=resume
      hpcjobs resume onset --nodes 4 --time 1-00:00:00
    """
    entries = own_runs(run)
    changes = resuming.resume(entries, flags.given(settings), assignments, current_code, script_args)
    for change in dict.fromkeys(change for each in changes.values() for change in each):
        click.echo(f"Changed {plain(change)}", err=as_json)
    entries = [index.by_id(entry.id) or entry for entry in entries]
    report_queued(entries, list(changes), "Resumed", wait=wait, follow=follow, as_json=as_json)
