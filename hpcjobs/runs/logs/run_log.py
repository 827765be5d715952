"""A run's output across attempts, with a line at each boundary."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from hpcjobs import files, words
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import Attempt, History
from hpcjobs.runs.logs.reading import LogFile, last_lines, merge

ERROR_LINES = 200


class _Part(Protocol):
    def new_lines(self) -> Iterator[str]: ...

    def skip_to_end(self) -> Iterator[str]:
        """Leave nothing new for now, and return what is skipped, last line first."""


class _Text:
    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines

    def new_lines(self) -> Iterator[str]:
        lines, self._lines = self._lines, []
        return iter(lines)

    def skip_to_end(self) -> Iterator[str]:
        return reversed(list(self.new_lines()))


class _Files:
    """One log as it is, or several merged."""

    def __init__(self, paths: Sequence[Path]) -> None:
        block = max((1 << 16) // len(paths), 1024)
        self._files = [LogFile(path, block) for path in paths]

    def new_lines(self) -> Iterator[str]:
        if len(self._files) == 1:
            return (line.text for line in self._files[0].new_lines())
        return merge({rank: file.new_lines() for rank, file in enumerate(self._files)})

    def skip_to_end(self) -> Iterator[str]:
        for file in self._files:
            file.skip_to_end()
        if len(self._files) == 1:
            return (line.text for line in self._files[0].lines_passed())
        return merge({rank: file.lines_passed() for rank, file in enumerate(self._files)}, backwards=True)


def ranks_of(run: RunFolder, attempt: Attempt) -> int:
    """A command's launcher may start more than the job has GPUs."""
    logs = files.paths_in(run.attempt_logs(attempt.number), ".log") if attempt.as_command else []
    numbers = (re.search(r"rank-(\d+)\.log$", path) for path in logs)
    return max([attempt.world_size or 1, *(int(match[1]) + 1 for match in numbers if match)])


class RunLog:
    """By default rank 0's output, or the shell's if there is one, and the error of any other rank that failed first.

    Each call goes on where the last one ended.
    """

    def __init__(
        self,
        run: RunFolder,
        rank: int | None = None,
        attempt: int | None = None,
        *,
        all_ranks: bool = False,
        grep: re.Pattern[str] | None = None,
    ) -> None:
        self._run, self._rank, self._attempt, self._all_ranks, self._grep = run, rank, attempt, all_ranks, grep
        self.with_job_log = False  # for a run that has gone wrong, or is yet to start its ranks
        self._known: dict[object, _Part] = {}
        self._closed: set[int] = set()

    def new_lines(self) -> Iterator[str]:
        for part in self._parts():
            yield from self._matching(part.new_lines())

    def last_lines(self, count: int) -> list[str]:
        skipped = [part.skip_to_end() for part in self._parts()]
        return list(itertools.islice(self._matching(itertools.chain(*reversed(skipped))), count))[::-1]

    def _matching(self, lines: Iterator[str]) -> Iterator[str]:
        return filter(self._grep.search, lines) if self._grep else lines

    def _parts(self) -> Iterator[_Part]:
        history = History.of(self._run)
        for attempt in history.attempts:
            if self._attempt in (None, attempt.number) and attempt.number not in self._closed:
                yield from self._parts_of(attempt)
        # The batch script's own output, where no rank's log explains how things stand.
        last = next(reversed(history.recent_attempts), None)
        if self.with_job_log and not (last and last.cause and self._run.attempt_logs(last.number).exists()):
            self._run.look_for_logs(0)
            for path in map(self._run.job_log, history.job_ids):
                yield self._known.setdefault(path, _Files([path]))

    def _parts_of(self, attempt: Attempt) -> Iterator[_Part]:
        number = attempt.number
        is_the_shells = attempt.as_command and self._rank is None and not self._all_ranks
        if attempt.cause or not self._run.rank_log(number, self._rank or 0).exists():
            self._run.look_for_logs(number)
        if number not in self._known:
            yield _Text([f"--- attempt {number}: job {attempt.job_id} on {words.some(attempt.hosts)} ---"])
            ranks = range(ranks_of(self._run, attempt)) if self._all_ranks else [self._rank or 0]
            paths = [self._run.rank_log(number, rank) for rank in ranks]
            self._known[number] = _Files([self._run.shell_log(number)] if is_the_shells else paths)
        yield self._known[number]
        if attempt.cause is None:
            return
        self._closed.add(number)
        is_in_shells = is_the_shells and attempt.suspects[:1] == attempt.hosts[:1]
        if attempt.rank and self._rank is None and not (self._all_ranks or is_in_shells):
            error = last_lines(self._run.rank_log(number, attempt.rank), ERROR_LINES)
            yield _Text([f"[rank {attempt.rank}] {line}" for line in error])
        step = "" if attempt.known_step is None else f" at step {attempt.known_step}"
        yield _Text([f"--- attempt {number} ended{step}: {attempt.detail} ---"])
