"""A rank's part in a rehearsal: a short fit, interrupted at fixed steps, that leaves a trace of its state."""

import json
from typing import Any

from hpcjobs import files
from hpcjobs.runs.traces import INTERRUPTED
from hpcjobs.training.checkpoints import zero
from hpcjobs.training.resume.adapter import Adapter, Layout
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.storage import tensors_of
from hpcjobs.training.resume.structure import stepping_part
from hpcjobs.training.resume.unwrapping import as_one
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.values import rng
from hpcjobs.training.values.tensors import local_part, replace_leaves

# Short epochs, so that a few steps cover validation and an epoch's end too. The adapter sees to both limits.
STEPS_AN_EPOCH, STEPS = 4, 10
# After the first step, on the first epoch's last, and in the middle of the next epoch.
_INTERRUPTIONS = (1, STEPS_AN_EPOCH, STEPS_AN_EPOCH + 2)


class Rehearser:
    def __init__(self, fit: Fit, adapter: Adapter) -> None:
        self._fit, self._rank, self._adapter = fit, fit.rank, adapter
        self._batches: list[str | None] = []
        self._losses: list[str | None] = []

    def note_batch(self, batch: Any) -> None:
        self._batches.append(digest(batch))

    def note_loss(self, loss: Any) -> None:
        self._losses.append(digest(loss))

    def interrupt(self) -> None:
        if self._rank.state.id.endswith(INTERRUPTED):
            self._rank.handle_signal()

    def step_end(self) -> None:
        fit, optimizers = self._fit, self._adapter.parts().optimizers.values()
        states = [stepping_part(each).state_dict() for each in optimizers]
        self._record(
            f"step {fit.step} of fit {fit.number + 1}",
            batch=self._batches,
            loss=self._losses,
            random=digest(rng.capture()),
            learning_rates=[float(group.get("lr") or 0) for each in optimizers for group in each.param_groups],
            optimizer=digest(replace_leaves([each.get("state", each) for each in states], local_part)),
        )
        self._batches, self._losses = [], []
        if fit.steps_passed + 1 in _INTERRUPTIONS:
            self.interrupt()

    def record_end(self) -> None:
        self._record(f"the end of fit {self._fit.number + 1}")

    def _record(self, at: str, **items: Any) -> None:
        module, state = as_one(self._adapter.parts().modules), self._fit.script_state.digests()
        weights = digest(
            [tensors_of(module), zero.local_weights(module) if self._adapter.layout is Layout.DEEPSPEED else None]
        )
        record = {"at": at, **items, "weights": weights, "state": state, **self._adapter.traced()}
        files.append_text(self._rank.state.trace(self._rank.number), json.dumps(record) + "\n")
