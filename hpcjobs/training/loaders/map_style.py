"""Resume a loader whose indices can be skipped."""

from collections.abc import Iterator
from typing import Any

from hpcjobs.runs.exactness import Reason
from hpcjobs.training.loaders import iterators
from hpcjobs.training.loaders.draws import Draws
from hpcjobs.training.loaders.resumable import Pass, Replay, ResumableLoader
from hpcjobs.training.values import rng


class MapLoader(ResumableLoader):
    """A DataLoader over a map-style data set. It resumes by skipping indices, and setting its workers' generators."""

    _live: iterators.Pass | None = None

    def _batches_of(self, record: Pass, first: int) -> Iterator[Any]:
        place = record.source or (
            {"position": first, "iters": 1, "is_new": self.loader._iterator is None} if first else {}
        )
        if place.get("position", first) != first:
            place = {**place, "position": first, "workers": None}
        if any(place.get("workers") or ()) and len(place["workers"]) != self.loader.num_workers:
            self.problem = Reason.OTHER_WORKERS
        draws = self._draws_for(record, place.get("draws"), after_hooks=not self.has_workers)
        iterator = iterators.iterate_for_training(self.loader, place, draws)
        self._live = getattr(iterators.record_of(iterator), "current", None)
        return iterator

    def _source(self) -> Any:
        return self._live and self._live.place(self._position)

    def _before_batch(self, record: Pass, number: int) -> None:
        # Hooks may change the data set within a pass, but not the copy that a persistent worker has.
        if number == 1 or (self._persistent and number.bit_count() == 1):
            record.sample = number, self._live and self._live.place(number - 1), rng.capture()

    def _open_at(self, record: Pass, first: int) -> Iterator[Any]:
        return self._open(record, first)

    def _make_up(self, earlier: list[Pass], record: Pass, replay: Replay, in_full: bool) -> None:
        if self._persistent and self.loader._iterator is None:  # they keep the data set as it is when they start
            no_pass = {"position": 0, "iters": 0, "seed": record.source.get("seed")}
            iterators.iterate_for_training(self.loader, no_pass, Draws())
        loads = in_full and bool(self._persistent)
        replay.expect(sum(each.asked for each in earlier) * loads)
        for each in earlier:
            if loads and not self.problem:
                self._repeat(each, each.asked, replay)
            elif self._carries_on and each.source:
                self._draw_again(each, replay)

    def _draw_again(self, record: Pass, replay: Replay) -> None:
        self._set_epoch(record, replay)
        draws, sampler = Draws(record.source["draws"]), self.loader._index_sampler
        for number in range(record.source["iters"]):
            indices = draws.call(iter, sampler)
            if number == 0 and record.source.get("is_new"):
                iterators.draw_seed(self.loader.generator)
        while record.source["iters"] and draws.calls < record.source["draws"][1]:
            draws.call(next, indices, None)

    def _repeat_finished(self, record: Pass, replay: Replay, in_full: bool, leaves_running: bool) -> bool:
        if not self._persistent:
            if self._carries_on or leaves_running:
                self._draw_again(record, replay)
            return self._carries_on or leaves_running
        if in_full:
            replay.expect(record.asked)
            self._repeat(record, record.asked, replay)
            return True
        if not (self._carries_on or leaves_running):
            self._repeat_sample(record, replay)  # it differs if the workers keep anything but generators
            self._load_pass_start(record, replay)
        self._batches = self._open(record.again(), self._position)
        return True

    def _repeat_sample(self, record: Pass, replay: Replay) -> Pass | None:
        if record.sample is None:
            return None
        number, place, generators = record.sample
        again = record.again(asked=number - 1, source=place, sample=record.sample)
        batches = self._open(again, number - 1)
        rng.restore(generators)
        self._pass_over(batches, again, record, 1, replay)
        return again

    def _reopen(self, again: Pass, record: Pass, replay: Replay, in_full: bool) -> Iterator[Any]:
        if in_full and self.has_workers:
            return super()._reopen(again, record, replay, in_full)
        again.asked = self._position
        return self._open(again, self._position)


class RangeLoader(ResumableLoader):
    """Step numbers, for a loop that draws its batches itself."""

    def _batches_of(self, record: Pass, first: int) -> Iterator[Any]:
        return iter(self.loader[first:])

    def _open_at(self, record: Pass, first: int) -> Iterator[Any]:
        return self._open(record, first)

    def _state_now(self) -> None:
        return None

    def _repeat_finished(self, record: Pass, replay: Replay, in_full: bool, leaves_running: bool) -> bool:
        return True

    def _reopen(self, again: Pass, record: Pass, replay: Replay, in_full: bool) -> Iterator[Any]:
        return self._open(again, self._position)
