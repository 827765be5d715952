"""What Lightning's fetchers read from during a fit: its CombinedLoader, with each loader made resumable."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import package_of
from hpcjobs.libraries.patching import temporarily
from hpcjobs.node.shared_state import Phase
from hpcjobs.training.dataloading.loader_state import LoaderState
from hpcjobs.training.dataloading.resumable import (
    MapLoader,
    Position,
    ResumableLoader,
    StreamLoader,
    persistent_loaders,
    resumable_type,
)
from hpcjobs.training.dataloading.sampler_proxy import NotForWorkers
from hpcjobs.training.lightning.resume_loop import loader_epochs, remake_loaders
from hpcjobs.training.lightning.state.attributes import HookAttributes
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.cpu_group import CpuGroup
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.process.seeds import Seeds, derive
from hpcjobs.training.session.session import Session
from hpcjobs.training.state import rng
from hpcjobs.training.state.packing import pack, unpack

_UNEQUAL_ADVICE = (
    "With DDP every rank must run the same number of batches, or the others wait for ever. Give each rank "
    "at least one shard and end the epoch with with_epoch(N), or use hpcjobs.data.shards."
)


def _seeds_of_loader(seeds: Callable[[], Seeds], number: int) -> Callable[[], Seeds]:
    def own_seeds() -> Seeds:
        base = seeds()
        return Seeds(derive(base.shared, number), derive(base.own, number), base.rank)

    return own_seeds


class _CombinedBatches(NotForWorkers):
    """The script still sees its own loaders in `trainer.train_dataloader`; only iteration goes through us."""

    def __init__(self, combined: Any, resumables: list[Any]) -> None:
        self.combined, self._resumables = combined, resumables

    def __iter__(self) -> Any:
        with temporarily(self.combined, "flattened", self._resumables):
            iter(self.combined)
        return self

    def __next__(self) -> Any:
        return next(self.combined)

    def __len__(self) -> int:
        return len(self.combined)

    def reset(self) -> None:
        for resumable in self._resumables:
            if isinstance(resumable, ResumableLoader):
                resumable.close()
        self.combined.reset()


class ValidationBatches(_CombinedBatches):
    """Validation starts again from its first batch, so only what lasts from one to the next needs care."""

    def __init__(self, combined: Any, seeds: Callable[[], Seeds]) -> None:
        resumables = [
            StreamLoader(loader, _seeds_of_loader(seeds, -1 - number), print) if persistent_loaders(loader) else loader
            for number, loader in enumerate(combined.flattened)
        ]
        super().__init__(combined, resumables)
        self._states = [LoaderState(loader) for loader in combined.flattened]

    def state_dict(self) -> list[Any]:
        return [loader.state_dict() for loader in self._states]

    def load_state_dict(self, state: list[Any]) -> None:
        for loader, each in zip(self._states, state, strict=False):
            loader.load_state_dict(each)

    def begin(self, batches_trained: int) -> None:
        for resumable in self._resumables:
            if isinstance(resumable, ResumableLoader):
                resumable.begin_epoch(batches_trained)


class TrainingBatches(_CombinedBatches):
    """It knows the place in the epoch, though Lightning reads ahead, and notices ranks with too few batches."""

    def __init__(self, rank: Rank, trainer: Trainer, fetcher: Any, combined: Any, seeds: Callable[[], Seeds]) -> None:
        def report_inexact(text: str) -> None:
            rank.notice(text, inexact=True, from_any_rank=True)

        resumables = [
            resumable_type(loader)(loader, _seeds_of_loader(seeds, number), report_inexact)
            for number, loader in enumerate(combined.flattened)
        ]
        super().__init__(combined, resumables)
        self._rank, self._trainer, self._fetcher = rank, trainer, fetcher
        self._epoch_loop = trainer.fit_loop.epoch_loop
        # Lightning would read ahead as soon as it has the loaders, before the epoch's hooks and set_epoch.
        self._read_ahead, fetcher.prefetch_batches = getattr(fetcher, "prefetch_batches", 0), 0
        self._has_stateful = any(hasattr(loader, "state_dict") for loader in self.loaders)
        self._may_run_dry = not all(isinstance(resumable, MapLoader) for resumable in resumables)
        self._group: CpuGroup | None = None
        self._fetched = 0
        self._earlier_positions: deque[tuple[int, list[Position]]] = deque(maxlen=3)
        self.batch_size: int | None = None

    @property
    def loaders(self) -> list[Any]:
        return [resumable.loader for resumable in self._resumables]

    def begin_epoch(self, group: CpuGroup | None, positions: list[Position] | None = None, fetched: int = 0) -> None:
        self._group = group if self._rank.world_size > 1 else None
        self._fetched = fetched
        self._earlier_positions.clear()
        for number, resumable in enumerate(self._resumables):
            resumable.begin_epoch(self._trainer.current_epoch)
            if positions:
                resumable.load_state_dict(positions[number])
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
            cycling._consumed = [resumable.pass_number > 0 for resumable in self._resumables]
        return self

    def __next__(self) -> Any:
        length = self._fetcher.length
        if length is None or (self._has_stateful and self._fetcher.fetched == length - 1):
            self._earlier_positions.append((self._fetched, self._positions()))
        began = self._rank.now()
        try:
            fetched = next(self.combined)
        except StopIteration:
            self._check_others_are_dry_too()
            raise
        if self._rank.timer.phase in (Phase.FIRST_BATCH, Phase.STEP):
            self._rank.timer.data_seconds += self._rank.now() - began
        if self._group and self._may_run_dry:
            self._group.vote(1)
        self._fetched += 1
        if self.batch_size is None:
            self.batch_size = self._size_of(fetched[0])
        return fetched

    def _size_of(self, batch: Any) -> int:
        # The public function warns of a batch with several sizes only once, and that warning is for the script.
        sizes = resolve(package_of(self._trainer), "utilities.data._extract_batch_size")(batch)
        with ignoring(RecursionError):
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
        if self._group and length is not None:
            most, negated_fewest = self._group.vote(length, -length).result()
            if most != -negated_fewest and self._matters(-negated_fewest):
                raise HpcjobsError(f"Ranks have from {-negated_fewest} to {most} batches an epoch. {_UNEQUAL_ADVICE}")

    def _check_others_are_dry_too(self) -> None:
        if self._group and self._may_run_dry and self._group.vote(0).result()[0] and self._matters(self._fetched):
            plight = f"ran out of data after {self._fetched} batches" if self._fetched else "got no data"
            raise HpcjobsError(f"Rank {self._rank.number} {plight}, while others have more. {_UNEQUAL_ADVICE}")

    def _positions(self) -> list[Position]:
        return [resumable.state_dict() for resumable in self._resumables]

    def position(self, fit_is_over: bool) -> dict[str, Any]:
        epoch_is_over = fit_is_over or self._epoch_loop.batch_progress.is_last_batch
        trained = self._fetched - len(getattr(self._fetcher, "batches", []))
        state = {"length": self._fetcher.length, "fetched": trained, "epoch_is_over": epoch_is_over}
        if fit_is_over or (epoch_is_over and not self._has_stateful):
            return {
                **state,
                "marks": [resumable.state_between_epochs() for resumable in self._resumables],
                "refetch": False,
            }
        # Loaders differ on what a state from the very end of a pass means, but agree on one batch earlier.
        fetched = trained - epoch_is_over
        positions = dict(self._earlier_positions).get(fetched) or self._positions()
        return {**state, "fetched": fetched, "marks": positions, "refetch": epoch_is_over}

    def restore_after_fit(self, state: dict[str, Any]) -> None:
        """The script may use the same loaders in its next fit."""
        for resumable, mark in zip(self._resumables, state["marks"], strict=False):
            resumable.load_state_dict(mark)

    def resume(self, state: dict[str, Any], saved_world_size: int, group: CpuGroup) -> None:
        set_epoch = resolve(package_of(self._trainer), "loops.fit_loop._set_sampler_epoch")
        for loader in self.loaders:
            set_epoch(loader, self._trainer.current_epoch)
        if saved_world_size != self._rank.world_size or state["length"] != self._fetcher.length:
            state = self._moved(state, saved_world_size)
        if state["epoch_is_over"] and not state["refetch"]:
            self.restore_after_fit(state)
            return
        self.begin_epoch(group, state["marks"], state["fetched"])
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
        progress: Any = self._epoch_loop.batch_progress.current
        done = min(int(progress.completed * ratio + 1e-9), (length or 2**62) - 1)
        done -= done % self._trainer.accumulate_grad_batches
        if state["epoch_is_over"]:
            done = length or progress.completed
        progress.ready = progress.started = progress.processed = progress.completed = done
        fetched = done - state["refetch"]
        positions: list[Position] = [
            {**mark, "state": {}, "fingerprints": [], "lap_length": None} for mark in state["marks"]
        ]
        for mark in positions:
            if "position" in mark:
                mark["position"] = mark["position"] * fetched // max(state["fetched"], 1)
        return {**state, "marks": positions, "fetched": fetched}


class Loaders:
    """When the fit's loaders were made, and from what. Under a seed of their own, they come out the same each time."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer
        self.training: TrainingBatches | None = None
        self.validation: ValidationBatches | None = None
        self.attributes = HookAttributes(trainer, lambda: [] if self.training is None else self.training.loaders)
        self._attributes_at_reload: torch.Tensor | None = None

    def make(self, stage: str, set_up: Callable[[], None]) -> None:
        trainer, val_loop = self._trainer, self._trainer.fit_loop.epoch_loop.val_loop
        reloads = trainer.reload_dataloaders_every_n_epochs
        training, validation = self.training, val_loop._combined_loader
        with rng.fork(derive(self._session.seeds().shared, stage, reloads and trainer.current_epoch)):
            set_up()
        if val_loop._combined_loader is not validation:
            self.validation = ValidationBatches(val_loop._combined_loader, self._session.seeds)
        if reloads and self.training is not training:
            self._attributes_at_reload = pack(self.attributes.state_dict(), {})

    def take_over(self, fetcher: Any, combined: Any) -> Any:
        """Return what a fetcher is to read from, in place of `combined`."""
        session, fit_loop = self._session, self._trainer.fit_loop
        if combined is fit_loop._combined_loader:
            self.training = TrainingBatches(session.rank, self._trainer, fetcher, combined, session.seeds)
            return self.training
        if self.validation is not None and combined is self.validation.combined:
            self.validation.begin(fit_loop.epoch_loop.batch_progress.total.ready)
            return self.validation
        return combined

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": loader_epochs(self._trainer), "script_state": self._attributes_at_reload}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["script_state"] is not None:
            self.attributes.load_state_dict(unpack(state["script_state"], {}, self._trainer.strategy.root_device))
        remake_loaders(self._trainer, state["epochs"])


@dataclass
class ValidationData:
    """The state of whichever validation loaders the fit has now."""

    session: Session
    loaders: Loaders

    def state_dict(self) -> list[Any]:
        return [] if self.loaders.validation is None else self.loaders.validation.state_dict()

    def load_state_dict(self, state: list[Any]) -> None:
        if self.loaders.validation is not None and not self.session.resume_point.resized:
            self.loaders.validation.load_state_dict(state)


@dataclass
class TrainingData:
    """The place in whichever training loaders the fit has now."""

    session: Session
    loaders: Loaders

    def state_dict(self) -> dict[str, Any] | None:
        return None if self.loaders.training is None else self.loaders.training.position(self.session.is_final)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        batches, resumed = self.loaders.training, self.session.resume_point
        if batches is not None and not resumed.final:
            batches.resume(state, resumed.world_size, self.session.group)
        elif batches is not None and not resumed.resized:
            batches.restore_after_fit(state)
