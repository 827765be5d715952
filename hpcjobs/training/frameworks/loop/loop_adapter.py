"""One pass through `Loop.epochs`, or through `Loop.steps` by itself, as the engine's `Adapter`.

The place to stop is where the script asks for the next batch, if an optimizer has stepped since the last such place.
A resume begins with the interrupted epoch. The script's code for that epoch's start runs again, from the state that
it had then. When it asks for its first batch, all is restored, its variables too.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Generator, Iterator
from types import FrameType
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.libraries.internals import mismatch
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.frameworks.loop import breaks, callers
from hpcjobs.training.frameworks.loop.figures import noting_losses
from hpcjobs.training.frameworks.loop.plain_adapter import STEP_TO_COMPARE_LOSSES, PlainAdapter
from hpcjobs.training.rank.among_commands import obstacle
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume import rehearsal, unwrapping
from hpcjobs.training.resume.adapter import MOST_BATCHES_A_STEP, State
from hpcjobs.training.resume.data import count_shares
from hpcjobs.training.resume.engine import Point
from hpcjobs.training.resume.fits import FitSequence, fits_of
from hpcjobs.training.resume.wrapped_loader import WrappedLoader
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.packing import pack
from hpcjobs.training.script_state.walk import Root


def new_fit(rank: Rank, objects: dict[str, Any]) -> "LoopAdapter | None":
    if not any(isinstance(each, torch.nn.Module) for each in objects.values()):
        raise HpcjobsError("Name the model in the call of loop, as in loop(model=model, optimizer=optimizer).")
    if rank.world_size > 1 and rank.has_variables and not torch.distributed.is_initialized():
        raise HpcjobsError(
            f"The job has {rank.world_size} ranks, but the script has not joined them before its loop. Call "
            "torch.distributed.init_process_group and wrap the model in DistributedDataParallel, or use --gpus 1."
        )
    if rank.world_size > 1 and not torch.distributed.is_initialized():
        rank.decline("loop", "each of the command's processes trains by itself. An array gives each a run of its own")
        return None
    layout = unwrapping.layout_of(objects)
    if problem := unwrapping.why_unsupported(objects, layout, rank.world_size) or mismatch("torch") or obstacle(rank):
        rank.decline("loop", problem)
        return None
    if (
        unfinished := LoopAdapter.running and LoopAdapter.running()
    ):  # the script has left it, but a progress bar still holds it
        if unfinished.gi_running:
            raise HpcjobsError("A loop cannot begin inside another.")
        unfinished.close()
    return LoopAdapter(fits_of(rank), objects)


class LoopAdapter(PlainAdapter):
    running: ClassVar[Any] = None  # a weak reference to the outermost iterator
    data: WrappedLoader | None = None

    def __init__(self, fits: FitSequence, objects: dict[str, Any]) -> None:
        super().__init__(fits, objects)
        self._has_optimizer = any(isinstance(each, torch.optim.Optimizer) for each in objects.values())
        self._epochs = range(1)
        self._epoch = self._steps_in_epoch = self._batches_since_step = 0
        self._has_stepped = self._has_batches = self._is_between_epochs = self.is_in_an_epoch = False
        self._outer_frames: dict[FrameType, int] = {}
        self._skips_what_follows = False
        self._steps_here, self._shares = 0, self._rank.world_size  # in this process; of the data
        self._draws_own_batches = True
        self._loss: str | None = None  # its digest
        self._break: breaks.Break | None = None  # while its checkpoint is saved or restored
        self._saved_breaks: set[int] = set()  # by line
        self._has_gradients = self._was_cut_short = self._are_lengths_equal = False

    # What the engine asks.

    def roots(self) -> list[Root]:
        return [*(self.data.roots() if self.data else ()), *super().roots()]

    def counters(self) -> State:
        return {
            "epoch": self._epoch,
            "steps_in_epoch": self._steps_in_epoch,
            "is_between_epochs": self._is_between_epochs,
            "metrics": self._metrics,
            "epochs": self._epochs,
            "steps": self.data.given if self.data and isinstance(self.data.given, range) else None,
            "skips_what_follows": self._skips_what_follows,
            "break": self._break,
        }

    def position(self) -> State | None:
        if self.data is None or self._is_between_epochs:
            return None
        return self.data.position(may_load=self._break is None and not self._rehearsal_is_over(in_epoch=True))

    # The iterators. Each is a generator, so that we learn when the script leaves it.

    def epochs(self, epochs: range) -> Iterator[int]:
        self._epochs = epochs
        iterator = self._outermost(self._each_epoch)
        self._ours = LoopAdapter.running = weakref.ref(iterator)  # a strong one would keep `break` from closing it
        return iterator

    def steps(self, loader: Any) -> Iterator[Any]:
        if self.is_in_an_epoch and self._has_batches:  # a second pass, as for validation, is code after the first
            return iter(loader)
        each_batch = functools.partial(self._each_batch, loader)
        iterator = each_batch() if self.is_in_an_epoch else self._outermost(each_batch)
        self._ours = weakref.ref(iterator)
        LoopAdapter.running = LoopAdapter.running if self.is_in_an_epoch else self._ours
        return iterator

    def _outermost(self, make: Callable[[], Iterator[Any]]) -> Generator[Any, None, None]:
        engine, fit = self._engine, self._fit
        self._outer_frames = self._note_frames()
        with engine.running(), contextlib.ExitStack() as stack:
            stack.callback(self._end)
            self._open()
            if fit.was_finished:
                if fit.resume_point.states["counters"]["skips_what_follows"]:
                    self._rank.lower(Reason.SKIPPED_CODE_RAN)
                engine.reached(Point.READY)
            else:
                stack.enter_context(register_optimizer_step_post_hook(lambda *_: setattr(self, "_has_stepped", True)))
                stack.enter_context(noting_losses(self._note_loss))
                try:
                    yield from make()
                except GeneratorExit:
                    if not (self._outer_frames and callers.has_left_normally(next(reversed(self._outer_frames)))):
                        return  # a later attempt then goes on from the last periodic checkpoint
                    self._skips_what_follows = callers.skips_what_follows(self._outer_frames)
                self._step += self._has_stepped
                self._is_between_epochs, self._variables.frames = True, self._outer_frames
                if self._fit.is_restoring:
                    self._rank.lower(Reason.LOOP_ENDED_EARLY)
                    self._engine.reached(Point.READY)
            self._report(keep=True)
            engine.finish()

    def _note_frames(self) -> dict[FrameType, int]:
        variables = self._variables
        variables.frames = callers.scripts_frames()
        variables.left_out |= callers.names_around(id(self._ours()), variables.read())
        return variables.frames

    def _end(self) -> None:
        self._engine.curves.end()
        self._outer_frames, self._variables.frames, self.is_in_an_epoch = {}, {}, False

    def _open(self) -> None:
        engine = self._engine
        engine.open()
        self._epoch = self._epochs.start
        if resumed := self._fit.resumed:
            place, self._step = resumed.states["counters"], resumed.step
            self._epoch, self._steps_in_epoch, self._metrics = place["epoch"], place["steps_in_epoch"], place["metrics"]
            self._is_between_epochs, self._break = place["is_between_epochs"], place["break"]
            if not resumed.final:
                self._fits.progress.note_recorded(self._metrics)
                done = len(range(place["epochs"].start, self._epoch, place["epochs"].step))
                self._epochs = self._with_first_start(self._epochs, place["epochs"], done)
        engine.curves.begin()
        engine.reached(Point.BEFORE_START_HOOKS)
        if not resumed:
            engine.reached(Point.READY)
        engine.start()

    def _with_first_start(self, now: range, then: range, done: int) -> range:
        """A script that also resumes by itself takes its range from a checkpoint of its own."""
        is_ahead = len(range(then.start, now.start, then.step)) > done
        is_shorter = len(whole := range(then.start, now.stop, now.step)) < len(then)
        if is_ahead or (is_shorter and not self._fit.continuation.origin):
            self._rank.lower(Reason.OTHER_RANGE, then=then, now=now)
        return whole

    def _each_epoch(self) -> Iterator[int]:
        epochs = self._epochs
        if self._fit.is_restoring and self._is_between_epochs:
            self._engine.reached(Point.READY)
            if (left := self._break) and not self._goes_on_after(left, self._outer_frames):
                return
            self._has_batches = bool(left and left["had_batches"])
        if self._fit.resumed:
            self._advance_counters(len(range(epochs.start, self._epoch, epochs.step)))
        while self._epoch in epochs and not self._rehearsal_is_over():
            self._begin_epoch()
            try:
                yield self._epoch
            except GeneratorExit:
                self._save_at_break_of_epochs()
                raise
            if self._fit.is_restoring:
                raise HpcjobsError(
                    f"The run stopped inside loop.steps in epoch {self._epoch}, but did not get there again."
                )
            self._engine.end_epoch_start()
            self._epoch += epochs.step
            self.is_in_an_epoch, self._variables.frames = False, self._outer_frames
            if not self._steps_in_epoch and self._is_step_over():  # the epoch is one step, as on a whole graph
                self._is_between_epochs = True
                self._step_end()

    def _begin_epoch(self) -> None:
        had_batches = self._has_batches
        self._is_between_epochs, self._has_batches, self.is_in_an_epoch = False, False, True
        self._was_cut_short = False
        self._timer.enter(Phase.HOOKS if had_batches or not self.step else Phase.OWN_LOOP)
        if self._fit.is_restoring:
            self._engine.reached(Point.EPOCH_START)
        else:
            self._steps_in_epoch = 0
            self._engine.note_epoch_start(may_stop_in_it=had_batches or not self.step)

    def _each_batch(self, loader: Any) -> Iterator[Any]:
        if self._has_batches:
            raise HpcjobsError("Two calls of loop.steps cannot run together. Write loop.steps(zip(a, b)).")
        # A step that `break` ended, or that came after the last batch, must not make the next batch look like one.
        self._has_batches, self._has_stepped, self._was_cut_short = True, False, True
        frames, again = self._note_frames(), []
        self._engine.end_epoch_start()
        if self._fit.is_restoring and isinstance(loader, range):
            states = self._fit.resume_point.states
            if then := states["counters"]["steps"]:
                loader = self._with_first_start(loader, then, states["training_data"]["done"])
        if self.data is None or self.data.given is not loader:
            if self.data:
                self.data.close()
            self.data = WrappedLoader(self._fit, loader)
            if self._fit.script_state.is_new(loader):
                self._fit.script_state.note_made("train loader", self.data.roots())
        batches = self.data
        if self._fit.is_restoring:
            self._engine.reached(Point.READY)
            if left := self._break:
                if not self._goes_on_after(left, frames):
                    return
                again = left["batch"]
            self._advance_counters(batches.done - len(again))
        else:
            batches.begin(self._epoch)
        self._timer.enter(Phase.FIRST_BATCH)
        self._began = self._rank.now()
        try:
            while not self._rehearsal_is_over(in_epoch=True):
                if (batch := again.pop() if again else next(batches, self)) is self:
                    break
                if self._rehearser:
                    self._rehearser.note_batch(batch)
                self._draws_own_batches = isinstance(batch, int)
                try:
                    yield batch
                except GeneratorExit:
                    self._save_at_break_of_steps(frames, batch)
                    raise
                del batch
                if self._is_step_over():
                    self._steps_in_epoch += 1
                    self._step_end()
                # The script may evaluate in any step, so no step's length says that another hangs.
                self._timer.enter(Phase.OWN_LOOP)
            self._was_cut_short = False
            self._fit.checks.note_epoch(self._epoch, batches.done)
        finally:
            self._timer.enter(Phase.HOOKS)

    # A checkpoint at a `break`, for `submit --continue`. Without one, that goes on from an earlier step.

    def _describe_break(self, frames: dict[FrameType, int], has_worked: bool) -> breaks.Break | None:
        if not frames or self._rehearser or self._fit.is_restoring or (self._has_gradients and not has_worked):
            return None
        frame, loop = next(reversed(frames)), callers.for_statement(frames)
        if loop is None or not callers.has_left_normally(frame):
            return None
        return breaks.describe(loop, frame, has_worked or (False if self._has_optimizer else None))

    def _save_at_break_of_steps(self, frames: dict[FrameType, int], batch: Any) -> None:
        if not (left := self._describe_break(frames, self._has_stepped)):
            return
        # A break may end every epoch. Only the last of those is worth a checkpoint.
        is_last = self._epoch == self._epochs[-1] and (self._steps_in_epoch or self._has_stepped)
        if left["line"] in self._saved_breaks and not is_last:
            return
        if self._rank.world_size > 1:  # all ranks must get here, but one may have run out of data instead
            is_everywhere = left["is_after_work"] or self._draws_own_batches or self._are_lengths_equal
            if not is_everywhere or (self.is_in_an_epoch and not breaks.is_made_in_its_header(frames)):
                return
        left["batch"] = None
        with ignoring(Exception):  # whatever a class's own pickling may raise
            pack(again := [] if left["is_after_work"] else [batch], {})
            left["batch"] = again
        if left["batch"] is not None:
            self._save_at(left)

    def _save_at_break_of_epochs(self) -> None:
        if self._was_cut_short or (self.data and self.data.outlasts_an_epoch):
            return
        if left := self._describe_break(self._outer_frames, self._has_batches or self._has_stepped):
            self._epoch += self._epochs.step if left["is_after_work"] else 0
            self._is_between_epochs, self._variables.frames = True, self._outer_frames
            self._save_at(left | {"had_batches": self.data is not None})

    def _save_at(self, left: breaks.Break) -> None:
        self._break = left | {"has_stepped": self._has_stepped}
        self._saved_breaks.add(left["line"])
        self._step += self._has_stepped
        self._report(keep=True)
        self._engine.saver.save()
        self._step -= self._has_stepped
        self._break = None

    def _goes_on_after(self, left: breaks.Break, frames: dict[FrameType, int]) -> bool:
        self._break = None
        if self._goes_past(left, next(reversed(frames), None), self._is_between_epochs or not self.is_in_an_epoch):
            self._steps_in_epoch += left["has_stepped"]
            return True
        self._step, self._has_stepped = self.step - left["has_stepped"], left["has_stepped"]
        self._saved_breaks.add(left["line"])
        return False

    # The steps.

    def _advance_counters(self, count: int) -> None:
        if count and not callers.for_statement(callers.scripts_frames()):
            self._rank.lower(Reason.LOOP_NOT_IN_A_FOR)
        for kind in callers.advance_counters(id(self._ours()), count) if count else ():
            self._rank.lower(Reason.COUNTER_AROUND_LOOP, kind=kind)

    def _is_step_over(self) -> bool:
        self._batches_since_step += 1
        return self._has_stepped or not self._has_optimizer or self._batches_since_step >= MOST_BATCHES_A_STEP

    def _step_end(self) -> None:
        self._has_stepped = self._has_gradients = False
        self._step += 1
        self._compare_ranks_data()
        self._estimate_length()
        self._batches_since_step = 0
        self._engine.saver.batch_end(self._rank.now() - self._began)
        self._report(keep=False)
        # Whatever follows an epoch's last batch may be long, as a validation is.
        is_last = bool(self.data and self.data.done == self.data.length) and not self._is_between_epochs
        is_last &= self._are_lengths_equal or self._rank.world_size == 1  # all ranks must give the same answer
        is_at_limit = self._epoch == self._epochs[-1] if is_last else self._epoch not in self._epochs
        self._engine.step_end(validates=False, pauses=is_last, must_save=is_at_limit)
        self._began = self._rank.now()

    def _compare_ranks_data(self) -> None:
        """Where the loop only counts steps, we see no batch, and go by the loss."""
        self._steps_here += 1
        if self._steps_here == 1:
            self._shares = count_shares(self._fit, self.data and self.data.first_batch)
            length = (self.data and self.data.length) or 0
            most, negated_fewest = self._fit.group.vote(length, -length).result()
            self._are_lengths_equal = 0 < most == -negated_fewest
        elif self._steps_here == STEP_TO_COMPARE_LOSSES:
            self._shares = min(self._shares, count_shares(self._fit, self._loss))

    def _estimate_length(self) -> None:
        batches, progress, step = self.data, self._fits.progress, self._fit.step
        later_epochs = len(range(self._epoch, self._epochs.stop, self._epochs.step))
        if self._is_between_epochs:
            progress.total_steps = step + later_epochs
        elif batches and (length := batches.length):
            at_once = round(batches.done / self._steps_in_epoch) or 1
            progress.total_steps = step - (batches.done - length) // at_once - (later_epochs - 1) * (-length // at_once)
            progress.batch_size = (getattr(batches.loader, "batch_size", 0) or 0) * self._shares * at_once

    def _rehearsal_is_over(self, in_epoch: bool = False) -> bool:
        ends_epoch = in_epoch and self.is_in_an_epoch and self._steps_in_epoch >= rehearsal.STEPS_AN_EPOCH
        is_over = self._fit.steps_passed >= rehearsal.STEPS and (in_epoch or not self._fit.is_restoring)
        return self._rehearser is not None and (ends_epoch or is_over)

    def _note_loss(self, loss: torch.Tensor) -> None:
        if not self._fit.is_restoring:
            self._has_gradients = True
            # The script may have a gradient scaler, or skip such steps itself.
            self._engine.note_loss(loss, is_scaled=True)
            if self._draws_own_batches and self._steps_here + 1 == STEP_TO_COMPARE_LOSSES:
                self._loss = digest(loss.detach())

    def log(self, metrics: dict[str, Any]) -> None:
        if not self._fit.is_restoring:
            self._note_metrics(metrics)
            if self._timer.phase not in (Phase.FIRST_BATCH, Phase.OWN_LOOP) or not self._outer_frames:
                self._report(keep=True)
            if not self._outer_frames:
                self._fits.progress.flush()
