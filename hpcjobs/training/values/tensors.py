"""Which tensors can be copied and compared element by element."""

from collections.abc import Callable
from typing import Any

import torch

_SUBCLASSES_THAT_ARE_NOT = ("torch.distributed", "torch._subclasses", "torch.nn.parameter")


def is_dense(value: Any) -> bool:
    """Sparse, quantized, nested and meta tensors are not, nor are DTensors and the shards that FSDP has freed."""
    if not issubclass(cls := type(value), torch.Tensor):
        return False
    if cls not in (torch.Tensor, torch.nn.Parameter) and (
        cls.__module__.startswith(_SUBCLASSES_THAT_ARE_NOT) or cls.__torch_dispatch__ != torch.Tensor.__torch_dispatch__
    ):
        return False
    if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
        return False
    try:
        return value.untyped_storage().nbytes() > 0 or value.numel() == 0
    except RuntimeError:  # an output of a compiled CUDA graph, which the next replay has taken back
        return False


def local_part(value: Any) -> Any:
    """Return this rank's share of a tensor that is split over the ranks, uncopied. Anything else stays as it is."""
    if type(value) in (torch.Tensor, torch.nn.Parameter) or not isinstance(value, torch.Tensor):
        return value
    if hasattr(value, "to_local"):
        with torch.no_grad():
            return value.to_local()
    if hasattr(value, "local_shards"):  # FSDP gives a rank one at most
        return next((each.tensor for each in value.local_shards()), torch.empty(0, dtype=value.dtype))
    return value


def replace_leaves(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Return nested dicts, lists and tuples anew."""
    if isinstance(value, dict):
        return {key: replace_leaves(item, replace) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replace_leaves(item, replace) for item in value)
    return replace(value)


def statistics_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers that a state dict holds, such as batch norm's."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, part in module.named_modules()
        for name, buffer in part.named_buffers(recurse=False)
        if name not in part._non_persistent_buffers_set
    }
