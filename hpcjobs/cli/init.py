import shlex
from pathlib import Path

import click

from hpcjobs import files, words
from hpcjobs.control.starters import starter_files
from hpcjobs.control.survey import survey
from hpcjobs.errors import InputError
from hpcjobs.spec import places


@click.command()
@click.argument("target", required=False)
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option("--site", is_flag=True, help="Write a profile for this cluster instead, named TARGET if that is given.")
@click.option("--force", is_flag=True, help="Replace files that exist.")
def init(target: str | None, folder: Path | None, site: bool, force: bool) -> None:
    """Write a job file for your script, copy a template with its example, or write a site profile.

    \b
      hpcjobs init train.py
      hpcjobs init mnist my-project
      hpcjobs init --site
    """
    if site:
        name, text = survey()
        wanted = {places.user_sites_folder() / f"{Path(target or name).name}.yaml": text.encode()}
    else:
        wanted = starter_files(target, folder)
    if not force and (taken := next(filter(Path.exists, wanted), None)):
        raise InputError(f"{taken} exists, and nothing was written; add --force to replace it.")
    for path, content in wanted.items():
        files.write_text(path, content.decode())
    first = next(iter(wanted))
    beside = f" and {words.count(len(wanted) - 1, 'file')} beside it" if len(wanted) > 1 else ""
    then = "hpcjobs doctor" if site else f"hpcjobs submit {shlex.quote(str(first))}"
    click.echo(words.plain(f"Wrote {first}{beside}. Look it over, and then run: {then}"))
