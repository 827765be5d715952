"""Short fingerprints of batches and states, to tell whether two are the same bit for bit."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from hpcjobs.training.state.tensors import has_plain_storage


def digest(value: Any) -> str:
    hasher = hashlib.blake2b(digest_size=8)
    for piece in _pieces(value):
        hasher.update(piece)
    return hasher.hexdigest()


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        if has_plain_storage(value):
            yield value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray):
        yield from _pieces(value.tolist()) if value.dtype == object else [value.tobytes()]
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _pieces((key, value[key]))
    elif isinstance(value, list) and set(map(type, value)) <= {int, float, str}:
        yield repr(value).encode()  # a sampler's list may hold millions
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _pieces(item)
    elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        yield from _pieces(vars(value))
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, int | float | str | np.generic):
        yield f"{value!r},".encode()
