"""Seeds that follow from a position in the run, and so are the same in every attempt."""

import hashlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Seeds:
    shared: int  # the same on all ranks
    own: int  # differs between ranks unless the script seeded them alike
    rank: int


def derive(*parts: object) -> int:
    """Return a 32-bit seed, the most that NumPy's global generator takes."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


def script_seed(run_seed: int) -> int:
    """Return the seed under which the script starts.

    It is not the run's seed itself, so that a script which seeds with that same number is seen to.
    """
    return derive("script", run_seed)
