from typing import Any

import click

from hpcjobs.cli import flags
from hpcjobs.control.plan import plan


@click.command()
@flags.setting_flags()
@flags.sweeps
@click.option("--after", multiple=True, metavar="RUN", shell_complete=flags.run_names, help="Start once it completes.")
@flags.target_and_script_args
@click.option("--dry-run", is_flag=True, help="Print the batch script, and create nothing.")
@flags.after_queueing
def submit(
    target: str,
    script_args: tuple[str, ...],
    assignments: tuple[str, ...],
    sweeps: tuple[str, ...],
    after: tuple[str, ...],
    local: bool,
    dry_run: bool,
    wait: bool,
    follow: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Start a run. TARGET is a template's name, a job.yaml, a script.py, or an installed command or module.

    \b
      hpcjobs submit onset --nodes 2 --gpus 4 --set data=/data/seismic
      hpcjobs submit train.py --gpus 4 --time 12h -- --lr 3e-4
      hpcjobs submit chemprop --gpus 1 -- train --data-path molecules.csv
      hpcjobs submit train.py --sweep lr=1e-3,1e-4 --sweep gpus=1,2 --at-once 2
    """
    if dry_run and as_json:
        raise click.UsageError("--dry-run prints a script, not runs; leave out --json.")
    plans = plan(target, flags.given(settings), assignments, script_args, local=local, sweeps=sweeps, after=after)
    for note in dict.fromkeys(note for planned in plans for note in planned.notes):
        click.echo(f"Note: {note}", err=True)
    if dry_run:
        click.echo("\n".join(planned.script for planned in plans).encode(errors="surrogateescape"), nl=False)
        return
    from hpcjobs.cli.output import report_queued
    from hpcjobs.control import submit as control

    entries = control.submit(plans)
    report_queued(entries, entries, "Submitted", wait=wait, follow=follow, as_json=as_json)
