from pathlib import Path

import click

from hpcjobs.cli import flags
from hpcjobs.control.exporting import export_weights
from hpcjobs.errors import InputError
from hpcjobs.explain.comparison import RETURNED, compare
from hpcjobs.explain.ranking import required_ranking
from hpcjobs.runs import index
from hpcjobs.status.observe import observe
from hpcjobs.words import plain


@click.command()
@flags.run
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), metavar="FILE", help="A .pt or .safetensors file."
)
@click.option(
    "--best",
    is_flag=True,
    help="Take the checkpoint that the script ranks first, not the newest. Of a sweep, take the winner's.",
)
@flags.sort
def export(run: str, out: Path, best: bool, sort: str | None) -> None:
    """Write a run's weights as one plain state dict, for torch.load(FILE, weights_only=True) or for safetensors.

    The run may be still going, or have failed. DeepSpeed's shards are merged.

    \b
      hpcjobs export last --out model.pt
      hpcjobs export grid --best --sort val/acc:max --out winner.pt
    """
    entries = index.find_all(run, to_read=True)
    is_sweep = bool(entries[1:] and entries[0].group and entries[0].group.kind == "sweep")
    if is_sweep and not best:
        raise InputError(f"{run!r} is a sweep; add --best for its winner, or name one run, such as {entries[0].id}.")
    if sort and not is_sweep:
        raise InputError(f"--sort chooses among the runs of a sweep, and {run!r} is none; leave it out.")
    exported = export_weights((_winner(entries, sort) if is_sweep else index.find(run, to_read=True)).folder, out, best)
    for path in exported.passed_over:
        click.echo(f"{path.name} is damaged or gone, so an earlier checkpoint was taken.", err=True)
    if exported.not_the_last:
        click.echo(exported.not_the_last, err=True)
    if exported.frozen:
        click.echo(
            f"{exported.frozen} frozen weights are not in the file. Build the model as the script does, and load the "
            "file into it with strict=False.",
            err=True,
        )
    if exported.left_out:
        click.echo(f"Left out, as the format cannot hold them: {', '.join(exported.left_out)}.", err=True)
    click.echo(f"Wrote {out}: {exported.entries} entries, from {exported.source}")


def _winner(entries: list[index.IndexEntry], sort: str | None) -> index.IndexEntry:
    ranking = required_ranking(compare(observe(entries)), sort)
    click.echo(f"{ranking.order}\n{ranking.verdict}", err=True)
    monitored = {name: highest for name, highest in ranking.winner.objectives.items() if name != RETURNED}
    if ranking.metric != RETURNED and next(iter(monitored.items()), None) != (ranking.metric, ranking.highest_first):
        kept = f"best by {next(iter(monitored))}" if monitored else "last"
        click.echo(plain(f"The script kept the checkpoint that is {kept}, which may not have that value."), err=True)
    return ranking.winner.status.entry
