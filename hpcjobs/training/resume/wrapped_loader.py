"""The place in one training loader, for the adapters whose loop asks us for each batch.

Accelerate, Fabric and tqdm wrap the real loader. The wrapper still runs, but reads from a `ResumableLoader`.
Accelerate's reads ahead, so a checkpoint holds the batches that it has read and not yet given out.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.loaders.resumable import Position, problem_with
from hpcjobs.training.loaders.streams import StatefulLoader
from hpcjobs.training.resume.data import Problems, TrainingData, Try, loader_name
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.unwrapping import class_names
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.packing import pack
from hpcjobs.training.script_state.walk import Area, Root
from hpcjobs.training.values import rng

_NAME = loader_name("train", 0, 1)
_WRAPPERS = {"DataLoaderAdapter": "base_dataloader", "_FabricDataLoader": "_dataloader", "tqdm": "iterable"}
_END = "the end"  # in place of a batch's digest


class _StandIn:
    """Takes a loader's place in its wrapper, until the wrapper iterates over it."""

    def __init__(self, loader: Any, on_iter: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._on_iter = loader, on_iter

    def __iter__(self) -> Iterator[Any]:
        return self._on_iter()

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class WrappedLoader(TrainingData):
    """An iterator over one epoch at a time."""

    def __init__(self, fit: Fit, given: Any, batches_a_step: int = 1) -> None:
        self.given, self._batches_a_step = given, batches_a_step
        self._place: tuple[dict[str, Any], str] | None = None
        self._read_at_once, self._is_dispatched, loader = 1, False, given
        while slot := next((_WRAPPERS[name] for name in class_names(loader) if name in _WRAPPERS), None):
            if "DataLoaderDispatcher" in class_names(loader):  # rank 0 reads the batches of all ranks
                self._is_dispatched, self._read_at_once = True, 1 if loader.split_batches else fit.rank.world_size
            self._place, loader = (vars(loader), slot), vars(loader)[slot]
        super().__init__(fit, [loader])
        self.loader, [self._resumable] = loader, self.resumables
        self._is_a_count = isinstance(given, range)  # of steps, which may be raised; it is no data
        self.epoch = self.done = 0
        self._outer: Iterator[Any] | None = None

    @property
    def length(self) -> int | None:
        with ignoring(TypeError, NotImplementedError):
            return len(self.given)
        return None

    @property
    def outlasts_an_epoch(self) -> bool:
        """Whether the next epoch's batches may depend on the place in this one."""
        return isinstance(self._resumable, StatefulLoader) or self._resumable.outlasts_a_pass

    def roots(self) -> list[Root]:
        return [] if self._is_a_count else [Root(_NAME, self.given, Area.ORDER)]

    def begin(self, epoch: int, skip: int = 0) -> None:
        self.epoch, self.done, self._outer = epoch, skip, None
        self._read = skip * self._read_at_once
        self._resumable.begin_epoch(epoch, self._read)
        iter(self._resumable)
        self._is_dry = False
        self._firsts: list[Any] = []  # a dispatcher fills up its last batch from them
        self._latest: deque[Any] = deque(maxlen=self._read_at_once)
        self._again: deque[Any] = deque()
        self._early: tuple[Position, Any] | None = None  # a batch that was loaded for its digest, or what that raised

    def close(self) -> None:
        """torch waits for the workers of an iterator that the garbage collector finds, and then fails."""
        self._resumable.close()
        self._outer = None

    def __iter__(self) -> "WrappedLoader":
        return self

    def __next__(self) -> Any:
        began = self._rank.now()
        with contextlib.ExitStack() as stack:
            if self._outer is None:
                self._outer = self._through_wrapper(stack)
            batch = next(self._outer)
        self._rank.timer.data_seconds += self._rank.now() - began
        self.done += 1
        return batch

    def _through_wrapper(self, stack: contextlib.ExitStack) -> Iterator[Any]:
        if self._place is None:
            return self._feed()
        attributes, slot = self._place

        def on_iter() -> Iterator[Any]:
            stack.close()  # before the walk over the script's state can see the stand-in
            return self._feed()

        attributes[slot] = _StandIn(self.loader, on_iter)
        stack.callback(attributes.update, {slot: self.loader})
        return iter(self.given)

    def _feed(self) -> Iterator[Any]:
        while self._again:
            yield self._again.popleft()
        while not self._is_dry:
            batch, self._early = self._early[1] if self._early else self._load(), None
            if isinstance(batch, StopIteration):
                self._is_dry = True
            elif isinstance(batch, Exception):
                raise batch
            else:
                self._read += 1
                self._latest.append(batch)
                if self._is_dispatched and len(self._firsts) < self._read_at_once:
                    self._firsts.append(batch)
                yield batch
        self._check_pass_was_whole()

    def _load(self) -> Any:
        try:
            return next(self._resumable, StopIteration())  # one with a traceback would keep this object alive
        except Exception as error:  # it is raised when the batch is due; a save must not be lost to it
            return error

    def _load_early(self) -> str | None:
        """Return the next batch's digest."""
        self._early = self._early or (self._resumable.state_dict(), self._load())
        return _END if isinstance(batch := self._early[1], Exception) else digest(batch)

    # Saving.

    def position(self, may_load: bool) -> dict[str, Any]:
        """`may_load` says that nothing which could change the data comes before the next batch."""
        reads = not self._is_dispatched or self._rank.number == 0
        upcoming = [self._load_early()] if may_load and reads and not (self._is_dry or self._is_a_count) else []
        ahead = max(self._read - self.done * self._read_at_once, 0) if reads else 0
        held: list[Any] | None = [*(self._firsts or [None]), *(list(self._latest)[-ahead:] if ahead else ())]
        try:
            pack(held, {})
        except Exception:  # whatever a class's own pickling may raise
            held = None
        return {
            "epoch": self.epoch,
            "done": self.done,
            "read": self._read,
            "length": self.length,
            "is_dry": self._is_dry,
            "held": held,
            "mark": self._early[0] if self._early else self._resumable.state_dict(),
            "next": upcoming,
            "suspended": self._suspended_state(),
        }

    # Resuming.

    def done_by(self, state: dict[str, Any]) -> int:
        """Return how many of the epoch's batches count as done, now that there may be another number of them."""
        length, resumed = self.length, self._fit.resume_point
        if length and state["length"]:
            return int(state["done"] * length // state["length"])
        return int(state["done"] * resumed.world_size // self._rank.world_size)

    def resume(self, state: dict[str, Any]) -> None:
        resized = self._fit.resume_point.resized
        if self._is_a_count:
            self._fit.load_script_state()
            return self.begin(state["epoch"], skip=min(state["done"], len(self.given)))
        if resized or state["length"] != self.length or state["held"] is None:
            if state["held"] is None:
                self._rank.lower(Reason.BATCH_UNREADABLE, name=_NAME)
            elif not resized:
                self._rank.lower(Reason.EPOCH_LENGTH_CHANGED)
            self._fit.load_script_state()
            done = self.done_by(state)
            return self.begin(state["epoch"], skip=done if done == self.length else done - done % self._batches_a_step)
        # The wrapper gives out one batch, which is dropped. Then it has read as far ahead as it had.
        self.begin(state["epoch"])
        self._again.extend(state["held"])
        self._is_dry = state["is_dry"]
        next(self)
        self._firsts = state["held"][: self._read_at_once] if self._is_dispatched else []
        self._latest.extend(state["held"][len(self._firsts) or 1 :])
        self.done, self._read = state["done"], state["read"]
        return self._find_place(state)

    def marks(self, state: dict[str, Any]) -> list[Position]:
        return [state["mark"]]

    def _go_to(self, state: dict[str, Any], how: Try) -> Problems:
        resumable, self._early = self._resumable, None
        self._replay([state["mark"]], self.epoch, self._is_dry, how)
        self._fit.load_script_state()
        resumable.load_own_state()
        problem = resumable.problem
        rng.restore(state["mark"]["rng"])
        for then in state["next"]:
            problem = problem_with(then, self._load_early()) or problem
            error = self._early and self._early[1]
            if self._stateful and not how.in_full and isinstance(error, Exception) and then != _END:
                self._stateful[0].note_refusal(error)
        self._fit.script_state.forget_used_leftovers()
        return {_NAME: problem} if problem else {}

    def _has_next_batch(self, state: dict[str, Any]) -> bool:
        return bool(state["next"]) and not problem_with(state["next"][0], self._load_early())

    def _set_epoch(self, loader: Any, epoch: int) -> None:
        """The current epoch is in the script's state, if the script sets it at all."""
        owners = (self.given, getattr(loader, "sampler", None), getattr(loader, "dataset", None))
        owner = next((each for each in owners if hasattr(each, "set_epoch")), None)
        if owner is not None and epoch != self.epoch:
            owner.set_epoch(epoch)
