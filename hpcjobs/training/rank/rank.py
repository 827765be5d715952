"""This process's part in the attempt."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Any, NoReturn

from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode, Replaced
from hpcjobs.node.rank_config import RankConfig
from hpcjobs.node.shared_state import ERROR_BYTES, Ending, Phase, SharedState
from hpcjobs.redaction import Redactor
from hpcjobs.runs.event_types import Notice
from hpcjobs.runs.events import EventWriter
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.ownership import check_owner
from hpcjobs.training.rank import background_work
from hpcjobs.training.rank.open_files import OpenFiles
from hpcjobs.training.rank.phase_timer import PhaseTimer
from hpcjobs.training.rank.seeds import derive, script_seed

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
FILES_SECONDS = 30


class Place(Enum):
    """Where the script is. Only what it trains in a fit can be resumed."""

    BEFORE_TRAINING = auto()
    IN_A_FIT = auto()
    AFTER_A_FIT = auto()
    IN_OWN_LOOP = auto()


class Rank:
    """One process's place in the job, and its ways to report to the launcher and to the run folder."""

    current: "Rank | None" = None

    def __init__(self, config: RankConfig, run: RunFolder) -> None:
        self.config, self.command = config, config.command
        self.run = run = RunFolder(run.path, "{number}.{part}".format(**self.command)) if self.command else run
        # Where checkpoints and stored choices go. Each pass of a rehearsal has its own.
        self.state = run.rehearsal_pass(config.rehearsal_pass) if config.rehearsal_pass else run
        self.spec = run.read_spec()
        self.number, self.local_rank = config.number, config.local_rank
        self.world_size, self.nodes = config.world_size, config.nodes
        self.pid = os.getpid()
        self.shared_state = SharedState(config.shared_state)
        self.record = self.shared_state.records[self.local_rank]
        self.now = self.record.now
        self.timer = PhaseTimer(self.record)
        self.events = EventWriter(run, f"rank{self.number}", attempt=config.attempt)
        self.place = Place.BEFORE_TRAINING
        self.has_declined = self.is_in_a_found_loop = False
        self.steers_itself: str | None = None  # how the script has taken charge of its own stops
        self.has_other_group = False  # the script's process group numbers the ranks in another way than we do
        self.saves_look_at_files = False  # the script's own, which may be on a server that stalls
        self.fits_are_trials = False  # they compete, as under Hydra's --multirun, and do not build on each other
        self.once_files_are_closed: Callable[[], None] = lambda: None  # at a stop
        self.log_metrics: Callable[[Mapping[str, Any]], None] = lambda _: None  # what the script sends to a logger
        self.logged_before_training: set[str] = set()  # metrics that are reported with the first step all the same
        self.files_made: set[str] = set()  # by the script, in this attempt
        self._noticed: set[str] = set()
        self.lowered: dict[str, bool] = {}  # the notices that have lowered exactness, and whether to `inexact`

    @property
    def on_gpu(self) -> bool:
        return self.config.device != "cpu"

    @property
    def has_variables(self) -> bool:
        """Whether a launcher has told the script its rank. Otherwise it sets itself up, as under plain Python."""
        return not (self.command and self.command["withheld"])

    @property
    def has_spare_gpus(self) -> bool:
        return self.on_gpu and self.world_size // self.nodes < self.spec.gpus

    @property
    def seed(self) -> int:
        """Each command has its own, and so has each of srun's tasks and of `mp.spawn`'s processes."""
        if not self.command:
            return script_seed(self.spec.seed)
        place = self.command["number"], self.command["part"], 0 if self.has_variables else self.number
        return script_seed(derive(self.spec.seed, *place) if any(place) else self.spec.seed)

    @property
    def arguments(self) -> list[str]:
        if self.command:
            return self.command["words"][1 + (self.command["words"][0] == "-m") :]
        return [*self.spec.args, *(self.spec.restart_args if self.config.with_restart_args else [])]

    @property
    def layout(self) -> str:
        return f"{self.world_size} rank(s) on {self.nodes} node(s), on {self.config.device}"

    @property
    def asked_to_stop(self) -> bool:
        return bool(self.record.stop or self.record.signalled)

    def handle_signal(self, *_: object) -> None:
        """Note a stop signal. Forked children do not speak for the rank."""
        if os.getpid() == self.pid:
            self.record.signalled = True

    def say(self, text: str) -> None:
        if self.number == 0:
            print(f"hpcjobs: {text}", file=sys.stderr, flush=True)

    def notice(self, text: str, *, from_any_rank: bool = False) -> None:
        """Tell the user something, in the log and in `status`."""
        if self.number == 0 or from_any_rank:
            self._tell(text)

    def lower(self, reason: Reason, **names: object) -> None:
        """Lower the run's exactness, and say why."""
        if self.number == 0 or reason.value.is_of_one_rank:
            self.lowered[text := reason.text(**names)] = reason.value.is_inexact
            self._tell(text)

    def _tell(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            print(f"hpcjobs: {text}", file=sys.stderr, flush=True)
            is_inexact = self.lowered.get(text)
            self.events.write(Notice, text=text, inexact=is_inexact is True, unverified=is_inexact is False)

    def inherit_lowered(self, lowered: dict[str, bool]) -> None:
        """These came with a checkpoint. Their events may have been lost, with their node or to a full disk."""
        self.lowered |= lowered
        known = "\n".join(History.of(self.run).notices) if lowered else ""
        for text in (text for text in lowered if text not in known):
            self._tell(text)

    def leave_if_replaced(self) -> None:
        try:
            check_owner(self.run, self.config.attempt)
        except Replaced:
            os.kill(self.pid, signal.SIGKILL)

    def decline(self, what: str, why: str) -> None:
        """For an adapter that leaves a trainer or a loop to run without the engine."""
        self.has_declined = True
        self.lower(Reason.DECLINED, what=what, why=why.rstrip("."))

    def record_ending(self, ending: Ending, error: str = "", code: ErrorCode | None = None) -> None:
        if self.record.ending == Ending.NONE and os.getpid() == self.pid:
            self.record.error = for_shared_memory(error)
            self.record.error_code = code.value.encode() if code else b""
            self.record.ended_at = time.time()
            self.record.ending = ending

    def record_not_saved(self, what: str, why: str) -> None:
        """The script runs on, as it may save elsewhere too, but this attempt cannot complete the run."""
        self.record.not_saved = self.record.not_saved or for_shared_memory(f"could not write {what}: {why}")

    def flush_events(self) -> None:
        """A notice that is lost could let the run pass for exact."""
        self.events.flush()
        if self.events.error:
            self.record_not_saved("its events", self.events.error)

    def exit(self) -> NoReturn:
        """Exit once the script's files are complete. An exception would run its `finally` on a half-trained model."""
        self.record.saving = True
        self.events.flush()
        self.record_ending(Ending.STOPPED)
        self.timer.enter(Phase.SAVE)
        with ignoring(Exception):
            # The flush comes first, as Slurm may kill us while we wait.
            _within(FILES_SECONDS, (open_files := OpenFiles()).flush)
            open_files.commit()
            if background_work.wait():
                open_files = OpenFiles()
            _within(FILES_SECONDS, open_files.close)
            background_work.wait(for_threads=False)  # a process that we wrote to may finish its file only now
            _within(FILES_SECONDS, self.once_files_are_closed)
        self._exit()

    def exit_at_once(self) -> NoReturn:
        """The script may be anywhere. An archive that it is writing is left open, so that it does not look whole."""
        with ignoring(Exception):
            _within(FILES_SECONDS, OpenFiles().flush)
        self._exit()

    def _exit(self) -> NoReturn:
        self.events.flush()
        self.record_ending(Ending.STOPPED)
        for stream in (sys.stdout, sys.stderr):
            with ignoring(Exception):
                stream.flush()
        os._exit(0)


def _within(seconds: float, work: Callable[[], None]) -> None:
    """A write blocks for ever on a pipe that nobody reads, or on a lock that this thread holds."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)


def for_shared_memory(text: str) -> bytes:
    return Redactor().known(text).replace("\0", "").encode(errors="replace")[: ERROR_BYTES - 1]
