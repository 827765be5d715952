"""What the Python processes of a job with a command ask of their node's launcher, over a Unix socket.

Every Python of such a job imports this, so it needs only the standard library.
"""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

JOB = "HPCJOBS_JOB"  # holds `Job`
NODE = "HPCJOBS_NODE"  # the number of an emulated node
LEFT_ALONE = "HPCJOBS_LEFT_ALONE"  # set for all that a process starts which we could not take over
SPAWNED = "HPCJOBS_SPAWNED"  # holds the `Attach` of a process that `mp.spawn` starts
STARTER = "hpcjobs.launcher.commands.starter"
LOCAL_RANK = "${local_rank}"  # as torchrun writes it
_MOST_DESCRIPTORS = 253


class Job(TypedDict):
    """What the shell, and all that it starts, know of the attempt."""

    run: str
    attempt: int
    rehearsal_pass: str | None
    address: str
    job_id: str
    first_host: str
    nodes: int
    processes: int | None  # that a launcher starts on each node, if the user's settings say so
    uses_all_nodes: bool  # likewise
    tasks: int  # on each node
    gpus: int
    log: int  # the inode of the shell's own output
    inherited: list[int]  # checksums of the variables that the shell has not set itself
    packages: str  # a folder with those that hpcjobs needs


class Python(TypedDict):
    """How to start an interpreter."""

    python: list[str]  # with its options
    env: dict[str, str]


class Warm(Python):
    """A launcher has started, so its ranks will need torch."""

    kind: Literal["warm"]
    caller: str
    spreads: bool


class Decision(TypedDict, total=False):
    """What a command's first process has found in the run's record. It holds on all nodes."""

    number: int
    has_trained: bool
    is_skipped: bool
    is_left_alone: bool
    output_copy: str
    host: str  # the launcher adds the address at which the ranks meet
    port: int


class Run(Python):
    """Run a script as ranks. The message brings the caller's open files, which the script gets."""

    kind: Literal["run"]
    caller: str
    words: list[str]  # the script, or -m and the module, and then the arguments
    cwd: str
    umask: int
    limits: dict[str, list[int]]
    cpus: list[int]
    step: str | None  # the callers that name the same one make one command
    node: int | None  # among the command's nodes; None for the same as in the job
    nodes: int
    task: int  # among the node's callers
    tasks: int
    each: int | None  # ranks on each node, with torchrun's variables; None for one plain process for each caller
    adds: dict[str, str]  # variables for those ranks, with placeholders for their place
    spreads: bool  # the other nodes have no caller
    decision: Decision | None


class Spawn(TypedDict):
    """A rank starts ranks by `mp.spawn`, and waits for them."""

    kind: Literal["spawn"]
    key: str
    parent: int
    count: int
    part: int


class Attach(TypedDict):
    kind: Literal["attach"]
    key: str
    index: int


class Result(TypedDict, total=False):
    status: int
    error: str
    is_left_alone: bool
    is_not_saved: bool


def this_job() -> Job | None:
    """A job that the shell has submitted may have inherited the variable."""
    job: Job | None = json.loads(os.environ.get(JOB, "null"))
    return job if job and job["job_id"] == os.environ.get("SLURM_JOB_ID", job["job_id"]) else None


def address(job: Job, node: str) -> str:
    return f"\0{job['address']}-{node}"


def peer_of(connection: socket.socket) -> int | None:
    """Return the process at the other end, if it is this user's. Such a socket has no permissions of its own."""
    pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return int(pid) if user == os.getuid() else None


def send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    data = json.dumps([message, list(descriptors)]).encode()
    socket.send_fds(connection, [struct.pack("I", len(data))], descriptors)
    connection.sendall(data)


def receive(connection: socket.socket) -> tuple[Any, dict[int, int]]:
    """Return a message, or None at the end, and the descriptors by the numbers that they had for the sender."""
    try:
        head, descriptors, _, _ = socket.recv_fds(connection, 4, _MOST_DESCRIPTORS)
        data, [size] = b"", struct.unpack("I", head)
        while len(data) < size and (more := connection.recv(size - len(data))):
            data += more
        message, numbers = json.loads(data)
    except (OSError, struct.error, ValueError):
        return None, {}
    return message, dict(zip(numbers, descriptors, strict=True))
