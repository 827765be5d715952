"""A run's append-only record. Each writer has its own file, as appends from two hosts can mix."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from hpcjobs import files
from hpcjobs.debug import debug, ignoring
from hpcjobs.runs.event_types import REQUIRED, Event, name_of
from hpcjobs.runs.folder import FORMAT, RunFolder

RESERVE_BYTES = 8192
E = TypeVar("E", bound=Event)
P = ParamSpec("P")


class EventWriter:
    """A full disk must not end the job, so an event that cannot be written is kept and tried again with the next."""

    def __init__(self, run: RunFolder, role: str, generation: int | None = None, **in_every_event: Any) -> None:
        self._path = run.events / f"{role}-{time.time():.0f}-{os.urandom(3).hex()}.jsonl"
        self._common = in_every_event if generation is None else {"life": generation, **in_every_event}
        # What a job records must outlast its node, as its checkpoints do. A sweep's submit cannot afford that.
        self._is_durable = role not in ("user", "release")
        self._lock = threading.RLock()
        self._backlog: list[str] = []
        self._torn = False
        self._reserve: int | None = None
        self.error: str | None = None  # why some events are not on disk

    @contextlib.contextmanager
    def with_reserve(self) -> Iterator[None]:
        """Hold an open file of blanks, to be overwritten with events when the disk takes no more."""
        path = self._path.with_suffix(".reserve.jsonl")
        with ignoring(OSError):
            files.append_text(path, " " * RESERVE_BYTES)
            self._reserve = os.open(path, os.O_WRONLY | os.O_SYNC)
        try:
            yield
        finally:
            with self._lock, ignoring(OSError):
                reserve, self._reserve = self._reserve, None
                if reserve is not None:
                    is_unused = os.lseek(reserve, 0, os.SEEK_CUR) == 0
                    os.close(reserve)
                    if is_unused:
                        path.unlink()

    def write(self, kind: Callable[P, Event], *_: P.args, **fields: P.kwargs) -> None:
        """`kind` is a class of `event_types`, against which mypy checks the fields."""
        line = json.dumps({"format": FORMAT, "time": time.time(), "event": name_of(kind), **self._common, **fields})
        debug("event %s", line)
        with self._lock:
            self._backlog.append(line + "\n")
            self.flush()
            if self.error:
                with ignoring(OSError):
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
            files.append_text(self._path, f"\n{line}" if self._torn else line, self._is_durable)
            self._torn = False
        except OSError:
            self._torn = True
            if self._reserve is None or os.write(self._reserve, line.encode()) < len(line):
                raise


def read_events(run: RunFolder) -> list[Event]:
    """Return the events that are complete, oldest first."""
    found = (event for path in files.paths_in(run.events, ".jsonl") for event in files.read_json_lines(path))
    return cast(list[Event], sorted(filter(_is_complete, found), key=lambda event: event["time"]))


def of_kind(events: Iterable[Event], kind: type[E]) -> list[E]:
    name = name_of(kind)
    return cast(list[E], [event for event in events if event["event"] == name])


def _is_complete(event: dict[str, Any]) -> bool:
    kind, when = event.get("event"), event.get("time")
    if not isinstance(kind, str) or not isinstance(when, int | float) or not 0 <= when < 1e11:
        return False
    for name, expected in REQUIRED.get(kind, {}).items():
        if not isinstance(event.get(name), expected):
            return False
    return isinstance(event.get("attempt", 0), int) and isinstance(event.get("format", 0), int)
