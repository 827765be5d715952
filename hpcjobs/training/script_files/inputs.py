"""The script reads its small files as they were at submit. Of the others, a change between attempts is reported."""

import os
import stat
import time
import zlib
from collections import Counter
from collections.abc import Callable
from functools import cached_property

from hpcjobs.debug import ignoring
from hpcjobs.redaction import Redactor, is_credentials_file
from hpcjobs.runs.commands import CommandRecord
from hpcjobs.runs.event_types import AllocationStarted
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files import claims, frozen, separation
from hpcjobs.runs.script_files.claims import Owner
from hpcjobs.runs.script_files.record import Record, Stamp, stamp_of
from hpcjobs.training.rank.rank import Rank

# A file system's clock is coarser than the process's.
CLOCK_SECONDS = 0.02
# A file that the script reads again and again is looked at this often.
RECHECK_SECONDS = 1
MOST_CHILDREN = 200
MOST_LOOKS = 10


class Inputs:
    def __init__(self, rank: Rank, record: Record, note: Callable[..., None]) -> None:
        self._rank, self._record, self._note = rank, record, note
        self._frozen = frozen.FrozenFiles(rank.run, rank.spec)
        self.names = set(map(os.path.basename, self._frozen.stamps))  # most reads need no closer look
        self._verdicts: dict[str, tuple[float, str | None]] = {}
        self._children: list[tuple[float, float]] = []
        self._noted: set[str] = set()
        self._looks: Counter[str] = Counter()  # since each was last read
        self._live = {row["live"] for row in record.rows("live")}

    def child_ran(self, since: float) -> None:
        self._children.append((since - CLOCK_SECONDS, time.time()))
        if self._rank.local_rank == 0 and len(self._children) <= MOST_CHILDREN:
            self._note(child_ran=self._children[-1])  # for later stages
        self._verdicts.clear()

    def forget_verdicts(self) -> None:
        self._verdicts.clear()

    def _key(self, path: str) -> str | None:
        return next((key for key in (frozen.key_of(path), os.path.realpath(path)) if key in self._frozen.stamps), None)

    def for_a_look(self, path: str) -> str | None:
        """A file that is empty, or that the script keeps looking for and never reads, is a flag. It may be removed."""
        self._looks[path] += 1
        is_flag = self._looks[path] > MOST_LOOKS or not ((key := self._key(path)) and self._frozen.content(key))
        return None if is_flag else self._frozen_copy(path)

    def for_a_read(self, path: str) -> str | None:
        self._looks.pop(path, None)
        return self._frozen_copy(path)

    def _frozen_copy(self, path: str) -> str | None:
        """Return the copy to read in the place of a file that someone has changed or removed since the submit."""
        looked_at, copy = self._verdicts.get(path, (-RECHECK_SECONDS, None))
        if time.monotonic() - looked_at >= RECHECK_SECONDS:
            key = self._key(path)
            copy = str(self._frozen.copy(key)) if key and self._was_edited(key) else None
            self._verdicts[path] = time.monotonic(), copy
            if copy:
                self._rank.notice(f"{key} has changed since the submit. The script gets it as it was then.")
        return copy

    def for_argument(self, text: str) -> str | None:
        """Compiled code, other processes and `os.path.exists` would see the live file, so the argument changes too."""
        if os.path.basename(text) not in self.names or not (copy := self._frozen_copy(path := os.path.abspath(text))):
            return None
        # Only the snapshot has a file's neighbours too, which the script may look for.
        return copy if self._key(path) in self._frozen.in_snapshot or not os.path.exists(path) else None

    def _was_edited(self, key: str) -> bool:
        real = os.path.realpath(key)
        if real in self._live or real in self._record.written:
            return False
        try:
            now = os.stat(key)
        except FileNotFoundError:
            folder = os.path.dirname(key)
            return not (os.path.isdir(folder) and self._was_changed_unseen(real, os.stat(folder)))
        if stamp_of(now) == self._frozen.stamps[key]:
            return False
        with open(key, "rb") as file:
            if now.st_size <= frozen.LARGEST and file.read() == self._frozen.content(key):
                return False
        if (claim := claims.claim_on(self._rank.run, real)) and Owner(claim.run).has_written(real, claim.use):
            return False
        return not self._was_changed_unseen(real, now)

    def _was_changed_unseen(self, path: str, now: os.stat_result) -> bool:
        """Return whether a file has changed while a process of the run's ran. `tar` and `mv` keep its older time."""
        if is_ours := any(start <= now.st_ctime <= end for start, end in (*self._children, *self._times_of_others)):
            self.read_live(path)
        return is_ours

    def read_live(self, path: str) -> None:
        """For a frozen file that the run has changed, though not by a write that it has claimed."""
        if path in self._frozen.stamps and path not in self._live:
            self._live.add(path)
            self._note(live=path)

    @cached_property
    def _history(self) -> History:
        return History.of(self._rank.run)

    @cached_property
    def _times_of_others(self) -> list[tuple[float, float]]:
        """Return when the set-up lines ran, and the processes that earlier stages started."""
        stages = separation.earlier_stages(self._rank.spec)
        times = [tuple(row["child_ran"]) for stage in stages for row in stage.record.rows("child_ran")]
        if self._rank.spec.shell_file:  # its lines run from the start of an attempt until one of its commands begins
            record = CommandRecord(self._rank.run, self._rank.state, self._rank.config.attempt)
            starts = {each.number: each.started_at - 1 for each in self._history.attempts}
            for row in sorted((*record.rows("began"), *record.rows("ended")), key=lambda row: row["time"]):
                times += [(starts.get(row["attempt"], row["time"]), row["time"])] if "began" in row else []
                starts[row["attempt"]] = row["time"]
        if self._rank.spec.has_setup:
            times += [(event["since"] - 1, event["time"]) for event in self._history.all(AllocationStarted)]
        return times

    def note_read(self, path: str, real: str) -> None:
        """Record a file that the script reads live, and compare it with what the attempts that trained have read."""
        if real in self._noted or real in self._record.written:
            return
        self._noted.add(real)
        with ignoring(OSError):
            if not stat.S_ISREG((now := os.stat(real)).st_mode):
                return
            is_frozen = os.path.basename(path) in self.names and self._key(path)
            claim = claims.claim_on(self._rank.run, real)
            is_shared = claim is not None and (claim.use in claims.FOR_ALL or claim.run == self._rank.run)
            version = None if is_shared or (is_frozen and not claim) else _version(real, now)
            self._note(read=real, version=version, attempt=self._rank.config.attempt)
            if version and self._read_by_training.get(real) not in (None, version):
                self._report_change(real)

    def note_updated(self, path: str) -> None:
        """A script opens a database for writing even if it only reads it. Then it is an input like any other."""
        if path in self._noted or not os.path.isfile(path) or not _is_a_database(path):
            return
        self._noted.add(path)
        self._note(opened=path, version=(now := stamp_of(os.stat(path))), attempt=self._rank.config.attempt)
        ended, stamps = self._record.last_stamps
        then = [
            row["version"] for row in self._record.rows("opened") if (row["opened"], row["attempt"]) == (path, ended)
        ]
        claim = claims.claim_on(self._rank.run, path)
        was_only_read = then == [stamps.get(path)] and claim is not None and claim.run == self._rank.run
        if was_only_read and then != [now] and ended in self._attempts_that_trained and not self._rank.spec.group:
            self._report_change(path)

    def _report_change(self, path: str) -> None:
        self._rank.lower(Reason.INPUT_CHANGED, path=path)

    @cached_property
    def _attempts_that_trained(self) -> set[int]:
        earlier = (each for each in self._history.attempts if each.number < self._rank.config.attempt)
        return {each.number for each in earlier if each.trained or each.made_progress}

    @cached_property
    def _read_by_training(self) -> dict[str, Stamp | None]:
        rows = self._record.rows("read")
        return {row["read"]: row["version"] for row in rows if row["attempt"] in self._attempts_that_trained}


def _is_a_database(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.read(100)  # a table of text is opened for writing only to add to it


def _version(path: str, now: os.stat_result) -> Stamp:
    """A small file goes by its content, less any tokens, which may be renewed."""
    if now.st_size > frozen.LARGEST:
        return stamp_of(now)
    with open(path, "rb") as file:
        content = file.read()
    if b"\0" not in content and (os.path.basename(path)[0] == "." or is_credentials_file(os.path.basename(path))):
        content = Redactor().thoroughly(content.decode(errors="replace")).encode()
    return [zlib.crc32(content)]
