"""A DataLoader over WebDataset shards."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import webdataset
from braceexpand import braceexpand
from torch.utils.data import DataLoader, Dataset, default_collate

from hpcjobs.data.order import SHARDS_MIXED, ShardOrder
from hpcjobs.data.tar_index import TarIndex, index_of
from hpcjobs.errors import InputError
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec import places

Sample = dict[str, Any]
Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def shards(
    paths: Paths,
    *,
    batch_size: int,
    shuffle: bool = False,
    decode: bool | str | Sequence[Any] = True,
    map: Callable[[Sample], Any] | None = None,
    collate: Callable[[list[Any]], Any] = default_collate,
    drop_last: bool = False,
    seed: int | None = None,
    **loader_options: Any,
) -> DataLoader:
    """Return a loader over uncompressed WebDataset tar files.

    It resumes without reading the epoch again, gives every rank the same number of batches, and
    yields every sample once an epoch, however few the shards.

    Args:
        paths: Files or brace patterns, like "train-{000..127}.tar".
        batch_size: For each rank. An epoch's last batches may be smaller.
        shuffle: A new order each epoch. Outside Lightning, call `loader.sampler.set_epoch(epoch)`.
        decode: True for WebDataset's standard decoders, False for bytes, or what you would pass to
            WebDataset's `decode`, such as "torchrgb" or a list of handlers.
        map: Applied to each decoded sample. It may draw from torch's, NumPy's or Python's generator.
        collate: Makes a batch of a list of samples.
        drop_last: Leave out the samples that do not fill a batch on every rank.
        seed: For the order; it must be the same on all ranks. Default: $PL_GLOBAL_SEED, which
            `seed_everything` sets, or 0.
        loader_options: Passed to DataLoader, such as num_workers.
    """
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    patterns = [paths] if isinstance(paths, str | os.PathLike) else paths
    found = [os.path.abspath(path) for pattern in patterns for path in _expand(os.fspath(pattern))]
    if not found:
        raise InputError("No shards were given; pass a path or a pattern like 'train-{000..127}.tar'.")
    dataset = _Batches(found, _decoder(decode), map, collate)
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
    order = ShardOrder(dataset.counts, batch_size, shuffle, seed, drop_last)
    return DataLoader(dataset, sampler=order, batch_size=None, collate_fn=_as_it_is, **loader_options)


def _expand(pattern: str) -> list[str]:
    return [pattern] if os.path.exists(pattern) else list(braceexpand(os.path.expanduser(pattern)))


def _as_it_is(batch: Any) -> Any:
    return batch


def _decoder(decode: bool | str | Sequence[Any]) -> Callable[[Sample], Sample] | None:
    if decode is False:
        return None
    handlers = [] if decode is True else decode if isinstance(decode, list | tuple) else [decode]
    image = webdataset.autodecode.ImageHandler
    return webdataset.autodecode.Decoder([image(each) if isinstance(each, str) else each for each in handlers])


def _index_cache() -> Path:
    run_dir = os.environ.get("HPCJOBS_RUN_DIR")
    return (RunFolder(Path(run_dir)).home if run_dir else places.home(places.find_scratch())) / "shard-index"


class _OpenShard:
    def __init__(self, path: str, cache: Path) -> None:
        self.index: TarIndex = index_of(path, cache)
        # Read with pread alone, so forked workers can share it.
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()


class _Batches(Dataset):
    """Maps a list of sample numbers to a batch."""

    def __init__(
        self,
        paths: list[str],
        decode: Callable[[Sample], Sample] | None,
        transform: Callable[[Sample], Any] | None,
        collate: Callable[[list[Any]], Any],
    ) -> None:
        self._paths, self._cache = paths, _index_cache()
        self._decode, self.transform, self._collate = decode, transform, collate
        # Each rank starts elsewhere, so that between them they scan each shard about once.
        first = len(paths) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
        counted = {path: len(index_of(path, self._cache)) for path in paths[first:] + paths[:first]}
        self.counts = [counted[path] for path in paths]
        self._starts = np.concatenate([[0], np.cumsum(self.counts)])

    @functools.cached_property
    def _file_cache(self) -> Callable[[str, Path], _OpenShard]:
        return functools.lru_cache(2 * SHARDS_MIXED)(_OpenShard)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_file_cache"}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, numbers: list[int]) -> Any:
        shard_numbers = np.searchsorted(self._starts, numbers, side="right") - 1
        return self._collate([self._sample(s, n) for s, n in zip(shard_numbers, numbers, strict=True)])

    def _sample(self, shard_number: int, number: int) -> Any:
        path = self._paths[shard_number]
        shard = self._file_cache(path, self._cache)
        sample = {
            "__url__": path,
            **shard.index.read(shard.file.fileno(), number - self._starts[shard_number]),
        }
        sample = self._decode(sample) if self._decode else sample
        return self.transform(sample) if self.transform else sample
