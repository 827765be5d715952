"""Have the ranks agree that they are in one training. Some may never ask, so no collective can do that."""

import time
from typing import Any

import torch.distributed as dist

from hpcjobs.libraries.internals import resolve
from hpcjobs.training.rank.rank import Rank

WAIT_SECONDS = 30
_APART = "apart"


def share(rank: Rank, key: str, own: list[Any]) -> list[bool] | None:
    """Return, for each of the values, whether all ranks have the same. Return None if not all of them came in time."""
    if rank.world_size == 1:
        return [True] * len(own)
    store: dist.Store = resolve("torch", "distributed.distributed_c10d")._get_default_store()
    prefix = f"hpcjobs/{rank.config.attempt}/{key}"
    for number, text in enumerate(map(repr, own)):
        store.add(f"{prefix}/{number}", int(store.compare_set(f"{prefix}/first/{number}", "", text).decode() != text))
    store.add(f"{prefix}/count", 1)
    deadline = time.monotonic() + WAIT_SECONDS
    while store.add(f"{prefix}/count", 0) < rank.world_size and time.monotonic() < deadline:
        time.sleep(0.005)
    is_whole = store.add(f"{prefix}/count", 0) == rank.world_size
    if store.compare_set(prefix, "", "together" if is_whole else _APART).decode() == _APART:
        return None
    return [store.add(f"{prefix}/{number}", 0) == 0 for number in range(len(own))]
