"""Pack a rank's own state into one byte tensor.

So packed, NumPy state and the like do not stop a checkpoint from loading with `weights_only`.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hpcjobs.training.values import rng, secrets
from hpcjobs.training.values.checksums import bytes_of
from hpcjobs.training.values.tensors import is_dense

_LARGE = 1 << 16  # bytes
_PLAIN = frozenset({int, float, bool, tuple, type(None)})
_RAW = "raw"


def key_by_content(tensor: torch.Tensor) -> str:
    content = hashlib.sha1(bytes_of(tensor).data, usedforsecurity=False).hexdigest()
    return f"{content} {tensor.dtype} {tuple(tensor.shape)} {tensor.stride()}"


# A class that is defined in a function is a reference cycle, which would keep a device's memory until it is collected.
class _Packer(pickle.Pickler):
    def __init__(
        self,
        file: io.BytesIO,
        live: Mapping[str, Any],
        large: dict[str, torch.Tensor] | None,
        key_of: Callable[[torch.Tensor], str],
    ) -> None:
        super().__init__(file)
        self._names, self._large, self._key_of = {id(thing): name for name, thing in live.items()}, large, key_of
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) in _PLAIN:  # most are, and this is called for each
            return None
        if type(thing) in secrets.TEXTS:
            return secrets.reference_to(thing)
        if self._large is not None and type(thing) is torch.Tensor and is_dense(thing) and thing.nbytes >= _LARGE:
            is_view = thing.untyped_storage().nbytes() > thing.nbytes  # torch would save all that it is a part of
            self._large[key := self._key_of(thing)] = thing.detach().clone() if is_view else thing.detach()
            return key, _place_of(thing)
        if type(thing) is torch.Tensor and is_dense(thing) and thing.numel() and thing.is_contiguous():
            return (
                _RAW,
                bytes_of(thing).tobytes(),
                thing.dtype,
                tuple(thing.shape),
                _place_of(thing),
            )  # torch.save is slow
        if isinstance(thing, torch.Tensor):
            self.tensors.append(thing.detach().to("cpu", copy=True))
            return len(self.tensors) - 1, _place_of(thing)
        return self._names.get(id(thing))


def _place_of(tensor: torch.Tensor) -> bool | str:
    """True is the rank's own GPU, whichever that is in the next attempt. A rank with several names the one."""
    return str(tensor.device) if tensor.is_cuda and rng.has_several_gpus() else tensor.is_cuda


class _Unpacker(pickle.Unpickler):
    def __init__(
        self, packed: torch.Tensor, live: Mapping[str, Any], device: torch.device, large: Mapping[str, torch.Tensor]
    ) -> None:
        structure, self._tensors = torch.load(io.BytesIO(packed.cpu().numpy().tobytes()), weights_only=False)
        super().__init__(io.BytesIO(structure))
        self._live, self._device, self._large = live, device, large

    def persistent_load(self, reference: Any) -> Any:
        if isinstance(reference, str):
            return self._live.get(reference)
        if reference[0] == secrets.SECRET:
            return secrets.text_for(*reference[1:])
        if reference[0] == _RAW:
            _, raw, dtype, shape, place = reference
            tensor = torch.frombuffer(bytearray(raw), dtype=dtype).view(shape)
            return tensor.to(self._device_for(place), copy=True)
        index, place = reference
        if isinstance(index, str):  # equal tensors were stored once, but are not one
            return self._large[index].to(self._device_for(place), copy=True)
        return self._tensors[index].to(self._device_for(place))

    def _device_for(self, place: bool | str) -> torch.device:
        if isinstance(place, str) and rng.has_several_gpus() and torch.device(place).index < torch.cuda.device_count():
            return torch.device(place)
        return self._device if place else torch.device("cpu")


def pack(
    state: Any,
    live: Mapping[str, Any],
    large: dict[str, torch.Tensor] | None = None,
    key_of: Callable[[torch.Tensor], str] = lambda tensor: str(id(tensor)),
) -> torch.Tensor:
    """`live` are objects that the next process makes anew. They are stored by name, not by value.

    Large tensors go to `large`, uncopied, so that they are written like weights.
    """
    packer, packed = _Packer(structure := io.BytesIO(), live, large, key_of), io.BytesIO()
    packer.dump(state)
    torch.save((structure.getvalue(), packer.tensors), packed)
    return torch.frombuffer(bytearray(packed.getvalue()), dtype=torch.uint8)


def unpack(
    packed: torch.Tensor, live: Mapping[str, Any], device: torch.device, large: Mapping[str, torch.Tensor] | None = None
) -> Any:
    return _Unpacker(packed, live, device, large or {}).load()
