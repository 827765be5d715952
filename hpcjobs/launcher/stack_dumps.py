"""Have ranks dump their Python stacks, and reduce each to what can be compared."""

import os
import re
import signal
import time
import zlib
from collections.abc import Mapping
from enum import Enum
from pathlib import Path

import psutil

from hpcjobs.debug import ignoring
from hpcjobs.launcher.node_metrics import is_frozen
from hpcjobs.node.protocol import Stack
from hpcjobs.node.stack_sampler import DUMP_SIGNAL, waits_on_peers

TIMEOUT = 1
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)


class Condition(Enum):
    NORMAL = ""
    FROZEN = "is frozen"
    FROZEN_WORKER = "has a frozen worker"
    DISK_SLEEP = "waits for a disk or a driver"


def dump(stack_files: Mapping[int, int]) -> dict[int, tuple[Condition, str]]:
    """Given each process's descriptor for dumps, return its condition and its dump."""
    conditions = {pid: _condition(pid) for pid in stack_files}
    # A frozen rank has to be woken to answer, so it goes last, when the others have been seen as they were.
    for frozen in (False, True):
        asked = [pid for pid, condition in conditions.items() if (condition is Condition.FROZEN) == frozen]
        for pid in asked:
            for number in (signal.Signals[DUMP_SIGNAL], *[signal.SIGCONT] * frozen):
                os.kill(pid, number)
        deadline = time.monotonic() + TIMEOUT
        while asked and time.monotonic() < deadline:
            asked = [pid for pid in asked if not os.fstat(stack_files[pid]).st_size]
            time.sleep(0.01)
    for pid in (pid for pid, condition in conditions.items() if condition is Condition.FROZEN):
        os.kill(pid, signal.SIGSTOP)
    return {
        pid: (conditions[pid], os.pread(file, 1 << 20, 0).decode(errors="replace")) for pid, file in stack_files.items()
    }


def _condition(pid: int) -> Condition:
    with ignoring(psutil.Error):
        process = psutil.Process(pid)
        if is_frozen(process):
            return Condition.FROZEN
        if any(map(is_frozen, process.children(recursive=True))):
            return Condition.FROZEN_WORKER
        if process.status() == psutil.STATUS_DISK_SLEEP:
            return Condition.DISK_SLEEP
    return Condition.NORMAL


def summarize(rank: int, condition: Condition, text: str, code: Path) -> Stack:
    frozen = condition in (Condition.FROZEN, Condition.FROZEN_WORKER)
    stack = Stack(kind="stack", rank=rank, place=0, waits=False, frozen=frozen, condition=condition.value, detail="")
    # The main thread is the oldest, which is dumped last.
    frames = _FRAME.findall(text.strip().rpartition("\n\n")[2])
    if not frames:
        return {**stack, "detail": "gives no stack"}
    own = next((frame for frame in frames if frame[0].startswith(str(code))), frames[0])
    places = [
        f"{function} ({os.path.basename(file)}:{line})" for file, line, function in dict.fromkeys([frames[0], own])
    ]
    return {
        **stack,
        "place": zlib.crc32(repr(frames).encode()),
        "waits": waits_on_peers(frames[0][0]),
        "detail": "in " + ", under ".join(places),
    }
