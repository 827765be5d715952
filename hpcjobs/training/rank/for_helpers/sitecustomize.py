"""A helper that ignores SIGTERM passes that on to its children. Python programs must still be able to terminate them.

Any Python may run this as it starts, so it uses only the standard library.
"""

import contextlib
import os
import signal
import sys

FOLDER = os.path.dirname(__file__)


def _is_shielded(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as status, open(f"/proc/{pid}/environ", "rb") as env:
        ignored = int(status.read().partition("SigIgn:")[2].split()[0], 16)
        return bool(ignored >> (signal.SIGTERM - 1) & 1) and os.fsencode(FOLDER) in env.read()
    return False


def let_terminate_work() -> None:
    """Such a process has no handler, so SIGKILL does to it what SIGTERM would have."""
    plain_kill, plain_killpg = os.kill, os.killpg

    def finish(target: int, number: int) -> None:
        if number == signal.SIGTERM:
            for pid in [target] if target > 0 else [int(name) for name in os.listdir("/proc") if name.isdigit()]:
                with contextlib.suppress(OSError):
                    if (target > 0 or os.getpgid(pid) == (-target or os.getpgrp())) and _is_shielded(pid):
                        plain_kill(pid, signal.SIGKILL)

    def kill(pid: int, number: int) -> None:
        plain_kill(pid, number)
        finish(pid, number)

    def killpg(group: int, number: int) -> None:
        plain_killpg(group, number)
        finish(-group, number)

    os.kill, os.killpg = kill, killpg


if __name__ == "sitecustomize":
    let_terminate_work()
    # The installation may have a module of this name too.
    sys.path[:] = [path for path in sys.path if path != FOLDER]
    _this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError:
        sys.modules[__name__] = _this
