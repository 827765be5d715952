"""The model and optimizers of Lightning's FSDP and model-parallel strategies, as the `Shards` of a checkpoint."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hpcjobs.errors import HpcjobsError
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a, package_of, scripts_callbacks
from hpcjobs.libraries.patching import temporarily
from hpcjobs.libraries.versions import release
from hpcjobs.training.checkpoint.formats import KEY
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.state.kinds import is_scripts_module
from hpcjobs.training.state.packing import pack, unpack
from hpcjobs.training.state.tensors import replace_leaves

State = dict[str, Any]
_OLDEST_TORCH = (2, 7)  # the first to cache plans
_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.")  # torch leaves them out of a checkpoint's names
_TENSOR = "hpcjobs tensor"


def data_rank(trainer: Trainer) -> int:
    """Under tensor parallelism, several ranks work on the same batch."""
    strategy: Any = trainer.strategy
    is_parallel = is_a(strategy, "ModelParallelStrategy")
    return int(strategy.distributed_sampler_kwargs["rank"] if is_parallel else os.environ.get("RANK", 0))


def shards_of(trainer: Trainer) -> "Fsdp | None":
    """Return None for other strategies, and for a subclass that saves or loads in a way of its own.

    So it does for a script that asks for one file and has hooks on it, which expect whole tensors.
    """
    strategy = trainer.strategy
    for name, kind in (("ModelParallelStrategy", ModelParallel), ("FSDPStrategy", Fsdp)):
        if is_a(strategy, name) and release(torch.__version__) >= _OLDEST_TORCH:
            base = resolve(package_of(trainer), f"strategies.{name}")
            if all(
                getattr(type(strategy), each) is getattr(base, each) for each in ("save_checkpoint", "load_checkpoint")
            ):
                shards = kind(trainer)
                return None if shards.wants_one_file and _has_save_hooks(trainer) else shards
    return None


def _has_save_hooks(trainer: Trainer) -> bool:
    owners = (trainer.lightning_module, *scripts_callbacks(trainer).values())
    return any(is_scripts_module(getattr(each.on_save_checkpoint, "__module__", None)) for each in owners)


class Fsdp:
    """Lightning gives the shards, and loads them."""

    loads_from_memory = False
    _MODEL = "model"

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.wants_one_file: bool = vars(trainer.strategy)["_state_dict_type"] == "full"

    def dumping(self) -> contextlib.AbstractContextManager[None]:
        """While this is on, Lightning's checkpoint has each rank's shards."""
        return temporarily(self._trainer.strategy, "_state_dict_type", "sharded")

    def take_out(self, content: State) -> State:
        optimizers = {f"optimizer_{number}": each for number, each in enumerate(content.pop("optimizer_states", ()))}
        return {self._MODEL: content.pop("state_dict"), **optimizers}

    def load(self, rest: State, fill: Callable[[State], None]) -> bool:
        return False

    def load_optimizers(self) -> None:
        """This follows the return of the parameter groups that training had added."""


class ModelParallel(Fsdp):
    """Lightning's own would copy each shard to new host memory, and make a step with an optimizer that has no state."""

    loads_from_memory = True
    _MODEL = "state_dict"

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.wants_one_file = not vars(trainer.strategy)["_save_distributed_checkpoint"]
        self._model: State = {}  # from `dumping` to `take_out`
        self._loaded: list[State] = []  # from `load` to `load_optimizers`

    @contextlib.contextmanager
    def dumping(self) -> Iterator[None]:
        strategy = self._trainer.strategy
        self._model = self._model_state()
        with (
            temporarily(strategy, "lightning_module_state_dict", lambda: dict(self._model)),
            temporarily(strategy, "optimizer_state", self._optimizer_state),
        ):
            yield

    def _model_state(self) -> State:
        return {_plain(name): each for name, each in self._trainer.lightning_module.state_dict().items()}

    def _weights(self) -> dict[str, torch.nn.Parameter]:
        return {_plain(name): each for name, each in self._trainer.lightning_module.named_parameters()}

    def _optimizer_state(self, optimizer: Any) -> State:
        """Return its state dict, with the weights' names in place of their numbers."""
        known = {id(each): name for name, each in self._weights().items()}
        own = (each for group in optimizer.param_groups for each in group["params"])
        names = [known.get(id(each), f"outside the model {number}") for number, each in enumerate(own)]
        return _renamed(optimizer.state_dict(), names.__getitem__)

    def take_out(self, content: State) -> State:
        """The script's on_save_checkpoint may have dropped or replaced some of it, to keep its own files small."""
        content.pop("state_dict", None), content.pop("optimizer_states", None)
        model, self._model = self._model, {}
        others = {
            f"optimizer_{number}": self._optimizer_state(each) for number, each in enumerate(self._trainer.optimizers)
        }
        # One that is not yet summed over the ranks cannot be stored. A resume then reports that it differs.
        others["gradients"] = {
            _plain(name): each
            for name, each in content[KEY]["gradients"].items()
            if not any(placement.is_partial() for placement in getattr(each, "placements", ()))
        }
        # An optimizer makes its state as it steps, so the next process has only this to go by.
        content[KEY] |= {"gradients": {}, "forms": pack(replace_leaves((model, others), _form_of), {})}
        return {self._MODEL: model, **others}

    def load(self, rest: State, fill: Callable[[State], None]) -> bool:
        if "forms" not in rest[KEY]:
            return False
        module, device = self._trainer.lightning_module, self._trainer.strategy.root_device
        stored, forms = unpack(rest[KEY]["forms"], {}, device)
        held, model, weights = module.state_dict(), self._model_state(), self._weights()
        if (unmatched := sorted(model.keys() - stored.keys())) and module.strict_loading:
            raise HpcjobsError(
                f"The model no longer matches its checkpoint, in {', '.join(unmatched[:3])}. Restore the model's "
                "code, set its strict_loading to False, or submit a new run."
            )
        # What the start-up hooks add has no place yet. A distributed one is left out, and the resume reports it.
        added = {
            name: _empty(stored[name], {}, device) for name in stored.keys() - model.keys() if _is_plain(stored[name])
        }
        state = {self._MODEL: {name: model[name] for name in stored if name in model} | added}
        state |= _empty(forms, weights, device)
        fill(state)
        loaded = state.pop(self._MODEL)
        module.load_state_dict({name: loaded.get(_plain(name), each) for name, each in held.items()})
        rest[KEY]["added_weights"] = added
        gradients = state.pop("gradients")
        named = (name for name, _ in module.named_parameters())
        rest[KEY]["gradients"] = {name: gradients[_plain(name)] for name in named if _plain(name) in gradients}
        self._loaded = list(state.values())
        return True

    def load_optimizers(self) -> None:
        loaded, self._loaded = self._loaded, []
        for optimizer, state in zip(self._trainer.optimizers, loaded, strict=False):
            names = [name for group in state["param_groups"] for name in group["params"]]
            optimizer.load_state_dict(_renamed(state, {name: number for number, name in enumerate(names)}.__getitem__))


def _plain(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def _renamed(state: State, rename: Callable[[Any], Any]) -> State:
    return {
        **state,
        "state": {rename(key): each for key, each in state["state"].items()},
        "param_groups": [{**each, "params": list(map(rename, each["params"]))} for each in state["param_groups"]],
    }


def _form_of(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return {_TENSOR: (leaf.shape, leaf.dtype, getattr(leaf, "placements", None), leaf.device.type == "cpu")}


def _is_plain(form: Any) -> bool:
    return isinstance(form, dict) and _TENSOR in form and form[_TENSOR][2] is None


def _empty(forms: Any, weights: dict[str, Any], device: torch.device, weight: Any = None) -> Any:
    """Return a state with an empty tensor for each form, split as the weight under whose name it is."""
    if type(forms) in (list, tuple):
        return type(forms)(_empty(each, weights, device, weight) for each in forms)
    if not isinstance(forms, dict):
        return forms
    if _TENSOR not in forms:
        return {
            key: _empty(each, weights, device, weights.get(key) if weight is None else weight)
            for key, each in forms.items()
        }
    shape, dtype, placements, is_on_host = forms[_TENSOR]
    if placements is None or not hasattr(weight, "device_mesh"):
        return torch.empty(shape, dtype=dtype, device="cpu" if is_on_host else device)
    if shape == weight.shape:
        return torch.empty_like(weight, dtype=dtype, requires_grad=False)
    return torch.distributed.tensor.empty(shape, dtype=dtype, device_mesh=weight.device_mesh, placements=placements)
