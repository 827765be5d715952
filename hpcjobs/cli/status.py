import textwrap
from collections.abc import Sequence

import click

from hpcjobs.cli import flags
from hpcjobs.cli.output import next_step, plain, print_json
from hpcjobs.control.observe import RunStatus, observe
from hpcjobs.runs import index
from hpcjobs.runs.checkpoints import list_checkpoints

RECENT = 10
_EXACTNESS = {
    "bitwise": "bit for bit, unless the script hides state (see `hpcjobs rehearse`)",
    "state": "the same state and data order; the same bits need --deterministic",
    "inexact": "not exact; see the notes",
}


@click.command()
@click.argument("runs", nargs=-1, metavar="[RUN]...")
@click.option("--all", "show_all", is_flag=True, help=f"List every run, not only live ones and the last {RECENT}.")
@flags.as_json
def status(runs: tuple[str, ...], show_all: bool, as_json: bool) -> None:
    """Show where runs stand: a table of recent runs, or the detail of those you name."""
    statuses = observe([index.find(run) for run in runs] or index.entries())
    if not (runs or show_all):
        statuses = [s for age, s in enumerate(statuses, -len(statuses)) if age >= -RECENT or not s.state.ended]
    if as_json:
        print_json(statuses)
    elif runs:
        click.echo("\n\n".join(map(_detail, statuses)))
    else:
        click.echo(_table(statuses) if statuses else "No runs yet. Try `hpcjobs submit onset`.")


def _table(statuses: Sequence[RunStatus]) -> str:
    width = max(len(status.run.id) for status in statuses)
    rows = [("RUN", "STATE", "JOB", "STEP", "ATTEMPTS", "")]
    for s in statuses:
        reason = "" if s.state.value in ("completed", "cancelled") else plain(s.reason)
        rows.append(
            (
                s.run.id,
                s.state.value,
                s.job_id or "-",
                str(s.history.step),
                str(len(s.history.attempts)),
                reason,
            )
        )
    lines = []
    for run_id, state, job, step, attempts, reason in rows:
        lines.append(f"{run_id:{width}}  {state:10}  {job:>8}  {step:>8}  {attempts:>8}")
        lines += [textwrap.shorten(reason, 76, placeholder="…").join(("    ", ""))] if reason else []
    return "\n".join(lines)


def _detail(status: RunStatus) -> str:
    history = status.history
    checkpoints = list_checkpoints(status.run)
    rows = [
        ("run", status.run.id),
        ("state", status.state.value + (f": {status.reason}" if status.reason else "")),
        ("job", status.job_id),
        ("folder", status.run.path),
        ("step", f"{history.step} ({history.steps_redone} redone)"),
        ("checkpoint", checkpoints and checkpoints[-1].path(status.run).relative_to(status.run.path)),
        ("resuming", _EXACTNESS.get(history.exactness or "")),
        *((f"attempt {a.number}", f"to step {a.last_step}; {a.detail or 'not ended'}") for a in history.attempts[-5:]),
        *(("metric", f"{name} = {'not finite' if v is None else f'{v:.5g}'}") for name, v in history.metrics.items()),
        *(("note", text) for text in history.notices),
        ("next", next_step(status)),
    ]
    return "\n".join(
        textwrap.fill(
            plain(str(text)),
            80,
            initial_indent=f"{label:12}",
            subsequent_indent=" " * 12,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for label, text in rows
        if text
    )
