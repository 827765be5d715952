"""This job's memory. Slurm enforces --mem through a cgroup, so the node's own figures say little."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from hpcjobs.debug import ignoring

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Names(NamedTuple):
    hierarchy: str
    limit: str
    used: str
    cache: str
    shared: str  # the part of the cache that is shared memory and tmpfs, which cannot be dropped
    events: str


# For cgroup v2 and v1.
_NAMES = {
    "": _Names("", "memory.max", "memory.current", "file", "shmem", "memory.events"),
    "memory": _Names(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem", "memory.oom_control"
    ),
}


def _cgroups(membership: Path, mount: Path) -> Iterator[tuple[Path, _Names]]:
    """Yield this process's cgroup, and then those that hold it."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if names := _NAMES.get(controllers):
            own = Path(path.lstrip("/"))
            yield from ((mount / names.hierarchy / level, names) for level in (own, *own.parents))


def _count(path: Path, name: str) -> int:
    found = re.search(rf"^{name} (\d+)", path.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def limits(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> Iterator[tuple[int, int]]:
    """Yield the bytes in use and the limit, for each cgroup that has one."""
    for folder, names in _cgroups(membership, mount):
        with ignoring(OSError, ValueError):  # no such limit, or "max"
            limit = int((folder / names.limit).read_text())
            if limit < 2**60:
                cache, shared = (_count(folder / "memory.stat", name) for name in (names.cache, names.shared))
                yield int((folder / names.used).read_text()) - cache + shared, limit


def available_bytes(membership: Path = MEMBERSHIP, mount: Path = MOUNT) -> int:
    return int(min([psutil.virtual_memory().available, *(limit - used for used, limit in limits(membership, mount))]))


def kills_for_memory() -> int:
    """Return a count that rises when the kernel kills one of our processes for want of memory."""
    for path in [*(folder / names.events for folder, names in _cgroups(MEMBERSHIP, MOUNT)), Path("/proc/vmstat")]:
        with ignoring(OSError):
            return _count(path, "oom_kill")
    return 0
