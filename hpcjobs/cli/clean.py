import sys

import click

from hpcjobs import words
from hpcjobs.cli import flags
from hpcjobs.control.cleaning import carry_out, plan_cleaning
from hpcjobs.errors import InputError
from hpcjobs.explain.comparison import compare
from hpcjobs.explain.ranking import required_ranking
from hpcjobs.runs import index
from hpcjobs.status.observe import observe


@click.command()
@flags.runs(required=False)
@click.option("--runs", "whole_runs", is_flag=True, help="Remove whole runs, with their logs and outputs.")
@click.option("--older-than", metavar="AGE", callback=flags.seconds, help="Only runs that ended, say, 30d ago.")
@click.option(
    "--keep-best",
    type=click.IntRange(1),
    metavar="N",
    help="Leave a sweep's best N runs alone, and remove all checkpoints of its other completed or paused runs.",
)
@flags.sort
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def clean(
    runs: tuple[str, ...],
    whole_runs: bool,
    older_than: float | None,
    keep_best: int | None,
    sort: str | None,
    dry_run: bool,
    yes: bool,
) -> None:
    """Free the old checkpoints of ended runs. Each keeps its newest, and can still be resumed.

    It never touches a live run, what another run starts from, or anything outside the run folders.

    \b
      hpcjobs clean
      hpcjobs clean --runs --older-than 30d
      hpcjobs clean grid --keep-best 3
    """
    if sort and not keep_best:
        raise click.UsageError("--sort says which runs --keep-best keeps; add that, or leave it out.")
    if keep_best and not runs:
        raise click.UsageError("--keep-best needs a sweep, or the runs to choose among.")
    entries = index.find_each(runs) or index.entries()
    best = _best(entries, keep_best, sort) if keep_best else {}
    others = [entry for entry in entries if entry.id not in best]
    removals, spared = plan_cleaning(others, whole_runs, older_than, every_checkpoint=bool(keep_best))
    spared = best | spared
    for run_id, reason in spared.items():
        click.echo(words.plain(f"Keeping {run_id}: {reason}."))
    if not removals:
        click.echo("There is nothing to free.")
        return
    rows = [
        [
            each.entry.id,
            "the whole run"
            if each.whole
            else words.count(each.checkpoints, "checkpoint" if keep_best else "old checkpoint"),
            words.size(each.size),
        ]
        for each in removals
    ]
    click.echo(words.columns([*rows, ["in all", "", words.size(sum(each.size for each in removals))]]))
    for each in removals:
        if results := each.results:
            click.echo(
                words.plain(f"This removes the only copy of these results of {each.entry.id}: {words.some(results)}.")
            )
    if dry_run:
        return
    try:
        if not (yes or click.confirm("Remove these?")):
            sys.exit(1)
    except click.Abort:
        raise InputError("Nothing was removed, as nobody answered; add --yes.") from None
    click.echo(f"Freed {words.size(sum(each.size for each in carry_out(removals)))}.")


def _best(entries: list[index.IndexEntry], count: int, sort: str | None) -> dict[str, str]:
    """Return the best runs of each sweep, with their places. A live run stays anyway, and takes no place."""
    best = {}
    for group in dict.fromkeys(entry.group for entry in entries):
        if group and group.kind != "sweep":
            raise InputError(f"The stages of {group.id} do different work, so none is the best; leave out --keep-best.")
        ranking = required_ranking(compare(observe([entry for entry in entries if entry.group == group])), sort)
        click.echo(ranking.order)
        ended = [row for row in ranking.rows if row.status.state.ended and ranking.value(row) is not None]
        for place, row in enumerate(ended[:count], 1):
            best[row.status.entry.id] = f"it is number {place}, with {words.number(ranking.value(row))}"
    return best
