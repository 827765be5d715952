"""The versions of other libraries that hpcjobs is tested with, and those that are known not to work."""

import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from hpcjobs.debug import ignoring

Release = tuple[int, ...]


class Library(NamedTuple):
    title: str
    oldest: Release  # that is tested; pyproject.toml and tests/versions/oldest.txt say the same
    newest: Release
    decides_exactness: bool = False
    fails_before: Release = ()
    failure: str = ""
    used_by: str = ""  # a pattern for source code that would meet the failure


# By the name under which each is imported.
LIBRARIES = {
    "python": Library("Python", (3, 10), (3, 15)),
    "torch": Library("torch", (2, 1), (2, 16), decides_exactness=True),
    "lightning": Library("Lightning", (2, 2), (2, 6), decides_exactness=True),
    "pytorch_lightning": Library("Lightning", (2, 2), (2, 6), decides_exactness=True),
    "deepspeed": Library("DeepSpeed", (0, 20), (0, 20), decides_exactness=True),
    "transformers": Library("transformers", (4, 57), (5, 27), decides_exactness=True),
    "accelerate": Library("Accelerate", (1, 16), (1, 16)),
    "torchmetrics": Library("torchmetrics", (1, 0), (1, 9)),
    "torchdata": Library("torchdata", (0, 11), (0, 11)),
    "wandb": Library("wandb", (0, 31, 3), (0, 32), False, (0, 19), "wandb.init fails", r"wandb\.init\b|WandbLogger\b"),
    "hydra": Library("Hydra", (1, 3), (1, 3)),
    "submitit": Library("submitit", (1, 5), (1, 5)),
    "webdataset": Library("webdataset", (0, 2, 100), (1, 0)),
}


def release(version: str) -> Release:
    return tuple(int(part) for part in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])[:3])


def dotted(numbers: Release) -> str:
    return ".".join(map(str, numbers))


def refusal(name: str, version: str) -> str | None:
    library = LIBRARIES[name]
    if not release(version) or release(version) >= library.fails_before:
        return None
    return (
        f"{library.title} {version} is too old for hpcjobs: {library.failure}. "
        f"Run `pip install '{name}>={dotted(library.oldest)}'` in the job's environment."
    )


def caution(name: str, version: str) -> str | None:
    library = LIBRARIES[name]
    is_newer = release(version)[:2] > library.newest
    if not release(version) or not (is_newer or release(version) < library.oldest):
        return None
    how, nearest = ("newer", library.newest) if is_newer else ("older", library.oldest)
    text = f"{library.title} {version} is {how} than any that hpcjobs was tested with ({dotted(nearest)})."
    return text + (" Check that it resumes exactly with `hpcjobs rehearse`." if library.decides_exactness else "")


def installed(names: Iterable[str]) -> dict[str, str]:
    import importlib.metadata  # slow to load

    found = {}
    for name in names:
        with ignoring(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


if __name__ == "__main__":
    print(*(f"\n{name}=={version}" for name, version in installed(sys.argv[1:]).items()), sep="")
