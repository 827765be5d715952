"""Fingerprints of what Lightning restores, or builds anew. A resume compares them, and changes nothing."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from hpcjobs.training.lightning.state import checkpoint_io
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.session.session import Session
from hpcjobs.training.state.comparing import Difference
from hpcjobs.training.state.tensors import is_dense, samples_of


class Structure:
    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        callbacks = (type(each) for each in trainer.callbacks)
        found = {
            "trainer.callbacks": [each.__name__ for each in callbacks if not each.__module__.startswith("hpcjobs.")],
            "trainer.lr_scheduler_configs": [(each.interval, each.frequency) for each in trainer.lr_scheduler_configs],
            "trainer.num_training_batches": trainer.num_training_batches,
            "torch's default dtype": str(torch.get_default_dtype()),
        }
        return found if checkpoint_io.saves_itself(trainer) else {**found, **dict(self._of_tensors())}

    def _of_tensors(self) -> Iterator[tuple[str, Any]]:
        module = self._trainer.lightning_module
        for name, part in module.named_modules():
            kind = getattr(type(part), "cls_to_become", None) or type(part)  # a lazy module changes its class
            yield f"model.{name}".rstrip("."), (kind.__name__, part.training)
        weights = {name: each for name, each in module.named_parameters() if is_dense(each) and each.numel()}
        sharing = defaultdict(list)
        for name, weight in weights.items():
            sharing[weight.data_ptr()].append(name)
        for (name, weight), sample in zip(weights.items(), samples_of(weights.values()), strict=True):
            hooks = len(weight._backward_hooks or ())
            numbers = {key: each for key, each in vars(weight).items() if type(each) in (int, float)}
            yield f"model.{name}", (str(weight.dtype), sample, sharing[weight.data_ptr()][0], hooks, numbers)
        for number, optimizer in enumerate(self._trainer.optimizers):
            states = (each for state in optimizer.state.values() if isinstance(state, dict) for each in state.values())
            kinds = sorted({str(each.dtype) for each in states if is_dense(each) and each.ndim})
            hooks = len(getattr(optimizer, "_optimizer_step_pre_hooks", ()))
            hooks += len(getattr(optimizer, "_optimizer_step_post_hooks", ()))
            yield f"trainer.optimizers[{number}]", (kinds, hooks)

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        session, resumed = self._session, self._session.resume_point
        # A finished fit's hooks have not run in this attempt, and new code may well differ.
        if state and not (resumed.resized or resumed.final or session.script_state.code_is_new):
            now = self.state_dict()
            session.checks.report_all([Difference(name, "structure") for name in state if now.get(name) != state[name]])
