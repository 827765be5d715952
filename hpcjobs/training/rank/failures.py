"""Report an exception that ends a rank, or that it hangs on."""

import sys
import traceback
from typing import NoReturn

from hpcjobs import package
from hpcjobs.errors import ErrorCode, HpcjobsError, NonFiniteLoss
from hpcjobs.node.error_kinds import is_dead_worker, is_lost_peer, is_transient
from hpcjobs.node.shared_state import TRACEBACK_BYTES, Ending, Phase
from hpcjobs.training.rank.rank import Rank, for_shared_memory

_OURS = tuple(str(package.INSTALLED / folder) for folder in ("training", "libraries"))
STUCK_SECONDS = 2


def lost_a_peer(error: BaseException) -> bool:
    """Return whether torch raised this because another process died, which is no fault of the script."""
    return isinstance(error, RuntimeError) and is_lost_peer(f"{type(error).__name__}: {error}")


def start_again(rank: Rank, why: str) -> NoReturn:
    """The next attempt knows more. An exception could be caught, or let the script's `finally` save."""
    rank.say(why)
    rank.events.flush()
    rank.record_ending(Ending.FAILED, why, ErrorCode.LOOP)
    rank.exit_at_once()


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
        print(_traceback_of(error), end="", file=sys.stderr)
        summary = f"raised {_headline(error)}"
    if lost_a_peer(error):
        rank.record_ending(Ending.LOST_PEER, summary, ErrorCode.WORKER_DIED if is_dead_worker(str(error)) else None)
    elif isinstance(error, HpcjobsError):
        rank.record_ending(
            Ending.NON_FINITE if isinstance(error, NonFiniteLoss) else Ending.FAILED, summary, error.code
        )
    else:
        rank.record_ending(Ending.FAILED, summary, ErrorCode.TRANSIENT if is_transient(_headline(error)) else None)


class HandledErrors:
    """A rank may never get to report its error: on the way out, it may wait for ranks that still train."""

    def __init__(self, rank: Rank) -> None:
        self._rank, self._record = rank, rank.record
        self._seen: tuple[int, type] | None = None  # not the error itself, which holds the script's variables
        self._since, self._is_settled = 0.0, False

    def note(self, error: BaseException | None) -> None:
        record, seen = self._record, (id(error), type(error))
        if seen != self._seen:
            self._seen, self._since, record.stuck_on = seen, record.now(), b""
            self._is_settled = (
                not isinstance(error, Exception) or isinstance(error, StopIteration) or lost_a_peer(error)
            )
        if (
            record.phase not in (Phase.SCRIPT, Phase.SAVE, Phase.HOOKS)
            and record.progress_at > self._since + STUCK_SECONDS
        ):
            self._is_settled, record.stuck_on = True, b""  # the script trains inside its `except` block
        if error and not self._is_settled and record.now() - max(self._since, record.moved_at) > STUCK_SECONDS:
            self._is_settled = True
            record.stuck_on = for_shared_memory(f"rank {self._rank.number} raised {_headline(error)}")
            record.stuck_traceback = _traceback_of(error).encode(errors="replace")[1 - TRACEBACK_BYTES :]


def _traceback_of(error: BaseException) -> str:
    shown = traceback.TracebackException.from_exception(error)
    # Our wrappers would only distract, unless the error is in one of them.
    shown.stack[:-1] = [frame for frame in shown.stack[:-1] if not frame.filename.startswith(_OURS)]
    return "".join(shown.format())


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
