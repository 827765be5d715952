"""Checksums of all the bits of arrays, at about the speed at which they can be read. A GPU's are summed on it."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

# Sums along both sides of a block of words also show swaps. They take half of a CRC's time. xxhash is as quick, but a
# compiled library cannot be lent to another Python.
_ROW = 4096  # bytes
_IN_CACHE = 1 << 22
_AT_ONCE_ON_A_GPU = 1 << 26  # its sums take twice that of the device's memory


def bytes_of(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if isinstance(array, torch.Tensor):
        return _flat(array).cpu().numpy()
    return np.frombuffer(array, np.uint8)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)


def checksum(array: Any) -> int:
    return checksums([array])[0]


def checksums(arrays: Iterable[Any]) -> list[int]:
    """All are asked for before any is read, so a device is waited for only once."""
    found = [_sums_on_gpu(each) if getattr(each, "is_cuda", False) else _on_host(each) for each in arrays]
    if any(isinstance(each, list) for each in found):
        torch.cuda.synchronize()
    return [each if isinstance(each, int) else _crc(part.numpy() for part in each) for each in found]


def _crc(parts: Iterable[np.ndarray]) -> int:
    crc = 0
    for part in parts:
        crc = zlib.crc32(part.data, crc)
    return crc


def _in_memory_order(array: Any) -> Any:
    """A large transposed array, such as a table's columns, then needs no copy."""
    if getattr(array, "nbytes", 0) < _IN_CACHE:
        return array
    if isinstance(array, torch.Tensor):
        return array.detach().permute(sorted(range(array.ndim), key=array.stride, reverse=True))
    return array.T if isinstance(array, np.ndarray) and array.flags.f_contiguous else array


def _on_host(array: Any) -> int:
    data, parts, start = bytes_of(_in_memory_order(array)), [], 0
    while (size := min(_IN_CACHE, (len(data) - start - 4) // _ROW * _ROW)) > 16 * _ROW:
        # The columns are half a word off. Otherwise an even number of changes of a word's top bit would cancel out.
        rows, columns = (data[start + shift :][:size].view(np.uint64).reshape(-1, _ROW // 8) for shift in (0, 4))
        parts += [rows.sum(axis=1), columns.sum(axis=0)]
        start += size
    return _crc([*parts, data[start:]])


def _sums_on_gpu(tensor: torch.Tensor) -> list[torch.Tensor]:
    data = _flat(_in_memory_order(tensor))
    data = data.clone() if data.storage_offset() % 4 else data
    end = len(data) // _ROW * _ROW if len(data) > 4 * _ROW else 0
    blocks = [each.view(torch.int32).view(-1, _ROW // 4) for each in data[:end].split(_AT_ONCE_ON_A_GPU)] if end else []
    parts = [each.sum(dim=way, dtype=torch.int64) for each in blocks for way in (0, 1)]
    return [each.to("cpu", non_blocking=True) for each in (*parts, data[end:])]
