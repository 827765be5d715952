"""Wrap one training loader so that its position can be saved and found again.

An epoch has several passes over a loader when a short one is cycled. A pass is repeated from the script's state as it
was when the pass began. Fingerprints of batches 1, 2, 4, 8, … show whether the repetition is faithful.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.utils.data import DataLoader

from hpcjobs.runs.exactness import Reason
from hpcjobs.training.loaders.seeding import NotForWorkers, seed_webdataset
from hpcjobs.training.rank.seeds import Seeds, derive
from hpcjobs.training.script_state.capture import Snapshot
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.script_state import ScriptState
from hpcjobs.training.script_state.walk import parts_of

Position = dict[str, Any]
FIRST_INDEX = 0  # among the fingerprints


class Replay(Protocol):
    """What a loader needs while it goes back to a position."""

    def set_epoch(self, loader: Any, epoch: int) -> None: ...

    def expect(self, batches: int) -> None:
        """So many batches are about to be loaded again, only to get past them."""

    def passed_a_batch(self) -> bool:
        """Return whether there is time for the rest."""


@dataclass(eq=False)
class Pass:
    epoch: int
    number: int  # within the epoch
    asked: int = 0  # batches, counting a request that found the end
    drawn: int = 0  # indices; workers are ahead of training
    fingerprints: dict[int, str | None] = field(default_factory=dict)


class ResumableLoader(NotForWorkers):
    """An iterator over one loader. Each subclass has its own way to start in the middle of a pass."""

    def __init__(self, loader: Any, seeds: Callable[[], Seeds], script_state: ScriptState) -> None:
        self.loader, self._seeds, self._script_state = loader, seeds, script_state
        self._parts = parts_of(loader)
        seed_webdataset(self._parts)
        self._persistent = persistent_loaders(self._parts)
        self.has_workers = any(isinstance(part, DataLoader) and part.num_workers for part in self._parts)
        self._epoch, self.pass_number, self._position, self._to_skip = 0, -1, 0, 0
        self._batches: Iterator[Any] | None = None
        self._is_in_place = False
        self._pass: Pass | None = None
        self._earlier: tuple[dict[str, Any], ...] = ()  # the fields of each `Pass` before this one
        self._pass_length: int | None = None
        self.at_first_pass: Snapshot | None = None
        self._at_pass_start: Snapshot | None = None
        self._carries_on = False  # a generator lasts from one pass into the next
        self.first_batch: str | None = None  # the digest of the first that this process has loaded for training
        self._has_loaded = False
        self.problem: Reason | None = None  # with the last `go_to`

    @property
    def outlasts_a_pass(self) -> bool:
        return bool(self._persistent) or self._carries_on

    def begin_epoch(self, epoch: int, skip: int = 0) -> None:
        """`skip` leaves out the epoch's first batches."""
        self._epoch, self.pass_number, self._is_in_place, self._to_skip = epoch, -1, False, skip

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> "ResumableLoader":
        """Begin a pass. Nothing is loaded until a batch is asked for, which is after `set_epoch`."""
        if not self._is_in_place:
            self.close()
            self.pass_number, self._position = self.pass_number + 1, 0
        self._is_in_place = False
        return self

    def __next__(self) -> Any:
        is_new = self._batches is None
        if self._batches is None:
            self._at_pass_start = self._script_state.capture(for_data=True)
            self.at_first_pass = self.at_first_pass or self._at_pass_start
            if self._pass:
                firsts = {number: each for number, each in self._pass.fingerprints.items() if number <= 1}
                self._earlier += ({**vars(self._pass), "fingerprints": firsts},)
            self._pass = Pass(self._epoch, self.pass_number)
            self._position, self._to_skip = self._position + self._to_skip, 0
            self._batches = self._open_at(self._pass, self._position)
        try:
            batch = next(self._batches)
        except StopIteration:
            self._pass_length = self._position
            raise
        self._position += 1
        if not self._has_loaded and not isinstance(batch, int | None):  # a count of steps is no data
            self.first_batch = digest(batch)
        self._has_loaded = True
        if is_new and not self._carries_on and self._at_pass_start and (before := self._at_pass_start["running"]):
            self._carries_on = not set(before).isdisjoint(self._script_state.capture(for_data=True)["running"])
        return batch

    def close(self) -> None:
        self._batches = None

    def _open(self, record: Pass, first: int) -> Iterator[Any]:
        return self._recorded(record, first, self._batches_of(record, first))

    def _open_at(self, record: Pass, first: int) -> Iterator[Any]:
        return dropping(self._open(record, 0), first)

    def _recorded(self, record: Pass, first: int, batches: Iterator[Any]) -> Iterator[Any]:
        for record.asked in itertools.count(first + 1):
            if (batch := next(batches, self)) is self:
                return
            if record.asked.bit_count() == 1:
                record.fingerprints[record.asked] = digest(batch)
            yield batch

    def _batches_of(self, record: Pass, first: int) -> Iterator[Any]:
        """Return a pass's batches. A stream is never asked to leave out the first few."""
        raise NotImplementedError

    def _seed(self, base: int, record: Pass, *parts: object) -> int:
        return derive(base, record.epoch, record.number, *parts)

    # Saving.

    def state_dict(self) -> Position:
        """Return the position, such that going to it is followed by the same next batch."""
        return {
            "lap": self.pass_number,
            "position": self._position,
            "is_open": self._batches is not None,
            "pass": self._pass and {**vars(self._pass), "fingerprints": dict(self._pass.fingerprints)},
            "earlier": self._earlier,  # this is asked for before every batch of a stream, so nothing here is copied
            "lap_length": self._pass_length,
            "carries_on": self._carries_on,
            "at_first_pass": self.at_first_pass if self._persistent or self._carries_on else None,
            "at_pass_start": self._at_pass_start,
        }

    # Resuming.

    def go_to(self, saved: Position, replay: Replay, is_over: bool, in_full: bool, insist: bool) -> Iterator[Snapshot]:
        """Go back to a saved position, and note any `problem` on the way. Yield each state that it needs loaded.

        `in_full` loads every batch again that may have left a trace, where otherwise as few as possible are.
        Without `insist`, it gives up at the first problem.
        """
        self.close()
        self.problem, self.pass_number, self._position = None, saved["lap"], saved["position"]
        self._earlier, self._pass_length = tuple(saved["earlier"]), saved["lap_length"]
        self._carries_on, self._at_pass_start = saved["carries_on"], saved["at_pass_start"]
        self.at_first_pass = saved["at_first_pass"] or self._at_pass_start
        self._pass = record = Pass(**saved["pass"]) if saved["pass"] else None
        self._is_in_place, self._insists = not is_over, insist
        for loader in self._persistent:
            vars(loader)["_iterator"] = None
        if record is None:
            return
        if self.at_first_pass and (self._persistent or self._carries_on):
            yield self.at_first_pass
            self._make_up([Pass(**each) for each in self._earlier], replay, in_full)
        if self._at_pass_start:
            yield self._at_pass_start
        replay.set_epoch(self.loader, record.epoch)
        if self.problem and not insist:
            return
        if is_over or not saved["is_open"]:
            if not self._repeat_finished(record, replay, in_full, saved.get("leaves_running", False)):
                yield from self._check_one_batch(record, replay)
        else:
            self._pass = Pass(record.epoch, record.number, fingerprints=dict(record.fingerprints))
            self._batches = self._reopen(self._pass, record, replay, in_full)

    def _make_up(self, earlier: list[Pass], replay: Replay, in_full: bool) -> None:
        """Bring persistent workers, and generators that last, to where the earlier passes left them."""
        raise NotImplementedError

    def _repeat_finished(self, record: Pass, replay: Replay, in_full: bool, leaves_running: bool) -> bool:
        """Do the same for the pass that had just ended. Return False if it only needs to be checked."""
        raise NotImplementedError

    def _reopen(self, again: Pass, record: Pass, replay: Replay, in_full: bool) -> Iterator[Any]:
        batches = self._open(again, 0)
        replay.expect(self._position if in_full else 0)
        self._pass_over(batches, again, record, self._position, replay)
        return batches

    def _pass_over(self, batches: Iterator[Any], again: Pass, record: Pass, count: int, replay: Replay) -> None:
        """Load batches and drop them, until one is not as it was."""
        for number in range(again.asked + 1, again.asked + count + 1):
            if next(batches, self) is self and number < record.asked:
                self.problem = self.problem or Reason.DATA_DIFFERS
            if number in record.fingerprints:
                self.problem = self.problem or problem_with(record.fingerprints[number], again.fingerprints.get(number))
            if not self.problem and not replay.passed_a_batch():
                self.problem = Reason.REPLAY_TOO_SLOW
            if self.problem:
                return

    def _repeat(self, record: Pass, count: int, replay: Replay, first: int = 0) -> Pass:
        replay.set_epoch(self.loader, record.epoch)
        again = Pass(record.epoch, record.number, asked=first)
        self._batches = None
        self._batches = self._open(again, first)  # it stays open until the next pass, as it did the first time
        self._pass_over(self._batches, again, record, count, replay)
        return again

    def _check_one_batch(self, record: Pass, replay: Replay) -> Iterator[Snapshot]:
        """Nothing of the finished pass is needed, but the loader must be one that can be repeated."""
        if 1 not in record.fingerprints or not self._at_pass_start:
            return
        again = self._repeat(record, 1, replay)
        if self.problem is Reason.DATA_DIFFERS:  # it may use the model, which has been trained since
            self.problem = None
            yield self._at_pass_start
            self._repeat(again, 1, replay)

    def load_own_state(self) -> None:
        """For a loader that has a `state_dict`. This follows `go_to`, and the restore of the script's state."""

    def start_workers(self, at_first_pass: Snapshot) -> None:
        """For validation, which starts again from its first batch. That state has just been loaded."""
        self.at_first_pass = at_first_pass
        next(self._open(Pass(-1, 0), 0), None)


def problem_with(then: str | None, now: str | None) -> Reason | None:
    return Reason.BATCH_UNREADABLE if then is None else None if then == now else Reason.DATA_DIFFERS


def persistent_loaders(parts: list[Any]) -> list[DataLoader]:
    return [part for part in parts if isinstance(part, DataLoader) and part.persistent_workers]


def dropping(items: Iterator[Any], count: int) -> Iterator[Any]:
    next(itertools.islice(items, count, count), None)
    return items
