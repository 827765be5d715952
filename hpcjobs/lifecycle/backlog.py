"""Queue runs that lack a job: those that Slurm had no room for, and those that were left without a next job."""

import contextlib
import functools
import os
import stat
import time
from collections.abc import Iterator

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.event_types import Deferred, HandOverFailed, PickedUp
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History

# A command that is killed while it holds a claim keeps the others from trying for at most this long.
CLAIM_SECONDS = 600
# How long a run or a worker may be without a job, while someone is still talking to the scheduler.
SUBMIT_SECONDS = 240


def defer(run: RunFolder, group: str, generation: int) -> None:
    files.make_folder(run.backlog(group))
    EventWriter(run, "user", generation=generation).write(Deferred)


def pick_ups(history: History) -> int:
    latest = history.attempts[-1].number if history.attempts else 0
    return sum(event.get("after_attempt") == latest for event in history.in_this_generation(PickedUp))


def failed_hand_over(history: History) -> str | None:
    """Return why the last supervisor could not queue the next job, unless that has been done since."""
    failures = history.in_this_generation(HandOverFailed)
    is_current = failures and history.attempts and failures[-1].get("after_attempt") == history.attempts[-1].number
    return str(failures[-1].get("reason")) if is_current and not pick_ups(history) else None


@contextlib.contextmanager
def right_to_queue(run: RunFolder, history: History) -> Iterator[bool]:
    """Of several processes that saw this history, one gets True. An error leaves the run to the next."""
    claim = run.picked_up(f"{len(history.events)}-{time.time() // CLAIM_SECONDS:.0f}")
    if not files.claim(claim, {}):
        yield False
        return
    try:
        yield len(History.of(run).events) == len(history.events)
    except BaseException:
        with ignoring(OSError):
            files.remove(claim)
        raise


@functools.cache
def submitted_environment() -> dict[str, str] | None:
    """Return this job's variables as they were before its `setup` and `env`, which the next job runs for itself.

    The batch script leaves them in a pipe, as they may hold secrets.
    """
    with ignoring(KeyError, OSError):
        descriptor = int(os.environ.pop("HPCJOBS_ENVIRONMENT_FD"))
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            with open(descriptor, "rb") as pipe:
                return variables_in(pipe.read())
    return None


def variables_in(output: bytes) -> dict[str, str]:
    """Parse what `env -0` prints."""
    return dict(os.fsdecode(each).split("=", 1) for each in output.split(b"\0") if b"=" in each)


def note_pick_up(run: RunFolder, history: History) -> None:
    after_attempt = history.attempts[-1].number if history.attempts else 0
    EventWriter(run, "backlog", generation=history.generation).write(PickedUp, after_attempt=after_attempt)
