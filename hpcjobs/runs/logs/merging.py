"""All ranks' lines in the order of time, with a line that several ranks repeat shown once."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from hpcjobs import words
from hpcjobs.runs.logs.reading import Line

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
