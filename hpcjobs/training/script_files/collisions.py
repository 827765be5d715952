"""What a rank does when its script is about to touch another run's file: go on, wait, or end the attempt."""

import errno
import itertools
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.errors import ErrorCode
from hpcjobs.node.shared_state import Ending
from hpcjobs.runs.checkpointing.own_checkpoints import is_numbered
from hpcjobs.runs.event_types import Collided
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.history import History
from hpcjobs.runs.script_files import claims, moving, separation
from hpcjobs.runs.script_files.claims import Claim, Owner, Use
from hpcjobs.runs.script_files.record import Argument, Record, is_below
from hpcjobs.training.rank.rank import Place, Rank
from hpcjobs.training.script_files.path_arguments import Arguments

LOOK_SECONDS = 0.5
# How long a script waits at a write before it is stopped: for a file to turn out to be a lock; where a stop would
# redo a little; and at least, where it would redo all. Other ranks give up on this one after ten minutes.
LOCK_SECONDS, SHORT_WAIT_SECONDS, LONG_WAIT_SECONDS = 2, 30, 480
# A script that has made no optimizer step may train in another way. Until it has run this long, nothing is lost.
START_UP_SECONDS, START_UP_WITHOUT_TORCH_SECONDS = 60, 2
MOST_SOUGHT = 1000
_OF_A_COLLISION = (errno.EEXIST, errno.ENOENT, errno.ENOTEMPTY)


class Collisions:
    """It knows how far the script has got, and so what a new start would cost. Paths are real paths."""

    def __init__(self, rank: Rank, record: Record, arguments: Arguments) -> None:
        self._rank, self._run, self._spec = rank, rank.run, rank.spec
        self._record, self._arguments = record, arguments
        self.mover = moving.Mover(rank.run, rank.spec, f"{rank.config.attempt}-{rank.number}")
        self._began, self.waited = time.monotonic(), 0.0
        self.writes: dict[str, int] = {}  # how often this process has replaced each
        self.appended: set[str] = set()  # a second start would do so again
        self.sought: dict[tuple[str, bool], float] = {}  # when it first looked for or listed each, before training
        self._owners: dict[RunFolder, tuple[float, Owner]] = {}
        # We made more runs out of one command, and so it is we who must keep them apart.
        self.is_multiplied = bool(rank.spec.group or rank.spec.from_run or rank.spec.rehearsal)

    @property
    def has_trained(self) -> bool:
        return bool(self._rank.record.trained) or self._rank.place in (Place.AFTER_A_FIT, Place.IN_OWN_LOOP)

    @property
    def _ran_for(self) -> float:
        return time.monotonic() - self._began - self.waited

    @property
    def has_just_begun(self) -> bool:
        start_up = START_UP_SECONDS if "torch" in sys.modules else START_UP_WITHOUT_TORCH_SECONDS
        return not self.has_trained and self._ran_for < start_up

    @property
    def _is_saved(self) -> bool:
        """Return whether a next attempt would go on from a checkpoint of ours."""
        return self._rank.place in (Place.IN_A_FIT, Place.AFTER_A_FIT) and not self._rank.has_declined

    def owner_of(self, claim: Claim) -> Owner:
        looked_at, owner = self._owners.get(claim.run, (0, None))
        if owner is None or time.monotonic() - looked_at > LOOK_SECONDS:
            self._owners[claim.run] = time.monotonic(), (owner := Owner(claim.run))
        return owner

    @cached_property
    def stages(self) -> dict[str, Owner]:
        return {stage.run.id: stage for stage in separation.earlier_stages(self._spec)}

    def giving(self, path: str, owner: Owner | None = None) -> list[Argument]:
        """Return the arguments by which the script can be sent elsewhere."""
        if not self.is_multiplied:
            return []
        records = [Record(self._run), *([owner.record] if owner else [])]
        found = separation.giving(path, self._arguments.seen, self._spec, records)
        # Until a run has trained, the record does not show all that the script reads.
        is_known = self.has_trained or self._spec.rehearsal or (owner and (owner.ended or owner.history.has_trained))
        return [each for each in found if is_known or not separation.holds_unknown_files(self._run, each.path)]

    def may_take(self, path: str, claim: Claim, owner: Owner, waited: float) -> bool:
        """Return False to wait. This may end the attempt."""
        rank = self._rank
        arguments = [] if owner.run.id in self.stages else self.giving(path, owner)
        repeats = any(not any(is_below(each, one.path) for one in arguments) for each in self.appended)
        costs_nothing = self._spec.rehearsal or (self.has_just_begun and not repeats)
        may_leave = os.getpid() == rank.pid and (self._spec.restart or self._spec.rehearsal)
        if not owner.is_running:
            if arguments and costs_nothing and may_leave:
                self.leave(path, owner, arguments)
            separation.tell_sweep(self._run, self._spec, arguments)
            return True
        if costs_nothing:
            patience: float = 0 if arguments and os.path.exists(path) and os.path.getsize(path) else LOCK_SECONDS
        elif self._is_saved and arguments and not repeats:
            patience = LOCK_SECONDS
        else:
            patience = (
                SHORT_WAIT_SECONDS if self._is_saved or self.has_just_begun else max(self._ran_for, LONG_WAIT_SECONDS)
            )
        # A script that prepares a cache finds it on its second start, once the other has finished it.
        may_be_cache = costs_nothing and claim.use is Use.PREPARED and not (arguments or self._has_collided_on(path))
        if may_be_cache and not owner.history.has_trained:
            patience = LONG_WAIT_SECONDS
        if may_leave and (waited >= patience or (rank.asked_to_stop and (costs_nothing or self._is_saved))):
            self.leave(path, owner, arguments, waits=not (arguments or may_be_cache))
        if waited > LOCK_SECONDS:
            self._say_that_it_waits(path, owner, arguments)
        peers_give_up = (rank.world_size > 1 or os.getpid() != rank.pid) and waited > LONG_WAIT_SECONDS
        return rank.asked_to_stop or peers_give_up or self._is_first_of_a_circle(owner)

    def _say_that_it_waits(self, path: str, owner: Owner, arguments: list[Argument]) -> None:
        with ignoring(OSError):
            files.write_text(self._run.file_records / "waits-for", owner.run.id)
        if owner.spec.group == self._spec.group:
            separation.tell_sweep(self._run, self._spec, arguments)
        self._rank.notice(_collision(path, owner, "This run waited at that write."), from_any_rank=True)

    def _is_first_of_a_circle(self, owner: Owner) -> bool:
        """Return whether runs wait for each other, and this is the oldest of them."""
        circle = [self._run]
        with ignoring(OSError):
            run = owner.run
            while run not in circle:
                circle.append(run)
                run = RunFolder(run.path.with_name((run.file_records / "waits-for").read_text()))
            ages = {each: (History.of(each).events[0]["time"], each.id) for each in circle}
            return run == self._run == min(circle, key=ages.__getitem__)
        return False

    def _has_collided_on(self, path: str) -> bool:
        return any(event.get("path") == path for event in History.of(self._run).all(Collided))

    def leave(self, path: str, owner: Owner | None, arguments: list[Argument], waits: bool = False) -> NoReturn:
        """End the attempt before the script touches the file. The supervisor starts the next when it is due."""
        rank, run, spec = self._rank, self._run, self._spec
        separation.redirect(run, f"{rank.config.attempt}-{rank.number}", arguments)
        separation.tell_sweep(run, spec, arguments)
        if owner and waits:
            is_of_sweep = bool(spec.group) and owner.spec.group == spec.group
            if is_of_sweep:
                separation.take_turns(run, str(spec.group))
            then = "The sweep's runs therefore go one at a time." if is_of_sweep else "This run goes on after that one."
            rank.notice(_collision(path, owner, then), from_any_rank=True)
        folder = str(owner.run.path) if owner else ""
        rank.events.write(Collided, path=path, owner=folder, waits=waits, had_just_begun=self.has_just_begun)
        whose = f"run {owner.run.id}" if owner else "the user"
        detail = f"was stopped before it touched {path}, a file of {whose}"
        rank.record_ending(Ending.FAILED, detail, ErrorCode.COLLISION)
        rank.exit()

    def note_sought(self, path: str, is_listed: bool) -> None:
        if len(self.sought) < MOST_SOUGHT and not self.has_trained:
            self.sought.setdefault((os.path.normpath(path), is_listed), time.monotonic())

    def is_unasked(self, path: str, owner: Owner) -> bool:
        """Return whether the script only finds the file because an earlier run of it has used the same place."""
        spec, theirs, rank = self._spec, owner.spec, self._rank
        if spec.group and spec.group == theirs.group:
            return True
        if (spec.script, spec.module, spec.shell_file) != (theirs.script, theirs.module, theirs.shell_file):
            return False
        if rank.config.with_restart_args and not self._was_read_before(path):
            return bool(History.of(self._run).recent_attempts[1:])  # or else the user has just typed them
        named_by = {each for each in self._arguments.seen if is_below(path, each.path)}
        # A script that resumes by itself looks for its checkpoint in its first run, too.
        is_unasked = named_by <= set(owner.record.written.get(path, [])) and owner.record.sought_for(path) is not None
        is_sibling = self.is_multiplied and (str(owner.run.path) == spec.from_run or theirs.group or theirs.from_run)
        return is_unasked and (owner.is_running or bool(is_sibling and not spec.rehearsal))

    def _was_read_before(self, path: str) -> bool:
        return any(row["read"] == path for row in self._record.rows("read"))

    def avoid_reading(self, path: str, owner: Owner) -> NoReturn:
        """The script has seen that the file exists, so it must start again whatever is done."""
        if (arguments := self.giving(path, owner)) or owner.is_running:
            self.leave(path, owner, arguments, waits=not arguments)
        # All of its checkpoint goes, and the checkpoints before it, or the script would find one of those.
        self._move_results(owner, series_of(path), lambda each: _are_alike(each, path))
        moving.move_dangling_links(series_of(path), owner)
        self.leave(path, owner, [])

    def _move_results(self, owner: Owner, below: Path, is_in_the_way: Callable[[str], bool]) -> None:
        for each, use in moving.files_of(owner).items():
            with claims.locked(self._run, each):
                is_its = owner.is_result(use) and claims.claim_on(self._run, each) == Claim(owner.run, use)
                if is_its and is_in_the_way(each):
                    self.mover.to_owner(each, owner)
                    if original := owner.record.set_aside.get(each):  # which that run had found there
                        shutil.copy2(original, each)
                    moving.remove_emptied(each, below)

    def on_failure(self, path: str, error: OSError) -> None:
        """Another run has made a folder first, or taken a file away between the script's look and its use."""
        spec = self._spec
        may_leave = self.is_multiplied and spec.restart and (self._is_saved or not self.has_trained)
        if not may_leave or error.errno not in _OF_A_COLLISION or self._has_collided_on(path):
            return
        is_missing = spec.from_run and error.errno == errno.ENOENT and path not in self.writes
        if is_missing and self.mover.copy_from_earlier_run(lambda each: each == path or _are_alike(each, path)):
            self.leave(path, Owner(RunFolder(Path(str(spec.from_run)))), [])  # the script does need that run's file
        siblings = [Owner(each) for each in self._run.members_of(spec.group) if each != self._run] if spec.group else []
        siblings += [Owner(RunFolder(Path(spec.from_run)))] if spec.from_run else []
        folder = os.path.dirname(path) if error.errno == errno.ENOENT else path
        is_output = folder == path or path in self.writes
        for owner in (each for each in siblings if each.run.id not in self.stages):
            has_written = any(is_below(each, folder) for each in owner.record.written)
            if path in owner.record.written or (is_output and (has_written or owner.is_running)):
                arguments = self.giving(path, owner)
                if not (arguments or owner.is_running):
                    self._move_results(owner, Path(path).parent, lambda each: is_below(each, path))
                self.leave(path, owner, arguments, waits=owner.is_running and not arguments)

    def on_early_end(self, has_failed: bool) -> None:
        """A script may refuse a folder that is not empty, or skip work whose result it finds."""
        has_done_nothing = not self.has_trained and (has_failed or not any(self.writes.values()))
        if not (has_done_nothing and self.is_multiplied and self._spec.restart) or self._spec.rehearsal:
            return
        for seen in (os.path.realpath(path) for path, _ in reversed(self.sought)):
            is_an_argument = any(each.path == seen for each in self._arguments.seen)
            inside = (f"{seen}/{name}" for name in claims.names_claimed_in(self._run, seen) if is_an_argument)
            for path in (seen, *itertools.islice(inside, 100 if has_failed else 0)):
                claim = claims.claim_on(self._run, path)
                if claim and claim.run != self._run and os.path.isfile(path) and not self._has_collided_on(path):
                    owner = self.owner_of(claim)
                    is_in_the_way = owner.is_result(claim.use) or (has_failed and claim.use is Use.PREPARED)
                    if is_in_the_way and owner.run.id not in self.stages and self.is_unasked(path, owner):
                        self.avoid_reading(path, owner)


def series_of(path: str) -> Path:
    """Return the folder of a file, or the one that holds its `checkpoint-50` and the like."""
    return next((each for each in Path(path).parents[2::-1] if is_numbered(str(each))), Path(path)).parent


def pattern_of(path: str) -> str:
    """Return the name of a file, or of the numbered folder that it is part of, without its numbers."""
    name = Path(path).relative_to(series_of(path)).parts[0]
    return f"{series_of(path)}/" + re.sub(r"\d+(\.\d+)?(e-?\d+)?", "#", name)


def _are_alike(one: str, other: str) -> bool:
    return pattern_of(one) == pattern_of(other)


def _collision(path: str, owner: Owner, then: str) -> str:
    return (
        f"Run {owner.run.id} also writes {path}. {then} For runs side by side, give each its own path, as with an "
        "argument `--out '{{ run_dir }}/outputs'`."
    )
