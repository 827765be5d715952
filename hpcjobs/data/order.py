"""The order of samples, and each rank's share of it.

All ranks draw one order and walk it together, each taking its part of every global batch. So the
place in the data means the same at any world size, and shards need not divide among ranks.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from hpcjobs.errors import InputError

# Samples are shuffled within this many shards at a time, which keeps few files open.
SHARDS_MIXED = 16


def global_batch_sizes(samples: int, batch_size: int, world_size: int, drop_last: bool) -> list[int]:
    full = batch_size * world_size
    sizes, rest = [full] * (samples // full), samples % full
    if drop_last or rest == 0:
        return sizes
    if rest < world_size and sizes and batch_size > 1:
        # Too few for every rank to get one, so the last two batches share what there is.
        both = sizes.pop() + rest
        return [*sizes, both - both // 2, both // 2]
    return [*sizes, rest]


class ShardOrder(DistributedSampler):
    """Yields a rank's batches as lists of sample numbers. Lightning leaves a DistributedSampler in place."""

    def __init__(self, counts: Sequence[int], batch_size: int, shuffle: bool, seed: int, drop_last: bool) -> None:
        self._starts = np.concatenate([[0], np.cumsum(counts)])
        self._batch_size = batch_size
        self.shuffle, self.seed, self.drop_last, self.epoch = shuffle, seed, drop_last, 0

    def _place(self) -> tuple[int, int]:
        # Asked late, since a script may make its loaders before Lightning has joined the ranks.
        joined = dist.is_available() and dist.is_initialized()
        return (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def _sizes(self) -> list[int]:
        rank, world_size = self._place()
        samples = int(self._starts[-1])
        sizes = global_batch_sizes(samples, self._batch_size, world_size, self.drop_last)
        if not sizes or sizes[0] < world_size:
            raise InputError(f"The shards hold {samples} samples, too few for a batch on each of {world_size} ranks.")
        # Only with batches of one. Training needs equal counts; evaluation needs every sample.
        if sizes[-1] < world_size and (self.shuffle or rank >= sizes[-1]):
            sizes.pop()
        return sizes

    def __len__(self) -> int:
        return len(self._sizes())

    def _groups(self) -> Iterator[np.ndarray]:
        generator = np.random.default_rng([self.seed, self.epoch])
        count = len(self._starts) - 1
        shards = generator.permutation(count) if self.shuffle else np.arange(count)
        for group in np.array_split(shards, -(-count // SHARDS_MIXED)):
            samples = np.concatenate([np.arange(self._starts[shard], self._starts[shard + 1]) for shard in group])
            yield generator.permutation(samples) if self.shuffle else samples

    def __iter__(self) -> Iterator[list[int]]:
        rank, world_size = self._place()
        groups, pending = self._groups(), np.empty(0, int)
        for size in self._sizes():
            while len(pending) < size:
                pending = np.concatenate([pending, next(groups)])
            yield pending[rank:size:world_size].tolist()
            pending = pending[size:]
