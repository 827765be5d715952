"""What a command does differently when a laptop has sent it. Typed on the cluster, none of this has any effect."""

import os
import select
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpcjobs import files, words
from hpcjobs.errors import HpcjobsError
from hpcjobs.runs import index
from hpcjobs.spec import places

if TYPE_CHECKING:
    from hpcjobs.remote.messages import Request

REQUEST = "hpcjobs.request"  # a key of click's `Context.meta`
RECEIPT_SECONDS = 30 * 86400
# How long a submit on another login node, whose process we cannot see, is taken to be still at work.
SUBMIT_SECONDS = 900


def _request() -> "Request | None":
    context = click.get_current_context(silent=True)
    return context.meta.get(REQUEST) if context else None


def program() -> str:
    """Return how a command that we suggest must begin."""
    return request.program if (request := _request()) else "hpcjobs"


def submit_once(submit: Callable[[], list[index.IndexEntry]]) -> list[index.IndexEntry]:
    """Call `submit`, unless an earlier try has, whose answer the laptop did not get. Return the runs either way."""
    request = _request()
    if not (request and request.token):
        return submit()

    receipt = places.index_folder().with_name("receipts") / request.token
    files.remove_older(receipt.parent, RECEIPT_SECONDS)
    while not files.claim(receipt, {"host": os.uname().nodename, "pid": os.getpid(), "time": time.time()}):
        if entries := _of_earlier_try(receipt):
            return entries
    try:
        entries = submit()
    except BaseException:
        files.remove(receipt)  # a submit that fails leaves no run
        raise
    files.write_json(receipt / "runs.json", [entry.id for entry in entries])
    return entries


def _of_earlier_try(receipt: Path) -> list[index.IndexEntry]:
    """Return nothing if it made no runs, or they are gone. The receipt is then free."""
    claim, has_waited = files.claimed_value(receipt), False
    while _is_at_work(claim) and files.claimed_value(receipt) == claim and not (receipt / "runs.json").exists():
        if not has_waited:
            click.echo("The same submit is still at work on the cluster; waiting for it.", err=True)
        has_waited = True
        time.sleep(0.5)
    if not receipt.exists() or files.claimed_value(receipt) != claim:
        return []
    ids = files.read_json(receipt / "runs.json")
    if entries := list(filter(None, map(index.by_id, ids or []))):
        click.echo(
            f"Note: This submit went through {words.duration(time.time() - entries[0].created)} ago, but its answer "
            "was lost. Nothing was submitted now. For another run, give the command once more.",
            err=True,
        )
        return entries
    files.remove(receipt)
    if ids is None:
        raise HpcjobsError(
            "The same submit was cut off on the cluster, and may have queued runs. Look at `hpcjobs status`; the next "
            "try submits anew."
        )
    return []


def _is_at_work(claim: dict[str, Any] | None) -> bool:
    import psutil

    if claim and claim["host"] == os.uname().nodename:
        try:
            return bool(psutil.Process(claim["pid"]).create_time() < claim["time"] + 5)  # ids are reused
        except psutil.Error:
            return False
    return bool(claim and time.time() - claim["time"] < SUBMIT_SECONDS)


def only_watching() -> None:
    """Say that the command has done its work. Until then it outlives the connection; from now on it ends with it."""
    if not (request := _request()):
        return
    if request.token:
        from hpcjobs.remote.messages import reply

        reply(is_done=True)

    def exit_when_nobody_reads() -> None:
        watched = select.poll()
        watched.register(1, 0)  # errors and hang-ups are always reported
        watched.poll()
        os._exit(1)

    threading.Thread(target=exit_when_nobody_reads, daemon=True).start()
