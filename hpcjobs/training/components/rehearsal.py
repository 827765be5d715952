"""A rank's part in a rehearsal, for the adapters that use `Weights`: a short fit that leaves a trace of its state."""

import json
from typing import Any

from hpcjobs import files
from hpcjobs.runs.traces import INTERRUPTED
from hpcjobs.training.components.weights import Weights
from hpcjobs.training.session.session import Session
from hpcjobs.training.state import rng
from hpcjobs.training.state.digests import digest

STEPS_AN_EPOCH, STEPS = 4, 10
# After the first step, on the first epoch's last, and in the middle of the next epoch.
_INTERRUPTIONS = (1, STEPS_AN_EPOCH, STEPS_AN_EPOCH + 2)


class Rehearser:
    """The adapter ends an epoch after `STEPS_AN_EPOCH` steps, and the fit after `STEPS`."""

    def __init__(self, session: Session, weights: Weights) -> None:
        self._session, self._rank, self._weights = session, session.rank, weights
        self._batches: list[str | None] = []
        self._losses: list[str | None] = []

    def note_batch(self, batch: Any) -> None:
        self._batches.append(digest(batch))

    def note_loss(self, loss: Any) -> None:
        self._losses.append(digest(loss))

    def step_end(self, metrics: dict[str, Any]) -> None:
        session, optimizers = self._session, self._weights.optimizers.values()
        self._record(
            f"step {session.step} of fit {session.number + 1}",
            batch=self._batches,
            loss=self._losses,
            random=digest(rng.capture()),
            learning_rates=[float(group.get("lr") or 0) for each in optimizers for group in each.param_groups],
            optimizer=digest([each.state_dict()["state"] for each in optimizers]),
            metrics={name: digest(value) for name, value in metrics.items()},
        )
        self._batches, self._losses = [], []
        if self._rank.state.id.endswith(INTERRUPTED) and session.steps_passed + 1 in _INTERRUPTIONS:
            self._rank.handle_signal()

    def record_end(self) -> None:
        self._record(f"the end of fit {self._session.number + 1}")

    def _record(self, at: str, **items: Any) -> None:
        record = {"at": at, **items, "weights": digest(self._weights.tensors())}
        files.append_text(self._rank.state.trace(self._rank.number), json.dumps(record) + "\n")
