"""Modules and optimizers, for the adapters whose framework has no checkpoint that we could use."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from hpcjobs.errors import HpcjobsError
from hpcjobs.libraries.patching import assign
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.checkpoint.backend import Backend
from hpcjobs.training.checkpoint.formats import KEY, OURS_IN_A_FOLDER
from hpcjobs.training.checkpoint.memory import RankMemory
from hpcjobs.training.checkpoint.sharded import Sharded
from hpcjobs.training.checkpoint.single_file import SingleFile
from hpcjobs.training.checkpoint.store import CheckpointStore
from hpcjobs.training.components import structure, universal
from hpcjobs.training.process.cpu_group import CpuGroup
from hpcjobs.training.session.session import Component, Session
from hpcjobs.training.state import kinds
from hpcjobs.training.state.graph import Area, Root
from hpcjobs.training.state.in_place import keeping_groups, load_gradient
from hpcjobs.training.state.tensors import is_dense, samples_of, statistics_of

# Each wrapper's attribute for what it wraps.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_original_module",
    "_FabricOptimizer": "optimizer",
    "AcceleratedOptimizer": "optimizer",
}


def class_names(thing: Any) -> list[str]:
    """For telling libraries' objects apart without importing them."""
    return [cls.__name__ for cls in type(thing).__mro__]


def unwrapped(thing: Any) -> Any:
    attribute = next((_WRAPPERS[name] for name in class_names(thing) if name in _WRAPPERS), None)
    return unwrapped(getattr(thing, attribute)) if attribute else thing


def why_unsupported(*things: Any) -> str | None:
    """Return what in these modules and optimizers rank 0 does not have all of, and DeepSpeed does not save."""
    for thing in things:
        parts = [*thing.modules(), *thing.parameters()] if isinstance(thing, torch.nn.Module) else [unwrapped(thing)]
        names = {name for part in parts for name in class_names(part)}
        if found := names & {"FullyShardedDataParallel", "FSDPModule", "DTensor", "ZeroRedundancyOptimizer"}:
            return f"its state is sharded with {min(found)}"
    return None


class Weights:
    """Rank 0 saves what all ranks share, in the layout of a Lightning checkpoint. DeepSpeed saves its own shards.

    Frozen weights that are most of the model, as under LoRA, are left out while they are as the script built them.
    """

    def __init__(self, session: Session, given: Callable[[], Mapping[str, Any]], is_deepspeed: bool = False) -> None:
        """`given` returns the modules and optimizers by name, in their wrappers. Other objects are passed over."""
        self._session, self._rank, self._given, self._is_deepspeed = session, session.rank, given, is_deepspeed
        self._as_built: dict[str, int] | None = None
        self._loaded: dict[str, Any] = {}
        session.register(
            weights=self,
            optimizers=Component(self._groups, self._load_optimizers),
            structure=structure.Structure(session, self._fingerprints),
        )

    def _of_kind(self, kind: type) -> dict[str, Any]:
        return {name: unwrapped(each) for name, each in self._given().items() if isinstance(each, kind)}

    @property
    def optimizers(self) -> dict[str, Any]:
        return {} if self._is_deepspeed else self._of_kind(torch.optim.Optimizer)

    @property
    def module(self) -> torch.nn.Module:
        """The one module, or else one that holds all of them under their names."""
        if len(modules := self._of_kind(torch.nn.Module)) == 1:
            return next(iter(modules.values()))
        together = torch.nn.Module()
        together._modules.update(modules)
        return together

    def _parts(self, class_name: str) -> list[Any]:
        modules = (each for each in self._given().values() if isinstance(each, torch.nn.Module))
        return [part for module in modules for part in module.modules() if class_name in class_names(part)]

    def tensors(self) -> dict[str, torch.Tensor]:
        """Not `state_dict()`, whose hooks may drop or convert some."""
        held = (*self.module.named_parameters(remove_duplicate=False), *statistics_of(self.module).items())
        return {name: each for name, each in held if is_dense(each)}

    # For the walk over the script's state.

    def roots(self) -> Iterator[Root]:
        yield from (Root(name, module, Area.MODEL) for name, module in self._of_kind(torch.nn.Module).items())
        for name, optimizer in self.optimizers.items():
            yield Root(name, optimizer, Area.MODEL)
            yield from (Root(f"{name}.param_groups", group, Area.MODEL) for group in optimizer.param_groups)

    def saved_here(self) -> Iterator[Any]:
        yield from self.module.parameters()
        yield from statistics_of(self.module).values()
        for optimizer in (each for each in self._given().values() if isinstance(each, torch.optim.Optimizer)):
            yield from (each for each in (optimizer, unwrapped(optimizer)) if not kinds.is_scripts(each))
            yield from optimizer.param_groups

    # Saving.

    def note_built(self) -> None:
        """This comes before the script's own checkpoint is loaded, as a resume does not load that again."""
        if self._as_built is None:
            weights = (
                [] if self._is_deepspeed else [pair for pair in self.module.named_parameters() if is_dense(pair[1])]
            )
            frozen = {name: each for name, each in weights if not each.requires_grad}
            is_most = 2 * sum(each.nbytes for each in frozen.values()) > sum(each.nbytes for _, each in weights)
            self._as_built = _checksums(frozen) if is_most else {}

    def note_schedule(self) -> None:
        """This follows `Session.note_built`, and comes before any state is loaded."""
        schedulers = self._session.script_state.find(torch.optim.lr_scheduler.LRScheduler)
        self._session.continuation.note_schedule(list(self.optimizers.values()), list(schedulers))

    def _unchanged(self) -> dict[str, int]:
        tensors, as_built = self.tensors(), self._as_built or {}
        now = _checksums({name: tensors[name] for name in as_built if name in tensors})
        return {name: checksum for name, checksum in now.items() if checksum == as_built[name]}

    def checkpoint(self, step: int) -> dict[str, Any]:
        if self._is_deepspeed:
            return {"global_step": step, KEY: {}}
        tensors, unchanged = self.tensors(), self._unchanged()
        left_out = {id(tensors[name]) for name in unchanged}  # tied weights have several names
        return {
            "global_step": step,
            "state_dict": {name: each.detach() for name, each in tensors.items() if id(each) not in left_out},
            "optimizer_states": [optimizer.state_dict() for optimizer in self.optimizers.values()],
            KEY: {"unchanged": unchanged, "gradients": self._gradients()},
        }

    def _gradients(self) -> dict[str, torch.Tensor]:
        """A script that clears them before its backward pass, or never, has some between steps."""
        return {name: each.grad for name, each in self.module.named_parameters() if each.grad is not None}

    def state_dict(self) -> dict[str, Any]:
        wrappers = self._parts(DistributedDataParallel.__name__)
        are_synced = bool(wrappers) and all(each.will_sync_module_buffers() for each in wrappers)
        has_own_buffers = self._is_deepspeed or (self._rank.number != 0 and (self._session.is_final or not are_synced))
        return {
            "buffers": statistics_of(self.module) if has_own_buffers else {},
            "frozen": [name for name, each in self.module.named_parameters() if not each.requires_grad],
            "syncs_next": [each.require_forward_param_sync for each in wrappers],
        }

    def _groups(self) -> list[list[list[str | None]]]:
        """Return which weights each optimizer trains, as gradual unfreezing changes that."""
        names = {id(each): name for name, each in self.module.named_parameters()}
        return [
            [[names.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.optimizers.values()
        ]

    def _fingerprints(self) -> dict[str, Any]:
        """Every rank resumes from rank 0's values, so these also show whether the ranks had differed."""
        found: dict[str, Any] = {}
        for name, module in () if self._is_deepspeed else self._of_kind(torch.nn.Module).items():
            found.update(structure.of_module(name, module))
        for name, optimizer in self.optimizers.items():
            found[name] = structure.of_optimizer(optimizer), sorted(samples_of(structure.tensors_of(optimizer)))
        gradients = {} if self._is_deepspeed else self._gradients()
        return {**found, "The gradient": samples_of(filter(is_dense, gradients.values()))}

    def backend(self, store: CheckpointStore, group: CpuGroup, memory: RankMemory) -> Backend:
        if not self._is_deepspeed:
            return SingleFile(self._rank, store, group, memory, lambda: self.module.parameters())

        def write(content: dict[str, Any], path: str) -> None:
            self._parts("DeepSpeedEngine")[0].save_checkpoint(path, tag="checkpoint")
            if self._rank.number == 0:
                torch.save(content, Path(path, OURS_IN_A_FOLDER))

        load = functools.partial(torch.load, map_location="cpu", weights_only=False)
        return Sharded(self._rank, store, group, write, lambda path: load(Path(path, OURS_IN_A_FOLDER)))

    # Restoring.

    def note_loaded(self, path: Path, content: dict[str, Any]) -> None:
        self._loaded = content

    def put_back(self) -> None:
        if self._is_deepspeed:
            engine, path = self._parts("DeepSpeedEngine")[0], self._session.resume_point.path
            with universal.loadable(self._rank, self._session.group, engine, path) as folder:
                engine.load_checkpoint(str(folder), tag="checkpoint")
            self._session.script_state.partitioned = universal.partitioned_in(engine)
            return
        stored = self._loaded["state_dict"]
        with torch.no_grad():
            for name, held in self.tensors().items():
                if name in stored and held.shape == stored[name].shape:
                    held.copy_(stored[name])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.put_back()
        frozen, buffers = set(state["frozen"]), statistics_of(self.module)
        for name, parameter in self.module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        if not self._session.resume_point.resized:
            for name in state["buffers"].keys() & buffers.keys():
                buffers[name].copy_(state["buffers"][name])
            for wrapper, syncs in zip(self._parts(DistributedDataParallel.__name__), state["syncs_next"], strict=False):
                assign(wrapper, "require_forward_param_sync", syncs)
        structure.report_cudnn_dropout(self._rank, self.module)

    def _load_optimizers(self, groups: list[list[list[str | None]]]) -> None:
        """This follows the script's state, which holds the modules that training has added."""
        content, self._loaded = self._loaded, {}
        if not self._is_deepspeed:
            self._load_own_optimizers(content, groups)
        self._session.continuation.move_schedule()

    def _load_own_optimizers(self, content: dict[str, Any], groups: list[list[list[str | None]]]) -> None:
        self._check_match(content["state_dict"], content[KEY]["unchanged"])
        parameters = dict(self.module.named_parameters())
        optimizers = self.optimizers.values()
        for optimizer, then, built, state in zip(
            optimizers, groups, self._groups(), content["optimizer_states"], strict=False
        ):
            regroup(optimizer, then, built, parameters)
            with keeping_groups([optimizer]):
                optimizer.load_state_dict(state)
        for name, parameter in parameters.items():
            load_gradient(parameter, content[KEY]["gradients"].get(name))

    def _check_match(self, stored: dict[str, torch.Tensor], unchanged: dict[str, int]) -> None:
        tensors = self.tensors()
        left_out = {id(tensors[name]) for name in unchanged if name in tensors}
        shapes = {name: each.shape for name, each in tensors.items() if id(each) not in left_out}
        if unmatched := sorted(
            name for name, _ in shapes.items() ^ {(name, each.shape) for name, each in stored.items()}
        ):
            raise HpcjobsError(
                f"The model no longer matches its checkpoint, in {', '.join(unmatched[:3])}. Restore the model's "
                "code, or submit a new run."
            )
        now = self._unchanged()
        if others := [name for name, checksum in unchanged.items() if now.get(name) != checksum]:
            self._rank.lower(Reason.FROZEN_WEIGHT_DIFFERS, name=others[0])


def regroup(optimizer: Any, groups: list[list[Any]], built: list[list[Any]], parameters: Mapping[Any, Any]) -> None:
    """Give an optimizer the groups that it had, by the names of their weights."""
    for group, names, as_built in zip(optimizer.param_groups, groups, built, strict=False):
        if names != as_built and all(name in parameters for name in names):
            group["params"] = [parameters[name] for name in names]
    for names in groups[len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": [parameters[name] for name in names if name in parameters]})


def _checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Sums of the raw bits, taken on the device. Unlike sums of floats, they do not depend on it."""
    raw = (each.detach().as_subclass(torch.Tensor).contiguous().view(-1).view(torch.uint8) for each in tensors.values())
    words = (each.view(torch.int32) if len(each) % 4 == each.storage_offset() % 4 == 0 else each for each in raw)
    sums = [each.sum(dtype=torch.int64) for each in words]
    return {name: int(each) for name, each in zip(tensors, sums, strict=True)}
