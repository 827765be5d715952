from pathlib import Path

import click

from hpcjobs import files
from hpcjobs.cli import flags
from hpcjobs.cli.output import print_json
from hpcjobs.explain import tables
from hpcjobs.explain.comparison import compare
from hpcjobs.explain.ranking import rank
from hpcjobs.explain.text_report import conclusions, text_report
from hpcjobs.runs import index
from hpcjobs.status.observe import observe


@click.command()
@flags.runs(required=False)
@flags.sort
@click.option("--csv", "as_csv", is_flag=True, help="Print a header and a row for each run, and nothing else.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a page with curves.")
@flags.as_json
def report(runs: tuple[str, ...], sort: str | None, as_csv: bool, html: Path | None, as_json: bool) -> None:
    """Show where a run's time went, or rank several runs or a sweep, best first. The default is the last run.

    \b
      hpcjobs report --html report.html
      hpcjobs report grid --sort val/acc --csv > grid.csv
    """
    if as_csv and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    as_submitted = compare(observe(index.find_each(runs or ["last"], to_read=True)))
    # The stages of a pipeline do different work.
    is_pipeline = all(line.status.entry.group and line.status.entry.group.kind == "pipeline" for line in as_submitted)
    ranking = rank(as_submitted, sort) if sort or (as_submitted[1:] and not is_pipeline) else None
    lines = ranking.rows if ranking else as_submitted
    if as_json:
        places = {id(line): n for n, line in enumerate(lines, 1) if ranking and ranking.value(line) is not None}
        print_json([line.to_json() | {"rank": places.get(id(line))} for line in (lines if sort else as_submitted)])
    elif as_csv:
        click.echo(tables.as_csv(lines, ranking).encode(errors="surrogateescape"), nl=False)
        click.echo("\n".join(conclusions(lines, ranking)), err=True)
    else:
        click.echo(text_report(lines, ranking))
    if html:
        from hpcjobs.explain.html_report import html_report

        files.write_text(html, html_report(lines, ranking))
        click.echo(f"Wrote {html}", err=True)
