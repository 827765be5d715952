"""Pack a rank's own state into one byte tensor.

So packed, NumPy state and the like do not stop a checkpoint from loading with `weights_only`.
"""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch


def pack(state: Any, live: Mapping[str, Any]) -> torch.Tensor:
    """`live` are objects that the next process makes anew. They are stored by name, not by value."""
    names = {id(thing): name for name, thing in live.items()}
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            if isinstance(thing, torch.Tensor):
                tensors.append(thing.detach().to("cpu", copy=True))
                return len(tensors) - 1, thing.is_cuda
            return names.get(id(thing))

    structure, packed = io.BytesIO(), io.BytesIO()
    Pickler(structure).dump(state)
    torch.save((structure.getvalue(), tensors), packed)
    return torch.frombuffer(bytearray(packed.getvalue()), dtype=torch.uint8)


def unpack(packed: torch.Tensor, live: Mapping[str, Any], device: torch.device) -> Any:
    structure, tensors = torch.load(io.BytesIO(packed.cpu().numpy().tobytes()), weights_only=False)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            if isinstance(reference, str):
                return live.get(reference)
            index, was_on_device = reference
            return tensors[index].to(device) if was_on_device else tensors[index]

    return Unpickler(io.BytesIO(structure)).load()
