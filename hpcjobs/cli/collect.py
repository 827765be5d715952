from pathlib import Path

import click

from hpcjobs import words
from hpcjobs.cli import flags
from hpcjobs.errors import InputError
from hpcjobs.explain.archive import write_archive
from hpcjobs.explain.comparison import compare
from hpcjobs.runs import index
from hpcjobs.status.observe import observe


@click.command()
@flags.run
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="The archive. Default: RUN.tar.gz.")
@click.option("--checkpoints", is_flag=True, help="Include the checkpoints too.")
def collect(run: str, out: Path | None, checkpoints: bool) -> None:
    """Pack a run's spec, code, events, logs, metrics, profiler output, accounting and report into one archive.

    Whatever looks like a secret is blanked out.

    \b
      hpcjobs collect last --out for-the-help-desk.tar.gz
    """
    entries = index.find_all(run, to_read=True)
    out = out or Path(f"{entries[0].group.id if entries[0].group and entries[1:] else entries[0].id}.tar.gz")
    if not out.parent.is_dir():
        raise InputError(f"There is no folder {out.parent} to write the archive to; create it.")
    count = write_archive(compare(observe(entries)), out, checkpoints)
    click.echo(words.plain(f"Wrote {out}: {count} files, {words.size(out.stat().st_size)}."))
