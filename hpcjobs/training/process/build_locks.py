"""torch locks an extension's build with a plain file. If the builder is killed, all later ones wait for ever.

So a builder keeps rewriting its lock, and one that stands still is removed.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.libraries.patching import around

BEAT_SECONDS, STALE_SECONDS = 2.0, 30.0
_MARK = b"hpcjobs "


def install(file_baton: ModuleType) -> None:
    @around(file_baton.FileBaton, "try_acquire")
    def outwait_the_dead(acquire: Callable[[Any], bool], baton: Any) -> bool:
        """Unless it returns True, torch takes the build for done as soon as the lock is gone."""
        path = Path(baton.lock_file_path)
        while not acquire(baton):
            if not _is_abandoned(path):
                return False
            path.unlink(missing_ok=True)
        baton.is_released = threading.Event()
        threading.Thread(target=_beat, args=(path, baton.is_released), daemon=True).start()
        return True

    @around(file_baton.FileBaton, "release")
    def stop_beating(release: Callable[[Any], None], baton: Any) -> None:
        baton.is_released.set()
        with ignoring(FileNotFoundError):  # this process was suspended, and passed for dead
            release(baton)


def _beat(path: Path, is_released: threading.Event) -> None:
    for count in itertools.count():
        with ignoring(OSError), open(os.open(path, os.O_WRONLY), "wb") as lock:
            lock.write(_MARK + b"%d %d\n" % (os.getpid(), count))
        if is_released.wait(BEAT_SECONDS):
            return


def _is_abandoned(path: Path) -> bool:
    """Wait until the lock is gone, or has stood still. Nothing is known of one that was not made under hpcjobs."""
    seen, still = b"", 0.0
    with ignoring(OSError):
        while still < STALE_SECONDS or not seen.startswith(_MARK):
            time.sleep(BEAT_SECONDS / 10)
            before, seen = seen, path.read_bytes()
            still = still + BEAT_SECONDS / 10 if seen == before else 0
        return True
    return False
