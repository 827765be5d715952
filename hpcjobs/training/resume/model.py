"""What a rank's modules hold beside the weights that `storage.py` saves: modes, its own buffers, and gradients."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hpcjobs.libraries.patching import assign
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.checkpoints import zero
from hpcjobs.training.resume.adapter import Adapter, Layout, State
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.storage import Tensors
from hpcjobs.training.resume.unwrapping import as_one, of_class
from hpcjobs.training.values.in_place import load_gradient
from hpcjobs.training.values.tensors import is_dense, local_part, statistics_of


class Model:
    def __init__(self, fit: Fit, adapter: Adapter) -> None:
        self._fit, self._rank, self._adapter = fit, fit.rank, adapter
        self._as_built: State = {}

    @property
    def module(self) -> torch.nn.Module:
        return as_one(self._adapter.parts().modules)

    def _ddp(self) -> list[Any]:
        return of_class(DistributedDataParallel.__name__, self._adapter.parts().wrappers)

    def _frozen(self) -> list[str]:
        return [name for name, each in self.module.named_parameters() if not each.requires_grad]

    def saved_elsewhere(self) -> Iterator[Any]:
        """Yield what is no part of the script's state."""
        for part in self.module.modules():
            yield from part._parameters.values()
            yield from (each for name, each in part._buffers.items() if name not in part._non_persistent_buffers_set)
        yield from self._adapter.parts().saved_elsewhere

    def note_built(self) -> None:
        self._as_built = {"hparams": self._adapter.parts().hyperparameters, "frozen": self._frozen()}

    def own_shards(self, of_all_weights: bool = False) -> Tensors:
        """Return this rank's part of the split tensors that no backend saves, such as averages beside the model."""
        layout, find = self._adapter.layout, self._fit.script_state.find_by_name
        if layout is Layout.REPLICATED:
            return {}
        of_model = {id(each) for each in (*self.module.parameters(), *statistics_of(self.module).values())}
        if layout is Layout.DEEPSPEED:
            weights = {name: each for name, each in find(torch.nn.Parameter).items() if hasattr(each, "ds_tensor")}
            is_saved = {
                id(each)
                for each in weights.values()
                if not of_all_weights and id(each) in of_model and zero.is_made_from_its_master(each)
            }
            return {name: each.ds_tensor.detach() for name, each in weights.items() if id(each) not in is_saved}
        found = find(package.DTensor) if (package := sys.modules.get("torch.distributed.tensor")) else {}
        return {name: local_part(each).detach() for name, each in found.items() if id(each) not in of_model}

    def gradients(self) -> Tensors:
        """Return those that the next step may use, as in a script that clears them before its backward pass."""
        parts = self._adapter.parts()
        if parts.clears_gradients and self._adapter.layout is not Layout.REPLICATED:
            return {}
        groups = (group for each in parts.optimizers.values() for group in each.param_groups if parts.clears_gradients)
        cleared = {id(each) for group in groups for each in group["params"]}
        weights = self.module.named_parameters()
        return {name: each.grad for name, each in weights if each.grad is not None and id(each) not in cleared}

    def state_dict(self) -> State:
        wrappers = self._ddp()
        buffers = statistics_of(self.module)
        if self._adapter.layout is Layout.REPLICATED:  # the checkpoint has rank 0's, and DDP may send them to all
            syncing = (each for each in wrappers if each.will_sync_module_buffers() and not self._fit.is_final)
            synced = {id(buffer) for each in syncing for buffer in each.modules_buffers}
            buffers = {name: each for name, each in buffers.items() if self._rank.number and id(each) not in synced}
        return {
            "in_eval_mode": [name for name, part in self.module.named_modules() if not part.training],
            "frozen": self._frozen(),
            "buffers": buffers,
            "shards": self.own_shards(),
            "syncs_next": [each.require_forward_param_sync for each in wrappers],
            "hparams": self._as_built["hparams"],
        }

    def load_state_dict(self, state: State, callbacks: State) -> None:
        for key, callback in self._adapter.parts().callbacks.items():  # the framework's load came before their hooks
            if callbacks.get(key):
                callback.load_state_dict(copy.deepcopy(callbacks[key]))
        in_eval_mode, frozen = set(state["in_eval_mode"] or ()), set(state["frozen"])
        for name, part in self.module.named_modules() if state["in_eval_mode"] is not None else ():
            part.training = name not in in_eval_mode
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        if not self._fit.resume_point.resized:
            for held, saved in (
                (statistics_of(self.module), state["buffers"]),
                (self.own_shards(of_all_weights=True), state["shards"]),
            ):
                for name in (name for name in held.keys() & saved.keys() if held[name].shape == saved[name].shape):
                    held[name].copy_(saved[name])
            for weight in (
                self._fit.script_state.find(torch.nn.Parameter) if self._adapter.layout is Layout.DEEPSPEED else ()
            ):
                if partition := getattr(weight, "partition", None):
                    partition()  # ZeRO-3 keeps a small one gathered, and would not see its new parts
            for wrapper, syncs in zip(self._ddp(), state["syncs_next"], strict=False):
                assign(wrapper, "require_forward_param_sync", syncs)

    def load_gradients(self, stored: Tensors) -> None:
        for name, parameter in self.module.named_parameters():
            if name in stored or not self._adapter.checkpointer:
                load_gradient(parameter, stored.get(name))

    def report_limits(self, state: State) -> None:
        rank, built = self._rank, self._as_built
        changed = [name for name, value in state["hparams"].items() if built["hparams"].get(name, value) != value]
        if changed and not self._fit.continuation.origin:  # there, one may well hold the new length
            rank.lower(Reason.OTHER_HYPERPARAMETERS, names=", ".join(changed))
        # Only a framework with a checkpointer wraps the model after it was noted as built.
        is_wrapped_as_built = self._adapter.checkpointer and rank.world_size > 1 and self._ddp()
        if is_wrapped_as_built and (unfrozen := sorted(set(built["frozen"]) - set(self._frozen()))):
            rank.lower(Reason.UNFROZEN_UNDER_DDP, name=unfrozen[0])
        if self._adapter.layout is Layout.REPLICATED and not self._adapter.checkpointer:
            for name, each in self.module.named_parameters():
                if each.requires_grad and not (is_dense(each) or each.is_meta or torch.nn.parameter.is_lazy(each)):
                    rank.lower(Reason.WEIGHT_NOT_DENSE, name=name)
        if rank.on_gpu and _has_cudnn_dropout(self.module):
            rank.lower(Reason.CUDNN_DROPOUT)


def _has_cudnn_dropout(model: torch.nn.Module) -> bool:
    recurrent = (part for part in model.modules() if isinstance(part, torch.nn.RNNBase))
    return torch.backends.cudnn.enabled and any(each.dropout and each.num_layers > 1 for each in recurrent)
