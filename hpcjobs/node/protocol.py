"""What supervisor and launchers say to each other: JSON lines on the launchers' stdin and stdout.

srun carries both between the nodes, so a stalled shared disk cannot look like a dead node.

srun does not tell when a node dies. So each launcher also holds a TCP connection to the supervisor, which carries only
keepalive probes. The kernels answer those, so a process that is busy or suspended does not look dead. Pings on stdin
would not do: srun never frees a message that a dead node has not taken, and stops reading after 1,024 of them.

A supervisor of format 4 has no copy of the package, and may start a current launcher. So its messages keep their names.
"""

import json
import socket
from enum import Enum
from typing import Any, Literal, TypedDict

_PREFIX = b"hpcjobs:"
# Slurm may interleave longer lines with those of other nodes.
_MAX_LINE = 1000
KEEPALIVE_VARIABLE = "HPCJOBS_KEEPALIVE"
# Set where Slurm's signals reach only the launchers, and none of their descendants.
ONLY_TASKS_SIGNALLED = "HPCJOBS_ONLY_TASKS_SIGNALLED"
# Slurm's variables as the batch job has them, for the shell of a job with a command.
BATCH_VARIABLES = "HPCJOBS_BATCH_VARIABLES"
_PROBES = 5
# While training goes on, it is only our own network that has failed. That is borne for this many keepalive timeouts.
TIMEOUTS_WHILE_TRAINING = 6


class KeepaliveSettings(TypedDict):
    port: int
    token: str
    seconds: int  # without an answer, after which the other end counts as dead
    allocation: str  # its key


class Places(TypedDict, total=False):
    """Without these, each launcher's node has the launcher's own number. One that is not listed stands by."""

    launchers: list[int]  # by the number of the node
    hosts: list[str]


class Check(Places):
    """Sum a number over all nodes."""

    kind: Literal["check"]
    host: str
    port: int


class _StartDetails(Places, total=False):
    with_restart_args: bool
    known_loops: Any  # a `KnownLoops` of runs/history.py
    as_command: bool  # the first node runs the target once, and that starts the ranks


class Start(_StartDetails):
    kind: Literal["start"]
    attempt: int
    warning_seconds: float | None
    rehearsal_pass: str | None
    host: str
    port: int


class Abort(TypedDict):
    """Kill the ranks. Without `force`, a save that is under way is waited for."""

    kind: Literal["abort"]
    force: bool


class Order(TypedDict):
    """stop: save and exit. dump: report the stacks. exit: the supervisor is gone."""

    kind: Literal["stop", "dump", "exit"]


class Dismiss(TypedDict):
    """These launchers exit. With `save`, they first write their memory checkpoint."""

    kind: Literal["dismiss"]
    launchers: list[int]
    save: bool


class _FromNode(TypedDict, total=False):
    node: int  # the sender adds its own number, which the supervisor turns into that of its node


class Relay(_FromNode):
    """A part of a launcher's word to all the others, which the supervisor passes on."""

    kind: Literal["relay"]
    part: str
    is_last: bool


Command = Check | Start | Abort | Order | Dismiss | Relay


class Status(_FromNode):
    """busy: it is copying files. signalled: it or a rank got SIGTERM. The others answer a command."""

    kind: Literal["busy", "signalled", "checked", "dumped", "rank_stopped"]


class Ready(_FromNode):
    kind: Literal["ready"]
    port: int


class ActivitySummary(TypedDict, total=False):
    quiet: float  # seconds since a rank finished a batch, hook or save
    idle: float  # seconds since any sign of work
    frozen: float  # seconds for which a signal has stopped a process
    phases: list[tuple[int, float]]  # each phase that a rank is in, and the longest that it has taken
    waits_for_disk: bool


class RankSummary(TypedDict, total=False):
    step: int
    trained: bool
    listening: bool  # a rank would save if it were asked to stop
    deaf: bool  # the script has no handler that could be saving
    waiting: list[int]  # each rank's percentage of waiting for its peers; -1 if unknown
    stop_seconds: float
    detail: str  # an error that a rank is stuck on


class Heartbeat(_FromNode, ActivitySummary, RankSummary):
    kind: Literal["beat"]


class Usage(_FromNode):
    kind: Literal["usage"]
    memory: int
    memory_limit: int
    gpus: list[list[int | None]]


class Stack(_FromNode):
    kind: Literal["stack"]
    rank: int
    place: int  # a checksum of the stack
    waits: bool  # in a collective
    frozen: bool
    condition: str  # what is wrong with the process, in words
    detail: str


class FaultKind(str, Enum):
    LAUNCH = "launch"  # it would fail on any node
    NODE = "node"
    MEMORY = "memory"
    KILLED = "killed"
    NON_FINITE = "non_finite"
    ERROR = "error"
    LOST_PEER = "lost_peer"


class _FaultDetails(_FromNode, total=False):
    rank: int
    code: str | None  # an ErrorCode
    stage: str  # of the network check: alone, reach or together
    heard_at: float  # the supervisor adds it


class Fault(_FaultDetails):
    kind: Literal["fault"]
    fault: FaultKind
    detail: str
    time: float


class NotSaved(_FromNode):
    """Something that the result needs is not on the shared disk."""

    kind: Literal["not_saved"]
    detail: str


class _DoneDetails(_FromNode, total=False):
    saved_in_memory: bool


class Done(_DoneDetails):
    kind: Literal["done"]
    finished: bool
    step: int
    trained: bool


Report = Status | Ready | Heartbeat | Usage | Stack | Fault | NotSaved | Done | Relay


def heartbeat_seconds(nodes: int) -> float:
    """The supervisor hears every node, and has a hundredth of a core to do it with."""
    return min(max(nodes / 100, 1), 10)


def keep_alive(connection: socket.socket, seconds: int) -> None:
    """Have the connection fail once its other end has not answered for so long."""
    interval = max(round(0.15 * seconds), 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, max(seconds - _PROBES * interval, 1))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)


def encode(message: Command | Report) -> bytes:
    fields: dict[str, Any] = dict(message)
    while len(line := _PREFIX + json.dumps(fields).encode() + b"\n") > _MAX_LINE and fields.get("detail"):
        fields["detail"] = fields["detail"][:-20]
    return line


def decode(line: bytes) -> Any:
    """Return the message, or None for a line that holds none."""
    try:
        return dict(json.loads(line.partition(_PREFIX)[2]))
    except (ValueError, TypeError):
        return None
