"""How the weights, gradients and optimizers get into a checkpoint and out of it, with one class for each `Layout`.

A checkpoint has the layout of Lightning's, under every adapter.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from hpcjobs.errors import HpcjobsError
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.checkpoints import zero
from hpcjobs.training.checkpoints.backend import Backend
from hpcjobs.training.checkpoints.formats import KEY, OURS_IN_A_FOLDER, SHARDS
from hpcjobs.training.checkpoints.memory import RankMemory
from hpcjobs.training.checkpoints.sharded import Sharded
from hpcjobs.training.checkpoints.single_file import SingleFile
from hpcjobs.training.resume.adapter import Adapter, Layout, State
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.shards import FlatShards, Shards, forms_of, plain
from hpcjobs.training.resume.unwrapping import as_one, is_zero_redundancy, of_class
from hpcjobs.training.script_state.packing import pack, unpack
from hpcjobs.training.values.checksums import checksums
from hpcjobs.training.values.tensors import is_dense, local_part, statistics_of

Tensors = dict[str, torch.Tensor]


def tensors_of(module: Module) -> Tensors:
    """Return this rank's weights and buffers. The hooks of `state_dict()` may drop or convert some."""
    held = (*module.named_parameters(remove_duplicate=False), *statistics_of(module).items())
    return {name: local for name, each in held if is_dense(local := local_part(each))}


class Storage:
    """For a strategy of the framework's that saves and loads in its own way, with all ranks."""

    backend: Backend

    def __init__(self, fit: Fit, adapter: Adapter, memory: RankMemory) -> None:
        self._fit, self._rank, self._adapter, self._framework = fit, fit.rank, adapter, adapter.checkpointer
        self._content: State = {}  # what has been read, and is still needed
        self._weights: State = {}  # as they were loaded
        self.backend = self._backend(memory)

    @property
    def _module(self) -> Module:
        return as_one(self._adapter.parts().modules)

    def _backend(self, memory: RankMemory) -> Backend:
        return Sharded(self._rank, self._fit.fits.store, self._fit.group, self._write, self._read)

    def _write(self, content: State, path: str) -> None:
        assert self._framework
        self._framework.write(content, path)

    def _read(self, path: str) -> State:
        assert self._framework
        return self._framework.read(path)

    def reshard(self) -> None:
        """Put the weights in the form in which they are saved."""

    # Saving.

    def dump(self, gradients: Tensors) -> State:
        return {**self._from_framework(None), KEY: {"gradients": gradients}}

    def _from_framework(self, shards: tuple[State, Callable[[Optimizer], State]] | None) -> State:
        """The script's hook may drop or replace any of it, to keep its own files small."""
        content: State = self._framework.dump(shards) if self._framework else {"global_step": self._adapter.step}
        if len(content.get("lr_schedulers") or ()) != len(schedules := self._adapter.parts().schedules):
            content["lr_schedulers"] = [each.scheduler.state_dict() for each in schedules]
        return content

    # Restoring.

    def load(self, content: State) -> None:
        """This comes before the script's start-up hooks."""
        self._content = content
        self._give_to_framework()
        self._weights = {name: each.to("cpu", copy=True) for name, each in tensors_of(self._module).items()}

    def _give_to_framework(self) -> None:
        if self._framework:
            given = dict(self._content)  # the script's hook may change it, as for fine-tuning
            if "state_dict" in given:
                given["state_dict"] = copy.copy(given["state_dict"])  # `.copy()` would drop the modules' versions
                for name in given[KEY]["new_weights"]:  # the model as built has no place for them, or another shape
                    given["state_dict"].pop(name, None)
            self._framework.take(self._fit.resume_point.path, given)

    def put_back(self) -> None:
        """Hooks may have initialised the weights, copied a teacher or added modules."""
        with torch.no_grad():
            for name, held in tensors_of(self._module).items():
                if is_dense(stored := self._weights.get(name)) and stored is not None and held.shape == stored.shape:
                    held.copy_(stored)

    def has_grown(self) -> bool:
        """Return whether training may have added or replaced modules. They come back with the script's state."""
        return False

    def check(self) -> None:
        """The weights have been put back for the last time."""
        self._weights = {}
        self._content.pop("state_dict", None)

    def optimizer_states(self) -> Iterator[State]:
        """Yield one for each optimizer, or none if they were loaded with the weights."""
        states = self._content.pop("optimizer_states", ())
        return iter(() if self._framework and self._framework.loads_optimizers else states)

    def gradients(self) -> Tensors:
        gradients, self._content = self._content[KEY]["gradients"], {}
        return dict(gradients)

    def _refuse(self, unmatched: set[str]) -> None:
        if unmatched and self._adapter.parts().is_strict:
            raise HpcjobsError(
                f"The model no longer matches its checkpoint, in {', '.join(sorted(unmatched)[:3])}. Restore the "
                f"model's code, {'set its strict_loading to False, ' * bool(self._framework)}or submit a new run."
            )


class Replicated(Storage):
    """Rank 0 saves what all ranks share, in one file.

    Frozen weights are left out while they are as the script built them, if its own hooks drop them or, without a
    framework, if they are most of the model, as under LoRA.
    """

    def __init__(self, fit: Fit, adapter: Adapter, memory: RankMemory) -> None:
        """This comes before the script's own checkpoint is loaded, as a resume does not load that again."""
        super().__init__(fit, adapter, memory)
        self._as_built = frozen_to_leave_out(adapter) if fit.frozen_as_built is None else fit.frozen_as_built

    def _backend(self, memory: RankMemory) -> Backend:
        return SingleFile(self._rank, self._fit.fits.store, self._fit.group, memory, lambda: self._module.parameters())

    def _unchanged(self, tensors: Tensors) -> dict[str, int]:
        now = _checksums({name: each for name, each in tensors.items() if name in self._as_built})
        return {name: checksum for name, checksum in now.items() if checksum == self._as_built[name]}

    def dump(self, gradients: Tensors) -> State:
        content, parts, tensors = super().dump(gradients), self._adapter.parts(), tensors_of(self._module)
        stored = content.get("state_dict", {})
        unchanged = self._unchanged({name: each for name, each in tensors.items() if name not in stored})
        left_out = {id(tensors[name]) for name in unchanged}  # tied weights have several names
        rest = {
            name: each.detach()
            for name, each in tensors.items()
            if id(each) not in left_out
            and not (is_dense(stored.get(name)) and stored[name].data_ptr() == each.data_ptr())
        }
        content["state_dict"], true_weights = (stored, rest) if self._framework else (rest, {})
        is_dropped = len(content.get("optimizer_states") or ()) != len(parts.optimizers)
        if is_gathered := any(map(is_zero_redundancy, parts.optimizers.values())):
            is_dropped = bool(self._fit.group.vote(is_dropped).result()[0])  # all ranks must gather it, or none
        if is_dropped:
            content["optimizer_states"] = list(map(self._whole_state, parts.optimizers.values()))
        if is_gathered and self._rank.on_gpu:
            torch.cuda.synchronize()  # torch returns while that state is still on its way to the host
        new = [name for name, each in tensors.items() if self._fit.script_state.is_new(each)]
        content[KEY] |= {"unchanged": unchanged, "true_weights": true_weights, "new_weights": new}
        return content

    def _whole_state(self, optimizer: Any) -> State:
        if not is_zero_redundancy(optimizer):
            return dict(optimizer.state_dict())
        optimizer.consolidate_state_dict()
        return dict(optimizer.state_dict()) if self._rank.number == 0 else {}

    def load(self, content: State) -> None:
        self._content = content
        self._give_to_framework()
        self._weights = {**content["state_dict"], **content[KEY].pop("true_weights")}

    def _unmatched(self) -> set[str]:
        tensors, stored = tensors_of(self._module), self._weights
        left_out = {id(tensors[name]) for name in self._content[KEY]["unchanged"] if name in tensors}
        missing = {name for name, each in tensors.items() if name not in stored and id(each) not in left_out}
        reshaped = {
            name for name, each in tensors.items() if getattr(stored.get(name), "shape", each.shape) != each.shape
        }
        extra = stored.keys() - tensors.keys()
        return missing | reshaped | (extra - self._module.state_dict().keys() if self._framework else extra)

    def has_grown(self) -> bool:
        return bool(self._content[KEY]["new_weights"] or self._unmatched())

    def check(self) -> None:
        self._refuse(self._unmatched())
        then, tensors = self._content[KEY]["unchanged"], tensors_of(self._module)
        now = self._unchanged({name: tensors[name] for name in then if name in tensors})
        if others := [name for name, checksum in then.items() if checksum not in (None, now.get(name))]:
            self._rank.lower(Reason.FROZEN_WEIGHT_DIFFERS, name=others[0])
        super().check()


class DeepSpeed(Storage):
    """Its engine saves and loads its own shards. It may leave out frozen weights only while they are as built."""

    def __init__(self, fit: Fit, adapter: Adapter, memory: RankMemory) -> None:
        super().__init__(fit, adapter, memory)
        self._frozen_as_built = self._frozen() if self._framework and self._framework.leaves_out_frozen else None

    def _frozen(self) -> dict[str, int]:
        frozen = {name for name, each in self._module.named_parameters() if not each.requires_grad}
        return _checksums({name: each for name, each in zero.local_weights(self._module).items() if name in frozen})

    @property
    def _engine(self) -> Any:
        return of_class("DeepSpeedEngine", self._adapter.parts().wrappers)[0]

    def _write(self, content: State, path: str) -> None:
        if self._framework:
            return self._framework.write(content, path)
        self._engine.save_checkpoint(path, tag="checkpoint")
        return torch.save(content, Path(path, OURS_IN_A_FOLDER)) if self._rank.number == 0 else None

    def _read(self, path: str) -> State:
        if not self._framework:  # the engine may not be there yet
            return dict(torch.load(Path(path, OURS_IN_A_FOLDER), map_location="cpu", weights_only=False))
        is_strict = self._adapter.parts().is_strict
        with zero.loadable(self._rank, self._fit.group, self._engine, Path(path), is_strict) as folder:
            return self._framework.read(str(folder))

    def dump(self, gradients: Tensors) -> State:
        content = super().dump(gradients if self._framework else {})
        has_changed = self._frozen_as_built is None or self._frozen() != self._frozen_as_built
        content[KEY]["has_frozen"] = bool(self._fit.group.vote(has_changed).result()[0])
        return content

    def load(self, content: State) -> None:
        self._content = content
        if self._framework:
            super().load(content)
            self._fit.script_state.partitioned = zero.partitioned_in(self._engine)

    def put_back(self) -> None:
        if self._framework:
            return super().put_back()
        with zero.loadable(self._rank, self._fit.group, self._engine, self._fit.resume_point.path) as folder:
            self._engine.load_checkpoint(str(folder), tag="checkpoint")
        self._fit.script_state.partitioned = zero.partitioned_in(self._engine)
        return None


class Split(Storage):
    """Each rank saves its own shards. A checkpoint without their forms is the framework's own, which loads it."""

    def _backend(self, memory: RankMemory) -> Backend:
        # It is slow to import, and older versions of torch lack what it needs.
        from hpcjobs.training.checkpoints.distributed import Distributed

        self._shards = (FlatShards if self._adapter.layout is Layout.FLAT else Shards)(self._adapter.parts)
        self._forms: State | None = None
        own = super()._backend(memory) if self._framework else None
        backend = Distributed(self._rank, self._fit.fits.store, self._fit.group, memory, own)
        self._fill_from, memory.keeps = backend.fill, memory.keeps and self._shards.loads_from_memory
        return backend

    def reshard(self) -> None:
        self._shards.reshard()

    def dump(self, gradients: Tensors) -> State:
        framework, shards, optimizers = self._framework, self._shards, self._adapter.parts().optimizers.values()
        if framework and framework.wants_one_file and self._fit.is_final:
            return super().dump(gradients)
        model, state_of = shards.model_state(), functools.cache(shards.optimizer_state)
        content = self._from_framework((dict(model), lambda each: dict(state_of(each))))
        content.pop("state_dict", None), content.pop("optimizer_states", None)
        rest = {f"optimizer_{number}": state_of(each) for number, each in enumerate(optimizers)}
        # One that is not yet summed over the ranks cannot be stored. A resume then reports that it differs.
        rest["gradients"] = {
            plain(name): each
            for name, each in gradients.items()
            if hasattr(each, "device_mesh") and not any(place.is_partial() for place in getattr(each, "placements", ()))
        }
        own = {name: each for name, each in gradients.items() if not hasattr(each, "device_mesh")}
        forms = pack((forms_of(model), forms_of(rest)), {})
        ours = {"forms": forms, "gradients": {}, "own_gradients": self._fit.group.gather(forms_of(own))}
        state = {shards.key: model, **rest, f"gradients_{self._rank.number}": own}
        return {**content, KEY: ours, SHARDS: state}

    def _fill(self, state: State) -> None:
        self._fill_from(self._fit.resume_point.path, state)

    def load(self, content: State) -> None:
        if "forms" not in content[KEY]:
            return super().load(content)
        self._content = content
        self._stored, self._forms = unpack(content[KEY]["forms"], {}, self._adapter.device)
        self._refuse(self._load_weights())
        return self._give_to_framework()

    def _load_weights(self) -> set[str]:
        """Return the names that the checkpoint lacks."""
        self.reshard()
        held = self._shards.model_state()
        self._fill(state := {self._shards.key: {name: held[name] for name in self._stored if name in held}})
        self._shards.set_model_state(held | state[self._shards.key])
        self._as_loaded = _checksums(tensors_of(self._module))
        return held.keys() - self._stored.keys()

    def put_back(self) -> None:
        """A copy of the shards may not fit, so they are read again if any rank's have changed."""
        self.reshard()
        if self._forms is None:
            super().put_back()
        elif self._fit.group.vote(_checksums(tensors_of(self._module)) != self._as_loaded).result()[0]:
            self._load_weights()

    def optimizer_states(self) -> Iterator[State]:
        if self._forms is None:
            return
        for number, optimizer in enumerate(self._adapter.parts().optimizers.values()):
            if (key := f"optimizer_{number}") in self._forms:
                yield self._shards.read_optimizer(optimizer, key, self._forms, self._fill, self._fit.resume_point.path)

    def gradients(self) -> Tensors:
        if self._forms is None:
            return super().gradients()
        by_rank, key = self._content[KEY]["own_gradients"], f"gradients_{self._rank.number}"
        has_own = len(by_rank) == self._rank.world_size and any(by_rank)
        own = self._shards.read(key, {key: by_rank[self._rank.number]}, self._fill) if has_own else {}
        split = self._shards.read("gradients", self._forms, self._fill) if self._forms["gradients"] else {}
        named = {name: split[plain(name)] for name, _ in self._module.named_parameters() if plain(name) in split}
        return super().gradients() | named | own


def frozen_to_leave_out(adapter: Adapter) -> dict[str, int]:
    """Return their checksums."""
    weights = {name: each for name, each in as_one(adapter.parts().modules).named_parameters() if is_dense(each)}
    frozen = {name: each for name, each in weights.items() if not each.requires_grad}
    is_most = 2 * sum(each.nbytes for each in frozen.values()) > sum(each.nbytes for each in weights.values())
    return _checksums(frozen if is_most or adapter.checkpointer else {})


def storage_for(fit: Fit, adapter: Adapter, memory: RankMemory) -> Storage:
    kinds = {Layout.REPLICATED: Replicated, Layout.DEEPSPEED: DeepSpeed, Layout.OWN: Storage}
    return kinds.get(adapter.layout, Split)(fit, adapter, memory)


def _checksums(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    return dict(zip(tensors, checksums(tensors.values()), strict=True))
