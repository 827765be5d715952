"""What lasts from one of a script's fits to the next."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from hpcjobs.runs.checkpoints import list_checkpoints
from hpcjobs.runs.events import Event
from hpcjobs.runs.history import History
from hpcjobs.training import generators
from hpcjobs.training.cadence import Cadence
from hpcjobs.training.lightning.numbering import choose_number
from hpcjobs.training.progress import Progress
from hpcjobs.training.rank import Rank
from hpcjobs.training.seeds import script_seed
from hpcjobs.training.store import Store


class Fits:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.current: Any = None  # the `Fit` under way
        self.latest = -1  # the number of the last fit that began
        self.steps_done = 0
        # The script's best checkpoint files, as of our last two saves.
        self.best_files_at_saves: deque[set[str]] = deque(maxlen=2)
        self._our_seed = script_seed(rank.spec.seed)
        self._history = History.of(rank.run) if rank.number == 0 else None
        self.cadence = Cadence(rank, self._history)
        self.store = Store(rank, self.cadence.measured_save)

    @functools.cached_property
    def progress(self) -> Progress:
        return Progress(self.rank)

    def place_of(self, call: str) -> tuple[int, int]:
        """Return, on rank 0, a new fit's number and the steps that the fits before it took."""
        # Places in the script say nothing once a resume has brought new code.
        code = sum(event["current_code"] for event in self.earlier_events("resumed"))
        calls = {event["fit"]: event["call"] for event in self.earlier_events("fit_called") if event["code"] == code}
        finished = {each.fit: each.step for each in list_checkpoints(self.rank.state) if each.final}
        number = choose_number(call, self.latest + 1, calls, finished)
        self.rank.events.write("fit_called", fit=number, call=call, code=code)
        skipped = [step for fit, step in finished.items() if self.latest < fit < number]
        if skipped:
            self.rank.notice(
                "The script skipped a fit that an earlier attempt had finished. What follows is exact only if "
                "the script sets a seed before each fit. It need not skip: a finished fit is not trained again.",
                inexact=True,
            )
        return number, max([self.steps_done, *skipped])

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
