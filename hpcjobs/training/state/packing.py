"""Pack a rank's own state into one byte tensor.

So packed, NumPy state and the like do not stop a checkpoint from loading with `weights_only`.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hpcjobs.training.state import secrets
from hpcjobs.training.state.digests import bytes_of
from hpcjobs.training.state.tensors import is_dense

_LARGE = 1 << 16  # bytes
_PLAIN = (int, float, bool, tuple, type(None))


def key_by_content(tensor: torch.Tensor) -> str:
    content = hashlib.sha1(bytes_of(tensor).data, usedforsecurity=False).hexdigest()
    return f"{content} {tensor.dtype} {tuple(tensor.shape)} {tensor.stride()}"


def pack(
    state: Any,
    live: Mapping[str, Any],
    large: dict[str, torch.Tensor] | None = None,
    key_of: Callable[[torch.Tensor], str] = lambda tensor: str(id(tensor)),
) -> torch.Tensor:
    """`live` are objects that the next process makes anew. They are stored by name, not by value.

    Large tensors go to `large`, uncopied, so that they are written like weights.
    """
    names = {id(thing): name for name, thing in live.items()}
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            if type(thing) in _PLAIN:  # most are, and this is called for each
                return None
            if type(thing) in secrets.TEXTS:
                return secrets.reference_to(thing)
            if large is not None and type(thing) is torch.Tensor and is_dense(thing) and thing.nbytes >= _LARGE:
                is_view = thing.untyped_storage().nbytes() > thing.nbytes  # torch would save all that it is a part of
                large[key := key_of(thing)] = thing.detach().clone() if is_view else thing.detach()
                return key, thing.is_cuda
            if isinstance(thing, torch.Tensor):
                tensors.append(thing.detach().to("cpu", copy=True))
                return len(tensors) - 1, thing.is_cuda
            return names.get(id(thing))

    structure, packed = io.BytesIO(), io.BytesIO()
    Pickler(structure).dump(state)
    torch.save((structure.getvalue(), tensors), packed)
    return torch.frombuffer(bytearray(packed.getvalue()), dtype=torch.uint8)


def unpack(
    packed: torch.Tensor, live: Mapping[str, Any], device: torch.device, large: Mapping[str, torch.Tensor] | None = None
) -> Any:
    structure, tensors = torch.load(io.BytesIO(packed.cpu().numpy().tobytes()), weights_only=False)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            if isinstance(reference, str):
                return live.get(reference)
            if reference[0] == secrets.SECRET:
                return secrets.text_for(*reference[1:])
            index, was_on_device = reference
            if isinstance(index, str):  # equal tensors were stored once, but are not one
                return (large or {})[index].to(device if was_on_device else "cpu", copy=True)
            return tensors[index].to(device) if was_on_device else tensors[index]

    return Unpickler(io.BytesIO(structure)).load()
