"""Send a command to the cluster, with the files that it needs, and bring back the file that it writes."""

import dataclasses
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from hpcjobs import words
from hpcjobs.errors import HpcjobsError, InputError
from hpcjobs.remote import messages, ssh, working_tree
from hpcjobs.remote.messages import Request
from hpcjobs.remote.tokens import held_token
from hpcjobs.runs.provenance import commit_and_diff
from hpcjobs.spec import places
from hpcjobs.spec.commands import is_shell_file
from hpcjobs.spec.places import project_around

_SUBMIT = ("submit", "rehearse")
_READ_STDIN = ("shell", "clean")
# A terminal gives colours and its width. But its hang-up ends a command, so those that change something get none.
_USE_A_TERMINAL = ("shell", "status", "why", "report")
_FILE_OPTIONS = {"collect": "out", "export": "out", "report": "html"}


def stays_here(parsed: click.Context) -> bool:
    return parsed.info_name == "templates" or (parsed.info_name == "init" and not parsed.params["site"])


def run_on(host: str, parsed: click.Context, args: Sequence[str]) -> int:
    """Return the command's exit status. `parsed` is what click has made of `args`."""
    is_default = os.environ.get("HPCJOBS_HOST") == host
    request = Request(str(parsed.info_name), list(args), "hpcjobs" if is_default else f"hpcjobs --host {host}")
    given = parsed.params
    if is_default and given.get("local"):
        raise InputError(
            f"$HPCJOBS_HOST is set, so --local would run on {host} itself. For this machine, write `hpcjobs --host ''`."
        )
    connection = ssh.Connection(host)
    option = _FILE_OPTIONS.get(request.command)
    if option and (given[option] or request.command == "collect"):
        return _with_file_back(connection, request, option, given[option])

    tree = _tree_to_send(request, given)
    connection.open()
    if tree:
        request = _in_copy_of(tree, connection, request, given.get("target"))
    if request.command in _SUBMIT and not given.get("dry_run"):
        return _submit(connection, request, tree.code_digest() if tree else "")
    status = _stream(connection, request)[0]
    if status == ssh.FAILED:
        raise _dropped(connection, "Runs go on by themselves; `status` shows where they stand.")
    return status


def _dropped(connection: ssh.Connection, advice: str) -> HpcjobsError:
    return HpcjobsError(f"The connection to {connection.host} dropped. {advice}")


def _stream(connection: ssh.Connection, request: Request) -> tuple[int, dict[str, Any]]:
    """Run the command with our own stdout. Return its status, and its replies."""
    terminal = request.command in _USE_A_TERMINAL and all(map(os.isatty, (0, 1, 2)))
    command = connection.command(messages.command_line(connection.host, request), terminal)
    stdin = None if terminal or request.command in _READ_STDIN else subprocess.DEVNULL
    replies: dict[str, Any] = {}
    with subprocess.Popen(command, stdin=stdin, stderr=None if terminal else subprocess.PIPE) as process:
        try:
            for line in process.stderr or ():
                text, fields = messages.split_reply(line)
                click.echo(text, nl=False, err=True)
                replies |= fields
            return process.wait(), replies
        except KeyboardInterrupt:
            process.terminate()
            click.echo(f"\nNo longer waiting. What has begun on {connection.host} goes on.", err=True)
            return 130, replies


def _ask(connection: ssh.Connection, request: Request, sent: object = None) -> tuple[int, bytes, bytes, dict[str, Any]]:
    """Return the status, stdout, stderr and replies of a short command."""
    command = connection.command(messages.command_line(connection.host, request))
    result = subprocess.run(command, input=json.dumps(sent).encode(), capture_output=True)
    if result.returncode == ssh.FAILED:
        raise _dropped(connection, "It is safe to give the command again.")
    lines = [messages.split_reply(line) for line in result.stderr.splitlines(keepends=True)]
    replies = {key: value for _, fields in lines for key, value in fields.items()}
    return result.returncode, result.stdout, b"".join(text for text, _ in lines), replies


def _submit(connection: ssh.Connection, request: Request, code: str) -> int:
    with held_token([connection.host, request.command, request.args, request.project, request.folder, code]) as token:
        status, replies = _stream(connection, dataclasses.replace(request, token=token.name))
        if status == ssh.FAILED:
            outcome = "The run goes on" if replies.get("is_done") else "The submit may have gone through"
            raise _dropped(connection, f"{outcome}. Give the same command again: it will not submit twice.")
        # After any other failure, an earlier try's answer may still be unseen.
        if status == 0 or replies.get("is_done"):
            token.unlink()
    return status


def _tree_to_send(request: Request, given: dict[str, Any]) -> working_tree.WorkingTree | None:
    if not (request.command in _SUBMIT or given.get("current_code")):
        return None
    root, target = project_around(Path.cwd()), given.get("target")
    is_named_as_ours = bool(target and target.lower().endswith((".py", ".yaml", ".yml")) and os.path.isfile(target))
    is_here = is_named_as_ours or bool(target and is_shell_file(target))
    if (is_here or given.get("current_code")) and not root:
        raise InputError("Your whole home folder would be copied. Put the project in a folder, and go there with cd.")
    if root and is_here and root not in _absolute(str(target)).parents:
        raise InputError(f"{target} is outside {root}, the folder that would be copied; go to its project with cd.")
    # A built-in template brings its own code, and so does the run of --from.
    has_code = places.is_built_in(target) or (not target and not given.get("current_code"))
    if not root or (has_code and not working_tree.named_paths(root, request.args)):
        return None
    for program in ("git", "rsync"):
        ssh.require(program)
    return working_tree.read_tree(root, request.args)


def _absolute(path: str) -> Path:
    """Follow links up to the file, as the current folder's path does."""
    return Path(path).parent.resolve() / Path(path).name


def _in_copy_of(
    tree: working_tree.WorkingTree, connection: ssh.Connection, request: Request, target: str | None
) -> Request:
    """Bring the cluster's copy up to date, and return the request to run in it."""
    digest = hashlib.sha256(os.fsencode(tree.root)).hexdigest()[:6]
    commit, diff = commit_and_diff(str(tree.root))
    sent = {
        "name": f"{re.sub(r'[^A-Za-z0-9_-]+', '-', tree.root.name)[:40].strip('-') or 'project'}-{digest}",
        "record": {"commit": commit, "diff": diff, "files": tree.files},
        "named": tree.named,
        "left_out": list(tree.left_out),
    }
    status, _, errors, replies = _ask(connection, Request(), sent)
    if status:
        click.echo(errors, nl=False, err=True)
        raise click.exceptions.Exit(status)
    project, names = replies["project"], messages.outside_of(replies["links"], [*tree.files, *tree.named])
    connection.send(tree.root, names, project)
    click.echo(words.plain(f"Copied {words.count(len(names), 'file')} to {connection.host}:{project}"), err=True)
    reasons = {name: tree.left_out[name] for name in replies["missing"]}
    reasons |= dict.fromkeys(replies["links"], "it is a link on the cluster")
    for name, reason in reasons.items():
        click.echo(words.plain(f"Note: {name} is not copied, as {reason}."), err=True)
    for path in (word.partition("=")[2] or word for word in request.args if word != target):
        if Path(path).is_relative_to(Path.home()) and os.path.exists(path):
            click.echo(words.plain(f"Note: {path} is a path on this machine, and is passed on as it is."), err=True)
    replaced = {}
    if target and os.path.isabs(target) and os.path.isfile(target):
        replaced["target"] = os.path.relpath(_absolute(target))
    return dataclasses.replace(request, project=project, folder=os.path.relpath(".", tree.root), replaced=replaced)


def _with_file_back(connection: ssh.Connection, request: Request, option: str, out: Path | None) -> int:
    """The cluster writes to a folder of its own. Nothing is printed, or replaced here, until the file has come."""
    folder = out.parent if out else Path()
    if out and out.is_dir():
        raise InputError(f"--{option}: {out} is a folder; name a file.")
    if not folder.is_dir():
        raise InputError(f"--{option}: the folder {folder} does not exist.")
    ssh.require("rsync")
    with tempfile.TemporaryDirectory(dir=folder, prefix=".hpcjobs-") as arriving:
        connection.open()
        request = dataclasses.replace(request, sends_file=True, replaced={option: out.name} if out else {})
        status, output, errors, replies = _ask(connection, request)
        if status == 0:
            try:
                connection.fetch(replies["outgoing"], Path(arriving))
            finally:
                removal = connection.command(f"rm -r {shlex.quote(replies['outgoing'])}")
                subprocess.run(removal, stdin=subprocess.DEVNULL, capture_output=True)
            [arrived] = Path(arriving).iterdir()
            arrived.replace(out or arrived.name)
    for text, stream in ((errors, sys.stderr), (output, sys.stdout)):
        if out:
            text = text.replace(os.fsencode(f"Wrote {out.name}"), os.fsencode(f"Wrote {out}"))
        click.echo(text, stream, nl=False)
    return status
