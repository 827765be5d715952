"""A run's append-only record. Each writer has its own file, as appends from two hosts can mix."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from hpcjobs import files
from hpcjobs.runs.folder import FORMAT, RunFolder

Event = dict[str, Any]

RESERVE_BYTES = 8192
_NUMBER = (int, float)
# The fields without which an event of these kinds says nothing about the run's state.
_REQUIRED: dict[str, dict[str, Any]] = {
    "submitting": {"host": str, "pid": int},
    "submitted": {"job_id": str},
    "allocation_started": {"job_id": str, "hosts": list},
    "attempt_started": {"life": int, "job_id": str, "hosts": list, "world_size": int, "checkpoint_mark": int},
    "fit_started": {"step": int, "deterministic": bool},
    "checkpoint_saved": {"step": int, "seconds": _NUMBER, "stall_seconds": _NUMBER},
    "warned": {"cause": str},
    "attempt_ended": {"cause": str, "detail": str, "step": int, "made_progress": bool},
    "node_excluded": {"host": str, "reason": str},
    "notice": {"text": str},
    "ended": {"state": str, "reason": str},
    "end_observed": {"state": str, "reason": str},
}


class EventWriter:
    """A full disk must not end the job, so an event that cannot be written is kept and tried again with the next."""

    def __init__(self, run: RunFolder, role: str, **in_every_event: Any) -> None:
        self._path = run.events / f"{role}-{time.time():.0f}-{os.urandom(3).hex()}.jsonl"
        self._common = in_every_event
        self._lock = threading.RLock()
        self._backlog: list[str] = []
        self._torn = False
        self._reserve: int | None = None
        self.error: str | None = None  # why some events are not on disk

    @contextlib.contextmanager
    def with_reserve(self) -> Iterator[None]:
        """Hold an open file of blanks, to be overwritten with events when the disk takes no more."""
        path = self._path.with_suffix(".reserve.jsonl")
        with contextlib.suppress(OSError):
            files.append_text(path, " " * RESERVE_BYTES)
            self._reserve = os.open(path, os.O_WRONLY | os.O_SYNC)
        try:
            yield
        finally:
            with self._lock, contextlib.suppress(OSError):
                reserve, self._reserve = self._reserve, None
                if reserve is not None:
                    is_unused = os.lseek(reserve, 0, os.SEEK_CUR) == 0
                    os.close(reserve)
                    if is_unused:
                        path.unlink()

    def write(self, kind: str, **fields: Any) -> None:
        line = json.dumps({"format": FORMAT, "time": time.time(), "event": kind, **self._common, **fields})
        with self._lock:
            self._backlog.append(line + "\n")
            self.flush()
            if self.error:
                with contextlib.suppress(OSError):
                    print(f"hpcjobs: could not record {line}: {self.error}", file=sys.stderr)

    def flush(self) -> None:
        with self._lock:
            try:
                while self._backlog:
                    self._store(self._backlog[0])
                    del self._backlog[0]
                self.error = None
            except OSError as error:
                self.error = error.strerror

    def _store(self, line: str) -> None:
        try:
            files.append_text(self._path, "\n" * self._torn + line)
            self._torn = False
        except OSError:
            self._torn = True
            if self._reserve is None or os.write(self._reserve, line.encode()) < len(line):
                raise


def read_events(run: RunFolder) -> list[Event]:
    """Return the events that are whole, oldest first."""
    found = (event for path in files.paths_in(run.events, ".jsonl") for event in files.read_json_lines(path))
    return sorted(filter(_is_whole, found), key=lambda event: event["time"])


def _is_whole(event: Event) -> bool:
    kind, when = event.get("event"), event.get("time")
    if not isinstance(kind, str) or not isinstance(when, _NUMBER) or not 0 <= when < 1e11:
        return False
    for name, expected in _REQUIRED.get(kind, {}).items():
        if not isinstance(event.get(name), expected):
            return False
    return isinstance(event.get("attempt", 0), int) and isinstance(event.get("format", 0), int)
