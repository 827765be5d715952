"""How much more memory this process may take."""

import contextlib
import re
from pathlib import Path

import psutil

# For cgroup v2 and v1: the hierarchy's folder, and the names of its limit, its use and its page cache.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
}


def available_bytes(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> int:
    """Slurm enforces --mem through a cgroup, so the node's free memory says little."""
    room = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        hierarchy, limit, used, cache = _CGROUPS[controllers]
        own = Path(path.lstrip("/"))
        for folder in (mount / hierarchy / level for level in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such limit, or "max"
                cached = re.search(rf"^{cache} (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
                taken = int((folder / used).read_text()) - (int(cached[1]) if cached else 0)
                room.append(int((folder / limit).read_text()) - taken)
    return int(min(room))
