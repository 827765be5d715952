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


def report(rank: Rank, raised: BaseException) -> None:
    error = _unwrapped(raised)
    if isinstance(error, HpcjobsError):
        print(f"hpcjobs: {error}", file=sys.stderr)
        summary = str(error) if error.code is ErrorCode.LIBRARY else f"stopped: {error}"
    elif isinstance(error, SystemExit):
        summary = f"exited with status {error.code}" if isinstance(error.code, int) else f"exited: {error.code}"
        print(f"hpcjobs: the script {summary}", file=sys.stderr)
    elif isinstance(raised, SystemExit) and _has_shown(raised, error):
        summary = f"raised {_headline(error)}"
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


def _unwrapped(error: BaseException) -> BaseException:
    """Return the error itself, where a handler has turned it into an exit, or Hydra into an error of its own."""
    if isinstance(error, SystemExit) and isinstance(handled := error.__context__, Exception):
        # A script that gives its own reason, or argparse, says more than the error that it had caught.
        is_environments = is_transient(_headline(handled)) or lost_a_peer(handled) or isinstance(handled, HpcjobsError)
        return _unwrapped(handled) if is_environments or _is_from_hydra(error) else error
    if type(error).__name__ == "InstantiationException" and error.__cause__:
        return _unwrapped(error.__cause__)
    return error


def _is_from_hydra(request: SystemExit) -> bool:
    *_, (frame, _) = traceback.walk_tb(request.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("hydra.")


def _has_shown(request: SystemExit, error: BaseException) -> bool:
    """Hydra prints the script's traceback, but of an error in a `_target_` only its text."""
    return _is_from_hydra(request) and request.__context__ is error


def _headline(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    # An error from a loader worker quotes that worker's traceback, which ends with the real one.
    if "Original Traceback" in str(error):
        return lines[-1]
    return ": ".join([type(error).__name__, *lines[:1]])
