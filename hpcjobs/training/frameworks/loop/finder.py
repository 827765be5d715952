"""Find out which of the marked loops are the training. This module does not import torch.

A loop that is entered while there are weights is a **candidate**: the engine notes the script's state there. If an
optimizer then steps those weights, the candidate is a fit. A later attempt is told so, and opens the fit at its entry.
"""

import collections
import hashlib
import inspect
import os
import sys
import threading
import time
import traceback
from types import FrameType
from typing import TYPE_CHECKING, Any

from hpcjobs.debug import debug, ignoring
from hpcjobs.runs.checkpointing.checkpoints import list_checkpoints
from hpcjobs.runs.event_types import LoopNotEntered, LoopUnmarked
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.frameworks.loop import marking, marks
from hpcjobs.training.frameworks.loop.nest import Loop, frames_from, module_of
from hpcjobs.training.rank.call_identity import is_expected, loops_at
from hpcjobs.training.rank.failures import start_again
from hpcjobs.training.rank.import_hooks import when_imported
from hpcjobs.training.rank.own_code import is_scripts_module
from hpcjobs.training.rank.rank import Place, Rank
from hpcjobs.training.rank.stop_signals import stop_signals

if TYPE_CHECKING:
    from hpcjobs.training.frameworks.loop.found_adapter import FoundAdapter

# Each has a final checkpoint, which is too much for a loop that fits something small again and again.
MOST_FITS = 32
_STEPS_WITHOUT_A_HEAD = 4
_FREE_TRIES, _SHARE_FOR_TRIES = 2, 0.002  # of a loop that has not trained when it was a candidate
# Their loops step an optimizer only to set it up, or call the whole script.
_NOT_TRAINING = sys.stdlib_module_names | frozenset(
    "absl accelerate click deepspeed fire hpcjobs hydra lightning_fabric optuna submitit torch typer".split()  # noqa: SIM905
)


class Finder:
    def __init__(self, rank: Rank) -> None:
        self._rank, self._known = rank, rank.config.known_loops
        self._loops: list[Loop] = []  # all marked ones that are running
        self._candidates: list[FoundAdapter] = []  # outermost first; a fit is the only one
        self._entries: collections.Counter[tuple[str, ...]] = collections.Counter()
        self._tries: dict[object, tuple[int, float]] = {}  # how many came to nothing, and when the next may be
        self._fits = self._steps = 0  # the latter outside fits
        self._why_not = ""  # the last candidate was declined
        self._has_torch = False
        self.returned: list[Any] = []

    @property
    def _why_off(self) -> str | None:
        spec = self._rank.spec
        if self._known.get("are_given_up") and spec.find_loops:
            return "two attempts could not get back into its loop"
        if (spec.restart_args or not spec.restart) and not self._known.get("training"):  # or else `resume` gave them
            return "it has restart_args" if spec.restart_args else "restart is false"
        return None if spec.find_loops else "find_loops is false"

    @property
    def _is_in_another_fit(self) -> bool:
        return self._rank.place is Place.IN_A_FIT and not self._rank.is_in_a_found_loop

    def _why_left_alone(self) -> str | None:
        rank = self._rank
        if stop_signals(rank).script_has_a_handler:
            return "it has its own handler for the warning"
        if self._fits >= MOST_FITS:
            return f"it has begun more than {MOST_FITS} trainings"
        return rank.steers_itself or ("it asks should_stop" if marking.names_should_stop else None)

    def install(self) -> None:
        rank = self._rank
        if self._known.get("training") and self._why_off and rank.number == 0:
            rank.lower(Reason.LOOP_GIVEN_UP, why=self._why_off)
            rank.events.write(LoopNotEntered, checkpoint="", is_final=True)
            for path in (each.path(rank.state) for each in list_checkpoints(rank.state)):
                path.rename(path.with_suffix(".unused"))  # so that `export` does not take it for the result
        if not self._why_off:
            marking.install(self._known.get("unmarked", ()))
            marks.finder, marks.thread = self, threading.get_ident()
            os.register_at_fork(after_in_child=lambda: setattr(marks, "thread", 0))
            when_imported("torch", self._note_torch)

    def _note_torch(self, torch: Any) -> None:
        self._has_torch = True
        marks.is_compiling = getattr(torch.compiler, "is_compiling", None) or torch._utils.is_compiling
        marks.swap_compiler = torch._C._dynamo.eval_frame.set_eval_frame

    # What the marks call.

    def enter(self, site: marks.Site, frame: FrameType, iterable: Any) -> Any:
        loop = Loop(site, frame, sys.exc_info()[1])
        outer = self._loops[-1] if self._loops else None
        self._loops.append(loop)
        marks.wants_heads(False)
        around = self._candidates[-1] if self._candidates else None
        if self._is_in_another_fit:
            return iterable
        if self._has_torch and not self._rank.is_in_a_found_loop:
            tries, not_before = self._tries.get(call := _call_of(loop), (0, 0.0))
            if (began := time.monotonic()) >= not_before or tries < _FREE_TRIES:
                try:
                    if candidate := self._try(loop, around):
                        self._candidates.append(candidate)
                        return candidate.enter(loop, None, iterable)
                finally:
                    self._tries[call] = tries + 1, began + (time.monotonic() - began) / _SHARE_FOR_TRIES
        return around.enter(loop, outer, iterable) if around and outer and outer.fit is around else iterable

    def head(self, frame: FrameType) -> bool:
        loop = self._loops[-1] if self._loops else None
        return loop is None or loop.fit is None or loop.frame is not frame or bool(loop.fit.head(loop))

    def breaking(self, frame: FrameType) -> None:
        if self._loops and (loop := self._loops[-1]).fit and loop.frame is frame:
            loop.fit.breaking(loop)

    def returning(self, frame: FrameType, value: Any) -> None:
        for loop in self._loops:
            if loop.frame is frame:
                loop.ending = "return", value

    def ended(self, site: marks.Site, frame: FrameType) -> bool:
        if not self._is_innermost(site, frame):
            return True
        if not (loop := self._loops[-1]).is_over:
            loop.ending = "end", None
        self._close(loop, None)
        how, value = loop.ending
        if how == "raise":
            raise value
        self.returned = [value] * (how == "return")
        return how == "end"

    def leave(self, site: marks.Site, frame: FrameType) -> None:
        if self._is_innermost(site, frame):
            loop, error = self._loops[-1], sys.exc_info()[1]
            if error is not None and error is not loop.handled and loop.fit and _is_an_ending(error, frame):
                loop.ending, error = ("raise", error), None
            self._close(loop, None if error is loop.handled else error)

    def _is_innermost(self, site: marks.Site, frame: FrameType) -> bool:
        return bool(self._loops) and self._loops[-1].frame is frame and self._loops[-1].site == site

    def _close(self, loop: Loop, error: BaseException | None) -> None:
        try:
            if fit := loop.fit:
                if loop.parent is None:
                    self._candidates.remove(fit)
                    self._fits += fit.is_open
                    if fit.is_open:
                        self._tries.pop(_call_of(loop), None)
                        self._entries = loop.entries_before  # a later attempt tries no loop inside this one
                fit.leave(loop, error)
        finally:
            self._loops.pop()
            marks.wants_heads(bool(self._loops and self._loops[-1].fit and not self._loops[-1].idle))
            loop.fit = loop.iterator = loop.iterable = loop.item = loop.moment = None

    # Candidates.

    def _try(self, loop: Loop, around: "FoundAdapter | None") -> "FoundAdapter | None":
        is_known = (key := self._key_of(loop)) in self._known.get("training", ())
        if not is_known and self._why_left_alone():
            return None
        loop.entries_before = self._entries.copy()
        from hpcjobs.training.frameworks.loop.found_adapter import new_candidate

        try:
            return new_candidate(self, self._rank, key, self._frames_of(loop), around, is_known)
        except Exception as error:  # the script must not suffer from what we do not understand
            if is_known:
                raise
            debug("no candidate: %s", traceback.format_exc())
            self._why_not = f"its state could not be read ({type(error).__name__})"
            return None

    def _key_of(self, loop: Loop) -> str:
        """It is the same in the next attempt, and after a change of the code."""
        frames = [frame for frame in frames_from(loop.frame) if is_scripts_module(module_of(frame))]
        path = (self._rank.run.scope or "", *(frame.f_code.co_name for frame in frames), loop.name)
        self._entries[path] += 1
        return hashlib.blake2b(repr((path, self._entries[path])).encode(), digest_size=4).hexdigest()

    def frames(self) -> list[FrameType]:
        return self._frames_of(self._loops[-1])

    def _frames_of(self, loop: Loop) -> list[FrameType]:
        """Return, outermost first, the script's own frames, and those of libraries that have a marked loop."""
        with_a_loop = {each.frame for each in self._loops}
        return [
            frame
            for frame in reversed(list(frames_from(loop.frame)))
            if (frame in with_a_loop or is_scripts_module(frame.f_globals.get("__name__")))
            and not frame.f_code.co_filename.startswith("<")
        ]

    def why_no_fit(self, optimizer: Any) -> str | None:
        """Note an optimizer's step. Return None if it is part of a fit, or may yet become one."""
        rank = self._rank
        if self._is_in_another_fit:
            return None
        if why := self._why_off or (threading.get_ident() != marks.thread and "it runs in a thread or a child process"):
            return why
        if chosen := next((each for each in self._candidates if each.is_open or each.knows(optimizer)), None):
            for other in [each for each in reversed(self._candidates) if each is not chosen]:
                self.drop(other, "")
            chosen.note_step()
            if chosen.is_open or chosen.steps_seen < _STEPS_WITHOUT_A_HEAD:
                return None
        elif rank.place is not Place.BEFORE_TRAINING or self._why_not or self._why_left_alone():
            return self._why_left_alone() or self._why_not or self._why_unseen()
        self._steps += 1
        if self._steps <= _STEPS_WITHOUT_A_HEAD and (missed := self._unmarked(inspect.currentframe())):
            if not chosen and self._steps < _STEPS_WITHOUT_A_HEAD:
                return None
            self._mark_too(missed)
        return None if chosen else self._why_unseen()

    def _why_unseen(self) -> str:
        if self._loops:
            return "no loop around its steps began with those weights in the script's variables"
        return "its steps are in no `for` or `while` that can be marked"

    def confirm(self, outermost: Loop) -> str | None:
        """Return why a candidate that has stepped is no fit after all."""
        if missed := self._unmarked(outermost.frame):
            self._mark_too(missed)
        return self._why_left_alone()

    def drop(self, candidate: "FoundAdapter", why: str) -> None:
        self._candidates.remove(candidate)
        self._why_not = why or self._why_not
        candidate.abandon()

    def _unmarked(self, innermost: FrameType | None) -> list[str]:
        """Return the functions on the stack that are in a loop without marks."""
        found = []
        for frame in frames_from(innermost):
            module, code = module_of(frame), frame.f_code
            is_a_generator = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE)
            is_an_expression = code.co_name.startswith("<") and code.co_name != "<module>"
            if module.partition(".")[0] not in _NOT_TRAINING and not (is_a_generator or is_an_expression):
                with ignoring(OSError, SyntaxError, ValueError):  # it has no source
                    if len(loops_at(frame)) > sum(each.frame is frame for each in self._loops):
                        found.append(f"{module}:{code.co_name}")
        return [each for each in found if each not in self._known.get("unmarked", ())]

    def _mark_too(self, functions: list[str]) -> None:
        """Only a script that has just begun to train is started again for that."""
        rank = self._rank
        if rank.place is Place.BEFORE_TRAINING and not rank.has_declined:
            rank.events.write(LoopUnmarked, functions=functions)
            start_again(rank, f"its loop is in {functions[0]}, so it is started once more, with that loop marked")


def _is_an_ending(error: BaseException, frame: FrameType) -> bool:
    """A script may end its training with `sys.exit()`, or with an exception for early stopping."""
    if isinstance(error, SystemExit):
        return not error.code
    return (type(error) is StopIteration or is_scripts_module(type(error).__module__)) and is_expected(error, frame)


def _call_of(loop: Loop) -> object:
    """One loop may serve for training and for validation."""
    caller = loop.frame.f_back
    return loop.site, caller and (caller.f_code.co_filename, caller.f_lasti)
