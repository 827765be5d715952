"""Fingerprints of what Lightning restores, or builds anew."""

from typing import Any

import torch

from hpcjobs.libraries.lightning import is_a
from hpcjobs.training.components import structure
from hpcjobs.training.components.structure import of_module, of_optimizer
from hpcjobs.training.lightning.state import checkpoint_io
from hpcjobs.training.lightning.state.model import own_shards
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.session.session import Session
from hpcjobs.training.state.tensors import is_dense, local_part, samples_of


class Structure(structure.Structure):
    def __init__(self, session: Session, trainer: Trainer) -> None:
        super().__init__(session, lambda: _fingerprints(session, trainer))


def _fingerprints(session: Session, trainer: Trainer) -> dict[str, Any]:
    callbacks = (type(each) for each in trainer.callbacks)
    found = {
        "trainer.callbacks": [each.__name__ for each in callbacks if not each.__module__.startswith("hpcjobs.")],
        "trainer.lr_scheduler_configs": [(each.interval, each.frequency) for each in trainer.lr_scheduler_configs],
        "trainer.num_training_batches": trainer.num_training_batches,
        "torch's default dtype": str(torch.get_default_dtype()),
    }
    if is_a(trainer.strategy, "ModelParallelStrategy"):
        # What is not split is stored once, so these also show whether the ranks had drifted apart.
        weights = {f"model.{name}": local_part(each) for name, each in trainer.lightning_module.state_dict().items()}
        weights = {name: each for name, each in {**weights, **own_shards(session, trainer)}.items() if is_dense(each)}
        found |= dict(zip(weights, samples_of(weights.values()), strict=True))
    if checkpoint_io.saves_itself(trainer):
        return found
    optimizers = {f"trainer.optimizers[{number}]": of_optimizer(each) for number, each in enumerate(trainer.optimizers)}
    return {**found, **dict(of_module("model", trainer.lightning_module)), **optimizers}
