"""What Lightning's fetchers read from during a fit: its CombinedLoader, with each loader made resumable."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import package_of
from hpcjobs.libraries.patching import temporarily
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.loaders.map_style import MapLoader
from hpcjobs.training.loaders.resumable import Position, ResumableLoader, persistent_loaders, problem_with
from hpcjobs.training.loaders.seeding import NotForWorkers, seed_webdataset
from hpcjobs.training.loaders.streams import StreamLoader
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.rank.seeds import Seeds, derive
from hpcjobs.training.resume.data import Load, Problems, TrainingData, Try, loader_name
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.walk import parts_of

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

    combined: Any
    resumables: list[Any]

    def __iter__(self) -> Any:
        with temporarily(self.combined, "flattened", self.resumables):
            iter(self.combined)
        return self

    def __next__(self) -> Any:
        return next(self.combined)

    def __len__(self) -> int:
        return len(self.combined)

    def reset(self) -> None:
        for resumable in self.resumables:
            if isinstance(resumable, ResumableLoader):
                resumable.close()
        self.combined.reset()


class ValidationBatches(_CombinedBatches):
    """Persistent workers are seeded for each validation, and on a resume start from the state that they first had."""

    def __init__(self, fit: Fit, combined: Any) -> None:
        self.combined, self.resumables = combined, []
        for number, loader in enumerate(combined.flattened):
            seed_webdataset(parts := parts_of(loader))
            seeds = _seeds_of_loader(fit.seeds, -1 - number)
            self.resumables.append(
                StreamLoader(loader, seeds, fit.script_state) if persistent_loaders(parts) else loader
            )

    def begin(self, batches_trained: int) -> None:
        for resumable in self.resumables:
            if isinstance(resumable, ResumableLoader):
                resumable.begin_epoch(batches_trained)


class TrainingBatches(_CombinedBatches, TrainingData):
    """It knows the place in the epoch, though Lightning reads ahead, and notices ranks with too few batches."""

    def __init__(self, fit: Fit, trainer: Trainer, fetcher: Any, combined: Any) -> None:
        super().__init__(fit, [(each, _seeds_of_loader(fit.seeds, at)) for at, each in enumerate(combined.flattened)])
        self.combined, self._trainer, self._fetcher = combined, trainer, fetcher
        self._epoch_loop = trainer.fit_loop.epoch_loop
        # Lightning would read ahead as soon as it has the loaders, before the epoch's hooks and set_epoch.
        self._read_ahead, fetcher.prefetch_batches = getattr(fetcher, "prefetch_batches", 0), 0
        self._may_run_dry = not all(isinstance(resumable, MapLoader) for resumable in self.resumables)
        self._group: CpuGroup | None = None
        self._fetched = 0
        self._earlier_positions: deque[tuple[int, list[Position]]] = deque(maxlen=3)
        self._next: list[Any] = []  # a batch that was loaded early to take its fingerprint, or what that raised
        self._latest: Any = None
        self._shortfall: tuple[int, str] | None = None  # the batches of the rank with the fewest, and what to say
        self.batch_size: int | None = None

    def begin_epoch(self, group: CpuGroup | None) -> None:
        for resumable in self.resumables:
            resumable.begin_epoch(self._trainer.current_epoch)
        self._group = group if self._rank.world_size > 1 else None
        self._start_fetcher(0)
        self._check_lengths()

    def _start_fetcher(self, fetched: int) -> None:
        self._fetched, self._next, self._shortfall = fetched, [], None
        self._earlier_positions.clear()
        self._fetcher.prefetch_batches = self._read_ahead
        iter(self._fetcher)
        self._fetcher.prefetch_batches = 0
        self._fetcher.fetched += self._epoch_loop.batch_progress.current.ready

    def __iter__(self) -> Any:
        super().__iter__()
        cycling = self.combined._iterator
        cycling._idx = self._fetched
        if hasattr(cycling, "_consumed"):
            cycling._consumed = [resumable.pass_number > 0 for resumable in self.resumables]
        return self

    def __next__(self) -> Any:
        length = self._fetcher.length
        if not self._next and (length is None or (self._stateful and self._fetcher.fetched == length - 1)):
            self._earlier_positions.append((self._fetched, self._positions()))
        began = self._rank.now()
        try:
            fetched = self._next.pop() if self._next else next(self.combined)
            if isinstance(fetched, Exception):
                raise fetched
        except StopIteration:
            self._check_others_are_dry_too()
            self._check_pass_was_whole()
            raise
        if self._rank.timer.phase in (Phase.FIRST_BATCH, Phase.STEP):
            self._rank.timer.data_seconds += self._rank.now() - began
        if self._group and self._may_run_dry:
            self._group.vote(1)
        self._fetched += 1
        self._latest = fetched[0] if self._stateful else None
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
                self._refuse(-negated_fewest, f"Ranks have from {-negated_fewest} to {most} batches an epoch.")

    def _check_others_are_dry_too(self) -> None:
        if self._group and self._may_run_dry and self._group.vote(0).result()[0] and self._matters(self._fetched):
            plight = f"ran out of data after {self._fetched} batches" if self._fetched else "got no data"
            self._refuse(self._fetched, f"Rank {self._rank.number} {plight}, while others have more.")

    def _refuse(self, batches: int, problem: str) -> None:
        """The ranks may yet agree to end the epoch before that batch, by returning -1 from `on_train_batch_start`."""
        self._shortfall = batches, problem
        is_overridden = resolve(package_of(self._trainer), "utilities.model_helpers.is_overridden")
        self.check_ranks_are_even(at_once=not is_overridden("on_train_batch_start", self._trainer.lightning_module))

    def check_ranks_are_even(self, at_once: bool = False) -> None:
        """Raise once a rank has trained on its last batch, and others would go on."""
        if self._shortfall and (at_once or self._epoch_loop.batch_progress.current.completed >= self._shortfall[0]):
            raise HpcjobsError(f"{self._shortfall[1]} {_UNEQUAL_ADVICE}")

    def _positions(self) -> list[Position]:
        return [resumable.state_dict() for resumable in self.resumables]

    def _load_next_early(self) -> None:
        if not self._next:
            self._earlier_positions.append((self._fetched, self._positions()))
            try:
                self._next = [next(self.combined)]
            except Exception as error:  # it is raised when the batch is due; a save must not be lost to it
                self._next = [error]

    def _upcoming(self) -> list[Any]:
        """Return the next batch, if it has been loaded."""
        ahead = [*getattr(self._fetcher, "batches", []), *self._next][:1]
        return [fetched[0] for fetched in ahead if not isinstance(fetched, Exception)]

    def position(self, fit_is_over: bool) -> dict[str, Any]:
        """The script's state must have been captured before this, which may load a batch."""
        loop, length = self._epoch_loop, self._fetcher.length
        epoch_is_over = fit_is_over or loop.batch_progress.is_last_batch
        # Validation comes before the next batch, and may change the data. But a loader's own state must be checked.
        is_early = not self._stateful and length is not None and loop._should_check_val_fx(self._fetcher)
        if length is not None and not (epoch_is_over or is_early or loop.done):
            self._load_next_early()
        # Loaders differ on what a state from the very end of a pass means, but agree on one batch earlier.
        refetch = epoch_is_over and not fit_is_over and bool(self._stateful)
        fetched = self._fetched - len(getattr(self._fetcher, "batches", [])) - refetch
        earlier = None if epoch_is_over and not refetch else dict(self._earlier_positions).get(fetched)
        return {
            "length": length,
            "fetched": fetched,
            "epoch_is_over": epoch_is_over,
            "refetch": refetch,
            "last": digest(self._latest) if refetch else None,  # training may have changed it in place
            "marks": earlier or self._positions(),
            "next": [] if epoch_is_over else list(map(digest, self._upcoming())),
        }

    def _set_epoch(self, loader: Any, epoch: int) -> None:
        resolve(package_of(self._trainer), "loops.fit_loop._set_sampler_epoch")(loader, epoch)

    def resume(self, state: dict[str, Any]) -> Iterator[Load]:
        resumed = self._fit.resume_point
        if resumed.final:  # the script may use the same loaders in its next fit
            yield from self._go_to(state, Try(in_full=False, insist=True))
            return
        if resumed.resized or state["length"] != self._fetcher.length:
            state = self._moved(state, resumed.world_size)
        yield from self._find_place(state, state["marks"])
        # Only now, as each rank has gone its own way until here.
        self._group = self._fit.group if self._rank.world_size > 1 else None
        self._check_lengths()

    def _go_to(self, state: dict[str, Any], how: Try) -> Generator[Load, None, Problems]:
        is_over = state["epoch_is_over"] and not state["refetch"]
        yield from self._replay(state["marks"], self._trainer.current_epoch, is_over, how)
        # The script's state was captured after the next batch if Lightning reads ahead, and otherwise before it.
        was_ahead = not is_over and (state["refetch"] or (self._fetcher.length is None and self._read_ahead > 0))
        uses_own_state = bool(self._stateful) and not how.in_full
        if uses_own_state or not was_ahead:
            yield Load()
        for resumable in self._stateful:
            resumable.load_own_state()
        problems = {self._name_of(each): each.problem for each in self.resumables if each.problem}
        try:
            problem = None if is_over else self._check_next_batch(state, state.get("last") if uses_own_state else None)
        except Exception as error:
            if not uses_own_state:
                raise
            problem = Reason.DATA_DIFFERS
            for resumable in self._stateful:
                resumable.note_refusal(error)
        if problem and not problems:
            problems = {loader_name("train", 0, 1): problem}
        self._fit.script_state.forget_used_leftovers()
        if was_ahead:
            yield Load(with_order=not uses_own_state)
        return problems

    def _check_next_batch(self, state: dict[str, Any], last: str | None) -> Reason | None:
        self._start_fetcher(state["fetched"])
        if self._fetcher.length is not None and (state.get("next") or state["refetch"]):
            self._load_next_early()
        if self._next and isinstance(error := self._next[0], Exception) and not isinstance(error, StopIteration):
            raise error
        upcoming = self._upcoming()
        now = digest(upcoming[0]) if upcoming else ""
        if state["refetch"] and upcoming:
            self._fetcher.fetched -= 1
            next(self._fetcher)
        if state["refetch"] and (not upcoming or last not in (None, now)):
            return Reason.DATA_DIFFERS
        return next((problem_with(then, now) for then in state.get("next", ())), None)

    def _moved(self, state: dict[str, Any], saved_world_size: int) -> dict[str, Any]:
        """Find the same place in data that is now cut into a different number of batches."""
        length, ratio = self._fetcher.length, saved_world_size / self._rank.world_size
        if length is not None and length == state["length"]:
            ratio = 1  # the data is not divided between ranks
        elif ratio == 1:
            self._rank.lower(Reason.EPOCH_LENGTH_CHANGED)
            ratio = length / state["length"] if length and state["length"] else 1
        progress: Any = self._epoch_loop.batch_progress.current
        done = min(int(progress.completed * ratio + 1e-9), (length or 2**62) - 1)
        done -= done % self._trainer.accumulate_grad_batches
        if state["epoch_is_over"]:
            done = length or progress.completed
        progress.ready = progress.started = progress.processed = progress.completed = done
        fetched = done - state["refetch"]
        positions = [
            {
                **mark,
                "position": mark["position"] * fetched // max(state["fetched"], 1),
                "pass": mark["pass"] and {**mark["pass"], "fingerprints": {}},
                "earlier": [{**each, "fingerprints": {}} for each in mark["earlier"]],
                "lap_length": None,
            }
            for mark in state["marks"]
        ]
        return {**state, "marks": positions, "fetched": fetched, "next": [], "last": None}
