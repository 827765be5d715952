"""What supervisor and launchers say to each other: JSON lines on the launchers' stdin and stdout.

srun carries both between the nodes. So we need no port of our own, and a stalled shared disk
cannot look like a dead node.

To launchers:   check (a collective), start (an attempt), stop (save and leave), dump (stacks), abort (kill).
From launchers: busy (copying), ready, checked, beat, usage, signalled, rank_stopped, stack, dumped, fault,
                not_saved (a result is not on the shared disk), done.
"""

import json
from typing import Any

Message = dict[str, Any]

_PREFIX = b"hpcjobs:"
# Slurm may interleave longer lines with those of other nodes.
_MAX_LINE = 1000


def beat_seconds(nodes: int) -> float:
    """The supervisor hears every node, and has a hundredth of a core to do it with."""
    return min(max(nodes / 100, 1), 10)


def encode(kind: str, **fields: Any) -> bytes:
    line = _PREFIX + json.dumps({"kind": kind, **fields}).encode() + b"\n"
    if len(line) > _MAX_LINE and fields.get("detail"):
        return encode(kind, **{**fields, "detail": fields["detail"][:-20]})
    return line


def decode(line: bytes) -> Message | None:
    try:
        return dict(json.loads(line.partition(_PREFIX)[2]))
    except (ValueError, TypeError):
        return None
