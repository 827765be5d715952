"""Resume a loader that can only be read from its start, or that saves its own place."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from hpcjobs.debug import debug, ignoring
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.loaders.resumable import Pass, Position, Replay, ResumableLoader, dropping
from hpcjobs.training.loaders.seeding import SamplerProxy, Seeded
from hpcjobs.training.script_state.capture import Snapshot
from hpcjobs.training.values import rng


class StreamLoader(ResumableLoader):
    """Any other iterable. It resumes by replay."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._proxies: list[SamplerProxy] = []

    def _batches_of(self, record: Pass, first: int) -> Iterator[Any]:
        own = self._seeds().own
        self._proxies = self._proxies or [SamplerProxy(loader, self._tagged, own) for loader in self._persistent]
        self._worker_seeds = (self._seed(own, record, number, 0) for number in itertools.count())
        streams = rng.PrivateRng(self._seed(own, record))
        batches = None
        while True:
            with streams.in_use(), contextlib.ExitStack() as stack:
                for proxy in self._proxies:
                    stack.enter_context(proxy.applied())
                batches = iter(self.loader) if batches is None else batches
                batch = next(batches, self)
            if batch is self:
                return
            yield batch

    def _tagged(self, sampler: Iterable[Any]) -> Iterator[Any]:
        # Left alone, a persistent worker's generators would run on from the pass before.
        seed = next(self._worker_seeds)
        yield from (Seeded(index, seed, once=True) for index in sampler)

    def _make_up(self, earlier: list[Pass], replay: Replay, in_full: bool) -> None:
        # Workers that only count their passes need no more than the start of each.
        counts = [record.asked if in_full or self._carries_on else 1 for record in earlier]
        replay.expect(sum(counts))
        for record, count in zip(earlier, counts, strict=True):
            # Hooks may have changed what a lasting generator reads. Only its place counts, as later batches show.
            is_checked = not self._carries_on or record is earlier[0]
            if not self.problem:
                self._repeat(record if is_checked else dataclasses.replace(record, fingerprints={}), count, replay)

    def _repeat_finished(self, record: Pass, replay: Replay, in_full: bool, leaves_running: bool) -> bool:
        if is_needed := bool(self._persistent or self._carries_on or leaves_running):
            replay.expect(record.asked)
            self._repeat(record, record.asked, replay)
        return is_needed

    def _reopen(self, again: Pass, record: Pass, replay: Replay, in_full: bool) -> Iterator[Any]:
        batches = super()._reopen(again, record, replay, in_full)
        if not self.problem or not self._insists:
            return batches
        # Only where the epoch's length is unknown must batches be dropped to get their number right.
        if length := self._known_length():
            rest = max(length - self._position, 0)
            return itertools.islice(batches if length - again.asked >= rest else self._open(again, 0), rest)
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

    def go_to(self, saved: Position, replay: Replay, is_over: bool, in_full: bool, insist: bool) -> Iterator[Snapshot]:
        self._own, self._resumed = None if in_full else saved["own"], None
        return super().go_to(saved, replay, is_over, in_full, insist)

    def load_own_state(self) -> None:
        if self._own is not None:
            try:
                with self._script_state.loading_into(self.loader):
                    self.loader.load_state_dict(copy.deepcopy(self._own))
                    if self._is_in_place and self._pass and self._batches is not None:
                        self._batches = self._open(self._pass, self._position)  # torchdata passes it on only now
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
            self._batches = None
            self._script_state.undo_leftovers(self.loader)

    def was_cut_short(self) -> bool:
        """Return, at the end of the pass after the resumed one, whether it began where that one did."""
        if self._resumed is None or self._resumed[0] in (self._pass, None):
            return False
        skipped, self._resumed = self._resumed[1], None
        resumed = Pass(**self._earlier[-1])
        return skipped > 0 and self._position in (0, resumed.asked - skipped, resumed.asked - 1 - skipped)

    def _batches_of(self, record: Pass, first: int) -> Iterator[Any]:
        with rng.fork(self._seed(self._seeds().own, record)):
            return self._seeded(iter(self.loader), record, first)

    def _seeded(self, batches: Iterator[Any], record: Pass, first: int) -> Iterator[Any]:
        own = self._seeds().own
        for number in itertools.count(first):
            with rng.fork(self._seed(own, record, number)):
                batch = next(batches, self)
            if batch is self:
                return
            yield batch

    def _make_up(self, earlier: list[Pass], replay: Replay, in_full: bool) -> None:
        if in_full:
            super()._make_up(earlier, replay, in_full)

    def _repeat_finished(self, record: Pass, replay: Replay, in_full: bool, leaves_running: bool) -> bool:
        return True

    def _reopen(self, again: Pass, record: Pass, replay: Replay, in_full: bool) -> Iterator[Any]:
        if in_full:
            return super()._reopen(again, record, replay, in_full)
        again.asked = self._position
        return iter(())  # until `load_own_state`
