"""A checkpoint is the framework's own, with one more key. That holds each rank's packed state."""

from pathlib import Path
from typing import Any

from hpcjobs.errors import HpcjobsError

KEY = "hpcjobs"
FORMAT = 5
SHARDS = "hpcjobs shards"  # on the way to the backend: what is split over the ranks
OURS_IN_A_FOLDER = "hpcjobs.pt"  # beside DeepSpeed's shards, where the framework has no checkpoint of its own


def check_readable(content: dict[str, Any], path: Path) -> None:
    if content[KEY]["format"] > FORMAT:
        raise HpcjobsError(f"{path} was saved by a newer hpcjobs; upgrade to resume from it.")
