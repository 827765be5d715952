"""Wrap one training loader so that its position can be saved and found again.

An epoch has several passes over a loader when a short one is cycled. A pass is repeated from the script's state as it
was when the pass began. Fingerprints of batches 1, 2, 4, 8, … show whether the repetition is faithful.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.utils.data import DataLoader

from hpcjobs.runs.exactness import Reason
from hpcjobs.training.loaders import iterators
from hpcjobs.training.loaders.draws import MOST_RECORDS, Draws, Saved, has_gaps
from hpcjobs.training.loaders.iterators import NotForWorkers, dropping
from hpcjobs.training.loaders.webdataset_seeds import seed_webdataset
from hpcjobs.training.script_state.capture import Snapshot
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.script_state import ScriptState
from hpcjobs.training.script_state.walk import parts_of
from hpcjobs.training.values import rng

Position = dict[str, Any]


class Replay(Protocol):
    """What a loader needs while it goes back to a position."""

    def load(self, state: Snapshot) -> None: ...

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
    fingerprints: dict[int, str | None] = field(default_factory=dict)
    source: dict[str, Any] = field(default_factory=dict)  # what it takes to open it again, with its `draws`
    sample: tuple[Any, ...] | None = None  # what it takes to make one of its batches again by itself
    # For one that began before its epoch's hooks: the calls that had been made of it by then, and the state after them.
    after_hooks: tuple[int, Snapshot | None] | None = None

    def again(self, **changes: Any) -> "Pass":
        return dataclasses.replace(self, **{"asked": 0, "fingerprints": {}, **changes})


class ResumableLoader(NotForWorkers):
    """An iterator over one loader. Each subclass has its own way to start in the middle of a pass."""

    def __init__(self, loader: Any, script_state: ScriptState) -> None:
        iterators.install()
        self.loader, self._script_state = loader, script_state
        self._parts = parts_of([loader])
        seed_webdataset(self._parts)
        self._persistent = persistent_loaders(self._parts)
        self.has_workers = any(isinstance(part, DataLoader) and part.num_workers for part in self._parts)
        self._epoch, self.pass_number, self._position, self._to_skip = 0, -1, 0, 0
        self._batches: Iterator[Any] | None = None
        self._is_in_place, self._length_before = False, 0
        self._pass: Pass | None = None
        self._earlier: tuple[dict[str, Any], ...] = ()  # the fields of each `Pass` before this one
        self._pass_length: int | None = None
        self._at_first_pass: Snapshot | None = None
        self._at_pass_start: Snapshot | None = None
        self._draws: Draws | None = None  # of the pass that is open
        self._replay: Replay | None = None
        self._had_workers = [
            each._iterator is not None for each in self._persistent
        ]  # the script has peeked at a batch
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
        """The pass begins with `open`, or when a batch is asked for."""
        if not self._is_in_place:
            self.close()
            self._length_before = self._position or self._length_before
            self.pass_number, self._position = self.pass_number + 1, 0
        self._is_in_place = False
        return self

    def open(self) -> None:
        """Have the loader make its iterator, which may draw random numbers and start workers."""
        if self._batches is not None:
            return
        self._at_pass_start = self._state_now()
        self._at_first_pass = self._at_first_pass or self._at_pass_start
        if self._pass:
            self._earlier += (self._as_an_earlier_one(self._pass),)
        self._pass = Pass(self._epoch, self.pass_number)
        self._position, self._to_skip = self._position + self._to_skip, 0
        self._batches = self._open_at(self._pass, self._position)

    def _state_now(self) -> Snapshot | None:
        return self._script_state.capture(for_data=True)

    def _as_an_earlier_one(self, record: Pass) -> dict[str, Any]:
        """Only what outlasts a pass ever needs it again."""
        fields = {"epoch": record.epoch, "number": record.number, "asked": record.asked}
        if not (self.outlasts_a_pass or (self._at_pass_start and self._at_pass_start["running"])):
            return fields
        source: dict[str, Any] = (self._source() or record.source) | {"workers": None, "starts": ()}
        if sum(len(each["source"]["draws"][0]) + 1 for each in self._earlier if "source" in each) > MOST_RECORDS // 16:
            source |= {"draws": ({}, source["draws"][1]), "seed": None}
        first = {"fingerprints": {1: record.fingerprints[1]} if 1 in record.fingerprints else {}, "source": source}
        return fields | first | {"after_hooks": record.after_hooks if not self._earlier else None}

    def note_hooks_have_run(self) -> None:
        if self._pass and self._draws and self._batches is not None:
            self._pass.after_hooks = self._draws.calls, self._state_now()

    @property
    def draws_for_each_batch(self) -> bool:
        """Whether it has used this process's generators after the first batch of the pass."""
        return self._draws is not None and self._draws.last_drew > 1

    def __next__(self) -> Any:
        self.open()
        assert self._batches is not None
        is_new = self._position == 0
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
            self._before_batch(record, record.asked)
            if (batch := next(batches, self)) is self:
                return
            if record.asked.bit_count() == 1:
                record.fingerprints[record.asked] = digest(batch)
            yield batch

    def _batches_of(self, record: Pass, first: int) -> Iterator[Any]:
        """Return a pass's batches. A stream is never asked to leave out the first few."""
        raise NotImplementedError

    def _before_batch(self, record: Pass, number: int) -> None:
        pass

    def _source(self) -> dict[str, Any] | None:
        """Return it for the pass that was last opened in this process."""
        return None

    def _draws_for(self, record: Pass, saved: Saved | None, after_hooks: bool = True) -> Draws:
        self._draws = Draws(saved)
        if after_hooks and self._replay and record.after_hooks and (state := record.after_hooks[1]):
            self._draws.before_call[record.after_hooks[0]] = functools.partial(self._replay.load, state)
        return self._draws

    # Saving.

    def state_dict(self) -> Position:
        """Return the position, such that going to it is followed by the same next batch."""
        record = self._pass and {**vars(self._pass), "fingerprints": dict(self._pass.fingerprints)}
        if record and self._draws:
            record["source"] = self._source()
        return {
            "rng": rng.capture(),  # with which the next batch is made
            "had_workers": self._had_workers,
            "lap": self.pass_number,
            "position": self._position,
            "is_open": self._batches is not None,
            "pass": record,
            "earlier": self._earlier,  # this is asked for before every batch of a stream, so nothing here is copied
            "lap_length": self._pass_length,
            "carries_on": self._carries_on,
            "at_first_pass": self._at_first_pass if self._persistent or self._carries_on else None,
            "at_pass_start": self._at_pass_start,
        }

    # Resuming.

    def go_to(self, saved: Position, replay: Replay, is_over: bool, in_full: bool, insist: bool) -> None:
        """Go back to a saved position, through earlier states of the script, and note any `problem` on the way.

        `in_full` loads every batch again that may have left a trace, where otherwise as few as possible are.
        Without `insist`, it gives up at the first problem.
        """
        self.close()
        self.problem, self.pass_number, self._position = None, saved["lap"], saved["position"]
        self._earlier, self._pass_length = tuple(saved["earlier"]), saved["lap_length"]
        self._carries_on, self._at_pass_start = saved["carries_on"], saved["at_pass_start"]
        self._at_first_pass = saved["at_first_pass"] or self._at_pass_start
        self._pass = record = Pass(**saved["pass"]) if saved["pass"] else None
        self._is_in_place, self._insists, self._replay = not is_over, insist, replay
        self._had_workers = saved["had_workers"]
        for loader, had_workers in itertools.zip_longest(self._persistent, self._had_workers[: len(self._persistent)]):
            vars(loader).update({} if had_workers else {"_iterator": None})
        if record is None:
            return
        if self._at_first_pass and self.outlasts_a_pass:
            replay.load(self._at_first_pass)
            self._make_up([Pass(**each) for each in self._earlier], record, replay, in_full)
        self._load_pass_start(record, replay)
        if self.problem and not insist:
            return
        if lacks_draws := has_gaps(record.source.get("draws")):
            record.fingerprints = {}
        if saved["is_open"] and not is_over:
            self._pass = record.again(fingerprints=dict(record.fingerprints))
            self._batches = self._reopen(self._pass, record, replay, in_full)
        elif not self._repeat_finished(record, replay, in_full, saved.get("leaves_running", False)):
            self._check_one_batch(record, replay)
            self._draws, lacks_draws = None, False
        if self._draws:
            self._draws.before_call.clear()
        self.problem = self.problem or (Reason.DRAWS_NOT_RECORDED if lacks_draws else None)

    def _load_pass_start(self, record: Pass, replay: Replay) -> None:
        if self._at_pass_start:
            replay.load(self._at_pass_start)
        self._set_epoch(record, replay)

    def _set_epoch(self, record: Pass, replay: Replay) -> None:
        if not record.after_hooks:
            replay.set_epoch(self.loader, record.epoch)

    def _make_up(self, earlier: list[Pass], record: Pass, replay: Replay, in_full: bool) -> None:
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

    def _repeat(self, record: Pass, count: int, replay: Replay) -> Pass:
        self._set_epoch(record, replay)
        again, self._batches = record.again(), None
        self._batches = self._open(again, 0)  # it stays open until the next pass, as it did the first time
        self._pass_over(self._batches, again, record, count, replay)
        return again

    def _repeat_sample(self, record: Pass, replay: Replay) -> Pass | None:
        return self._repeat(record, 1, replay) if 1 in record.fingerprints else None

    def _check_one_batch(self, record: Pass, replay: Replay) -> None:
        """Nothing of the finished pass is needed, but the loader must be one that can be repeated."""
        again = self._repeat_sample(record, replay) if self._at_pass_start else None
        if again and self.problem is Reason.DATA_DIFFERS:  # it may use the model, which has been trained since
            self.problem = None
            self._load_pass_start(record, replay)
            self._repeat_sample(again, replay)

    def suspended_state(self) -> str | None:
        """Return a digest of all that the open pass holds, if that can be read."""
        return None

    def load_own_state(self) -> None:
        """For a loader that has a `state_dict`. This follows `go_to`, and the restore of the script's state."""


def problem_with(then: str | None, now: str | None) -> Reason | None:
    return Reason.BATCH_UNREADABLE if then is None else None if then == now else Reason.DATA_DIFFERS


def persistent_loaders(parts: list[Any]) -> list[DataLoader]:
    return [part for part in parts if isinstance(part, DataLoader) and part.persistent_workers]
