"""Rank logs: one timestamped line for each line of output, and reading them back as one story."""

import re
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

from hpcjobs import files
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Attempt, History

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_STAMP = re.compile(r"^\d{4}-\d\d-\d\dT[\d:.]+Z ")
_CURSOR_UP = "\x1b[A"
BAR_EVERY_SECONDS = 30
MAX_LINE_BYTES = 64 * 1024


class LogWriter:
    """Takes a rank's raw output. A progress bar's redraws are thinned to one now and then."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending = b""
        self._bar_written_at = float("-inf")
        self._after_bar = False

    def feed(self, output: bytes) -> None:
        *complete, self._pending = (self._pending + output).split(b"\n")
        lines = [kept for line in complete for kept in self._kept(line)]
        # A bar that is redrawn in place never ends its line.
        redraw = self._pending.rfind(b"\r", 1, -1)
        if redraw > 0:
            lines += self._thinned(self._pending[:redraw].rpartition(b"\r")[2].decode(errors="replace"))
            self._pending = self._pending[redraw:]
        if len(self._pending) > MAX_LINE_BYTES:
            lines += self._kept(self._pending)
            self._pending = b""
        self._write(lines)

    def close(self) -> None:
        if self._pending:
            self.feed(b"\n")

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
        try:
            files.append_text(self._path, "".join(f"{stamp} {line}\n" for line in lines))
        except OSError:
            return  # a full disk loses log lines, not the run


class Story:
    """One rank's output across attempts. Each call of `new_lines` goes on where the last one ended."""

    def __init__(self, run: RunFolder, rank: int | None = None, attempt: int | None = None) -> None:
        self._run, self._rank, self._attempt = run, rank, attempt
        self._offsets: dict[Path, int] = {}
        self._said: set[tuple[int, str]] = set()

    def new_lines(self) -> Iterator[str]:
        history = History.of(self._run)
        for attempt in history.attempts:
            if self._attempt in (None, attempt.number):
                yield from self._attempt_lines(attempt, history)

    def job_lines(self) -> Iterator[str]:
        """Yield the batch script's own output, where no rank's log explains how the run ended."""
        history = History.of(self._run)
        last = next((attempt for attempt in reversed(history.attempts) if attempt.life == history.life), None)
        if last is None or last.cause is None or not self._run.attempt_logs(last.number).exists():
            for job_id in history.job_ids:
                yield from self._read(self._run.job_log(job_id))

    def _attempt_lines(self, attempt: Attempt, history: History) -> Iterator[str]:
        number = attempt.number
        if self._first_time(number, "start"):
            yield f"--- attempt {number}: job {attempt.job_id} on {', '.join(attempt.hosts[:4])}" + (
                f" and {len(attempt.hosts) - 4} more ---" if len(attempt.hosts) > 4 else " ---"
            )
        yield from self._read(self._run.rank_log(number, self._rank or 0))
        if attempt.cause is None or not self._first_time(number, "end"):
            return
        for ending in history.all("attempt_ended"):
            if self._rank is None and ending["attempt"] == number and ending.get("rank"):
                last_lines = list(self._read(self._run.rank_log(number, ending["rank"])))[-200:]
                yield from (f"[rank {ending['rank']}] {line}" for line in last_lines)
        yield f"--- attempt {number} ended at step {attempt.last_step}: {attempt.detail} ---"

    def _first_time(self, attempt: int, boundary: str) -> bool:
        is_new = (attempt, boundary) not in self._said
        self._said.add((attempt, boundary))
        return is_new

    def _read(self, path: Path) -> Iterator[str]:
        if not path.exists():
            return
        with path.open("rb") as file:
            file.seek(self._offsets.get(path, 0))
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offsets[path] = self._offsets.get(path, 0) + len(line)
                yield _STAMP.sub("", line[:-1].decode(errors="replace"))
