"""torch locks an extension's build with a plain file. If the builder is killed, all later ones wait for ever.

So a builder keeps rewriting its lock, and one that stands still is taken over.
"""

import itertools
import os
import threading
import time
import zlib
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
        if not (acquire(baton) or _inherits(path)):
            return False
        baton.is_released = threading.Event()
        threading.Thread(target=_beat, args=(path, baton.is_released), daemon=True).start()
        return True

    @around(file_baton.FileBaton, "release")
    def stop_beating(release: Callable[[Any], None], baton: Any) -> None:
        baton.is_released.set()
        with ignoring(FileNotFoundError):  # this process was suspended, and another has finished in its place
            release(baton)


def _beat(path: Path, is_released: threading.Event) -> None:
    for count in itertools.count():
        with ignoring(OSError), open(os.open(path, os.O_WRONLY), "wb") as lock:
            lock.write(_MARK + b"%d %d\n" % (os.getpid(), count))
        if is_released.wait(BEAT_SECONDS):
            return


def _inherits(path: Path) -> bool:
    """Wait until the lock is gone, or has stood still and falls to us. Only one that hpcjobs has made can."""
    seen, still = b"", 0.0
    with ignoring(OSError):
        while True:
            time.sleep(BEAT_SECONDS / 10)
            before, seen = seen, path.read_bytes()
            still = still + BEAT_SECONDS / 10 if seen == before else 0
            if still > STALE_SECONDS and seen.startswith(_MARK):
                with ignoring(FileExistsError):
                    path.with_name(f"{path.name}-{zlib.crc32(seen):08x}").touch(exist_ok=False)
                    return True
    return False
