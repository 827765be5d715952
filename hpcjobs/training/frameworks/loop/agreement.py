"""Have the ranks agree that they are in one training. Some may never ask, so no collective can do that."""

import time
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from hpcjobs.libraries.internals import resolve
from hpcjobs.training.frameworks.loop.nest import Loop
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.adapter import Parts
from hpcjobs.training.resume.unwrapping import is_zero_redundancy
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.values.tensors import is_dense, local_part

WAIT_SECONDS = 30
_APART = "apart"


def compare(
    rank: Rank, key: str, nest: list[Loop], why_not: str | None, shared: Parts | None
) -> tuple[str | None, bool]:
    """Return why they are not, and whether each rank's optimizers have a state of their own.

    `shared` is what rank 0 would save for all.
    """
    if rank.world_size == 1:
        return why_not, False
    weights = (each for module in (shared.modules.values() if shared else ()) for each in module.parameters())
    optimizers = (each for each in (shared.optimizers.values() if shared else ()) if not is_zero_redundancy(each))
    states = (value for each in optimizers for state in each.state.values() for value in state.values())
    place = [(each.name, each.order) for each in nest], why_not
    same = _are_the_same(rank, key, [place, sampled(weights), sampled(states)])
    if same is None or not same[0]:
        return why_not or "its ranks are not all in the same loops", False
    return why_not or (None if same[1] else "its ranks hold different weights"), not same[2]


def sampled(values: Iterable[Any]) -> str | None:
    """Return a digest of a few elements of each tensor. Training changes nearly all of them."""
    tensors = (each for each in values if torch.is_tensor(each) and not torch.nn.parameter.is_lazy(each))
    parts = (local_part(each).detach() for each in tensors)
    return digest([each.flatten()[:: each.numel() // 16 + 1].clone() for each in parts if is_dense(each)])


def _are_the_same(rank: Rank, key: str, own: list[Any]) -> list[bool] | None:
    """Return, for each of the values, whether all ranks have the same. Return None if not all of them came in time."""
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
