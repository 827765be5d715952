"""Report an exception that ends a rank."""

import os
import sys
import traceback

from hpcjobs.errors import HpcjobsError, NonFiniteLoss
from hpcjobs.training.board import Ending
from hpcjobs.training.error_kinds import is_lost_peer, is_transient
from hpcjobs.training.rank import Rank

_OURS = os.path.dirname(__file__)


def lost_a_peer(error: BaseException) -> bool:
    """Return whether torch raised this because another process died, which is no fault of the script."""
    return isinstance(error, RuntimeError) and is_lost_peer(f"{type(error).__name__}: {error}")


def report(rank: Rank, error: BaseException) -> None:
    if isinstance(error, HpcjobsError):
        print(f"hpcjobs: {error}", file=sys.stderr)
        summary = f"stopped: {error}"
    elif isinstance(error, SystemExit):
        summary = f"exited with status {error.code}" if isinstance(error.code, int) else f"exited: {error.code}"
        print(f"hpcjobs: the script {summary}", file=sys.stderr)
    else:
        shown = traceback.TracebackException.from_exception(error)
        # Our wrappers are no part of the story, unless it ends in one of them.
        shown.stack[:-1] = [frame for frame in shown.stack[:-1] if not frame.filename.startswith(_OURS)]
        print("".join(shown.format()), end="", file=sys.stderr)
        summary = f"raised {_headline(error)}"
    ending = Ending.TRANSIENT if is_transient(_headline(error)) else Ending.FAILED
    ending = Ending.NON_FINITE if isinstance(error, NonFiniteLoss) else ending
    rank.record_ending(Ending.LOST_PEER if lost_a_peer(error) else ending, summary)


def _headline(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    # An error from a loader worker quotes that worker's traceback, which ends with the real one.
    if "Original Traceback" in str(error):
        return lines[-1]
    return ": ".join([type(error).__name__, *lines[:1]])
