"""What a rank's Python stacks tell: whether it moves, and whether it waits for the other ranks or its GPU."""

import contextlib
import functools
import gc
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.node.shared_state import Phase, RankRecord

# Asks a rank to dump its stack. A process that has no handler ignores it.
DUMP_SIGNAL = "SIGURG"
SAMPLE_SECONDS = 0.1
# The share of waiting is a running mean over about this many samples.
SAMPLES = 200
# The GPU is asked only after this long, so that ordinary steps never meet the question.
STILL_SECONDS = 10
_DEPTH = 12
# DDP sums gradients inside the backward pass.
_COLLECTIVE = re.compile(
    r"torch/(distributed|autograd|cuda)/|torch/nn/parallel/|deepspeed/comm/|"
    r"hpcjobs/training/(rank/cpu_group|frameworks/lightning/prepare_data)"
)

_Place = list[tuple[str, int]]


@functools.lru_cache(1024)
def waits_on_peers(innermost_file: str) -> bool:
    return bool(_COLLECTIVE.search(innermost_file))


class Sampler:
    """Watches the thread that starts it."""

    def __init__(self, record: RankRecord, note_error: Callable[[BaseException | None], None] = lambda _: None) -> None:
        """`note_error` is given the exception that the thread is handling, at each sample."""
        self._record, self._thread, self._note_error = record, threading.get_ident(), note_error
        self.gpu_is_busy: Callable[[], bool] | None = None
        threading.Thread(target=self._sample, daemon=True, name="hpcjobs-sampler").start()

    def _places(self) -> list[_Place]:
        """On a GPU, the backward pass and its compiling run in autograd's threads, which `threading` did not start.

        Those that it did start, such as loggers', move whether training does or not.
        """
        helpers = {thread.ident for thread in threading.enumerate() if type(thread).__name__ != "_DummyThread"}
        with _without_garbage_collection():
            frames = current_frames()
            return [_place(frames.get(ident)) for ident in (self._thread, *sorted(frames.keys() - helpers))]

    def _sample(self) -> None:
        record, before, samples, waiting = self._record, None, 0, 0.0
        while (places := self._places())[0]:
            now, at_peers = record.now(), waits_on_peers(places[0][0][0])
            record.at_peers = at_peers
            with ignoring(Exception):
                self._note_error(_handled_by(self._thread))
            if places != before:
                before, record.moved_at = places, now
            elif self.gpu_is_busy and now - record.moved_at > STILL_SECONDS:
                record.spun_at = now if (at_peers and not places[1:]) or self.gpu_is_busy() else 0
            if record.phase in (Phase.STEP, Phase.OWN_LOOP) and now - record.progress_at < 2 * record.usual:
                samples += 1
                waiting += (at_peers - waiting) / min(samples, SAMPLES)
                record.waiting = 1 + round(100 * waiting) if samples >= SAMPLES // 2 else 0
            time.sleep(SAMPLE_SECONDS)


def _handled_by(thread: int) -> BaseException | None:
    """Return the exception for which a thread is in an `except` or `finally` block."""
    with _without_garbage_collection():
        handled: Any = sys._current_exceptions().get(thread)
    return handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12


def current_frames() -> dict[int, FrameType]:
    """Return the innermost frame of each other thread."""
    with _without_garbage_collection():
        frames = sys._current_frames()
    # With this frame in it, it would be a cycle that keeps the other threads' variables until a collection.
    del frames[threading.get_ident()]
    return frames


def files_of_stacks() -> dict[int, list[str]]:
    """Return the files of each other thread's stack, innermost first."""
    with _without_garbage_collection():
        return {ident: [file for file, _ in _place(frame, 1000)] for ident, frame in current_frames().items()}


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Python 3.11 may collect while it makes a frame object. The frame's thread can then run and free it: a crash."""
    is_needed = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if is_needed:
        gc.disable()
    try:
        yield
    finally:
        if is_needed:
            gc.enable()


def _place(frame: FrameType | None, depth: int = _DEPTH) -> _Place:
    place: _Place = []
    while frame and len(place) < depth:
        place.append((frame.f_code.co_filename, frame.f_lasti))
        frame = frame.f_back
    return place
