"""Resume a loader whose indices can be skipped."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from hpcjobs.runs.exactness import Reason
from hpcjobs.training.loaders.resumable import FIRST_INDEX, Pass, Replay, ResumableLoader, dropping
from hpcjobs.training.loaders.seeding import SamplerProxy, Seeded, generators_of, seed_batch
from hpcjobs.training.rank.seeds import derive
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.values import rng


class MapLoader(ResumableLoader):
    """A DataLoader over a map-style data set. It resumes by skipping indices.

    Every batch is made under a seed of its own, so augmentation does not depend on which worker
    makes it, or on where that worker started.
    """

    _proxy: SamplerProxy | None = None
    _indices: Iterator[Any]

    def _batches_of(self, record: Pass, first: int) -> Iterator[Any]:
        self._indices = self._indices_of(record, first)
        with rng.fork(), self._applied():
            batches = iter(self.loader)
        return batches if self.loader.num_workers else self._made_here(batches, record, first)

    def _open_at(self, record: Pass, first: int) -> Iterator[Any]:
        return self._open(record, first)

    def _applied(self) -> contextlib.AbstractContextManager[None]:
        self._proxy = self._proxy or SamplerProxy(self.loader, lambda _: self._indices, self._seeds().own)
        return self._proxy.applied()

    def _indices_of(self, record: Pass, first: int) -> Iterator[Any]:
        # Ranks that split one order between them must all draw that same order.
        is_split = any(
            isinstance(part, DistributedSampler) or type(part).__name__ == "BatchSamplerShard" for part in self._parts
        )
        streams = rng.PrivateRng(self._seed(self._seeds().shared if is_split else self._seeds().own, record))
        sampler = self.loader.sampler if self.loader.batch_sampler is None else self.loader.batch_sampler
        with streams.in_use():
            indices = _after(first, sampler)
        return self._drawn(indices, streams, record, first, _draws_only_at_start(sampler))

    def _drawn(
        self, indices: Iterator[Any], streams: rng.PrivateRng, record: Pass, first: int, draws_once: bool
    ) -> Iterator[Any]:
        batch_seed = self._batch_seed(record)
        for number in itertools.count(first):
            record.drawn = number + 1
            with contextlib.nullcontext() if draws_once and number > first else streams.in_use():
                index = next(indices, self)
            if index is self:
                return
            if number == 0:
                record.fingerprints[FIRST_INDEX] = digest(index)
            yield Seeded(index, derive(batch_seed, number)) if self.loader.num_workers else index

    def _batch_seed(self, record: Pass) -> int:
        return self._seed(self._seeds().own, record, self._seeds().rank)

    def _made_here(self, batches: Iterator[Any], record: Pass, first: int) -> Iterator[Any]:
        own, batch_seed = generators_of([self.loader.dataset, self.loader.collate_fn]), self._batch_seed(record)
        for number in itertools.count(first):
            with rng.fork():
                seed_batch(derive(batch_seed, number), own)
                batch = next(batches, self)
            if batch is self:
                return
            yield batch

    def _make_up(self, earlier: list[Pass], replay: Replay, in_full: bool) -> None:
        if self._persistent:  # they keep the data set as it is when they start
            self._indices = iter(())
            with rng.fork(), self._applied():
                iter(self.loader)
        loads = in_full and bool(self._persistent)
        replay.expect(sum(record.asked for record in earlier) * loads)
        for record in earlier:
            if loads and not self.problem:
                self._repeat(record, record.asked, replay)
            elif self._carries_on:
                self._draw_again(record, replay)

    def _draw_again(self, record: Pass, replay: Replay) -> None:
        replay.set_epoch(self.loader, record.epoch)
        again = Pass(record.epoch, record.number)
        self._indices = self._indices_of(again, 0)
        dropping(self._indices, record.drawn)
        if again.fingerprints.get(FIRST_INDEX) != record.fingerprints.get(FIRST_INDEX):
            self.problem = self.problem or Reason.DATA_DIFFERS

    def _repeat_finished(self, record: Pass, replay: Replay, in_full: bool, leaves_running: bool) -> bool:
        if in_full and self._persistent:
            replay.expect(record.asked)
            self._repeat(record, record.asked, replay)
        elif self._carries_on or leaves_running:
            self._draw_again(record, replay)
        elif self._persistent and (last := max(record.fingerprints, default=0)):
            self._repeat(record, 1, replay, first=last - 1)  # it differs if the workers keep anything
        else:
            return False
        return True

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

    def _repeat_finished(self, record: Pass, replay: Replay, in_full: bool, leaves_running: bool) -> bool:
        return True

    def _reopen(self, again: Pass, record: Pass, replay: Replay, in_full: bool) -> Iterator[Any]:
        return self._open(again, self._position)


def _after(batches: int, sampler: Iterable[Any]) -> Iterator[Any]:
    if type(sampler) is BatchSampler:  # skipping bare indices is quicker than gathering them into batches first
        rest = dropping(iter(sampler.sampler), batches * sampler.batch_size)
        return iter(BatchSampler(rest, sampler.batch_size, sampler.drop_last))
    return dropping(iter(sampler), batches)


def _draws_only_at_start(sampler: Any) -> bool:
    """Return whether it is made of torch's own samplers, which leave the global streams alone after one index."""
    is_torchs = getattr(type(sampler).__iter__, "__module__", "").startswith("torch.utils.data.")
    return is_torchs and (not isinstance(sampler, BatchSampler) or _draws_only_at_start(sampler.sampler))
