"""Resume a loader that can only be read from its start, or that saves its own place."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from hpcjobs.debug import debug, ignoring
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.loaders import iterators
from hpcjobs.training.loaders.draws import Draws
from hpcjobs.training.loaders.iterators import dropping
from hpcjobs.training.loaders.resumable import Pass, Position, Replay, ResumableLoader


class StreamLoader(ResumableLoader):
    """Any other iterable. It resumes by replay."""

    _iterator: Any = None
    _starts: list[iterators.Place] | None = None  # with which the persistent workers began the pass

    def _batches_of(self, record: Pass, first: int) -> Iterator[Any]:
        draws, self._starts = self._draws_for(record, record.source.get("draws")), None
        iterators.presets.update(zip(self._persistent, record.source.get("starts") or (), strict=False))
        with iterators.for_training():
            self._iterator = draws.call(iter, self.loader)
        return self._drawn(self._iterator, draws)

    def suspended_state(self) -> str | None:
        is_here = self._batches is not None and not self.has_workers
        return self._script_state.digest_of(self._iterator) if is_here else None

    def close(self) -> None:
        self._batches = self._iterator = None

    def _drawn(self, batches: Iterator[Any], draws: Draws) -> Iterator[Any]:
        while True:
            with iterators.for_training():
                batch = draws.call(next, batches, self)
            if self._starts is None:
                self._starts = self._workers_at_start()
            if batch is self:
                return
            yield batch

    def _workers_at_start(self) -> list[iterators.Place]:
        records = (iterators.record_of(each._iterator) for each in self._persistent)
        return [{"workers": each and each.current.place(0)["workers"]} for each in records]

    def _source(self) -> dict[str, Any] | None:
        return {"draws": self._draws.saved(), "starts": self._starts} if self._draws else None

    def _make_up(self, earlier: list[Pass], record: Pass, replay: Replay, in_full: bool) -> None:
        # Workers that only count their passes need no more than the start of each.
        counts = [each.asked if in_full or self._carries_on else 1 for each in earlier]
        replay.expect(sum(counts))
        for each, count in zip(earlier, counts, strict=True):
            # Hooks may have changed what a lasting generator reads. Only its place counts, as later batches show.
            is_checked = (in_full and not self._carries_on) or (each is earlier[0] and not any(self._had_workers))
            if not self.problem:
                self._repeat(each if is_checked else dataclasses.replace(each, fingerprints={}), count, replay)

    def _repeat_finished(self, record: Pass, replay: Replay, in_full: bool, leaves_running: bool) -> bool:
        if is_needed := bool(self._persistent or self._carries_on or leaves_running):
            replay.expect(record.asked)
            self._repeat(record, record.asked, replay)
        return is_needed

    def _reopen(self, again: Pass, record: Pass, replay: Replay, in_full: bool) -> Iterator[Any]:
        batches = super()._reopen(again, record, replay, in_full)
        if self.problem is Reason.DATA_DIFFERS and again.asked > 1 and not self.has_workers:
            # Training may have changed what it reads since its first batch. It can still come to the same place.
            self.problem = None
            self._pass_over(batches, again, record.again(), self._position - again.asked, replay)
            if not self.problem:
                self.problem = Reason.DATA_DIFFERS
                return batches
        if not self.problem or not self._insists:
            return batches
        # Only where the epoch's length is unknown must batches be dropped to get their number right.
        if length := self._known_length():
            rest = max(length - self._position, 0)
            return itertools.islice(
                batches if length - again.asked >= rest else self._open(again.again(source={}), 0), rest
            )
        return dropping(batches, max(self._position - again.asked, 0))

    def _known_length(self) -> int | None:
        with ignoring(TypeError, NotImplementedError):
            return len(self.loader)
        set_by_with_epoch = getattr(self.loader, "nsamples", 0)
        return set_by_with_epoch if set_by_with_epoch > 0 else self._pass_length


class StatefulLoader(StreamLoader):
    """A loader that saves its own position with `state_dict`. Where that gives other batches, it is replayed."""

    refuses_own_state = False
    _own: Any = None
    _resumed: tuple[Pass | None, int] | None = None  # the pass that its own state was loaded in, and the position

    def state_dict(self) -> Position:
        # Asked before its first pass, torchdata's loader would start its workers.
        return {**super().state_dict(), "own": self._pass and copy.deepcopy(self.loader.state_dict())}

    def go_to(self, saved: Position, replay: Replay, is_over: bool, in_full: bool, insist: bool) -> None:
        self._own, self._resumed = None if in_full else saved["own"], None
        super().go_to(saved, replay, is_over, in_full, insist)

    def _make_up(self, earlier: list[Pass], record: Pass, replay: Replay, in_full: bool) -> None:
        if in_full:
            super()._make_up(earlier, record, replay, in_full)

    def _reopen(self, again: Pass, record: Pass, replay: Replay, in_full: bool) -> Iterator[Any]:
        if in_full:
            return super()._reopen(again, record, replay, in_full)
        again.asked = self._position
        return iter(())  # until `load_own_state`

    def load_own_state(self) -> None:
        if self._own is not None:
            try:
                with self._script_state.loading_into(self.loader):
                    self.loader.load_state_dict(copy.deepcopy(self._own))
                    if self._is_in_place and self._pass and self._batches is not None:
                        self._batches = self._open(self._pass, self._position)  # torchdata passes it on only now
                        assert self._draws
                        self._draws.before_call.clear()
                        self._draws.pass_over_all()
            except Exception as error:
                self.note_refusal(error)
            self._resumed = (self._pass, self._position) if self._is_in_place else None
        self._own = None

    def note_refusal(self, error: Exception) -> None:
        """Replay does without its own state, and meets the error again if that was not the cause."""
        debug("the loader fails on its own state: %r", error)
        self.problem, self.refuses_own_state = Reason.DATA_DIFFERS, True

    def close(self) -> None:
        if self._batches is not None:
            super().close()
            self._script_state.undo_leftovers(self.loader)

    def was_cut_short(self) -> bool:
        """Return, at the end of the pass after the resumed one, whether it began where that one did."""
        if self._resumed is None or self._resumed[0] in (self._pass, None):
            return False
        skipped, self._resumed = self._resumed[1], None
        return skipped > 0 and self._position in (0, self._length_before - skipped)
