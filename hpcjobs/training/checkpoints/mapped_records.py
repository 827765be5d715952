"""A memory checkpoint's tensors, used where they lie. New memory for them would cost twenty times their copy."""

import ctypes
import mmap
import weakref
from typing import Any

import torch

from hpcjobs.node.memory_slots import Buffer

_SMALLEST_MAPPED = 1 << 20
_MAP_FIXED, _MADV_POPULATE_READ = 0x10, 22
# Python's own mmap takes a descriptor for each mapping, and cannot replace one.
_libc, _range = ctypes.CDLL(None), (ctypes.c_void_p, ctypes.c_size_t)
_libc.mmap.restype, _libc.mmap.argtypes = ctypes.c_ssize_t, (*_range, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes, _libc.madvise.argtypes = _range, (*_range, ctypes.c_int)


def _map(address: int | None, size: int, flags: int = 0, descriptor: int = -1, offset: int = 0) -> int:
    found: int = _libc.mmap(
        address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | flags, descriptor, offset
    )
    if found == -1:
        raise MemoryError("there is no memory for the checkpoint's tensors")
    return found


class MappedRecords:
    """A write to such a tensor does not reach the slot, but a write to the slot reaches it, until `detach`."""

    def __init__(self) -> None:
        self._in_use: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def read(self, buffer: Buffer, offset: int, nbytes: int) -> torch.Tensor:
        if nbytes < _SMALLEST_MAPPED or offset + nbytes > buffer.size:
            return read_tensor(buffer, offset, nbytes)
        size = (before := offset % mmap.PAGESIZE) + nbytes
        address = _map(None, size, 0, buffer.descriptor, offset - before)
        _libc.madvise(address, size, _MADV_POPULATE_READ)
        self._in_use[address] = memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, _libc.munmap, address, size).atexit = False
        return torch.frombuffer(memory, dtype=torch.uint8, offset=before)

    def detach(self) -> None:
        """Give those that are still in use, as an optimizer's on a CPU are, memory of their own at the same address."""
        for address, memory in list(self._in_use.items()):
            content = memory.raw
            _map(address, len(content), mmap.MAP_ANONYMOUS | _MAP_FIXED)
            ctypes.memmove(address, content, len(content))
        self._in_use.clear()


def read_tensor(buffer: Buffer, offset: int, nbytes: int) -> torch.Tensor:
    """Return bytes of a buffer, in memory of their own."""
    tensor = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
    buffer.read_into(tensor.numpy().data, offset)
    return tensor
