from pathlib import Path

import click

from hpcjobs import files
from hpcjobs.cli import flags
from hpcjobs.cli.output import print_json
from hpcjobs.explain.comparison import compare
from hpcjobs.explain.text_report import text_report
from hpcjobs.runs import index
from hpcjobs.status.observe import observe


@click.command()
@flags.runs(required=False)
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page with curves.")
@flags.as_json
def report(runs: tuple[str, ...], html: Path | None, as_json: bool) -> None:
    """Show where a run's time went, or set several runs, a sweep or a scaling study side by side.

    \b
      hpcjobs report last --html report.html
      hpcjobs report resnet
    """
    lines = compare(observe(index.find_each(runs or ["last"], to_read=True)))
    if as_json:
        print_json([line.to_json() for line in lines])
    else:
        click.echo(text_report(lines))
    if html:
        from hpcjobs.explain.html_report import html_report

        files.write_text(html, html_report(lines))
        click.echo(f"Wrote {html}", err=True)
