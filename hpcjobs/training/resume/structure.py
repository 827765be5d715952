"""Fingerprints of the modules and optimizers. A resume compares them with those at the save, and changes nothing.

What is not split over the ranks is stored once, so they also show whether the ranks had drifted apart.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hpcjobs.training.resume.adapter import Adapter, Layout
from hpcjobs.training.resume.model import Model
from hpcjobs.training.resume.storage import tensors_of
from hpcjobs.training.resume.unwrapping import FSDP, is_zero_redundancy, of_class
from hpcjobs.training.values.tensors import is_dense, local_part, samples_of


def fingerprints(adapter: Adapter, model: Model) -> dict[str, Any]:
    parts, found = adapter.parts(), {"torch's default dtype": str(torch.get_default_dtype()), **adapter.structure()}
    optimizers = {name: stepping_part(each) for name, each in parts.optimizers.items()}
    if adapter.layout is Layout.DEEPSPEED:
        return found
    if adapter.layout is Layout.REPLICATED:
        for name, module in parts.modules.items():
            found.update(_of_module(name, module))
        for name, optimizer in optimizers.items():
            held = [each for each in _state_of(optimizer) if is_dense(each) and each.ndim]
            hooks = sum(len(getattr(optimizer, f"_optimizer_step_{when}_hooks", ())) for when in ("pre", "post"))
            found[name] = sorted({str(each.dtype) for each in held}), hooks
            found[f"{name}.state"] = sorted(samples_of(held))
        return found | {"The gradient": samples_of(filter(is_dense, model.gradients().values()))}
    is_flat = bool(of_class(FSDP, parts.wrappers))  # its state dict would gather the weights
    shards: dict[str, list[Any]] = {name: [each] for name, each in model.own_shards().items()}
    for label, module in parts.modules.items():
        weights = tensors_of(module) if is_flat else module.state_dict()
        shards |= {f"{label}.{name}": [each] for name, each in weights.items()}
    shards |= {name: list(_state_of(each)) for name, each in optimizers.items()}
    return found | _of_shards(shards | {"The gradient": list(model.gradients().values())})


def stepping_part(optimizer: Any) -> Any:
    return optimizer.optim if is_zero_redundancy(optimizer) else optimizer


def _state_of(optimizer: Any) -> Iterable[Any]:
    return (each for state in optimizer.state.values() if isinstance(state, dict) for each in state.values())


def _of_shards(held: dict[str, list[Any]]) -> dict[str, list[str]]:
    pairs = [(name, local) for name, some in held.items() for local in map(local_part, some) if is_dense(local)]
    samples = defaultdict(list)
    for (name, _), sample in zip(pairs, samples_of(local for _, local in pairs), strict=True):
        samples[name].append(sample)
    return {name: sorted(each) for name, each in samples.items()}


def _of_module(label: str, module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    for name, part in module.named_modules():
        kind = getattr(type(part), "cls_to_become", None) or type(part)  # a lazy module changes its class
        yield f"{label}.{name}".rstrip("."), (kind.__name__, part.training)
    weights = {name: each for name, each in module.named_parameters() if is_dense(each) and each.numel()}
    sharing = defaultdict(list)
    for name, weight in weights.items():
        sharing[weight.data_ptr()].append(name)
    for (name, weight), sample in zip(weights.items(), samples_of(weights.values()), strict=True):
        hooks = len(weight._backward_hooks or ())
        numbers = {key: each for key, each in vars(weight).items() if type(each) in (int, float)}
        yield f"{label}.{name}", (str(weight.dtype), sample, sharing[weight.data_ptr()][0], hooks, numbers)
