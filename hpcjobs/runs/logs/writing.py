"""Rank logs: one timestamped line for each line of output."""

import os
import re
import threading
import time
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.redaction import SECRETS

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CURSOR_UP = "\x1b[A"
BAR_EVERY_SECONDS = 30
MAX_LINE_BYTES = 64 * 1024
MOST_WAITING = 16 << 20  # characters
WRITE_SECONDS = 0.5


def _append(path: Path, text: str) -> None:
    with ignoring(OSError):  # a full disk loses log lines, not the run
        files.append_text(path, text)


class Appender:
    """Appends from a thread, so that a stalled disk does not silence the launcher. Start it after forking.

    What has come in meanwhile is written in one go, which spares the shared disk an open and a close for each line.
    """

    def __init__(self) -> None:
        self._waiting: dict[Path, list[str]] = {}
        self._size = 0
        self._lock = threading.Lock()
        self._closing, self._has_much = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self.start = self._thread.start

    @property
    def is_full(self) -> bool:
        return self._size > MOST_WAITING

    def __call__(self, path: Path, text: str) -> None:
        with self._lock:
            self._waiting.setdefault(path, []).append(text)
            self._size += len(text)
        if self._size > MOST_WAITING // 8:
            self._has_much.set()

    def _work(self) -> None:
        is_last = False
        while not is_last:
            self._has_much.wait(WRITE_SECONDS)
            self._has_much.clear()
            is_last = self._closing.is_set()
            with self._lock:
                waiting, self._waiting, self._size = self._waiting, {}, 0
            for path, pieces in waiting.items():
                _append(path, "".join(pieces))

    def close(self, still_busy: Callable[[], None] = lambda: None) -> None:
        self._closing.set()
        self._has_much.set()
        self._thread.join(WRITE_SECONDS)
        while self._thread.is_alive():
            still_busy()
            self._thread.join(WRITE_SECONDS)


class LogWriter:
    """Takes a rank's raw output. A progress bar's redraws are thinned to one now and then."""

    def __init__(
        self, path: Path, append: Callable[[Path, str], None] = _append, secrets_file: int | None = None
    ) -> None:
        """In `secrets_file` the rank reports the secrets that only it knows. `close` closes it."""
        self._path, self._append = path, append
        self._secrets_file, self._secrets_read = secrets_file, 0
        SECRETS.refresh()
        self._pending = b""
        self._bar_written_at = float("-inf")
        self._after_bar = False

    def feed(self, output: bytes) -> None:
        if self._secrets_file is not None:
            self._secrets_read = SECRETS.read_reports(self._secrets_file, self._secrets_read)
        *complete, self._pending = (self._pending + output).split(b"\n")
        lines = [kept for line in complete for kept in self._kept(line)]
        # A bar that is redrawn in place never ends its line.
        redraw = self._pending.rfind(b"\r", 1, -1)
        if redraw > 0:
            lines += self._thinned(self._pending[:redraw].rpartition(b"\r")[2].decode(errors="replace"))
            self._pending = self._pending[redraw:]
        if len(self._pending) > MAX_LINE_BYTES:
            # Its end may be the first half of a secret.
            line = os.fsencode(SECRETS.hidden(os.fsdecode(self._pending)))
            cut = max(len(line) - SECRETS.longest, 0)
            lines += self._kept(line[:cut])
            self._pending = line[cut:]
        self._write(lines)

    def close(self) -> None:
        if self._pending:
            self.feed(b"\n")
        if self._secrets_file is not None:
            os.close(self._secrets_file)
            self._secrets_file = None

    def _kept(self, line: bytes) -> list[str]:
        text = line.decode(errors="replace").rstrip("\r")
        shown = text.rpartition("\r")[2]
        if _CURSOR_UP in text:
            return self._thinned(shown)
        shown = _ESCAPE.sub("", shown)
        if not shown.strip() and (self._after_bar or "\r" in text):
            return []
        self._after_bar = False
        return [shown]

    def _thinned(self, bar: str) -> list[str]:
        self._after_bar = True
        bar = _ESCAPE.sub("", bar).strip()
        if not bar or time.monotonic() - self._bar_written_at < BAR_EVERY_SECONDS:
            return []
        self._bar_written_at = time.monotonic()
        return [bar]

    def _write(self, lines: list[str]) -> None:
        if not lines:
            return
        stamp = datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        self._append(self._path, "".join(f"{stamp} {SECRETS.hidden(line)}\n" for line in lines))
