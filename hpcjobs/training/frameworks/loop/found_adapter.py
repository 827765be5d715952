"""A nest of the script's own loops, as the engine's `Adapter`.

The place to stop is a loop's head, after a pass in which an optimizer has stepped. A checkpoint has the loops'
iterators as part of the script's state, and for each outer loop the **moment** at which its pass began.
`descent.py` goes back in.
"""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hpcjobs.debug import debug, ignoring
from hpcjobs.libraries.internals import mismatch
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.event_types import LoopFound
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.frameworks.loop import agreement, bars, breaks, marks
from hpcjobs.training.frameworks.loop.descent import Descent, described, given_to
from hpcjobs.training.frameworks.loop.figures import noting_losses, noting_scaled, numbers_in
from hpcjobs.training.frameworks.loop.finder import Finder
from hpcjobs.training.frameworks.loop.nest import Habits, Loop, length_of, steps_in_all
from hpcjobs.training.frameworks.loop.parts import find_parts, weights_of
from hpcjobs.training.frameworks.loop.plain_adapter import STEP_TO_COMPARE_LOSSES, PlainAdapter
from hpcjobs.training.rank import failures
from hpcjobs.training.rank.among_commands import obstacle
from hpcjobs.training.rank.call_identity import loops_at
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume import first_folders, rehearsal, unwrapping
from hpcjobs.training.resume.adapter import Layout, Parts, State
from hpcjobs.training.resume.data import count_shares
from hpcjobs.training.resume.engine import Point
from hpcjobs.training.resume.fits import FitSequence, fits_of
from hpcjobs.training.resume.moments import LARGEST_MODEL, SMALL_MODEL
from hpcjobs.training.script_state import running
from hpcjobs.training.script_state.digests import digest
from hpcjobs.training.script_state.walk import Area, Root
from hpcjobs.training.values import rng
from hpcjobs.training.values.in_place import load_own_state
from hpcjobs.training.values.tensors import local_part

_IDLE_PASSES, _QUICK_PASS = 16, 0.001
# How long a stop and a periodic save wait for a good head, before any will do.
STOP_PATIENCE, SAVE_PATIENCE = 5, 300


def new_candidate(
    finder: Finder, rank: Rank, key: str, frames: list[FrameType], around: "FoundAdapter | None", is_known: bool
) -> "FoundAdapter | None":
    objects = find_parts(frames)
    if around and not is_known and all(around.knows(each) for each in objects.values()):
        return None
    return FoundAdapter(finder, fits_of(rank), key, objects, is_known) if objects else None


class FoundAdapter(PlainAdapter):
    def __init__(
        self,
        finder: Finder,
        fits: FitSequence,
        key: str,
        objects: dict[str, Any],
        is_known: bool,
    ) -> None:
        self.found_loop = key
        super().__init__(fits, objects)
        self._finder, self._is_known, self._state = finder, is_known, self._fit.script_state
        self._optimizers = {name: unwrapping.unwrapped(x) for name, x in objects.items() if isinstance(x, Optimizer)}
        self._weights = {id(each) for part in objects.values() for each in weights_of(part)}
        self._nest: list[Loop] = []
        self._habits: defaultdict[str, Habits] = defaultdict(Habits)
        # What the script's state holds for us while it is captured or loaded.
        self._held = SimpleNamespace(item=None, iterators=None, result=None)
        self._path: list[State] = []  # the nest, as in the checkpoint that is being saved
        self._left: State | None = None  # how its last loop was being left
        self._work = self._last_backward = self._last_step = self._counted = 0  # see `Loop.work_at_entry`
        self.steps_seen = self._steps_here = 0
        self.is_open = self._has_started = self._has_own_optimizers = self._logs_its_loss = False
        self._due_since: float | None = None
        self._saved_breaks: set[int] = set()
        self._unscaled: tuple[Any, Any] = None, None
        self._loss: str | None = None  # a digest
        self._labels: first_folders.Labels | None = None
        self._exits = contextlib.ExitStack()

    def knows(self, part: Any) -> bool:
        """Return whether a module or an optimizer works on weights that were there at the entry."""
        is_partitioned = self._layout is Layout.DEEPSPEED and isinstance(part, Optimizer)
        return is_partitioned or any(id(each) in self._weights for each in weights_of(part))

    # What the engine asks.

    def parts(self) -> Parts:
        parts = super().parts()
        return dataclasses.replace(parts, optimizers={}) if self._has_own_optimizers else parts

    def roots(self) -> list[Root]:
        # Training may put other weights there, as when it splits or prunes them.
        groups = (group for each in self._optimizers.values() for group in each.param_groups)
        weights = [Root("params", group["params"], Area.MODEL) for group in groups if self._layout is Layout.REPLICATED]
        return [*super().roots(), Root("loops", self._held, Area.MODEL), *weights, *self._header(self._nest[:1])]

    def _header(self, loops: list[Loop]) -> list[Root]:
        """A loader or a bar may be in no variable."""
        given = (each.iterable for each in loops)
        return [Root("header", x, Area.MODEL) for x in given if isinstance(x, DataLoader) or running.is_a_bar(x)]

    def counters(self) -> State:
        if self._labels is None:
            self._labels = first_folders.naming_folders(self._fit)
        own = {name: each.state_dict() for name, each in self._optimizers.items()} if self._has_own_optimizers else None
        return {
            "path": self._path,
            "left": self._left,
            "given": given_to(self._rank),
            "habits": {name: vars(each) for name, each in self._habits.items()},
            "metrics": self._metrics,
            "logs_its_loss": self._logs_its_loss,
            "first_start": (self._state.first_start.state_dict(), self._labels),
            "own_optimizers": own,
            "bars": bars.counts_of(self._state),
        }

    def on_restored(self) -> None:
        saved = self._fit.resume_point.states["counters"]
        for name, state in (saved["own_optimizers"] or {}).items():
            load_own_state(self._optimizers[name], state)
        self._engine.curves.mute(False)
        bars.put_back(self._state, saved["bars"])

    # Entering.

    def enter(self, loop: Loop, parent: Loop | None, iterable: Any) -> Any:
        """Return what a `for` is to iterate over."""
        if parent is None:
            self._join(loop, None, iterable)
            try:
                self._begin()
            except Exception as error:
                if self._is_known:
                    raise
                debug("no candidate: %s", traceback.format_exc())
                self._finder.drop(self, f"its state could not be read ({type(error).__name__})")
                return iterable
        else:
            loop.order = parent.entered[loop.name]
            parent.entered[loop.name] += 1
            if not self._is_part_of_the_nest(loop, parent):
                return iterable
            self._join(loop, parent, iterable)
            if all(each.moment for each in self._nest[:-1]):
                self._note_frames()
                self._state.name_for_now(f"loop {len(self._nest)}", self._header([loop]))
        if self._fit.is_restoring:
            self._descend(loop)
        elif loop.is_for:
            loop.iterator = iter(loop.iterable)
        marks.wants_heads(True)
        return itertools.chain.from_iterable(self._stretches(loop))

    def _stretches(self, loop: Loop) -> Iterator[Iterator[Any]]:
        """Yield compiled iterators, so that no frame of ours is between the script's and its loader's.

        A loop that only prepares data becomes idle. It then costs next to nothing, until any training empties its list.
        """
        while True:
            yield map(functools.partial(self._got, loop), map(next, iter(functools.partial(self._ask, loop), None)))
            if not loop.idle:
                return
            while loop.idle:
                loop.turns = iter(loop.idle)
                yield map(next, loop.turns)
                if loop.idle and operator.length_hint(loop.turns):
                    return  # its iterator has ended
                loop.done += len(loop.idle or ())

    def _wake(self) -> None:
        for loop in (each for each in self._nest if each.idle):
            loop.done += len(loop.idle or ()) - operator.length_hint(loop.turns) if loop.is_for else 0
            (loop.idle or []).clear()
            loop.idle, loop.idle_passes = None, 0
            marks.wants_heads(True)

    def _is_part_of_the_nest(self, loop: Loop, parent: Loop) -> bool:
        if self._fit.is_restoring:
            return self._descent.leads_into(loop, len(self._nest))
        # A loop between a backward pass and its step, as over several optimizers, is a part of that step.
        return self._last_backward <= max(self._last_step, parent.work_at_pass)

    def _join(self, loop: Loop, parent: Loop | None, iterable: Any) -> None:
        loop.iterable, loop.path = iterable, f"{parent.path if parent else ''}/{loop.name}"
        loop.fit, loop.parent, loop.entered, loop.began = self, parent, Counter(), self._rank.now()
        loop.work_at_entry = loop.work_at_pass = self._work
        loop.follows_work = parent is not None and (parent.follows_work or self._work > parent.work_at_pass)
        numbers = getattr(loop.iterable, "iterable", None) if running.is_a_bar(loop.iterable) else loop.iterable
        loop.numbers, loop.length = numbers if type(numbers) is range else None, length_of(loop.iterable)
        self._nest.append(loop)

    def _note_frames(self) -> None:
        """The innermost goes on from its loop's head."""
        self._variables.frames = {frame: frame.f_lineno for frame in self._finder.frames()}
        self._variables.frames[self._nest[-1].frame] = self._nest[-1].site[1]

    def _begin(self) -> None:
        rank = self._rank
        self._note_frames()
        self._state.for_a_found_loop()
        self._exits.callback(self._engine.abandon)
        self._engine.note_built_ahead(may_load=self._is_known)
        self._first_weights = agreement.sampled(each for part in self._objects.values() for each in weights_of(part))
        self._exits.enter_context(noting_losses(self._note_loss))
        self._exits.enter_context(noting_scaled(lambda *pair: setattr(self, "_unscaled", pair)))
        self._exits.callback(setattr, rank.record, "stop_aware", False)
        rank.record.stop_aware = bool(self._optimizers)  # a stop then waits for the first step
        before = rank.log_metrics
        self._exits.callback(lambda: None if self.is_open else setattr(rank, "log_metrics", before))
        rank.log_metrics = self.log
        if self._is_known and not self._why_unfit():
            self._open()
            if self._fit.resumed:
                self._resume()

    def _why_unfit(self) -> str | None:
        rank = self._rank
        if rank.world_size > 1 and not torch.distributed.is_initialized():
            return "its ranks have no process group"
        if rank.world_size > 1 and (rank.has_other_group or torch.distributed.get_world_size() != rank.world_size):
            return "its process group is not that of the job's ranks"
        return unwrapping.why_unsupported(self._objects, self._layout, rank.world_size) or mismatch("torch")

    def _open(self) -> None:
        self._exits.enter_context(self._engine.running())
        self._exits.callback(setattr, self._rank, "is_in_a_found_loop", False)
        self.is_open = self._rank.is_in_a_found_loop = True
        self._engine.open()
        self._engine.saver.can_save = self._can_save

    def _confirm(self) -> bool:
        """The first pass with a step is over. Return whether this is a fit."""
        rank, fit, engine = self._rank, self._fit, self._engine
        if not (why := self._why_unfit()):
            own = None if self.is_open else self._finder.confirm(self._nest[0])
            shared = self.parts() if self._layout is Layout.REPLICATED else None
            why, self._has_own_optimizers = agreement.compare(rank, self.found_loop, self._nest, own, shared)
        if not self.is_open:
            if why := why or obstacle(rank):
                self._finder.drop(self, why.rstrip("."))
                return False
            self._open()
            if fit.resumed:
                failures.start_again(rank, "its loop has a checkpoint, so it is started once more, to go on from that")
        first = self._first_weights
        if rank.number == 0:
            first = choose_once(rank.state, Choice.FIRST_WEIGHTS, fit.number, fit.code_version, value=first)
        if not (is_as_before := fit.group.broadcast(first == self._first_weights)):
            rank.lower(Reason.BEGAN_ELSEWHERE)
        engine.curves.begin()
        engine.reached(Point.BEFORE_START_HOOKS)
        engine.reached(Point.READY, is_as_before)
        engine.start()
        self._has_started = True
        self._tell()
        return True

    def _tell(self) -> None:
        places = [f"{os.path.basename(each.frame.f_code.co_filename)}:{each.site[1]}" for each in self._nest]
        whole = len(list(itertools.takewhile(self._can_keep, self._nest)))
        where = "between two steps"
        if 0 < whole < len(places):
            where = (
                f"at the head of {places[whole - 1]}, as the iterator of {places[whole]} cannot be saved, "
                "or else reads that again"
            )
        text = f"found at {' > '.join(places)}; it stops {where}"
        if self._rank.number == 0:
            self._rank.events.write(LoopFound, text=text)
            self._rank.say(f"the training loop was {text}")

    def abandon(self) -> None:
        for loop in self._nest:
            loop.fit = loop.moment = None
        self._nest, self._variables.frames = [], {}
        self._exits.close()

    # Resuming.

    def _resume(self) -> None:
        fit, engine, resumed = self._fit, self._engine, self._fit.resume_point
        saved, self._step = resumed.states["counters"], resumed.step
        self._descent, self._left, self._metrics = (
            Descent(engine, saved, self._held),
            saved["left"],
            saved["metrics"],
        )
        self._habits.update({name: Habits(**each) for name, each in saved["habits"].items()})
        self._has_own_optimizers, self._logs_its_loss = saved["own_optimizers"] is not None, saved["logs_its_loss"]
        if not (self._descent.is_changed or resumed.resized):
            values, self._labels = saved["first_start"]
            fit.checks.report_all(self._state.start_as(values, first_folders.go_back(fit, self._labels or {})))
        if not resumed.final:
            self._fits.progress.note_recorded(self._metrics)
        engine.curves.begin()
        engine.curves.mute(True)
        engine.reached(Point.BEFORE_START_HOOKS)
        engine.start()
        self._has_started = True

    def _descend(self, loop: Loop) -> None:
        self._note_frames()
        if self._fit.was_finished:
            self._engine.reached(Point.READY)
            assert self._left
            loop.is_over, loop.ending = True, (self._left["how"], self._held.result)
        elif self._descent.enter(self._nest):
            self._work = self._last_step = self._counted = self._work + 1
            for each in self._nest:  # all have trained, and the outer ones in their present pass
                each.work_at_entry, each.work_at_pass = -1, self._work if each is loop else -1
            left, self._left = self._left, None
            if left and left["how"] == "end":
                loop.is_over, loop.ending = not self._descent.is_changed, ("end", None)
            elif left:
                self._saved_breaks.add(left["line"])
                loop.is_over = not self._goes_past(left, loop.frame, is_the_end=loop.parent is None)
            self._timer.enter(Phase.FIRST_BATCH)
            self._began = self._rank.now()

    # The heads.

    def _ask(self, loop: Loop) -> Iterator[Any] | None:
        """Return the iterator that a `for` takes its next item from, or None to end it."""
        if loop.skips_a_head:
            return iter([loop.item])
        goes_on = loop.fit is None or (self._ends_a_pass(loop) and not self._becomes_idle(loop))
        loop.moment, loop.work_at_pass = None, self._work  # a generator may train as it makes its item
        return loop.iterator if goes_on else None

    def _becomes_idle(self, loop: Loop) -> bool:
        is_idle = self._work == loop.work_at_pass and self._rank.now() - loop.began < _QUICK_PASS
        loop.idle_passes = loop.idle_passes + 1 if is_idle else 0
        if loop.idle_passes >= _IDLE_PASSES:
            loop.idle, loop.moment = [loop.iterator] * 1024, None
            marks.wants_heads(False)
        return loop.idle is not None

    def _got(self, loop: Loop, item: Any) -> Any:
        if loop.fit:
            self._begin_pass(loop, item)
        return item

    def head(self, loop: Loop) -> bool:
        goes_on = loop.skips_a_head or self._ends_a_pass(loop)
        if goes_on and loop.fit and (loop.skips_a_head or not self._becomes_idle(loop)):
            loop.work_at_pass = self._work
            self._begin_pass(loop, None)
        return goes_on

    def _ends_a_pass(self, loop: Loop) -> bool:
        """Return whether the loop goes on."""
        if loop.is_over:
            return False
        if self._fit.is_restoring:
            self._descent.fail(None)
        if loop.done and not self.is_open:  # a stop does not wait for a loop that only evaluates
            self._rank.record.stop_aware = self._work > 0
        if self._work > loop.work_at_pass:
            self._habits[loop.path].has_worked = True
            if self._last_step > loop.work_at_pass:
                if not (self._has_started or self._confirm()):
                    return True
                self._after_a_step(loop)
        if self._rehearser and self._has_started:
            is_an_epoch = loop.parent and not loop.is_short and loop.steps >= rehearsal.STEPS_AN_EPOCH
            return not (is_an_epoch or self._fit.steps_passed >= rehearsal.STEPS)
        return True

    def _begin_pass(self, loop: Loop, item: Any) -> None:
        if loop.skips_a_head:
            loop.skips_a_head = False
            return
        habits, now = self._habits[loop.path], self._rank.now()
        habits.pass_seconds = now - loop.began if loop.done else habits.pass_seconds
        loop.done, loop.item, loop.began = loop.done + 1, item, now
        loop.moment, loop.holds_a_place, loop.step_at_pass = None, False, self._step
        loop.entered.clear()
        if habits.wants_a_moment and all(each.moment for each in self._nest[:-1]):
            self._note_moment(loop, habits)
        if self._rehearser and not isinstance(item, int | None) and not habits.has_inner_steps:
            self._rehearser.note_batch(item)

    def _note_moment(self, loop: Loop, habits: Habits) -> None:
        # The weights matter only if the way to the inner loop may depend on them.
        most = LARGEST_MODEL if loop.site[2] < habits.inner_line else SMALL_MODEL
        if loop.parent is None and loop.done == 1 and isinstance(loop.item, int | None):  # all is still as built
            loop.moment = {"state": None, "rng": rng.capture(), "item": loop.item}
            loop.moment["weights"] = self._engine.moments.copy_of_weights(most)
            return
        self._note_frames()
        self._held.item = loop.item
        with ignoring(Exception):  # without it, the next place to stop is this loop's head
            moment = self._engine.moments.now(most)
            loop.moment = None if ("built:loops", "item") in moment["state"]["unsaved"] else moment
        self._held.item = None
        habits.moments, habits.moment_seconds = habits.moments + 1, self._rank.now() - loop.began

    def _after_a_step(self, loop: Loop) -> None:
        is_new = self._count_step(loop)
        loop.holds_a_place |= not loop.is_short
        if parent := loop.parent:
            habits = self._habits[parent.path]
            habits.has_inner_steps, habits.inner_line = True, parent.frame.f_lineno
            parent.holds_a_place |= loop.holds_a_place
            habits.has_inner_places |= loop.holds_a_place
        try:
            if is_new:
                self._engine.step_end(validates=False, pauses=False, must_save=False)
            else:  # a validation may have taken long
                if self._unreported:
                    self._report(keep=False)
                self._engine.saver.is_saved &= self._last_step > self._last_backward
                self._engine.saver.save_if_due(validates=False, pauses=True, must_save=False)
        finally:
            self._path, self._held.iterators = [], None
        self._timer.enter(Phase.OWN_LOOP)
        self._began = self._rank.now()

    def _count_step(self, loop: Loop) -> bool:
        """Return whether there has been one since the last head."""
        if self._last_step <= self._counted:
            return False
        self._counted, self._step, self._steps_here = self._last_step, self._step + 1, self._steps_here + 1
        loop.steps += 1
        if self._steps_here == STEP_TO_COMPARE_LOSSES and self._has_started:
            # Some losses are the same on all ranks, so that is only for a loop that gives no batch.
            count_shares(self._fit, self._loss if isinstance(loop.item, int | None) else digest(loop.item))
        total = steps_in_all(self._nest, self._step)
        self._fits.progress.total_steps = total and self._fit.steps_before + total
        self._engine.saver.batch_end(self._rank.now() - self._began)
        self._report(keep=False)
        return True

    # Saving.

    def _can_keep(self, loop: Loop) -> bool:
        return not loop.is_for or self._state.can_save(loop.iterator)

    def _can_save(self, is_a_stop: bool) -> bool:
        """Return, on all ranks, whether this head will do. If so, `counters` and the roots describe it."""
        self._due_since = self._due_since or self._rank.now()
        is_overdue = self._rank.now() - self._due_since > (STOP_PATIENCE if is_a_stop else SAVE_PATIENCE)
        (*outer, loop), kept = self._nest, list[bool]()
        is_possible = all(each.moment for each in outer)
        is_good = (loop.holds_a_place and not loop.follows_work) or not outer or not self._engine.saver.has_checkpoint
        # Gradients that wait for their step may be each rank's own. Some scripts never clear theirs.
        is_good &= self._rank.world_size == 1 or self._last_step > self._last_backward or loop.steps > 0
        if is_possible and (is_good or is_overdue):
            self._note_frames()
            kept = list(map(self._can_keep, self._nest))
            is_good &= all(kept[1:]) or not self._engine.saver.has_checkpoint
        is_impossible, is_bad, has_waited = self._fit.group.vote(not kept, not is_good, is_overdue).result()
        if is_impossible or (is_bad and not has_waited):
            return False
        self._due_since = None
        self._held.iterators = [
            each.iterator if is_kept else None for each, is_kept in zip(self._nest, kept, strict=True)
        ]
        self._path = [described(each, is_kept, each is loop) for each, is_kept in zip(self._nest, kept, strict=True)]
        return True

    def _save_as_left(self, loop: Loop, left: State) -> None:
        """`submit --continue` goes on from here."""
        self._fit.steps_passed += self._count_step(loop)
        loop.holds_a_place = True
        if not (self._rehearser or self._engine.saver.is_saved) and self._can_save(False):
            self._left = left
            self._engine.saver.save()
            self._left, self._path, self._held.iterators = None, [], None

    def breaking(self, loop: Loop) -> None:
        # A break may end every epoch, which is worth no checkpoint.
        if self._has_started and self._last_step > loop.work_at_entry and not self._fit.is_restoring:
            has_worked = self._last_step > loop.work_at_pass
            if loop.frame.f_lineno not in self._saved_breaks and (has_worked or self._rank.world_size == 1):
                left = breaks.describe(loops_at(loop.frame)[-1], loop.frame, has_worked)
                if left and (has_worked or not loop.is_for) and self._last_step > self._last_backward:
                    self._saved_breaks.add(left["line"])
                    self._save_as_left(loop, left | {"how": "break"})

    def leave(self, loop: Loop, error: BaseException | None) -> None:
        if self._fit.is_restoring:
            self._descent.fail(error)
        if loop.parent:
            self._state.forget_names(f"loop {len(self._nest)}")
            self._nest.pop()
            return
        try:
            if error is None and (self._has_started or (self.is_open and self._last_step and self._confirm())):
                self._finish(loop)
            elif self._fit.resumed and self._descent.may_have_caused(error, self._steps_here):
                self._descent.fail(error)
            elif isinstance(error, RuntimeError) and failures.lost_a_peer(error):
                self._exits.__exit__(type(error), error, error.__traceback__)
        finally:
            if self.is_open:
                self._engine.curves.end()
            self.abandon()

    def _finish(self, loop: Loop) -> None:
        if not self._fit.was_finished:
            how, result = loop.ending
            if how == "end" and (loop.numbers is not None or not loop.is_for):
                self._save_as_left(loop, {"how": how})
            loop.iterator = loop.iterable = None  # a generator's `finally` is a part of the loop
            self._count_step(loop)
            self._left, self._held.result = {"how": how}, result
            self._note_frames()
        self._fits.progress.total_steps = self._fit.step
        self._report(keep=True)
        self._engine.finish()
        self._held.result = None

    # Losses and metrics.

    def note_step(self) -> None:
        self._work = self._last_step = self._work + 1
        self.steps_seen += 1
        self._wake()

    def _note_loss(self, loss: torch.Tensor) -> None:
        self._work = self._last_backward = self._work + 1
        self._wake()
        scaled, unscaled = self._unscaled
        self._unscaled, loss = (None, None), unscaled if scaled is loss else loss
        if not self._fit.is_restoring and loss.numel() == 1:
            if self._has_started:
                self._engine.note_loss(loss, is_scaled=True)
            if self._steps_here + 1 == STEP_TO_COMPARE_LOSSES and self._rank.world_size > 1:
                self._loss = digest(loss.detach())
            if not self._logs_its_loss and self._rank.number == 0:
                self._metrics["loss"] = local_part(loss.detach()).reshape(()).clone()

    def log(self, metrics: Mapping[str, Any]) -> None:
        """The script has sent these to a logger."""
        if self._fit.is_restoring or os.getpid() != self._rank.pid or not (numbers := dict(numbers_in(metrics))):
            return
        self._logs_its_loss |= "loss" in numbers
        self._note_metrics(numbers)
        if not self._last_step:
            self._rank.logged_before_training.update(numbers)
        if self._has_started and not self._nest:
            self._report(keep=True)
            self._fits.progress.flush()
