"""The `hpcjobs` command: it finds a subcommand, and turns expected failures into a message and a status."""

import atexit
import errno
import gc
import importlib
import io
import os
import sys
from typing import Any

import click

from hpcjobs.errors import HpcjobsError, InputError, did_you_mean
from hpcjobs.words import plain

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
# Each is the module of that name. The summaries are here so that `--help` imports none of them.
COMMANDS = {
    "submit": "Start a run from a template, a job file or a script.",
    "status": "Show where runs stand.",
    "logs": "Print a run's output.",
    "why": "Explain why a run failed, restarted or waits.",
    "report": "Show where the time went, or rank a sweep's runs.",
    "shell": "Open a shell on a running run's node.",
    "wait": "Wait until runs have ended.",
    "cancel": "Save and end runs.",
    "resume": "Continue a failed, cancelled or stopped run.",
    "rehearse": "Check in a minute that a script resumes exactly.",
    "collect": "Pack a run into one archive, to send to someone.",
    "clean": "Free the space of old checkpoints and runs.",
    "init": "Write a job file or a site profile to start from.",
    "doctor": "Check that this cluster can run your jobs.",
    "export": "Write a run's weights as one plain file.",
    "sync": "Upload what wandb logged offline.",
    "templates": "List the built-in jobs.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS and name != "serve":  # which only --host calls
            if ctx.resilient_parsing:
                return None
            raise click.UsageError(f"No such command {name!r}.{did_you_mean(name, COMMANDS)}", ctx)
        command: click.Command = getattr(importlib.import_module(f"hpcjobs.cli.{name}"), name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if (host := ctx.params.get("host")) and command and not ctx.resilient_parsing:
            from hpcjobs.remote import laptop

            # Parsed here too, so that --help and a typing error need no connection.
            ctx.invoked_subcommand = name
            parsed = command.make_context(name, list(rest), ctx)
            if not laptop.stays_here(parsed):
                ctx.exit(laptop.run_on(host, parsed, rest))
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        # A command makes little garbage, and looking for it, as it starts and as it exits, takes a fifth of its time.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")  # a name that the locale cannot show
        try:
            return super().invoke(ctx)
        except click.NoSuchOption as error:
            if error.option_name == "--host":
                raise click.UsageError(
                    f"--host goes before the command: hpcjobs --host CLUSTER {ctx.invoked_subcommand} ...", error.ctx
                ) from None
            if ctx.invoked_subcommand not in ("submit", "rehearse", "resume", "shell"):
                raise
            whose = "command" if ctx.invoked_subcommand == "shell" else "script"
            raise click.UsageError(
                f"{error.format_message()} The {whose}'s own options go after `--`.", error.ctx
            ) from None
        except HpcjobsError as error:
            click.echo(f"Error: {plain(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, InputError) else 1)
        except BrokenPipeError:  # `hpcjobs logs RUN | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(0)
        except OSError as error:
            fix = " Free some space (see `hpcjobs clean`), and try again." if error.errno in _DISK_FULL else ""
            click.echo(plain(f"Error: {error.filename or 'a file operation failed'}: {error.strerror}.{fix}"), err=True)
            ctx.exit(1)


@click.group("hpcjobs", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hpcjobs")
@click.option(
    "--host",
    envvar="HPCJOBS_HOST",
    metavar="CLUSTER",
    help="Run the command there, through ssh. Default: $HPCJOBS_HOST.",
)
def main(host: str | None) -> None:
    """Train on Slurm and end as if nothing had interrupted you.

    \b
      hpcjobs submit onset --nodes 2 --gpus 4
      hpcjobs submit train.py --gpus 4 -- --lr 3e-4
      hpcjobs status
      hpcjobs --host CLUSTER logs --follow

    RUN is a run's id, a unique prefix of it, its name, a Slurm job id, or `last`.
    A sweep or pipeline has an id and a name of its own. Commands that only read
    also take the path of a run folder, such as a colleague's.

    \b
    To complete commands and run names (also zsh_source, fish_source):
      eval "$(_HPCJOBS_COMPLETE=bash_source hpcjobs)"
    """
