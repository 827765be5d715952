"""This process's part in the attempt."""

import contextlib
import os
import signal
import sys
import time
from typing import NoReturn

from hpcjobs.redaction import Redactor
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.folder import RunFolder
from hpcjobs.training.assignment import Assignment
from hpcjobs.training.board import ERROR_BYTES, Board, Ending
from hpcjobs.training.pulse import Pulse

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Rank:
    current: "Rank | None" = None

    def __init__(self, assignment: Assignment, run: RunFolder) -> None:
        self.assignment = assignment
        self.run = run
        # Where checkpoints and settled answers go. Each pass of a rehearsal has its own.
        self.state = run.rehearsal_pass(assignment.rehearsal_pass) if assignment.rehearsal_pass else run
        self.spec = run.read_spec()
        self.number, self.local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
        self.world_size, self.nodes = int(os.environ["WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
        self.pid = os.getpid()
        self.board = Board(assignment.board)
        self.slot = self.board.slots[self.local_rank]
        self.now = self.slot.now
        self.pulse = Pulse(self.slot)
        self.events = EventWriter(run, f"rank{self.number}", attempt=assignment.attempt)
        self.told_script_to_stop = False
        self._noticed: set[str] = set()

    @property
    def on_gpu(self) -> bool:
        return self.assignment.device != "cpu"

    @property
    def asked_to_stop(self) -> bool:
        return bool(self.slot.stop or self.slot.signalled)

    def take_note(self, *_: object) -> None:
        """Our handler for the stop signals. Forked children inherit it, but do not speak for the rank."""
        if os.getpid() == self.pid:
            self.slot.signalled = True

    def say(self, text: str) -> None:
        if self.number == 0:
            print(f"hpcjobs: {text}", file=sys.stderr, flush=True)

    def notice(
        self, text: str, *, inexact: bool = False, unverified: bool = False, from_any_rank: bool = False
    ) -> None:
        """Tell the user something, in the log and in `status`. The first two flags lower the run's exactness."""
        if text not in self._noticed and (self.number == 0 or from_any_rank):
            self._noticed.add(text)
            print(f"hpcjobs: {text}", file=sys.stderr, flush=True)
            self.events.write("notice", text=text, inexact=inexact, unverified=unverified)

    def record_ending(self, ending: Ending, error: str = "") -> None:
        if self.slot.ending == Ending.NONE and os.getpid() == self.pid:
            self.slot.error = _for_the_slot(error)
            self.slot.ended_at = time.time()
            self.slot.ending = ending

    def record_not_saved(self, what: str, why: str) -> None:
        """The script runs on, as it may save elsewhere too, but this attempt cannot complete the run."""
        self.slot.not_saved = self.slot.not_saved or _for_the_slot(f"could not write {what}: {why}")

    def flush_events(self) -> None:
        """A notice that is lost could let the run pass for exact."""
        self.events.flush()
        if self.events.error:
            self.record_not_saved("its events", self.events.error)

    def leave(self) -> NoReturn:
        """Exit on the spot. An exception would run the script's `finally` on a half-trained model."""
        self.events.flush()
        self.record_ending(Ending.STOPPED)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(0)


def _for_the_slot(text: str) -> bytes:
    return Redactor().known(text).replace("\0", "").encode(errors="replace")[: ERROR_BYTES - 1]
