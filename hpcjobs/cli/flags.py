"""The flags that several commands share."""

import re
from collections.abc import Callable, Collection
from typing import Any

import click

from hpcjobs.spec import values
from hpcjobs.spec.options import OPTIONS

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_AS_IN_SBATCH = {"partition": ["-p"], "nodes": ["-N"], "time": ["-t"]}


def _all_of(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def setting_flags(leave_out: Collection[str] = ()) -> Decorator:
    """Add a flag for each setting that has one, and `--set`. Values stay text until the settings parse them."""
    flags = [
        click.option(
            f"--{option.name.replace('_', '-')}",
            *_AS_IN_SBATCH.get(option.name, []),
            help=option.description,
            **({"metavar": option.flag} if option.flag else {"is_flag": True}),
        )
        for option in OPTIONS.values()
        if option.flag is not None and option.name not in leave_out
    ]
    assign = click.option(
        "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Set a parameter or any setting."
    )
    return _all_of(*flags, assign)


def run_names(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """For the shell to complete."""
    from hpcjobs.runs import index

    names = ["last", *index.names(reversed(index.entries()))]
    return [name for name in names if name.startswith(typed) and re.fullmatch(r"[\w./=,-]+", name)]


def targets(context: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from hpcjobs.spec import places

    return [name for name in places.templates() if typed and name.startswith(typed)] or [CompletionItem(typed, "file")]


def runs(required: bool) -> Decorator:
    metavar = "RUN..." if required else "[RUN]..."
    return click.argument("runs", nargs=-1, required=required, metavar=metavar, shell_complete=run_names)


def target_and_script_args(required: bool) -> Decorator:
    return _all_of(
        click.argument("target", required=required, shell_complete=targets),
        click.argument("script_args", nargs=-1, metavar="[-- SCRIPT ARGS]"),
        click.option(
            "--local", is_flag=True, help="Run without queueing: on this machine, or in the allocation that you are in."
        ),
    )


def seconds(context: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else values.duration(text)
    except ValueError as error:
        raise click.BadParameter(f"it {error}.") from None


def given(flags: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in flags.items() if value is not None and value is not False}


run = click.argument("run", shell_complete=run_names)
run_or_last = click.argument("run", default="last", shell_complete=run_names)
sweeps = _all_of(
    click.option(
        "--sweep",
        "sweeps",
        multiple=True,
        metavar="KEY=A,B,C",
        help="A run for each value of a script's argument, a parameter or a setting; repeat it for a grid.",
    ),
    # Not a setting, which would take the key `samples` from sweeps and job files.
    click.option(
        "--samples",
        type=int,
        metavar="N",
        help="Draw N points instead of the grid. A --sweep may then be KEY=uniform(A,B) or KEY=loguniform(A,B).",
    ),
)
sort = click.option(
    "--sort", metavar="METRIC[:min|:max]", help="Rank the runs by this. Default: what the script monitors."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print a list of runs as JSON, and nothing else.")
after_queueing = _all_of(
    click.option("--wait", is_flag=True, help="Wait until the run has ended."),
    click.option("--follow", is_flag=True, help="Print the run's log until it has ended."),
    as_json,
)
