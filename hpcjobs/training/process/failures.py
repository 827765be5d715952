"""Report an exception that ends a rank."""

import sys
import traceback
from pathlib import Path

from hpcjobs.errors import ErrorCode, HpcjobsError, NonFiniteLoss
from hpcjobs.node.error_kinds import is_dead_worker, is_lost_peer, is_transient
from hpcjobs.node.shared_state import Ending
from hpcjobs.training.process.rank import Rank

_OURS = tuple(str(Path(__file__).parents[2] / folder) for folder in ("training", "libraries"))


def lost_a_peer(error: BaseException) -> bool:
    """Return whether torch raised this because another process died, which is no fault of the script."""
    return isinstance(error, RuntimeError) and is_lost_peer(f"{type(error).__name__}: {error}")


def report(rank: Rank, error: BaseException) -> None:
    if isinstance(error, HpcjobsError):
        print(f"hpcjobs: {error}", file=sys.stderr)
        summary = str(error) if error.code is ErrorCode.LIBRARY else f"stopped: {error}"
    elif isinstance(error, SystemExit):
        summary = f"exited with status {error.code}" if isinstance(error.code, int) else f"exited: {error.code}"
        print(f"hpcjobs: the script {summary}", file=sys.stderr)
    else:
        shown = traceback.TracebackException.from_exception(error)
        # Our wrappers would only distract, unless the error is in one of them.
        shown.stack[:-1] = [frame for frame in shown.stack[:-1] if not frame.filename.startswith(_OURS)]
        print("".join(shown.format()), end="", file=sys.stderr)
        summary = f"raised {_headline(error)}"
    if lost_a_peer(error):
        rank.record_ending(Ending.LOST_PEER, summary, ErrorCode.WORKER_DIED if is_dead_worker(str(error)) else None)
    elif isinstance(error, HpcjobsError):
        rank.record_ending(
            Ending.NON_FINITE if isinstance(error, NonFiniteLoss) else Ending.FAILED, summary, error.code
        )
    else:
        rank.record_ending(Ending.FAILED, summary, ErrorCode.TRANSIENT if is_transient(_headline(error)) else None)


def _headline(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    # An error from a loader worker quotes that worker's traceback, which ends with the real one.
    if "Original Traceback" in str(error):
        return lines[-1]
    return ": ".join([type(error).__name__, *lines[:1]])
