import click

from hpcjobs.cli import flags
from hpcjobs.cli.output import labelled, print_json, print_log
from hpcjobs.cli.status_detail import resuming
from hpcjobs.explain.diagnosis import diagnose
from hpcjobs.runs import index
from hpcjobs.runs.history import State
from hpcjobs.status.observe import observe

_MOST_IN_NEED = [State.FAILED, State.STOPPED, State.CANCELLED, State.RESTARTING, State.RUNNING, State.PENDING]


@click.command()
@flags.run_or_last
@click.option("--json", "as_json", is_flag=True, help="Print the diagnosis as JSON, and nothing else.")
def why(run: str, as_json: bool) -> None:
    """Explain why a run failed, restarted or waits: the first cause, its evidence, and a next step.

    Without RUN, it is the last run. Of a sweep or pipeline, it explains the first run that went wrong.

    \b
      hpcjobs why
    """
    statuses = observe(index.find_all(run, to_read=True))
    status = min(statuses, key=lambda each: [*_MOST_IN_NEED, State.COMPLETED, State.PAUSED].index(each.state))
    found = diagnose(status)
    if as_json:
        about: dict[str, object] = {"exactness": status.summary.exactness, "checked": status.summary.checked}
        about |= {"resumable": status.summary.resumable, "steps_known": status.summary.steps_known}
        print_json({"id": status.entry.id, "state": status.state.value, "stale": status.stale, **vars(found), **about})
        return
    where = f", in attempt {found.attempt}" if found.attempt else ""
    where += "" if found.step is None else f", after step {found.step}"
    state = status.phrase + (f" (last known, as {status.stale})" if status.stale else "")
    click.echo(
        labelled(
            [
                ("run", f"{status.entry.id} {state}"),
                ("why", found.summary),
                ("detail", found.detail and found.detail.rstrip(".") + where),
            ]
        )
    )
    if found.evidence:
        print_log(["", *(f"    {line}" for line in found.evidence), ""])
    recent = [(f"attempt {d['attempt']}", f"{d['detail']} → {d['decision']}") for d in found.decisions[-10:]]
    exactness = resuming(status.summary) if status.summary.checked else []
    notes = [("note", text) for text in status.summary.notices]
    click.echo(labelled([*recent, *exactness, *notes, ("next", found.next_step)]))
