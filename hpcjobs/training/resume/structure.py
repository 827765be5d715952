"""Fingerprints of the modules and optimizers. A resume compares them with those at the save, and changes nothing.

What is not split over the ranks is stored once, so they also show whether the ranks had drifted apart.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hpcjobs.debug import ignoring
from hpcjobs.training.checkpoints import zero
from hpcjobs.training.resume.adapter import Adapter, Layout
from hpcjobs.training.resume.model import Model
from hpcjobs.training.resume.storage import tensors_of
from hpcjobs.training.resume.unwrapping import FSDP, is_zero_redundancy, of_class
from hpcjobs.training.values.checksums import checksums
from hpcjobs.training.values.tensors import is_dense, local_part


def fingerprints(adapter: Adapter, model: Model) -> dict[str, Any]:
    parts, found = adapter.parts(), {"torch's default dtype": str(torch.get_default_dtype()), **adapter.structure()}
    with ignoring(AttributeError, AssertionError):  # before torch 2.9, which raises either
        found["torch's precision of products"] = torch.backends.cuda.matmul.fp32_precision
    held: dict[str, list[Any]] = {name: [each] for name, each in model.own_shards().items()}
    is_split = adapter.layout is not Layout.REPLICATED
    is_flat = is_split and bool(of_class(FSDP, parts.wrappers))  # its state dict would gather the weights
    for label, module in parts.modules.items():
        if not is_split:
            found.update(_of_module(label, module))
        if adapter.layout is Layout.DEEPSPEED:
            weights = zero.local_weights(module)
        else:
            weights = (
                tensors_of(module) if is_flat else module.state_dict() if is_split else dict(module.named_parameters())
            )
        held |= {f"The weight {label}.{name}": [each] for name, each in weights.items()}
    optimizers = {name: stepping_part(each) for name, each in parts.optimizers.items()}
    if adapter.layout is Layout.DEEPSPEED:
        ours = of_class("DeepSpeedEngine", parts.wrappers)[0].optimizer
        optimizers = {"DeepSpeed's optimizer": getattr(ours, "optimizer", ours)}
    for name, optimizer in optimizers.items():
        held[f"{name}.state"] = list(_state_of(optimizer))
        found[name] = sum(len(getattr(optimizer, f"_optimizer_step_{when}_hooks", ())) for when in ("pre", "post"))
    if adapter.layout is not Layout.DEEPSPEED:
        held["The gradient"] = list(model.gradients().values())
    return found | _checksums_of(held)


def stepping_part(optimizer: Any) -> Any:
    return optimizer.optim if is_zero_redundancy(optimizer) else optimizer


def _state_of(optimizer: Any) -> Iterable[Any]:
    states = getattr(optimizer, "state", {}).values()
    return (each for state in states if isinstance(state, dict) for each in state.values())


def _checksums_of(held: dict[str, list[Any]]) -> dict[str, list[int]]:
    """A step's count may come back as another type, or on another device."""
    pairs = [(name, local) for name, some in held.items() for local in map(local_part, some) if is_dense(local)]
    pairs = [(name, each) for name, each in pairs if each.ndim or not name.endswith(".state")]
    found = defaultdict(list)
    for (name, _), checksum in zip(pairs, checksums(each for _, each in pairs), strict=True):
        found[name].append(checksum)
    return {name: sorted(each) for name, each in found.items()}


def _of_module(label: str, module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name, part in module.named_modules():
        kind = getattr(type(part), "cls_to_become", None) or type(part)  # a lazy module changes its class
        yield f"{label}.{name}".rstrip("."), (kind.__name__, part.training)
    weights = {name: each for name, each in module.named_parameters() if is_dense(each) and each.numel()}
    sharing = defaultdict(list)
    for name, weight in weights.items():
        sharing[weight.data_ptr()].append(name)
    for name, weight in weights.items():
        hooks = len(weight._backward_hooks or ())
        numbers = {key: each for key, each in vars(weight).items() if type(each) in (int, float)}
        yield f"{label}.{name}", (str(weight.dtype), sharing[weight.data_ptr()][0], hooks, numbers)
