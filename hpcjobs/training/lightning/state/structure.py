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


def _held_by(trainer: Trainer) -> dict[str, list[Any]]:
    module = trainer.lightning_module
    held = {f"model.{name}": [each] for name, each in module.state_dict().items()}
    for number, optimizer in enumerate(trainer.optimizers):
        states = (each for each in optimizer.state.values() if isinstance(each, dict))
        held[f"trainer.optimizers[{number}]"] = [each for state in states for each in state.values()]
    return held if module.automatic_optimization else {**held, "The gradient": [p.grad for p in module.parameters()]}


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
        held = _held_by(trainer) | {name: [each] for name, each in own_shards(session, trainer).items()}
        pairs = [(name, local) for name, some in held.items() for local in map(local_part, some) if is_dense(local)]
        samples: dict[str, list[str]] = {}
        for (name, _), sample in zip(pairs, samples_of(local for _, local in pairs), strict=True):
            samples.setdefault(name, []).append(sample)
        found |= {name: sorted(each) for name, each in samples.items()}
    if checkpoint_io.saves_itself(trainer):
        return found
    optimizers = {f"trainer.optimizers[{number}]": of_optimizer(each) for number, each in enumerate(trainer.optimizers)}
    return {**found, **dict(of_module("model", trainer.lightning_module)), **optimizers}
