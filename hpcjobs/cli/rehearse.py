import sys
from typing import Any

import click

from hpcjobs.cli import flags
from hpcjobs.cli.output import print_log, wait_for
from hpcjobs.control import submission
from hpcjobs.control.cancelling import cancel
from hpcjobs.control.plan import plan
from hpcjobs.remote.cluster import submit_once
from hpcjobs.runs.event_types import Rehearsed
from hpcjobs.runs.history import State
from hpcjobs.runs.logs.run_log import RunLog
from hpcjobs.runs.script_files.moving import undo_rehearsal
from hpcjobs.spec.options import OF_A_SWEEP
from hpcjobs.status.run_status import RunStatus
from hpcjobs.words import plain

# The worst first.
_HEADLINES = {
    "unfinished": "did not finish",
    "resumes_wrongly": "differs after a resume",
    "not_repeatable": "not repeatable, even without interruptions",
    "no_trainer": "cannot tell",
    "state": "exact in state; the GPU's last bits were not compared",
    "exact": "exact",
}


@click.command()
@flags.setting_flags(leave_out=["checkpoint_every", "restart_args", *OF_A_SWEEP])
@flags.sweeps
@flags.target_and_script_args(required=True)
def rehearse(
    target: str,
    script_args: tuple[str, ...],
    assignments: tuple[str, ...],
    sweeps: tuple[str, ...],
    samples: int | None,
    local: bool,
    **settings: Any,
) -> None:
    """Check that a script resumes exactly, before you spend a week of GPUs on it.

    One short job trains a few steps straight, then again with interruptions, and compares.
    The exit status is 0 only for "exact", and on a GPU for "exact in state".

    \b
      hpcjobs rehearse train.py --gpus 4 -- --lr 3e-4
    """
    given = flags.given(settings)
    plans = plan(target, given, assignments, script_args, local=local, sweeps=sweeps, samples=samples, rehearsal=True)
    entries = submit_once(lambda: submission.submit(plans))
    name = entries[0].group.id if entries[0].group else entries[0].id
    click.echo(f"Rehearsing as {name}; `hpcjobs logs {name}` shows the script's output.", err=True)
    statuses = wait_for(entries)
    for status in statuses:
        undo_rehearsal(status.run)  # in case its job was killed before it could
    cancel([status.entry for status in statuses if status.blocked])
    results = {status.entry.label: _result(status) for status in statuses if not status.blocked}
    verdicts = {verdict for verdict, _ in results.values()}
    # A stage that only prepares data has nothing to resume.
    worst = min(verdicts - {"no_trainer"} or verdicts, key=list(_HEADLINES).index)
    click.echo(_HEADLINES[worst])
    for label, (_, text) in results.items():
        click.echo(plain(f"{label}: {text}" if label else text))
    sys.exit(0 if worst in ("exact", "state") else 1)


def _result(status: RunStatus) -> tuple[str, str]:
    verdicts = status.history.all(Rehearsed)
    if status.state is State.COMPLETED and verdicts:
        return verdicts[-1]["verdict"], verdicts[-1]["text"]
    run_log = RunLog(status.run, attempt=status.summary.attempts)
    run_log.with_job_log = True
    print_log(run_log.last_lines(30), err=True)
    return "unfinished", f"The rehearsal {status.state.phrase}: {status.reason}"
