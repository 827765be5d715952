"""What Lightning's fetchers read from during a fit: its CombinedLoader, with each loader made resumable."""

import math
from collections import deque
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
from hpcjobs.training.loaders.resumable import Position, problem_with
from hpcjobs.training.rank.cpu_group import CpuGroup
from hpcjobs.training.resume.data import Problems, TrainingData, Try, loader_name
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.script_state.digests import Reading, digest
from hpcjobs.training.script_state.packing import pack
from hpcjobs.training.values import rng

_LARGEST_AHEAD = 1 << 22  # bytes
_UNEQUAL_ADVICE = (
    "With DDP every rank must run the same number of batches, or the others wait for ever. Give each rank "
    "at least one shard and end the epoch with with_epoch(N), or use hpcjobs.data.shards."
)


class TrainingBatches(TrainingData):
    """It knows the place in the epoch, though Lightning reads ahead, and notices ranks with too few batches.

    The script still sees its own loaders in `trainer.train_dataloader`; only iteration goes through us.
    """

    numbers_its_loaders = True

    def __init__(self, fit: Fit, trainer: Trainer, fetcher: Any, combined: Any) -> None:
        super().__init__(fit, combined.flattened)
        self.combined, self._trainer, self._fetcher = combined, trainer, fetcher
        self._epoch_loop = trainer.fit_loop.epoch_loop
        # Lightning begins the first pass as soon as it has the loaders. That waits until they have their names.
        self._read_ahead, fetcher.prefetch_batches = getattr(fetcher, "prefetch_batches", 0), 0
        self._begins_a_pass = self._began_early = False  # when Lightning iterates; before the epoch's hooks
        self._may_run_dry = not all(isinstance(resumable, MapLoader) for resumable in self.resumables)
        self._is_in_place = not fit.is_restoring
        self._fetched = 0
        self._earlier_positions: deque[tuple[int, list[Position]]] = deque(maxlen=3)
        self._next: list[Any] = []  # a batch that was loaded early to take its fingerprint, or what that raised
        self._latest: Any = None
        self._shortfall: tuple[int, str] | None = None  # the batches of the rank with the fewest, and what to say
        self.batch_size: int | None = None

    @property
    def _group(self) -> CpuGroup | None:
        """Each rank finds its place in its own way. DeepSpeed may want the loaders before the ranks have joined."""
        return getattr(self._fit, "group", None) if self._rank.world_size > 1 and self._is_in_place else None

    def begin_first_pass(self) -> None:
        self._begins_a_pass, self._fetcher.prefetch_batches = True, self._read_ahead
        iter(self._fetcher)
        self._began_early = True

    def begin_epoch(self) -> None:
        """Lightning has begun the epoch's pass, just now or before the hooks."""
        for resumable in self.resumables if self._began_early else ():
            resumable.note_hooks_have_run()
        self._began_early = False
        self._check_lengths()

    def _go_on_from(self, fetched: int) -> None:
        self._begins_a_pass, self._fetched, self._fetcher.prefetch_batches = False, fetched, self._read_ahead
        iter(self._fetcher)
        self._fetcher.fetched += self._epoch_loop.batch_progress.current.ready

    def __iter__(self) -> Any:
        self._next, self._shortfall = [], None
        self._earlier_positions.clear()
        if self._begins_a_pass:
            self._fetched, self._began_early = 0, False
            for resumable in self.resumables:
                resumable.begin_epoch(self._trainer.current_epoch)
        with temporarily(self.combined, "flattened", self.resumables):
            iter(self.combined)
        for resumable in self.resumables if self._begins_a_pass else ():
            resumable.open()
        cycling = self.combined._iterator
        cycling._idx = self._fetched
        if hasattr(cycling, "_consumed"):
            cycling._consumed = [resumable.pass_number > 0 for resumable in self.resumables]
        return self

    def __len__(self) -> int:
        return len(self.combined)

    def reset(self) -> None:
        for resumable in self.resumables:
            resumable.close()
        self.combined.reset()

    @property
    def _may_load_early(self) -> bool:
        """A validation that comes before the next batch draws random numbers, so a loader that does so must wait."""
        return not any(each.draws_for_each_batch for each in self.resumables)

    def __next__(self) -> Any:
        length = self._fetcher.length
        may_be_refetched = self._stateful and (self._fetcher.fetched + 1 == length or not self._may_load_early)
        if not self._next and (length is None or may_be_refetched):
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
        is_early = length is not None and not (self._stateful and self._may_load_early)
        is_early = is_early and loop._should_check_val_fx(self._fetcher)
        if length is not None and not (epoch_is_over or is_early or loop.done):
            self._load_next_early()
        # Loaders differ on what a state from the very end of a pass means, but agree on one batch earlier.
        refetch = (epoch_is_over or is_early) and not fit_is_over and bool(self._stateful)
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
            "suspended": (suspended := None if epoch_is_over else self._suspended_state()),
            # It was loaded before the last step, which may have changed what it is made of.
            "ahead": _if_small(getattr(self._fetcher, "batches", [])) if suspended else [],
        }

    def _has_next_batch(self, state: dict[str, Any]) -> bool:
        if state["ahead"] and len(self._fetcher.batches) == len(state["ahead"]):
            self._fetcher.batches[:] = state["ahead"]
        return (
            bool(state["next"]) and state["next"] == list(map(digest, self._upcoming())) and None not in state["next"]
        )

    def _set_epoch(self, loader: Any, epoch: int) -> None:
        resolve(package_of(self._trainer), "loops.fit_loop._set_sampler_epoch")(loader, epoch)

    def resume(self, state: dict[str, Any]) -> None:
        resumed = self._fit.resume_point
        if resumed.final:  # the script may use the same loaders in its next fit
            self._go_to(state, Try(in_full=False, insist=True))
            return
        if resumed.resized or state["length"] != self._fetcher.length:
            state = self._moved(state, resumed.world_size)
        self._find_place(state)
        self._is_in_place = True
        self._begins_a_pass, self._fetcher.prefetch_batches = True, self._read_ahead
        self._check_lengths()

    def marks(self, state: dict[str, Any]) -> list[Position]:
        return list(state["marks"])

    def _go_to(self, state: dict[str, Any], how: Try) -> Problems:
        is_over = state["epoch_is_over"] and not state["refetch"]
        self._replay(state["marks"], self._trainer.current_epoch, is_over, how)
        # The script's state was captured after the next batch if Lightning reads ahead, and otherwise before it.
        was_ahead = not is_over and (state["refetch"] or (self._fetcher.length is None and self._read_ahead > 0))
        uses_own_state = bool(self._stateful) and not how.in_full
        if uses_own_state or not was_ahead:
            self._fit.load_script_state()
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
        if problem and set(problems.values()) <= {Reason.DRAWS_NOT_RECORDED}:
            problems = {loader_name("train", 0, 1): problem}
        self._fit.script_state.forget_used_leftovers()
        if was_ahead:
            self._fit.load_script_state(with_order=not uses_own_state)
        return problems

    def _check_next_batch(self, state: dict[str, Any], last: str | None) -> Reason | None:
        rng.restore(state["marks"][0]["rng"])
        self._go_on_from(state["fetched"])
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
                "pass": mark["pass"] and {**mark["pass"], "fingerprints": {}, "sample": None, "source": source},
                "rng": {},
                "earlier": [{**each, "fingerprints": {}} for each in mark["earlier"]],
                "lap_length": None,
            }
            for mark in state["marks"]
            for source in [mark["pass"] and {**mark["pass"]["source"], "workers": None, "starts": (), "seed": None}]
        ]
        return {**state, "marks": positions, "fetched": fetched, "next": [], "last": None, "suspended": None}


def _if_small(batches: list[Any]) -> list[Any]:
    with ignoring(Exception):  # whatever a class's own pickling may raise
        if Reading(batches).bytes <= _LARGEST_AHEAD:
            pack(batches, {})
            return list(batches)
    return []
