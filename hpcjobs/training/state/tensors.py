"""Which tensors can be copied and compared element by element."""

from typing import Any

import torch

_SUBCLASSES_THAT_ARE_NOT = ("torch.distributed", "torch._subclasses", "torch.nn.parameter")


def is_dense(value: Any) -> bool:
    """Sparse, quantized, nested and meta tensors are not, nor are DTensors and the shards that FSDP has freed."""
    if not isinstance(value, torch.Tensor):
        return False
    cls = type(value)
    if cls not in (torch.Tensor, torch.nn.Parameter) and (
        cls.__module__.startswith(_SUBCLASSES_THAT_ARE_NOT) or cls.__torch_dispatch__ != torch.Tensor.__torch_dispatch__
    ):
        return False
    if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
        return False
    return value.untyped_storage().nbytes() > 0 or value.numel() == 0
