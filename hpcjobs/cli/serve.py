import json
import os
import sys
from pathlib import Path

import click

from hpcjobs import files
from hpcjobs.errors import InputError
from hpcjobs.remote import cluster, messages
from hpcjobs.runs import index


@click.command(hidden=True)
@click.argument("word", required=False)
@click.pass_context
def serve(context: click.Context, word: str | None) -> None:
    """Run what `hpcjobs --host` has sent. With no request, print the version, which must be the sender's."""
    if word is None:
        return click.echo(messages.greeting())
    request = context.meta[cluster.REQUEST] = messages.Request.decoded(word)
    if not request.command:
        from hpcjobs.remote.folders import ready_copy

        return messages.reply(**ready_copy(**json.load(sys.stdin)))
    if request.sends_file:
        from hpcjobs.remote.folders import outgoing

        with outgoing() as folder:
            os.chdir(folder)
            _invoke(context.find_root(), request)
            return messages.reply(outgoing=str(folder))
    if request.project:
        os.chdir(files.make_folder(Path(request.project, request.folder)))
        os.environ["PWD"] = os.getcwd()
    if request.command == "status":
        cluster.only_watching()
    return _invoke(context.find_root(), request)


def _invoke(top: click.Context, request: messages.Request) -> None:
    assert isinstance(top.command, click.Group)
    command = top.command.get_command(top, request.command)
    assert command is not None
    with command.make_context(request.command, request.args, top) as parsed:
        given = parsed.params
        given.update({name: type(given[name])(text) for name, text in request.replaced.items()})
        if given.get("current_code") and request.project and (run := given.get("from_run") or given.get("run")):
            _check_submitted_from(request.project, run)
        command.invoke(parsed)


def _check_submitted_from(project: str, run: str) -> None:
    """Otherwise the run would get some other folder's code, and not what was just copied."""
    for entry in index.find_all(run):
        if not Path(workdir := entry.folder.read_spec().workdir).is_relative_to(os.path.realpath(project)):
            raise InputError(
                f"Run {entry.id} was not submitted from this project, but from {workdir} on the cluster. For "
                "--current-code, give the command in the place from which the run was submitted."
            )
