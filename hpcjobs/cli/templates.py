import click

from hpcjobs.spec import places
from hpcjobs.spec.yaml_file import read_entries


@click.command()
def templates() -> None:
    """List the built-in jobs, with the parameters that `--set` can change."""
    for name, path in places.templates().items():
        written = {entry.key: entry.value for entry in read_entries(path)}
        params = written.get("params", {})
        assert isinstance(params, dict)
        click.echo(f"{name}  {written['description']}")
        click.echo(f"{'':{len(name)}}  {' '.join(f'{key}={value}' for key, value in params.items())}")
    click.echo("\nStart one with `hpcjobs submit NAME [--set KEY=VALUE]`.")
