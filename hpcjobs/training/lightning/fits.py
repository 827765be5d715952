"""What lasts from one of a script's fits to the next."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hpcjobs.runs.events import Event
from hpcjobs.runs.history import History
from hpcjobs.training import generators
from hpcjobs.training.cadence import Cadence
from hpcjobs.training.progress import Progress
from hpcjobs.training.rank import Rank
from hpcjobs.training.seeds import script_seed
from hpcjobs.training.store import Store


class Fits:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.current: Any = None  # the `Fit` under way
        self.begun = 0
        self.steps_done = 0
        self._our_seed = script_seed(rank.spec.seed)
        self._history = History.of(rank.run) if rank.number == 0 else None
        self.cadence = Cadence(rank, self._history)
        self.store = Store(rank, self.cadence.measured_save)

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress(self.rank)

    def script_has_seeded(self) -> bool:
        return torch.initial_seed() != self._our_seed

    def seed_for_script(self, seed: int) -> None:
        self._our_seed = seed
        generators.seed_all(seed)

    def earlier_events(self, kind: str) -> list[Event]:
        """Return, on rank 0, what the attempts before this one recorded."""
        return self._history.all(kind) if self._history else []

    def report_evaluation(self, evaluate: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        results = evaluate(trainer, *args, **kwargs)
        if not self.current:
            self.progress.update(self.steps_done, trainer.callback_metrics, keep=True)
            self.progress.flush()
        return results
