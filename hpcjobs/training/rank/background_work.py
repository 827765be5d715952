"""Wait for what the script's threads and child processes are doing, such as a save, but not for one that never ends."""

import dis
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path
from types import FrameType

import psutil

from hpcjobs.debug import ignoring
from hpcjobs.node.stack_sampler import current_frames, files_of_stacks
from hpcjobs.training.rank.open_files import is_library_file

# For how long work may show no progress. A thread or process may be a loop that sleeps; an executor's task has an end.
PATIENCE, PATIENCE_WITH_A_TASK = 10, 60
# After the script's last line: if all threads wait for work, if they are in `while` loops, and otherwise.
BLOCKED_SECONDS, LOOPING_SECONDS, QUIET_SECONDS = 5, 30, 300
# Progress is to read or write this much, which a loop that logs does not. After the last line, so is to compute.
PROGRESS_BYTES, PROGRESS_CPU_SECONDS = 1 << 20, 3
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
    for child in psutil.Process().children(recursive=True):  # parents come first
        with ignoring(psutil.Error):
            if child.pid in daemons or child.ppid() in daemons:
                daemons.add(child.pid)
            else:
                helpers.append(child)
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
        with ignoring(OSError):  # this thread's own looking is no progress
            done -= int(Path("/proc/thread-self/io").read_text().split()[1]) / PROGRESS_BYTES
        done -= time.thread_time() / PROGRESS_CPU_SECONDS if self._counts_cpu else 0
        for process in (psutil.Process(), *helpers):
            with ignoring(psutil.Error, AttributeError):  # macOS has no such counters
                done += sum(process.cpu_times()[:2]) / PROGRESS_CPU_SECONDS if self._counts_cpu else 0
                counters = process.io_counters()
                done += (counters.read_chars + counters.write_chars) / PROGRESS_BYTES
        if abs(done - self._done) >= 1:
            self._done, self._at = done, time.monotonic()
        return time.monotonic() - self._at


class _NeverEnds(BaseException):
    """It interrupts the wait for threads."""


def join_threads() -> list[str]:
    """Do as Python does after a script's last line, but give up on threads that show no progress, and name them."""
    done = threading.Event()

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise _NeverEnds

    if _left():
        signal.signal(signal.SIGVTALRM, interrupt)
        threading.Thread(target=_interrupt_a_vain_wait, args=[done], daemon=True).start()
        with ignoring(_NeverEnds):
            threading._shutdown()  # type: ignore[attr-defined]
            done.set()
    return [thread.name for thread in _left()]


def _left() -> list[threading.Thread]:
    return [each for each in threading.enumerate() if not each.daemon and each is not threading.main_thread()]


def _interrupt_a_vain_wait(done: threading.Event) -> None:
    progress, worked_at = _Progress(counts_cpu=True), time.monotonic()
    while not done.wait(1):
        frames, helpers = current_frames(), _helpers()
        awake = [frame for each in _left() if (frame := frames.get(each.ident or 0)) and not _waits_for_ever(frame)]
        if awake or has_busy_thread() or any(map(_is_running, helpers)):
            worked_at = time.monotonic()
        patience = LOOPING_SECONDS if awake and all(map(_is_in_a_while_loop, awake)) else QUIET_SECONDS
        if time.monotonic() - worked_at > BLOCKED_SECONDS or progress.seconds_without(helpers) > patience:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
            return


def _waits_for_ever(frame: FrameType) -> bool:
    """Return whether a thread waits for an event, a queue or a condition, with no time limit."""
    return frame.f_code is threading.Condition.wait.__code__ and frame.f_locals["timeout"] is None


def _is_in_a_while_loop(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.endswith(_EXECUTOR):  # its loop is not the task's
        code = {each.offset: each for each in dis.get_instructions(frame.f_code)}
        for jump in (each for each in code.values() if each.opcode in (*dis.hasjrel, *dis.hasjabs)):
            if jump.argval <= frame.f_lasti <= jump.offset and code[jump.argval].opname not in (
                "FOR_ITER",
                "EXTENDED_ARG",
            ):
                return True
        frame = frame.f_back
    return False
