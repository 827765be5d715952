import shlex
from pathlib import Path

import click

from hpcjobs.cli.output import labelled
from hpcjobs.errors import InputError
from hpcjobs.spec import places
from hpcjobs.spec.yaml_file import read_entries
from hpcjobs.words import plain


@click.command()
def templates() -> None:
    """List the templates that you can submit by name, with their origin and the parameters that `--set` can change."""
    for name, (path, origin) in places.templates().items():
        source = origin if origin == places.BUILT_IN else f"{origin}: {path}"
        click.echo(f"{plain(name)}\n{labelled([*_contents(path), ('  from', source)])}\n")
    click.echo("Start one with `hpcjobs submit NAME [--set KEY=VALUE]`, or copy it with `hpcjobs init NAME`.")
    click.echo(f"Your own go into job_templates/ in your project, or {places.user_sites_folder().parent}/templates.")


def _contents(path: Path) -> list[tuple[str, object]]:
    try:
        written = {entry.key: entry.value for entry in read_entries(path)}
    except InputError as error:
        return [("  broken", error)]
    params = params if isinstance(params := written.get("params"), dict) else {}
    defaults = " ".join(f"{key}={shlex.quote(value) if value else ''}" for key, value in params.items())
    return [("  about", written.get("description")), ("  params", defaults)]
