"""What supervisor and launchers say to each other: JSON lines on the launchers' stdin and stdout.

srun carries both between the nodes. So we need no port of our own, and a stalled shared disk
cannot look like a dead node.

To launchers:   start (an attempt), stop (save and leave), abort (kill the ranks).
From launchers: ready, beat, signalled, rank_stopped, fault, done.
"""

import json
from typing import Any

Message = dict[str, Any]

_PREFIX = b"hpcjobs:"
# Slurm may interleave longer lines with those of other nodes.
_MAX_LINE = 1000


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
