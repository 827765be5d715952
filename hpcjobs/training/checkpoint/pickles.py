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


def dumps(content: Any) -> tuple[bytes, list[torch.UntypedStorage]]:
    """Return the pickle, and the storages that it refers to by number. They are not copied."""
    numbers: dict[int, tuple[int, torch.dtype]] = {}
    storages: list[torch.UntypedStorage] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: Any) -> Any:
            if type(thing) is torch.TypedStorage:
                storage, kind, dtype = thing._untyped_storage, getattr(torch, thing._pickle_storage_type()), thing.dtype
            elif type(thing) is torch.UntypedStorage:
                storage, kind, dtype = thing, torch.UntypedStorage, torch.uint8
            else:
                return None
            number, first_dtype = numbers.setdefault(storage._cdata, (len(storages), dtype))
            if first_dtype != dtype:
                raise pickle.PicklingError("tensors of different types share their memory")
            if number == len(storages):
                storages.append(storage)
            return "storage", kind, str(number), "cpu", storage.nbytes() // dtype.itemsize

    Pickler(pickled := io.BytesIO(), torch.serialization.DEFAULT_PROTOCOL).dump(content)
    return pickled.getvalue(), storages


def loads(pickled: bytes | bytearray, read: Callable[[str], torch.Tensor]) -> Any:
    """`read` returns a record's bytes."""
    loaded: dict[str, Any] = {}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_typed = module == "torch" and name.endswith("Storage")
            return torch.serialization.StorageType(name) if is_typed else super().find_class(module, name)

        def persistent_load(self, reference: Any) -> Any:
            _, kind, number, *_ = reference
            if number not in loaded:
                dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
                storage = read(record_of(number)).untyped_storage()
                loaded[number] = torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
            return loaded[number]

    return Unpickler(io.BytesIO(pickled)).load()
