"""Read a log file from either end, a block at a time, so that its size does not matter, and merge ranks' logs."""

import heapq
import itertools
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from hpcjobs import files, words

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


# How many later lines a line waits for its twins on other ranks.
WINDOW = 2000


def merge(lines_by_rank: Mapping[int, Iterable[Line]], backwards: bool = False) -> Iterator[str]:
    streams = (zip(lines, itertools.repeat(rank)) for rank, lines in lines_by_rank.items())
    waiting: deque[tuple[str, set[int]]] = deque()
    by_text: dict[str, deque[set[int]]] = {}

    def oldest() -> str:
        text, ranks = waiting.popleft()
        by_text[text].popleft()
        if not by_text[text]:
            del by_text[text]
        label = "all" if len(ranks) == len(lines_by_rank) else words.some(words.ranges(ranks).split(","), 6)
        return f"[{label.replace(', ', ',')}] {text}"

    for line, rank in heapq.merge(*streams, key=lambda pair: pair[0].stamp, reverse=backwards):
        repeats = by_text.setdefault(line.text, deque())
        # A rank that says the same thing twice has said two things.
        ranks = (
            next((ranks for ranks in repeats if rank not in ranks), None)
            if repeats and rank not in repeats[-1]
            else None
        )
        if ranks is None:
            repeats.append(ranks := set())
            waiting.append((line.text, ranks))
        ranks.add(rank)
        while waiting and (len(waiting) > WINDOW or len(waiting[0][1]) == len(lines_by_rank)):
            yield oldest()
    while waiting:
        yield oldest()
