"""Keeping hold of a tree of processes."""

import ctypes
import json
import os
import resource
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

from hpcjobs.debug import ignoring

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# Some programs close every possible descriptor as they start, which takes minutes under a limit of a billion.
_MOST_OPEN_FILES = 1 << 20


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none gets out of reach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def raise_open_files_limit() -> None:
    """gloo keeps a socket to every other rank, and jobs inherit the login shell's limit, which is often 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    with ignoring(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def reap() -> dict[int, int]:
    """Return the exit statuses of children that have ended; a negative one is the signal that killed it."""
    statuses = {}
    with ignoring(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def status_of_grandchild(pid: int) -> int | None:
    """Return the exit status of a process that its own parent has yet to ask for. One that is gone counts as killed."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            state, *_, status = file.read().rpartition(b")")[2].split()
    except OSError:
        return -signal.SIGKILL
    return os.waitstatus_to_exitcode(int(status)) if state == b"Z" else None


def kill_tree(pid: int) -> None:
    with ignoring(psutil.Error):
        for each in (*(top := psutil.Process(pid)).children(recursive=True), top):
            with ignoring(psutil.Error):
                each.kill()


def kill_descendants(timeout: float = 10) -> None:
    deadline = time.monotonic() + timeout
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for descendant in descendants:
            with ignoring(psutil.Error):
                descendant.kill()
        time.sleep(0.01)
        reap()


def in_throwaway(
    work: Callable[[], dict[str, Any]], timeout: float, still_busy: Callable[[], None] = lambda: None
) -> dict[str, Any] | None:
    """Return what `work` does in a forked process, or None if that crashes or takes too long."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            die_with_parent()
            os.write(writer, json.dumps(work()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb", buffering=0) as pipe:
        deadline = time.monotonic() + timeout
        while not (has_ended := select.select([pipe], [], [], 0.5)[0]) and time.monotonic() < deadline:
            still_busy()
        answer = pipe.read(65536) if has_ended else None
    os.kill(pid, signal.SIGKILL)
    if answer is not None:  # one that is stuck in a driver may never be gone
        os.waitpid(pid, 0)
    return dict(json.loads(answer)) if answer else None
