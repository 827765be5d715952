"""The marked loops that are running. Those from a fit's outermost inwards are its nest."""

import collections
import dataclasses
import gc
import itertools
import operator
import types
from collections.abc import Iterator, Sized
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.training.frameworks.loop.marks import Site

# A loop over so few is a part of something, like the critic's steps of a GAN, and no series of batches or epochs.
_SHORT = 8
_DEPTH = 4
_LONG_PASS = 2  # seconds
_FREE_MOMENTS, _SHARE_FOR_MOMENTS = 16, 0.002


class Loop:
    """One execution of a `for` or a `while`. Its fields are set only within a nest."""

    fit: Any = None
    path = ""  # its name after those of the loops around it, as an engine may have one loop for all levels
    parent: "Loop | None" = None
    iterable: Any = None  # Ellipsis for a `while`
    iterator: Iterator[Any] | None = None
    item: Any = None
    length: int | None = None
    numbers: range | None = None  # if it goes through a range
    order = 0  # how often its parent's pass had entered the same site before
    done = 0  # passes that have begun
    steps = 0  # that ended at its head
    moment: dict[str, Any] | None = None  # the state as this pass began
    began = 0.0
    step_at_pass = 0
    # The fit's count of backward passes and steps, at two times.
    work_at_entry = work_at_pass = 0
    follows_work = False  # its parent's pass had trained before it, which a resume would do again
    holds_a_place = False  # in this pass, a loop inside it had a good head
    idle_passes = 0  # quick ones in a row, with no training
    idle: list[Any] | None = None  # while it runs without heads; see `FoundAdapter._stretches`
    turns: Iterator[Any] = iter(())  # through that
    skips_a_head = is_over = False
    ending: tuple[str, Any] = "break", None  # unless something else is noted
    entered: collections.Counter[str]
    entries_before: collections.Counter[tuple[str, ...]]  # the finder's, when this became a candidate

    def __init__(self, site: Site, frame: types.FrameType, handled: BaseException | None) -> None:
        """`handled` is the exception that the script was handling as it entered."""
        self.site, self.frame, self.handled = site, frame, handled

    @property
    def name(self) -> str:
        """It stays when lines move, as after `--current-code`."""
        return f"{module_of(self.frame)}:{self.site[0]}"

    @property
    def is_for(self) -> bool:
        return self.iterable is not ...

    @property
    def is_short(self) -> bool:
        return self.parent is not None and type(self.iterable) in (range, list, tuple) and len(self.iterable) <= _SHORT


@dataclasses.dataclass
class Habits:
    """What a loop has been seen to do. It decides whether a moment is worth its cost."""

    has_worked: bool = False
    has_inner_steps: bool = False
    has_inner_places: bool = False
    inner_line: int = 0  # from which it enters the loop that trains
    moments: int = 0
    moment_seconds: float = 0
    pass_seconds: float = 0

    @property
    def wants_a_moment(self) -> bool:
        is_long = self.pass_seconds > _LONG_PASS
        if not self.has_inner_steps:
            return not self.has_worked and (self.moments < 2 or is_long)
        is_cheap = self.moments < _FREE_MOMENTS or self.moment_seconds < _SHARE_FOR_MOMENTS * self.pass_seconds
        return (self.has_inner_places and is_cheap) or self.pass_seconds > max(_LONG_PASS, 20 * self.moment_seconds)


def steps_in_all(nest: list[Loop], step: int) -> int | None:
    """Estimate that from the share of the nest that is done, as far down as its loops have lengths."""
    done, part = 0.0, 1.0
    for loop in nest:
        if not loop.length or loop.done > loop.length:
            step = loop.parent.step_at_pass if loop.parent else 0
            break
        part /= loop.length
        done += part * (loop.done - (loop is not nest[-1]))
    return round(step / done) if done and step else None


def frames_from(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """Yield it and its callers, as far as they are within the script's run."""
    while frame and frame.f_globals.get("__name__") != "hpcjobs.training.run_script":
        yield frame
        frame = frame.f_back


def module_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).replace("__mp_main__", "__main__")


def length_of(iterable: Any, depth: int = _DEPTH) -> int | None:
    """Return it also for what `enumerate`, `zip` or a logging generator is around. It is only for showing progress."""
    if isinstance(iterable, Sized) and not isinstance(iterable, str | dict):
        with ignoring(Exception):  # a stream's loader has none
            return len(iterable) or None
        return None
    if type(iterable) is types.GeneratorType and iterable.gi_frame:
        inside = list(iterable.gi_frame.f_locals.values())
    elif type(iterable) in (enumerate, zip, map, type(iter([])), itertools.chain):
        inside = [one for each in gc.get_referents(iterable) for one in (each if type(each) is tuple else [each])]
    else:
        return operator.length_hint(iterable) if type(iterable) is type(iter(range(1))) else None
    return next(filter(None, (length_of(each, depth - 1) for each in inside if depth)), None)
