"""Memory that a node's launcher and ranks share.

A rank pays nothing to write to it, what it wrote outlasts a `kill -9`, and a script that installs
its own signal handlers cannot miss a stop.
"""

import ctypes
import mmap
import os
import tempfile
import time
from collections.abc import Sequence
from enum import IntEnum

from hpcjobs.node.protocol import RankSummary

ERROR_BYTES, TRACEBACK_BYTES = 400, 1 << 15
# A launcher that has not run for this long was suspended, and so were its ranks.
SUSPENDED_AFTER = 1.0


class Ending(IntEnum):
    NONE = 0
    FINISHED = 1  # the script ran to its end
    STOPPED = 2  # we ended it, with its fit saved
    FAILED = 3
    LOST_PEER = 4  # it raised, but only because another process died
    YIELDED = 5  # the script left early by itself, as it was asked to
    NON_FINITE = 6


class Phase(IntEnum):
    """What a rank is doing. Each has its own idea of a long time."""

    SCRIPT = 0  # anything outside a fit's loop: imports, data preparation, loading a checkpoint
    FIRST_BATCH = 1  # of an epoch or attempt, which starts workers, fills buffers and compiles
    STEP = 2
    VALIDATION = 3
    HOOKS = 4
    SAVE = 5
    OWN_LOOP = 6  # between the optimizer steps of a script without a Trainer


class RankRecord(ctypes.Structure):
    """One rank's part of the shared memory."""

    _fields_ = (
        ("stop", ctypes.c_bool),  # the launcher writes this and the next two, and the rank all others
        ("suspended", ctypes.c_double),  # seconds
        ("clock_limit", ctypes.c_double),  # as far as `now` may get before the launcher is heard from again
        ("signalled", ctypes.c_bool),
        ("stop_aware", ctypes.c_bool),  # it would save if it were asked to stop
        ("saving", ctypes.c_bool),
        ("ending", ctypes.c_int),
        ("ended_at", ctypes.c_double),
        ("step", ctypes.c_int64),
        ("stop_seconds", ctypes.c_double),  # how long stopping would take, by measurement
        ("trained", ctypes.c_bool),  # it has made a step in this attempt
        ("prepared", ctypes.c_int),  # calls of prepare_data that rank 0 is known to have finished
        ("phase", ctypes.c_int),
        ("progress_at", ctypes.c_double),  # when it last got anywhere
        ("usual", ctypes.c_double),  # the longest that this phase has taken; 0 if it is new
        ("moved_at", ctypes.c_double),  # when its Python stack last changed
        ("waiting", ctypes.c_int),  # the percentage of its steps spent waiting for peers, plus one; 0 if unknown
        ("spun_at", ctypes.c_double),  # when it was last seen to wait for its GPU, which uses CPU time
        ("error_code", ctypes.c_char * 16),
        ("error", ctypes.c_char * ERROR_BYTES),
        ("not_saved", ctypes.c_char * ERROR_BYTES),  # what the result needs and the disk lacks
        ("script_was_told", ctypes.c_bool),  # of a stop: by a call of its own handler, or by `should_stop`
        ("command_ended_in_stop", ctypes.c_bool),  # one that the script ran, and that Slurm may have signalled
        ("stuck_on", ctypes.c_char * ERROR_BYTES),  # an error that it has been handling for a while, without training
        ("stuck_traceback", ctypes.c_char * TRACEBACK_BYTES),
        ("at_peers", ctypes.c_bool),  # it waits for other ranks
        ("has_children", ctypes.c_bool),  # at the script's end, and Python waits for them
        ("must_leave", ctypes.c_bool),  # from the launcher, which is about to kill it
    )

    @property
    def may_be_cut_short(self) -> bool:
        """Whether a script that has exited cleanly may have done so because of a stop."""
        # If our handler has not seen the launcher's signal, compiled code or `sigwait` has taken it.
        return bool(self.script_was_told if self.signalled else self.stop)

    @property
    def has_failed_in_training(self) -> bool:
        """Whether it is stuck on an error. Before training, scripts do long work in `except`, such as a download."""
        return bool(self.stuck_on and (self.trained or self.phase != Phase.SCRIPT))

    @property
    def is_deaf(self) -> bool:
        """Whether the script is known to have no handler that could be saving."""
        return bool(self.ending or (self.signalled and not (self.stop_aware or self.script_was_told)))

    def now(self) -> float:
        """Return the time on a monotonic clock that stands still while the job is suspended."""
        now = time.monotonic() - self.suspended
        return float(min(now, self.clock_limit or now))


def anonymous_file() -> int:
    """Return a descriptor that a rank keeps, whether it is forked or spawned."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("hpcjobs")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return descriptor


class SharedState:
    """A record for each of the node's ranks."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        memory = mmap.mmap(descriptor, 0)
        self.records: list[RankRecord] = list(
            (RankRecord * (len(memory) // ctypes.sizeof(RankRecord))).from_buffer(memory)
        )

    @classmethod
    def create(cls, ranks: int) -> "SharedState":
        descriptor = anonymous_file()
        os.ftruncate(descriptor, ranks * ctypes.sizeof(RankRecord))
        return cls(descriptor)

    def close(self) -> None:
        os.close(self.descriptor)

    @property
    def stop(self) -> bool:
        return bool(self.records[0].stop)

    @stop.setter
    def stop(self, value: bool) -> None:
        for record in self.records:
            record.stop = value


def tick(records: Sequence[RankRecord]) -> None:
    """Let the ranks' clock run on. The launcher calls this several times a second."""
    now, first = time.monotonic(), records[0]
    suspended = max(first.suspended, now - (first.clock_limit or now))
    for record in records:
        record.suspended, record.clock_limit = suspended, now - suspended + SUSPENDED_AFTER


def summary(records: Sequence[RankRecord]) -> RankSummary:
    return {
        "step": max(record.step for record in records),
        "trained": any(record.trained for record in records),
        "listening": any(record.stop_aware for record in records),
        "deaf": all(record.is_deaf for record in records),
        "detail": next((record.stuck_on.decode(errors="replace") for record in records if record.stuck_on), ""),
        "waiting": [record.waiting - 1 for record in records[:64]],
        "stop_seconds": max(record.stop_seconds for record in records),
    }
