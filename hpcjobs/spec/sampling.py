"""Random search: the points that `--samples` draws from a sweep's lists and ranges."""

import math
import random
import re
from collections.abc import Callable, Mapping, Sequence

from hpcjobs.errors import InputError

_RANGE = re.compile(r"\s*(\w*uniform)\s*\((?!.*\\,)(.*)", re.IGNORECASE)  # also one that is mistyped
_NAMES = ("uniform", "loguniform")
_TRIES_FOR_A_POINT = 100  # to draw every point of a grid of 1,000 takes about 7 for each

_Draw = Callable[[float], str]  # from a number in [0, 1)


def is_a_range(text: str) -> bool:
    return bool(_RANGE.match(text))


def draw(axes: Mapping[str, Sequence[str]], count: int, seed: int) -> list[dict[str, str]]:
    """Return points that all differ. Each key has its own stream. Only `random` is the same in every Python."""
    streams = [(_drawer(key, texts), random.Random(f"{seed} {key}")) for key, texts in axes.items()]
    points: dict[tuple[str, ...], None] = {}
    for _ in range(_TRIES_FOR_A_POINT * count):
        points[tuple(at(stream.random()) for at, stream in streams)] = None
        if len(points) == count:
            return [dict(zip(axes, point, strict=True)) for point in points]
    raise InputError(
        f"--samples asks for {count} points, but the sweep has only {len(points)}. Leave it out to run them all, "
        "or sweep a range, as in --sweep 'lr=loguniform(1e-5,1e-2)'."
    )


def _drawer(key: str, texts: Sequence[str]) -> _Draw:
    if not (call := _RANGE.match(text := ",".join(texts))):
        if mixed := next(filter(is_a_range, texts), None):
            raise InputError(f"--sweep {key}: {mixed} is in a list. Give a key either a list or one range.")
        return lambda share: texts[int(share * len(texts))]
    if (name := call[1]) not in _NAMES:
        raise InputError(f"--sweep {key}: the ranges are uniform(A,B) and loguniform(A,B), not {name}.")
    numbers, closed, rest = call[2].partition(")")
    try:
        low, high = map(float, numbers.split(",") if closed and not rest.strip() else ())
    except ValueError:
        low = high = math.nan
    if not (0 < high - low < math.inf and (low > 0 or name == "uniform")):
        above = " above 0" * (name != "uniform")
        raise InputError(f"--sweep {key}: {name} takes two numbers{above}, the smaller first, not {text}.")
    # Short enough for a label, and fine enough for a narrow range.
    digits = 4 + max(round(math.log10(max(-low, high) / (high - low))), 0)

    def at(share: float) -> str:
        exact = low + share * (high - low) if name == "uniform" else low ** (1 - share) * high**share
        return repr(min(max(float(f"{exact:.{digits}g}"), low), high))

    return at
