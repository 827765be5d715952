"""Copy a checkpoint out of the way of training, so that it can be written while training goes on."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from hpcjobs.node.cgroups import available_bytes
from hpcjobs.training.state.tensors import is_dense


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if is_dense(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)


class StagingBuffers:
    """Keeps its buffers from one save to the next: faulting in new memory costs more than the copy."""

    def __init__(self) -> None:
        self._buffers: list[torch.Tensor] = []

    def has_room_for(self, checkpoint: dict[str, Any]) -> bool:
        # Pinned memory comes in powers of two, so it may take up to twice its size.
        needed = sum(tensor.nbytes * (1 + tensor.is_cuda) for tensor in _tensors(checkpoint))
        needed -= sum(buffer.nbytes * (1 + buffer.is_pinned()) for buffer in self._buffers)
        return needed < 0.8 * available_bytes()

    def copy_of(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return a deep copy. It is valid until the next call."""
        spare: dict[Any, list[torch.Tensor]] = {}
        for buffer in self._buffers:
            spare.setdefault(_form(buffer), []).append(buffer)
        copies: dict[Any, torch.Tensor] = {}
        memo: dict[int, Any] = {}
        for tensor in _tensors(checkpoint):
            # Tied weights are distinct tensors over the same memory, and stay tied in the copy.
            view = (tensor.device, tensor.data_ptr(), _form(tensor))
            if view not in copies:
                reusable = spare.get(_form(tensor))
                buffer = reusable.pop() if reusable else _new_buffer(tensor)
                copies[view] = buffer.copy_(tensor.detach())
            memo[id(tensor)] = copies[view]
        self._buffers = list(copies.values())
        return copy.deepcopy(checkpoint, memo)


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _new_buffer(like: torch.Tensor) -> torch.Tensor:
    # This keeps the strides: an optimizer's state must come back in its parameter's memory format.
    return torch.empty_like(like, device="cpu", pin_memory=like.is_cuda)
