"""What lasts from one of a script's fits to the next."""

import functools

import torch

from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.checkpointing.origin import Origin
from hpcjobs.runs.event_types import FitCalled
from hpcjobs.runs.events import E
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.history import History
from hpcjobs.training.checkpoint.store import CheckpointStore
from hpcjobs.training.process.call_identity import choose_number
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.process.seeds import script_seed
from hpcjobs.training.session.interval import CheckpointInterval, MemoryInterval
from hpcjobs.training.session.progress import Progress
from hpcjobs.training.state import rng


class FitSequence:
    """A script's fits, numbered in the same way in every attempt, with the store and the interval that they share."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.latest = -1  # the number of the last fit that began
        self.steps_done = 0
        self._our_seed = script_seed(rank.spec.seed)
        self._history = History.of(rank.run) if rank.number == 0 else None
        self.code_version = 0  # known to rank 0
        if self._history:
            origin = Origin.of(rank.run)
            self.code_version = self._history.code_version + (origin.code_version if origin else 0)
        self.interval = CheckpointInterval(rank, self._history)
        self.memory_interval = MemoryInterval(rank)
        self.store = CheckpointStore(rank, self.interval.measured_save)

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress(self.rank)

    def place_of(self, call: str) -> tuple[int, int]:
        """Return, on rank 0, a new fit's number and the steps that the fits before it took."""
        # Places in the script say nothing once a resume has brought new code.
        code = self.code_version
        calls = {event["fit"]: event["call"] for event in self.earlier_events(FitCalled) if event["code"] == code}
        finished = {each.fit: each.step for each in list_checkpoints(self.rank.state) if each.final}
        number = choose_number(call, self.latest + 1, calls, finished)
        self.rank.events.write(FitCalled, fit=number, call=call, code=code)
        skipped = [step for fit, step in finished.items() if self.latest < fit < number]
        if skipped:
            self.rank.lower(Reason.FIT_SKIPPED)
        return number, max([self.steps_done, *skipped])

    def script_has_seeded(self) -> bool:
        return torch.initial_seed() != self._our_seed

    def seed_for_script(self, seed: int) -> None:
        self._our_seed = seed
        rng.seed_all(seed)

    def earlier_events(self, kind: type[E]) -> list[E]:
        """Return, on rank 0, what the attempts before this one recorded."""
        return self._history.all(kind) if self._history else []


@functools.cache
def fits_of(rank: Rank) -> FitSequence:
    """One sequence for all adapters, as a script may use several."""
    return FitSequence(rank)
