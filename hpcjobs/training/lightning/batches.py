"""What Lightning's fetchers read from during a fit: its CombinedLoader, with a feed around each loader."""

import contextlib
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from hpcjobs.errors import HpcjobsError
from hpcjobs.training.board import Phase
from hpcjobs.training.channel import Channel
from hpcjobs.training.feeds import (
    Feed,
    FeedSeeds,
    MapFeed,
    Mark,
    StreamFeed,
    feed_type,
    persistent_loaders,
)
from hpcjobs.training.lightning.internals import internal, package_of
from hpcjobs.training.loader_parts import LoaderState
from hpcjobs.training.rank import Rank
from hpcjobs.training.seeds import derive

_UNEQUAL_ADVICE = (
    "With DDP every rank must run the same number of batches, or the others wait for ever. Give each rank "
    "at least one shard and end the epoch with with_epoch(N), or use hpcjobs.data.shards."
)


def _seeds_of_feed(seeds: Callable[[], FeedSeeds], number: int) -> Callable[[], FeedSeeds]:
    def own_seeds() -> FeedSeeds:
        base = seeds()
        return FeedSeeds(derive(base.shared, number), derive(base.own, number), base.rank)

    return own_seeds


class _Batches:
    """The script still sees its own loaders in `trainer.train_dataloader`; only iteration goes through us."""

    def __init__(self, combined: Any, feeds: list[Any]) -> None:
        self.combined, self._feeds = combined, feeds

    def __iter__(self) -> Any:
        loaders, self.combined._flattened = self.combined._flattened, self._feeds
        try:
            iter(self.combined)
        finally:
            self.combined._flattened = loaders
        return self

    def __next__(self) -> Any:
        return next(self.combined)

    def __len__(self) -> int:
        return len(self.combined)

    def reset(self) -> None:
        for feed in self._feeds:
            if isinstance(feed, Feed):
                feed.close()
        self.combined.reset()


class ValidationBatches(_Batches):
    """Validation starts again from its first batch, so only what lasts from one to the next needs care."""

    def __init__(self, combined: Any, seeds: Callable[[], FeedSeeds]) -> None:
        feeds = [
            StreamFeed(loader, _seeds_of_feed(seeds, -1 - number), print) if persistent_loaders(loader) else loader
            for number, loader in enumerate(combined.flattened)
        ]
        super().__init__(combined, feeds)
        self._states = [LoaderState(loader) for loader in combined.flattened]

    def state(self) -> list[Any]:
        return [state.capture() for state in self._states]

    def restore(self, captured: list[Any]) -> None:
        for state, each in zip(self._states, captured, strict=False):
            state.restore(each)

    def begin(self, batches_trained: int) -> None:
        for feed in self._feeds:
            if isinstance(feed, Feed):
                feed.begin_epoch(batches_trained)


class TrainingBatches(_Batches):
    def __init__(self, rank: Rank, trainer: Any, fetcher: Any, combined: Any, seeds: Callable[[], FeedSeeds]) -> None:
        def report_inexact(text: str) -> None:
            rank.notice(text, inexact=True, from_any_rank=True)

        feeds = [
            feed_type(loader)(loader, _seeds_of_feed(seeds, number), report_inexact)
            for number, loader in enumerate(combined.flattened)
        ]
        super().__init__(combined, feeds)
        self._rank, self._trainer, self._fetcher = rank, trainer, fetcher
        self._epoch_loop = trainer.fit_loop.epoch_loop
        # Lightning would read ahead as soon as it has the loaders, before the epoch's hooks and set_epoch.
        self._read_ahead, fetcher.prefetch_batches = getattr(fetcher, "prefetch_batches", 0), 0
        self._has_stateful = any(hasattr(loader, "state_dict") for loader in self.loaders)
        self._may_run_dry = not all(isinstance(feed, MapFeed) for feed in feeds)
        self._channel: Channel | None = None
        self._fetched = 0
        self._earlier_marks: deque[tuple[int, list[Mark]]] = deque(maxlen=3)
        self.batch_size: int | None = None

    @property
    def loaders(self) -> list[Any]:
        return [feed.loader for feed in self._feeds]

    def begin_epoch(self, channel: Channel | None, marks: list[Mark] | None = None, fetched: int = 0) -> None:
        self._channel = channel if self._rank.world_size > 1 else None
        self._fetched = fetched
        self._earlier_marks.clear()
        for number, feed in enumerate(self._feeds):
            feed.begin_epoch(self._trainer.current_epoch)
            if marks:
                feed.seek(marks[number])
        self._fetcher.prefetch_batches = self._read_ahead
        iter(self._fetcher)
        self._fetcher.prefetch_batches = 0
        self._fetcher.fetched += self._epoch_loop.batch_progress.current.ready
        self._check_lengths()

    def __iter__(self) -> Any:
        super().__iter__()
        cycling = self.combined._iterator
        cycling._idx = self._fetched
        if hasattr(cycling, "_consumed"):
            cycling._consumed = [feed.lap > 0 for feed in self._feeds]
        return self

    def __next__(self) -> Any:
        length = self._fetcher.length
        if length is None or (self._has_stateful and self._fetcher.fetched == length - 1):
            self._earlier_marks.append((self._fetched, self._marks()))
        began = self._rank.now()
        try:
            fetched = next(self.combined)
        except StopIteration:
            self._check_others_are_dry_too()
            raise
        if self._rank.pulse.phase in (Phase.FIRST_BATCH, Phase.STEP):
            self._rank.pulse.data_seconds += self._rank.now() - began
        if self._channel and self._may_run_dry:
            self._channel.vote(1)
        self._fetched += 1
        if self.batch_size is None:
            self.batch_size = self._size_of(fetched[0])
        return fetched

    def _size_of(self, batch: Any) -> int:
        sizes = internal(package_of(self._trainer), "utilities.data._extract_batch_size")(batch)
        with contextlib.suppress(RecursionError):
            return next(filter(None, sizes), 0)
        return 0

    def _matters(self, batches: int) -> bool:
        """Return whether training would go on past this many batches of the epoch."""
        trainer = self._trainer
        steps_left = math.inf if trainer.max_steps == -1 else trainer.max_steps - trainer.global_step
        return bool(
            batches < self._epoch_loop.batch_progress.current.completed + steps_left * trainer.accumulate_grad_batches
        )

    def _check_lengths(self) -> None:
        length = self._fetcher.length
        if self._channel and length is not None:
            most, negated_fewest = self._channel.vote(length, -length).result()
            if most != -negated_fewest and self._matters(-negated_fewest):
                raise HpcjobsError(f"Ranks have from {-negated_fewest} to {most} batches an epoch. {_UNEQUAL_ADVICE}")

    def _check_others_are_dry_too(self) -> None:
        if self._channel and self._may_run_dry and self._channel.vote(0).result()[0] and self._matters(self._fetched):
            plight = f"ran out of data after {self._fetched} batches" if self._fetched else "got no data"
            raise HpcjobsError(f"Rank {self._rank.number} {plight}, while others have more. {_UNEQUAL_ADVICE}")

    def _marks(self) -> list[Mark]:
        return [feed.mark() for feed in self._feeds]

    def state(self, fit_is_over: bool) -> dict[str, Any]:
        epoch_is_over = fit_is_over or self._epoch_loop.batch_progress.is_last_batch
        trained = self._fetched - len(getattr(self._fetcher, "batches", []))
        state = {"length": self._fetcher.length, "fetched": trained, "epoch_is_over": epoch_is_over}
        if fit_is_over or (epoch_is_over and not self._has_stateful):
            return {**state, "marks": [feed.mark_between_epochs() for feed in self._feeds], "refetch": False}
        # Loaders differ on what a state from the very end of a pass means, but agree on one batch earlier.
        fetched = trained - epoch_is_over
        marks = dict(self._earlier_marks).get(fetched) or self._marks()
        return {**state, "fetched": fetched, "marks": marks, "refetch": epoch_is_over}

    def restore_after_fit(self, state: dict[str, Any]) -> None:
        """The script may use the same loaders in its next fit."""
        for feed, mark in zip(self._feeds, state["marks"], strict=False):
            feed.seek(mark)

    def resume(self, state: dict[str, Any], saved_world_size: int, channel: Channel) -> None:
        set_epoch = internal(package_of(self._trainer), "loops.fit_loop._set_sampler_epoch")
        for loader in self.loaders:
            set_epoch(loader, self._trainer.current_epoch)
        if saved_world_size != self._rank.world_size or state["length"] != self._fetcher.length:
            state = self._moved(state, saved_world_size)
        if state["epoch_is_over"] and not state["refetch"]:
            self.restore_after_fit(state)
            return
        self.begin_epoch(channel, state["marks"], state["fetched"])
        if state["refetch"]:
            self._fetcher.fetched -= 1
            next(self._fetcher)

    def _moved(self, state: dict[str, Any], saved_world_size: int) -> dict[str, Any]:
        """Find the same place in data that is now cut into a different number of batches."""
        length, ratio = self._fetcher.length, saved_world_size / self._rank.world_size
        if length is not None and length == state["length"]:
            ratio = 1  # the data is not divided between ranks
        elif ratio == 1:
            self._rank.notice("The number of batches in an epoch changed between attempts.", inexact=True)
            ratio = length / state["length"] if length and state["length"] else 1
        progress = self._epoch_loop.batch_progress.current
        done = min(int(progress.completed * ratio + 1e-9), (length or 2**62) - 1)
        done -= done % self._trainer.accumulate_grad_batches
        if state["epoch_is_over"]:
            done = length or progress.completed
        progress.ready = progress.started = progress.processed = progress.completed = done
        fetched = done - state["refetch"]
        marks: list[Mark] = [{**mark, "state": {}, "fingerprints": [], "lap_length": None} for mark in state["marks"]]
        for mark in marks:
            if "position" in mark:
                mark["position"] = mark["position"] * fetched // max(state["fetched"], 1)
        return {**state, "marks": marks, "fetched": fetched}
