"""A chart's axis: where a value lies on it, and its round ticks."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from hpcjobs import words

MOST_TICKS = 6
# From this ratio of the largest value to the least, a scale is logarithmic.
LOG_RATIO, LOG_RATIO_OF_A_RATE = 20, 3
_RATE = re.compile(r"(?i)(^|[^a-z])(lr|learning.?rate|weight.?decay|wd)($|[^a-z])")


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def around(cls, name: str, values: Collection[float]) -> "Axis":
        low, high = min(values), max(values)
        return cls(low, high, 0 < low * (LOG_RATIO_OF_A_RATE if _RATE.search(name) else LOG_RATIO) <= high)

    def share(self, value: float) -> float:
        """Halves do not overflow."""
        low, high, at = (math.log(each) if self.is_log else each / 2 for each in (self.low, self.high, value))
        return (at - low) / (high - low) if high > low else 0.5

    @property
    def ticks(self) -> dict[str, float]:
        """Return each one's label and share. They are 1, 2 or 5 times a power of ten apart."""
        values = self._log_ticks() if self.is_log else self._even_ticks()
        labels = ([words.number(value, digits) for value in values] for digits in range(6, 18))
        distinct = next((each for each in labels if len(set(each)) == len(values)), [])
        return dict(zip(distinct, map(self.share, values), strict=False))

    def _even_ticks(self) -> list[float]:
        least = (self.high / 2 - self.low / 2) / MOST_TICKS * 2
        if least <= 1e-12 * max(abs(self.low), abs(self.high), 1e-290):
            return [self.low]
        power = 10.0 ** math.floor(math.log10(least))
        step = next(each * power for each in (1, 2, 5, 10) if each * power > least)
        return [n * step for n in range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)]

    def _log_ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        for digits in ((1, 2, 5), (1, 3), (1,)):
            found = [
                v for power in powers for digit in digits if self.low <= (v := float(f"{digit}e{power}")) <= self.high
            ]
            if len(found) <= MOST_TICKS:
                break
        return found[:: -(-len(found) // MOST_TICKS) or 1]
