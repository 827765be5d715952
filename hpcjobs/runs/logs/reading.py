"""Read a log file from either end, a block at a time, so that its size does not matter."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hpcjobs import files

_STAMP = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z ")
_LONGEST_LINE = 1 << 20


class Line(NamedTuple):
    stamp: str  # sorts by time; empty in a file that has none
    text: str


def _parsed(raw: bytes) -> Line:
    text = raw.decode(errors="replace")
    return Line(text[: stamp.end() - 1], text[stamp.end() :]) if (stamp := _STAMP.match(text)) else Line("", text)


class LogFile:
    """No descriptor stays open between blocks, as thousands of ranks' logs may be read side by side."""

    def __init__(self, path: Path, block: int = 1 << 16) -> None:
        self._path, self._block = path, block
        self._offset = 0

    def _read(self, offset: int, size: int) -> bytes:
        def read() -> bytes:
            with open(self._path, "rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)

        try:
            return files.afresh(read)
        except FileNotFoundError:
            return b""

    def new_lines(self) -> Iterator[Line]:
        """Yield the whole lines that no earlier call has."""
        size = self._block
        while block := self._read(self._offset, size):
            *lines, rest = block.split(b"\n")
            if not lines and len(block) < size:
                return
            if not lines and size >= _LONGEST_LINE:
                lines = [rest[:-1]]
            size = self._block if lines else 2 * size
            for line in lines:
                self._offset += len(line) + 1
                yield _parsed(line)

    def skip_to_end(self) -> None:
        end = self._path.stat().st_size if self._path.exists() else 0
        start = max(end - _LONGEST_LINE, 0) if self._read(max(end - 1, 0), 1) != b"\n" else end - 1
        self._offset = start + self._read(start, end - start).rfind(b"\n") + 1

    def lines_passed(self) -> Iterator[Line]:
        """Yield the lines before the current place, last first."""
        end, partial = self._offset - 1, b""
        while end > 0:
            start = max(end - self._block, 0)
            partial, *lines = (self._read(start, end - start) + partial[:_LONGEST_LINE]).split(b"\n")
            yield from map(_parsed, reversed(lines))
            end = start
        if self._offset:
            yield _parsed(partial)


def last_lines(path: Path, count: int) -> list[str]:
    file = LogFile(path)
    file.skip_to_end()
    return [line.text for _, line in zip(range(count), file.lines_passed(), strict=False)][::-1]
