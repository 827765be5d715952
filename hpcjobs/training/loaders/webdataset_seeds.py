"""WebDataset's unseeded stages would take a seed from the clock. They get one from Python's generator instead."""

import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from hpcjobs.training.rank.seeds import derive


def seed_webdataset(parts: list[Any]) -> None:
    if (webdataset := sys.modules.get("webdataset")) is None:
        return
    for part in parts:
        if isinstance(part, webdataset.filters.FilterFunction) and part.f is webdataset.shuffle.f:
            if len(part.args) < 3 and part.kw.get("seed") is None and part.kw.get("rng") is None:
                part.f = _shuffle
        elif isinstance(part, webdataset.ResampledShards) and not part.deterministic:
            part.deterministic, part.worker_seed = True, _draw_seed


def _draw_seed() -> int:
    # The script may have seeded all ranks alike, but each must draw other shards.
    return derive(random.getrandbits(64), os.environ.get("RANK", "0"))


def _shuffle(samples: Iterator[Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    import webdataset

    yield from webdataset.shuffle.f(samples, *args, **{**kwargs, "seed": _draw_seed()})
