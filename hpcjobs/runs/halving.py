"""Successive halving: a sweep's results at each rung, and which of its settings may go on.

The record is one file. Whoever changes it claims the next version, so all decisions have one order, without a lock.
"""

import dataclasses
import math
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from hpcjobs import files, words
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import State
from hpcjobs.spec import values
from hpcjobs.spec.job import JobSpec

FACTOR = 3
# Two runs' lengths may be rounded differently, and a loop's own is an estimate.
TOLERANCE = 0.98
# Beside the states in which a run ends.
DIVERGED, FREED, GONE, SCANCELLED = "diverged", "freed", "gone", "scancelled"
PROMOTED = "it is promoted, and goes on"


def setting_of(spec: JobSpec) -> str:
    """Runs that differ only in their seed have the same. A variant has only its name."""
    from hpcjobs.spec.seed import is_seed  # slow to load, and `status` does not need it

    return repr([pair for pair in spec.swept.items() if not is_seed(pair[0])]) if spec.swept else spec.name


@dataclass
class Entrant:
    setting: int
    generation: int = 0
    state: str | None = None  # None while it trains, or waits to
    results: list[tuple[int, float | None]] = field(default_factory=list)  # a step and a value, for each rung

    @property
    def may_train(self) -> bool:
        return self.state in (None, State.PAUSED)


class Standing(NamedTuple):
    badness: float  # infinite for a NaN
    setting: int


@dataclass
class Ladder:
    metric: str
    is_max: bool
    entrants: dict[str, Entrant]  # by run id
    passed: list[int]  # how many rungs each setting has
    rungs: list[float] | None = None  # steps, or shares of a run's length; the first validation settles them
    is_halted: bool = False  # the last run to end was cancelled by scancel, so the user may be emptying the queue

    @classmethod
    def of(cls, specs: dict[str, JobSpec]) -> "Ladder":
        first, numbers = next(iter(specs.values())), dict[str, int]()
        metric, _, direction = str(first.halving).rpartition(":")
        entrants = {
            run_id: Entrant(numbers.setdefault(setting_of(spec), len(numbers))) for run_id, spec in specs.items()
        }
        rungs = values.rungs(first.rungs) if first.rungs else None
        return cls(metric, direction == "max", entrants, [0] * len(numbers), rungs)

    # Changes. Making one twice does no harm.

    def report(self, run_id: str, step: int, total_steps: int | None, value: float | None) -> None:
        if self.rungs is None:
            self.rungs = default_rungs(step, total_steps, len(self.passed))
        results = self.entrants[run_id].results
        while is_at_rung(self.rungs[len(results) :], step, total_steps):
            results.append((step, value))
        self._promote()

    def note(self, states: Mapping[str, tuple[int, str | None]]) -> None:
        """Take each run's generation and state. A run that is gone gives up its places."""
        for run_id, (generation, state) in states.items():
            entrant = self.entrants[run_id]
            if state == GONE:
                entrant.state, entrant.results = GONE, []
            is_news = generation > entrant.generation or (generation == entrant.generation and state is not None)
            if (
                is_news
                and entrant.state not in (FREED, GONE)
                and (generation, state) != (entrant.generation, entrant.state)
            ):
                entrant.generation, entrant.state, self.is_halted = generation, state, state == SCANCELLED
        self._promote()

    def _promote(self) -> None:
        """The best third of a rung goes on. While more may come, no more than a third does, as some will be beaten."""
        is_open = False
        is_live = not self.is_halted and any(entrant.may_train for entrant in self.entrants.values())
        for rung in range(len(self.rungs or ()) if is_live else 0):
            is_open |= any(self._is_awaited(entrant, rung) for entrant in self.entrants.values())
            standings = self.standings(rung)
            places = len(standings) // FACTOR if is_open else max(len(standings) // FACTOR, 1)
            gone_on = sum(self.passed[setting] > rung and badness < math.inf for badness, setting in standings)
            for badness, setting in standings[:places]:
                if self.passed[setting] == rung and badness < math.inf and not (is_open and gone_on >= places):
                    self.passed[setting], gone_on = rung + 1, gone_on + 1

    def _is_awaited(self, entrant: Entrant, rung: int) -> bool:
        return entrant.may_train and len(entrant.results) <= rung <= self.passed[entrant.setting]

    # What follows from them.

    @cached_property
    def runs_of(self) -> list[list[str]]:
        """By setting."""
        runs: list[list[str]] = [[] for _ in self.passed]
        for run_id, entrant in self.entrants.items():
            runs[entrant.setting].append(run_id)
        return runs

    def value(self, setting: int, rung: int) -> float | None:
        """Return the mean over its seeds, once all are there. A NaN at any rung makes it NaN at all."""
        seeds = [self.entrants[run_id] for run_id in self.runs_of[setting]]
        if self.passed[setting] < rung:
            return None
        if any(each.state == DIVERGED or any(value is None for _, value in each.results) for each in seeds):
            return math.nan
        known = [each.results[rung][1] or 0 for each in seeds if each.results[rung:]]
        if not known or any(self._is_awaited(each, rung) for each in seeds):
            return None
        return math.fsum(value / len(known) for value in known)

    def standings(self, rung: int) -> list[Standing]:
        """Best first. Of equals, the earlier in the sweep."""
        known = ((self.value(setting, rung), setting) for setting in range(len(self.passed)))
        sign = -1 if self.is_max else 1
        return sorted(Standing(math.inf if math.isnan(v) else sign * v, s) for v, s in known if v is not None)

    def must_pause(self, run_id: str) -> bool:
        entrant = self.entrants[run_id]
        if entrant.state == FREED or not entrant.results:
            return entrant.state == DIVERGED
        is_nan = math.isnan(self.value(entrant.setting, 0) or 0)
        return is_nan or len(entrant.results) > self.passed[entrant.setting]

    @property
    def due(self) -> list[str]:
        """Return the paused runs that have been promoted."""
        paused = (run_id for run_id, entrant in self.entrants.items() if entrant.state == State.PAUSED)
        return [] if self.is_halted else [run_id for run_id in paused if not self.must_pause(run_id)]

    @cached_property
    def is_settled(self) -> bool:
        return not self.due and all(entrant.state for entrant in self.entrants.values())

    @cached_property
    def _all_standings(self) -> list[list[Standing]]:
        return [self.standings(rung) for rung in range(len(self.rungs or ()))]

    def verdict(self, run_id: str) -> str:
        """Say why a run is paused, as things stand."""
        entrant = self.entrants[run_id]
        if entrant.state == DIVERGED:
            return "its loss is not finite"
        if not self.must_pause(run_id):
            return "it is promoted, but its sweep was cancelled" if self.is_halted else PROMOTED
        rung = min(self.passed[entrant.setting], len(entrant.results) - 1)
        at = f"step {entrant.results[rung][0]} (rung {rung + 1} of {len(self.rungs or ())})"
        if (value := self.value(entrant.setting, rung)) is None:
            return f"at {at}, it waits for the runs with its other seeds"
        if math.isnan(value):
            whose = "its" if any(each is None for _, each in entrant.results) else "another seed's"
            return f"it lost at {at}, as {whose} {self.metric} is not finite"
        standings = [each.setting for each in self._all_standings[rung]]
        place, mean = standings.index(entrant.setting), "mean " * (len(self.runs_of[entrant.setting]) > 1)
        own = f"{mean}{self.metric} {words.number(value)}, place {place + 1} of {len(standings)}"
        ahead = [setting for setting in standings[:place] if self.passed[setting] > rung]
        if not ahead:
            return f"at {at}, it waits for more runs to compare with: {own}"
        named = (f"{self.runs_of[each][0]} ({words.number(self.value(each, rung))})" for each in ahead)
        return f"it {'lost' if self.is_settled else 'is behind'} at {at} with {own}, to {words.some(named, 3)}"


def default_rungs(first_step: int, total_steps: int | None, settings: int) -> list[float]:
    """Each is a third as far as the next, down to the first validation. Enough settings are left for a winner."""
    most = max(int(math.log(settings + 0.5, FACTOR)), 1)
    if not total_steps:
        return [first_step * FACTOR**rung for rung in range(most)]
    validations = total_steps / first_step
    count = min(max(int(math.log(validations / TOLERANCE, FACTOR)), 1), most)
    return sorted({max(round(validations / FACTOR**below), 1) / validations for below in range(1, count + 1)})


def is_at_rung(ahead: list[float], step: int, total_steps: int | None) -> bool:
    """`ahead` are the rungs that a run has yet to reach. At its last step, there is nothing left to save."""
    if not ahead or (total_steps and step >= total_steps):
        return False
    return step >= ahead[0] if ahead[0] >= 1 else bool(total_steps and step >= TOLERANCE * ahead[0] * total_steps)


class LadderFile:
    def __init__(self, run: RunFolder, group: str | None) -> None:
        self._run, self._folder = run, run.sweep(str(group)) / "halving"

    def _version(self, number: int) -> Path:
        return self._folder / f"{number:08}"

    def _versions(self) -> list[int]:
        names = (path.rpartition("/")[2] for path in files.paths_in(self._folder))
        return sorted(int(name) for name in names if name.isdecimal())

    def create(self, ladder: Ladder) -> None:
        self._run.make_sweep(self._folder.parent.name)
        files.claim(self._version(0), _stored(ladder), durably=True)

    def read(self) -> Ladder | None:
        """None if it is gone. Then no run is paused or promoted."""
        return self._newest()[1]

    def _newest(self) -> tuple[list[int], Ladder | None]:
        before, versions = None, self._versions()
        while versions and versions != before:
            if stored := files.claimed_value(self._version(versions[-1])):
                rows = stored.pop("entrants").items()
                entrants = {key: Entrant(a, b, c, list(map(tuple, d))) for key, (a, b, c, d) in rows}
                return versions, Ladder(entrants=entrants, **stored)
            before, versions = versions, self._versions()
        return versions, None

    def change(self, change: Callable[[Ladder], None]) -> Ladder | None:
        """Return the ladder once its newest version has the change. A claim alone may be of one that was removed."""
        for tries in range(10**6):
            versions, ladder = self._newest()
            if ladder is None:
                return None
            before = _stored(ladder)
            change(ladder)
            if (after := _stored(ladder)) == before:
                break
            if files.claim(self._version(versions[-1] + 1), after, durably=True):
                for old in versions[:-1]:
                    files.remove(self._version(old))
            else:
                time.sleep(random.SystemRandom().random() * min(0.01 * 2**tries, 2))
        return ladder


def _stored(ladder: Ladder) -> dict[str, object]:
    rows = {key: [e.setting, e.generation, e.state, list(e.results)] for key, e in ladder.entrants.items()}
    own = {each.name: getattr(ladder, each.name) for each in dataclasses.fields(ladder)}
    return own | {"entrants": rows, "passed": list(ladder.passed)}
