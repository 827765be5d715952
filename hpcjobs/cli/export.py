from pathlib import Path

import click

from hpcjobs.control.export import export_weights
from hpcjobs.runs import index


@click.command()
@click.argument("run")
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="FILE.pt", help="The file to write.")
@click.option("--best", is_flag=True, help="Take the checkpoint that the script ranks first, not the newest.")
def export(run: str, out: Path, best: bool) -> None:
    """Write a run's weights as one plain state dict, for torch.load(FILE, weights_only=True).

    The run may be still going, or have failed. DeepSpeed's shards are merged.
    """
    exported = export_weights(index.find(run, to_read=True).folder, out, best)
    for path in exported.passed_over:
        click.echo(f"{path.name} is damaged or gone, so an earlier checkpoint was taken.", err=True)
    if exported.not_the_last:
        click.echo(exported.not_the_last, err=True)
    if exported.left_out:
        click.echo(f"Left out, as they are not plain values: {', '.join(exported.left_out)}.", err=True)
    click.echo(f"Wrote {out}: {exported.entries} entries, from {exported.source}")
