"""Which tensors can be copied and compared element by element."""

from typing import Any

import torch


def is_dense(value: Any) -> bool:
    """Sparse, quantized, nested and meta tensors are not, nor are subclasses such as DTensor."""
    is_ordinary = type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and has_plain_storage(value)


def has_plain_storage(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
