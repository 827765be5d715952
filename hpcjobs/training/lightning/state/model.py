"""The model and its optimizers: what Lightning's own restore leaves out, or gets wrong for an exact resume."""

import copy
from typing import Any

import torch

from hpcjobs.errors import HpcjobsError
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a, scripts_callbacks
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.checkpoint.formats import KEY
from hpcjobs.training.components import universal
from hpcjobs.training.components.structure import report_cudnn_dropout
from hpcjobs.training.lightning.setup import deepspeed
from hpcjobs.training.lightning.state import checkpoint_io
from hpcjobs.training.lightning.state.roots import run_scripts_hooks
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.session.session import Session
from hpcjobs.training.state.in_place import load_gradient
from hpcjobs.training.state.tensors import is_dense, local_part, samples_of, statistics_of


class Weights:
    """The weights, gradients and callback states as they were loaded. They are in Lightning's part of a checkpoint.

    Lightning loads them before on_fit_start and on_train_start, where scripts initialise weights, copy a
    teacher or add modules. So they are put back after those hooks.
    """

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer
        self._weights: dict[str, Any] | None = None  # None where the strategy has sharded them
        self._gradients: dict[str, torch.Tensor] = {}
        self._callbacks: dict[str, Any] = {}
        self._has_grown = False
        self._as_built: dict[str, str] = {}
        self._true_weights: dict[str, torch.Tensor] = {}

    def new_weights(self) -> list[str]:
        """Return those of modules that training has added or replaced. They come back with the script's state."""
        if checkpoint_io.saves_itself(self._trainer):
            return []
        is_new, names = self._session.script_state.is_new, []
        for prefix, part in self._trainer.lightning_module.named_modules():
            held = (*part.named_parameters(prefix, recurse=False), *part.named_buffers(prefix, recurse=False))
            names += [name for name, each in held if is_new(each)]
        return names

    def _tensors(self) -> dict[str, torch.Tensor]:
        module = self._trainer.lightning_module
        held = (*module.named_parameters(remove_duplicate=False), *statistics_of(module).items())
        return (
            {} if checkpoint_io.saves_itself(self._trainer) else {name: each for name, each in held if is_dense(each)}
        )

    def note_built(self) -> None:
        tensors = self._tensors()
        self._as_built = dict(zip(tensors, samples_of(tensors.values()), strict=True))

    def left_out_of(self, checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
        """Return the weights that have changed, and that the script's own hooks have dropped or replaced."""
        stored, tensors = checkpoint.get("state_dict", {}), self._tensors()
        replaced = {
            name: each.detach()
            for name, each in tensors.items()
            if not (is_dense(stored.get(name)) and stored[name].data_ptr() == each.data_ptr())
        }
        samples = dict(zip(replaced, samples_of(replaced.values()), strict=True))
        return {
            name: each
            for name, each in replaced.items()
            if name in stored or tensors[name].requires_grad or samples[name] != self._as_built.get(name)
        }

    def note_loaded(self, checkpoint: dict[str, Any]) -> None:
        module = self._trainer.lightning_module
        self._gradients, self._callbacks = checkpoint[KEY]["gradients"], checkpoint.get("callbacks", {})
        self._has_grown = bool(checkpoint[KEY].get("new_weights"))
        is_sharded = any(is_a(self._trainer.strategy, name) for name in ("ModelParallelStrategy", "FSDPStrategy"))
        if is_sharded and checkpoint[KEY]["format"] < 4:
            self._session.rank.lower(Reason.SHARDS_OF_FORMAT_1)
        if deepspeed.is_used_by(self._trainer):
            self._weights = deepspeed.whole_weights(module)
            self._session.script_state.partitioned = universal.partitioned_in(self._trainer.strategy.model)
        elif is_a(self._trainer.strategy, "ModelParallelStrategy"):
            held = ((name, local_part(each)) for name, each in module.state_dict().items())
            self._weights = {name: each.to("cpu", copy=True) if is_dense(each) else None for name, each in held}
            self._weights |= checkpoint[KEY].get("added_weights", {})
        elif not checkpoint_io.saves_itself(self._trainer):
            self._weights = dict(checkpoint["state_dict"])
            self._true_weights = checkpoint[KEY].get("true_weights", {})
            for name, held in () if "true_weights" in checkpoint[KEY] else module.state_dict().items():
                stored: Any = self._weights.get(name)
                # In older formats, hooks may load something else. If not, the stored tensor has the right precision.
                if is_dense(held) and is_dense(stored) and not torch.equal(held.cpu(), stored.to(held.dtype)):
                    self._weights[name] = held.to("cpu", copy=True)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return own_shards(self._session, self._trainer)

    def load_state_dict(self, state: dict[str, torch.Tensor] | None) -> None:
        if self._weights is not None:
            self._put_back(self._weights)
        if state and not self._session.resume_point.resized:
            for name, held in own_shards(self._session, self._trainer).items():
                if name in state and held.shape == state[name].shape:
                    held.copy_(state[name])
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if name in self._gradients:
                load_gradient(parameter, self._gradients[name])
        # Each may be as large as the model.
        self._weights, self._true_weights, self._gradients, self._callbacks = None, {}, {}, {}

    def _put_back(self, weights: dict[str, Any]) -> None:
        trainer, module, resumed = self._trainer, self._trainer.lightning_module, self._session.resumed
        if self._has_grown or weights.keys() != module.state_dict().keys():
            self._session.load_script_state()
        if resumed and resumed.final and weights.keys() - module.state_dict().keys():
            run_scripts_hooks(trainer, "on_train_start")  # older formats do not have what it adds
        current = module.state_dict()
        unmatched = sorted(weights.keys() ^ current.keys())
        current, weights = {**current, **self._tensors()}, {**weights, **self._true_weights}
        is_strict = module.strict_loading and type(module).load_state_dict is torch.nn.Module.load_state_dict
        # That strategy's weights were matched as they were loaded.
        if unmatched and is_strict and not (_is_pruned(trainer) or is_a(trainer.strategy, "ModelParallelStrategy")):
            raise HpcjobsError(
                f"The model no longer matches its checkpoint, in {', '.join(unmatched[:3])}. Restore the model's "
                "code, set its strict_loading to False, or submit a new run."
            )
        with torch.no_grad():
            for name, each in current.items():
                if (
                    is_dense(held := local_part(each))
                    and is_dense(weights.get(name))
                    and held.shape == weights[name].shape
                ):
                    held.copy_(weights[name])
        for callback in scripts_callbacks(trainer).values():
            if self._callbacks.get(callback.state_key):
                callback.load_state_dict(copy.deepcopy(self._callbacks[callback.state_key]))


class AsBuilt:
    """The model as the script built it. Loading changes nothing: it compares, and reports what is not exact."""

    def __init__(self, rank: Rank, trainer: Trainer) -> None:
        self._rank, self._trainer = rank, trainer
        self._now: dict[str, Any] = {}

    def note(self) -> None:
        hparams = self._trainer.lightning_module.hparams
        items = hparams.items() if isinstance(hparams, dict) else ()
        numeric = {str(name): value for name, value in items if type(value) in (int, float)}
        self._now = {"hparams": numeric, "frozen": frozen_parameters(self._trainer)}

    def state_dict(self) -> dict[str, Any]:
        return self._now

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rank, trainer, now = self._rank, self._trainer, self._now
        if changed := [name for name, value in state["hparams"].items() if now["hparams"].get(name, value) != value]:
            rank.lower(Reason.OTHER_HYPERPARAMETERS, names=", ".join(changed))
        if rank.world_size > 1 and (unfrozen := sorted(set(now["frozen"]) - set(frozen_parameters(trainer)))):
            rank.lower(Reason.UNFROZEN_UNDER_DDP, name=unfrozen[0])
        report_cudnn_dropout(rank, trainer.lightning_module)
        if _is_pruned(trainer):
            rank.lower(Reason.PRUNED)


def own_shards(session: Session, trainer: Trainer) -> dict[str, torch.Tensor]:
    """Return this rank's part of the distributed tensors that the script keeps beside its model, such as averages."""
    if not is_a(trainer.strategy, "ModelParallelStrategy"):
        return {}
    module = trainer.lightning_module
    of_model = {id(each) for each in (*module.parameters(), *statistics_of(module).values())}
    found = session.script_state.find_by_name(resolve("torch", "distributed.tensor.DTensor"))
    return {name: local_part(each).detach() for name, each in found.items() if id(each) not in of_model}


def _is_pruned(trainer: Trainer) -> bool:
    return any(is_a(callback, "ModelPruning") for callback in trainer.callbacks)


def frozen_parameters(trainer: Trainer) -> list[str]:
    return [name for name, parameter in trainer.lightning_module.named_parameters() if not parameter.requires_grad]
