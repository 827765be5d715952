"""The pickle of a torch archive, apart from its tensors' bytes, so that we choose how those are copied.

`torch.save` can only write both. What is pickled here is the same, and `torch.load` reads it.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch

PICKLE = "data.pkl"


def record_of(number: int) -> str:
    """Return the name, in an archive, of the pickle's storage with this number."""
    return f"data/{number}"


def bytes_in(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


# A class that is defined in a function is a reference cycle, which would keep a device's memory until it is collected.
class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, torch.serialization.DEFAULT_PROTOCOL)
        self._numbers: dict[int, tuple[int, torch.dtype]] = {}
        self.storages: list[torch.UntypedStorage] = []

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) is torch.TypedStorage:
            storage, kind, dtype = thing._untyped_storage, getattr(torch, thing._pickle_storage_type()), thing.dtype
        elif type(thing) is torch.UntypedStorage:
            storage, kind, dtype = thing, torch.UntypedStorage, torch.uint8
        else:
            return None
        number, first_dtype = self._numbers.setdefault(storage._cdata, (len(self.storages), dtype))
        if first_dtype != dtype:
            raise pickle.PicklingError("tensors of different types share their memory")
        if number == len(self.storages):
            self.storages.append(storage)
        return "storage", kind, str(number), "cpu", storage.nbytes() // dtype.itemsize


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, read: Callable[[str], torch.Tensor]) -> None:
        super().__init__(file)
        self._read, self._loaded = read, dict[str, Any]()

    def find_class(self, module: str, name: str) -> Any:
        is_typed = module == "torch" and name.endswith("Storage")
        return torch.serialization.StorageType(name) if is_typed else super().find_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        _, kind, number, *_ = reference
        if number not in self._loaded:
            dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
            storage = self._read(record_of(number)).untyped_storage()
            self._loaded[number] = torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
        return self._loaded[number]


def dumps(content: Any) -> tuple[bytes, list[torch.UntypedStorage]]:
    """Return the pickle, and the storages that it refers to by number. They are not copied."""
    pickler = _Pickler(pickled := io.BytesIO())
    pickler.dump(content)
    return pickled.getvalue(), pickler.storages


def loads(pickled: bytes | bytearray, read: Callable[[str], torch.Tensor]) -> Any:
    """`read` returns a record's bytes."""
    return _Unpickler(io.BytesIO(pickled), read).load()
