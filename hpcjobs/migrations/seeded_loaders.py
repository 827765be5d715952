"""Formats 1 and 4 gave each pass over a loader a seed of its own, and kept no generators of the data's.

A pass that was under way gets its order back from that seed. What is drawn from then on is drawn as it is now.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

State = dict[str, Any]


class Loader(NamedTuple):
    shared_seed: int
    own_seed: int
    is_map_style: bool
    is_split: bool  # its ranks divide one order between them


def convert(mark: State, loader: Loader, derive: Callable[..., int], seeded: Callable[[int], State]) -> None:
    """`seeded` returns the state of the global generators under a seed."""

    def converted(record: State) -> State:
        place = record["epoch"], record["number"]
        order = derive(loader.shared_seed if loader.is_map_style and loader.is_split else loader.own_seed, *place)
        draws = {0: pickle.dumps(seeded(order))}, 1 + record.get("drawn", 0)
        starts = [{"seed": loader.own_seed, "workers": derive(loader.own_seed, *place, 0, 0)}]
        source = {
            "draws": draws,
            **({"position": 0, "first": 0, "iters": 1} if loader.is_map_style else {"starts": starts}),
        }
        return {"epoch": place[0], "number": place[1], "asked": record["asked"], "source": source}

    mark |= {"rng": {}, "had_workers": [], "earlier": list(map(converted, mark["earlier"]))}
    mark["pass"] = mark["pass"] and converted(mark["pass"])
