"""The way back into a nest of loops.

Each outer loop goes back to the moment at which its pass began, and the script runs down to the next loop. That
rebuilds what no checkpoint holds: its calls, `with` blocks and progress bars. At the last loop's head all is restored.
"""

import itertools
import traceback
from types import SimpleNamespace

from hpcjobs.errors import HpcjobsError
from hpcjobs.node.error_kinds import is_transient
from hpcjobs.runs.event_types import AttemptEnded, LoopNotEntered
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.history import Cause
from hpcjobs.training.frameworks.loop.nest import Loop
from hpcjobs.training.rank import failures
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.adapter import State
from hpcjobs.training.resume.data import Replay
from hpcjobs.training.resume.engine import Engine, Point
from hpcjobs.training.script_state import running
from hpcjobs.training.script_state.digests import digest

_FIELDS = ("done", "steps", "step_at_pass", "follows_work")
_STEPS_TO_SETTLE = 10


def described(loop: Loop, is_kept: bool, is_last: bool) -> State:
    """For a checkpoint. An iterator that is not kept there is read again, up to the same item."""
    fields = {name: getattr(loop, name) for name in (*_FIELDS, "name", "order", "numbers")}
    return fields | {"moment": None if is_last else loop.moment} | ({} if is_kept else {"last_item": digest(loop.item)})


def given_to(rank: Rank) -> str | None:
    """Return a digest of what `resume` can change for the script, beside its code."""
    return digest([rank.spec.args, rank.spec.restart_args, rank.spec.env, rank.spec.setup])


class Descent:
    def __init__(self, engine: Engine, saved: State, held: SimpleNamespace) -> None:
        """`held` gets the loops' items and iterators with the script's state."""
        self._engine, self._fit, self._rank, self._path, self._held = (
            engine,
            engine.fit,
            engine.fit.rank,
            saved["path"],
            held,
        )
        is_new = self._fit.script_state.code_is_new or saved["given"] != given_to(self._rank)
        self.is_changed = bool(is_new or self._fit.continuation.origin)  # by the user, whose values must stand

    def leads_into(self, loop: Loop, depth: int) -> bool:
        return (self._path[depth]["name"], self._path[depth]["order"]) == (loop.name, loop.order)

    def enter(self, nest: list[Loop]) -> bool:
        """The last of these has just been entered. Return whether all is restored."""
        loop, saved = nest[-1], self._path[len(nest) - 1]
        vars(loop).update({name: saved[name] for name in _FIELDS})
        if "last_item" in saved:
            self._read_again(loop, saved["last_item"])
        if len(nest) == len(self._path):
            self._restore(nest)
            return True
        if len(nest) == 1:
            self._engine.reached(Point.EPOCH_START)
        self._engine.moments.go_back_to(saved["moment"])
        loop.moment, loop.item, loop.skips_a_head = saved["moment"], saved["moment"].get("item", self._held.item), True
        self._held.item = None
        return False

    def _read_again(self, loop: Loop, last_item: str | None) -> None:
        loop.iterator, replay, name = iter(loop.iterable), Replay(self._fit), f"the loop on line {loop.site[1]}"
        replay.expect(loop.done)
        for item in itertools.islice(loop.iterator, loop.done):
            loop.item = item
            if not replay.passed_a_batch():
                return self._rank.lower(Reason.REPLAY_TOO_SLOW, name=name)
        if last_item is None or last_item != digest(loop.item):
            self._rank.lower(Reason.DATA_DIFFERS if last_item else Reason.BATCH_UNREADABLE, name=name)
        return None

    def _restore(self, nest: list[Loop]) -> None:
        self._engine.reached(Point.READY)
        iterators, self._held.iterators, path, self._path = self._held.iterators, None, self._path, []
        if iterators is None:
            self.fail(RuntimeError("The iterators of the script's loops could not be loaded."))
            raise HpcjobsError(
                "The script's loops no longer fit its checkpoint. Restore their code, or submit a new run."
            )
        for loop, saved, iterator in zip(nest, path, iterators, strict=True):
            loop.iterator = loop.iterator if "last_item" in saved else iterator
            if then := saved["numbers"]:
                if self.is_changed and loop.numbers is not None:  # the limit may be another now
                    then = range(then.start, loop.numbers.stop, then.step)
                    bar = loop.iterable if running.is_a_bar(loop.iterable) else None
                    loop.iterator = running.counting(bar, iter(then[loop.done :]))
                loop.numbers, loop.length = then, len(then)

    def fail(self, error: BaseException | None) -> None:
        """Start again, unless the error is one to report. The checkpoint is given up only after a second failure."""
        if error is None or self._may_be_ours(error):
            if error:
                traceback.print_exception(error)
            self._rank.events.write(LoopNotEntered, checkpoint=self._fit.resume_point.path.name)
            failures.start_again(self._rank, "it could not go on from the place in its loop where it had stopped")

    def may_have_caused(self, error: BaseException | None, steps: int) -> bool:
        """For an error soon after a resume that had to leave something out, in a script that had none before."""
        if error is None or not any(self._rank.lowered.values()) or steps > _STEPS_TO_SETTLE:
            return False
        causes = {event["cause"] for event in self._fit.fits.earlier_events(AttemptEnded)}
        return self._rank.number == 0 and Cause.SCRIPT_ERROR not in causes and self._may_be_ours(error)

    def _may_be_ours(self, error: BaseException) -> bool:
        is_the_clusters = failures.lost_a_peer(error) or is_transient(f"{type(error).__name__}: {error}")
        return isinstance(error, Exception) and not (is_the_clusters or self.is_changed)
