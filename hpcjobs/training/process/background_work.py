"""Wait for what the script's threads and child processes are doing, such as a save, but not for one that never ends."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import psutil

from hpcjobs.debug import ignoring
from hpcjobs.node.stack_sampler import current_frames, files_of_stacks
from hpcjobs.training.process.open_files import is_library_file

# For how long work may show no progress. A thread or process may be a loop that sleeps; an executor's task has an end.
PATIENCE, PATIENCE_WITH_A_TASK = 10, 60
# After the script's last line, where Python would wait for ever.
PATIENCE_AT_THE_END = 60
# Progress is to write this much, which a loop that logs does not.
PROGRESS_BYTES = 1 << 20
LONGEST_WAIT = 600
# Work that is handed from one thread to another looks idle for a moment.
LOOK_SECONDS, IDLE_LOOKS = 0.02, 3
_EXECUTOR = os.path.join("concurrent", "futures", "thread.py")
_TORCH_SAVE = os.path.join("torch", "serialization.py")
# Where a thread is while it waits to be given work.
_WAITS = tuple(
    os.sep + name for name in ("threading.py", "queue.py", "selectors.py", "socket.py", "connection.py", _EXECUTOR)
)


def wait(for_threads: bool = True) -> bool:
    """Wait until all is idle, or what is left has shown no progress for a while. Return whether there was any work."""
    had_work = False
    progress, idle_looks, deadline = _Progress(counts_cpu=False), 0, time.monotonic() + LONGEST_WAIT
    while idle_looks < IDLE_LOOKS and time.monotonic() < deadline:
        busy, helpers = [files for thread, files in _stacks() if for_threads and _is_working(thread, files)], _helpers()
        idle_looks = 0 if busy or any(map(_is_running, helpers)) else idle_looks + 1
        had_work = had_work or not idle_looks
        has_task = any(file.endswith(_EXECUTOR) for files in busy for file in files)
        if progress.seconds_without(helpers) > (PATIENCE_WITH_A_TASK if has_task else PATIENCE):
            break
        time.sleep(LOOK_SECONDS)
    return had_work


def has_busy_thread() -> bool:
    return any(_is_working(*each) for each in _stacks())


def _stacks() -> list[tuple[threading.Thread, list[str]]]:
    """Return the other threads, each with the files of its stack, innermost first."""
    stacks = files_of_stacks()
    return [(thread, stacks[thread.ident]) for thread in threading.enumerate() if thread.ident in stacks]


def _is_working(thread: threading.Thread, files: list[str]) -> bool:
    if files[0].endswith(_WAITS) and is_library_file(files[0]):
        return False
    # Libraries' daemon threads poll and report.
    return not thread.daemon or any(not is_library_file(file) or file.endswith(_TORCH_SAVE) for file in files)


def _helpers() -> list[psutil.Process]:
    """Return the descendants, less the daemons of multiprocessing, such as loader workers, which Python would kill."""
    daemons = {child.pid for child in multiprocessing.active_children() if child.daemon}
    helpers = []
    for child in psutil.Process().children():
        with ignoring(psutil.Error):
            helpers += [] if child.pid in daemons else [child, *child.children(recursive=True)]
    return helpers


def _is_running(process: psutil.Process) -> bool:
    """One that sleeps for a time goes on by itself, unlike one that waits for input."""
    with ignoring(psutil.Error, OSError):
        is_at_work = process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return is_at_work or "nanosleep" in Path(f"/proc/{process.pid}/wchan").read_text()
    return False


class _Progress:
    def __init__(self, counts_cpu: bool) -> None:
        self._counts_cpu, self._done, self._at = counts_cpu, 0.0, time.monotonic()

    def seconds_without(self, helpers: list[psutil.Process]) -> float:
        done = 0.0
        for process in (psutil.Process(), *helpers):
            with ignoring(psutil.Error, AttributeError):  # macOS has no such counters
                done += sum(process.cpu_times()[:2]) / (PATIENCE_AT_THE_END / 10) if self._counts_cpu else 0
                done += process.io_counters().write_chars / PROGRESS_BYTES
        if abs(done - self._done) >= 1:
            self._done, self._at = done, time.monotonic()
        return time.monotonic() - self._at


class _NeverEnds(BaseException):
    """It interrupts the wait for threads."""


def join_threads(on_giving_up: Callable[[list[str]], None]) -> None:
    """Do as Python does after a script's last line, but give up on threads that show no progress."""
    done = threading.Event()

    def left() -> list[threading.Thread]:
        return [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]

    def watch() -> None:
        progress, worked_at = _Progress(counts_cpu=True), time.monotonic()
        while not done.wait(1):
            frames, helpers = current_frames(), _helpers()
            is_blocked = all(_waits_for_ever(frames.get(thread.ident or 0)) for thread in left())
            has_work = has_busy_thread() or any(map(_is_running, helpers))
            worked_at = worked_at if is_blocked and not has_work else time.monotonic()
            if time.monotonic() - worked_at > PATIENCE / 2 or progress.seconds_without(helpers) > PATIENCE_AT_THE_END:
                return signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
        return None

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise _NeverEnds

    if left():
        signal.signal(signal.SIGVTALRM, interrupt)
        threading.Thread(target=watch, daemon=True).start()
        try:
            threading._shutdown()  # type: ignore[attr-defined]
            done.set()
        except _NeverEnds:
            on_giving_up([thread.name for thread in left()])


def _waits_for_ever(frame: FrameType | None) -> bool:
    """Return whether a thread waits for an event, a queue or a condition, with no time limit."""
    return frame is None or (frame.f_code is threading.Condition.wait.__code__ and frame.f_locals["timeout"] is None)
