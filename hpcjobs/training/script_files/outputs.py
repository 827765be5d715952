"""Before the script writes to a path, the path becomes this run's, at no cost to another run or to the user's files."""

import errno
import filecmp
import itertools
import os
import re
import shutil
import stat
import sys
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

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
from hpcjobs.runs.script_files.record import Argument, Record, is_below, place_in
from hpcjobs.training.process.rank import Place, Rank
from hpcjobs.training.script_files.arguments import Arguments
from hpcjobs.training.script_files.wrappers import Access

LOOK_SECONDS = 0.5
# How long a script waits at a write before it is stopped: for a file to turn out to be a lock; where a stop would
# redo a little; and at least, where it would redo all. Other ranks give up on this one after ten minutes.
LOCK_SECONDS, SHORT_WAIT_SECONDS, LONG_WAIT_SECONDS = 2, 30, 480
# A script that has made no optimizer step may train in another way. Until it has run this long, nothing is lost.
START_UP_SECONDS, START_UP_WITHOUT_TORCH_SECONDS = 60, 2
# After this many new files, one more is claimed each second: such a script is writing a data set.
BURST = 1000
MOST_SOUGHT = 1000
LARGEST_COPY = 1 << 28  # of a file that a rehearsal writes into
_OF_A_COLLISION = (errno.EEXIST, errno.ENOENT, errno.ENOTEMPTY)


class Outputs:
    """Paths are real paths."""

    def __init__(self, rank: Rank, record: Record, arguments: Arguments, note: Callable[..., None]) -> None:
        self._rank, self._run, self._spec = rank, rank.run, rank.spec
        self._record, self._arguments, self._note = record, arguments, note
        self._mover = moving.Mover(rank.run, rank.spec, f"{rank.config.attempt}-{rank.number}")
        self._began, self._waited, self._claimed = time.monotonic(), 0.0, 0
        self._writes: dict[str, int] = {}  # how often this process has replaced each
        self._unclaimed: set[str] = set()  # made by this process
        self._appended: set[str] = set()  # a second start would do so again
        self._tables: set[str] = set()  # other runs' files that it has read in order to add to them
        self._instead: dict[str, str] = {}  # in a rehearsal, the copies of files that it writes into
        self._owners: dict[RunFolder, tuple[float, Owner]] = {}
        self._sought: dict[tuple[str, bool], float] = {}  # when it first looked for or listed each, before training
        self._listed: deque[str] = deque(maxlen=8)  # the last folders
        self._folders_of_weights: set[Path] = set()
        self._locked_at = -float("inf")
        # We made more runs out of one command, and so it is we who must keep them apart.
        self._is_multiplied = bool(rank.spec.group or rank.spec.from_run or rank.spec.rehearsal)

    @property
    def has_trained(self) -> bool:
        return bool(self._rank.record.trained) or self._rank.place in (Place.AFTER_A_FIT, Place.IN_OWN_LOOP)

    @property
    def _ran_for(self) -> float:
        return time.monotonic() - self._began - self._waited

    @property
    def _has_just_begun(self) -> bool:
        start_up = START_UP_SECONDS if "torch" in sys.modules else START_UP_WITHOUT_TORCH_SECONDS
        return not self.has_trained and self._ran_for < start_up

    @property
    def _is_saved(self) -> bool:
        """Return whether a next attempt would go on from a checkpoint of ours."""
        return self._rank.place in (Place.IN_A_FIT, Place.AFTER_A_FIT) and not self._rank.has_declined

    def is_own(self, path: str) -> bool:
        return path in self._writes or path in self._unclaimed or path in self._record.written

    def _owner(self, claim: Claim) -> Owner:
        looked_at, owner = self._owners.get(claim.run, (0, None))
        if owner is None or time.monotonic() - looked_at > LOOK_SECONDS:
            self._owners[claim.run] = time.monotonic(), (owner := Owner(claim.run))
        return owner

    @cached_property
    def _stages(self) -> dict[str, Owner]:
        return {stage.run.id: stage for stage in separation.earlier_stages(self._spec)}

    # Writing.

    def before_write(self, path: str, how: Access, is_weights: bool = False) -> str | None:
        """Return a path to open instead, if there is one."""
        if how is Access.TEMPORARY:
            self._unclaimed.add(path)
        elif how is Access.CREATE and os.path.lexists(path):
            pass  # the call fails, as the script may count on
        elif how is Access.UPDATE or (how is Access.REPLACE and path in self._tables and not is_weights):
            return self._update(path)
        elif path not in self._unclaimed:
            self._instead.pop(path, None)
            if is_weights and self.has_trained:
                self._folders_of_weights.add(_series_of(path))
            was_there = how is Access.REMOVE and os.path.lexists(path)
            if was_there and path in self._writes:
                self._before_rotating(path)
            self._take(path, how)
            return path if was_there and not os.path.lexists(path) else None
        return None

    def _update(self, path: str) -> str | None:
        if path in self._appended or path in self._unclaimed or os.path.isdir(path):
            return self._instead.get(path)
        self._appended.add(path)
        claim = claims.claim_on(self._run, path)
        if self._spec.rehearsal and os.path.isfile(path) and not (claim and claim.run == self._run):
            return self._copy_for_rehearsal(path)
        if claim and claim.run != self._run and path in self._tables and os.path.getsize(path) < LARGEST_COPY:
            # The rewrite may not keep that run's values after all.
            copy = place_in(claim.run.outputs, self._owner(claim).spec, path)
            shutil.copy2(path, files.make_folder(copy.parent) / copy.name)
            claim = None
        if claim is None or claim.use not in claims.FOR_ALL:
            claims.store(path, Claim(claim.run if claim else self._run, Use.SHARED))
        self._note_written(path)
        return None

    def _copy_for_rehearsal(self, path: str) -> str | None:
        """The file cannot be set aside and put back, since others may be adding to it."""
        copy = place_in(self._rank.state.outputs, self._spec, path)
        if os.path.getsize(path) > LARGEST_COPY:
            self._rank.notice(f"{path} is too large to copy, so what the rehearsal writes into it is real.")
            return None
        if not copy.exists():
            with files.replacing(files.make_folder(copy.parent) / copy.name) as temporary:
                shutil.copy(path, temporary)
        return self._instead.setdefault(path, str(copy))

    def _note_written(self, path: str) -> None:
        if path not in self._writes:
            self._writes[path] = 0
            row: dict[str, Any] = {"by": sorted(each for each in self._arguments.seen if is_below(path, each.path))}
            wanted = {(os.path.basename(path), False): path, (_series_of(path).name, True): str(_series_of(path))}
            for (seen, is_listed), at in self._sought.items():
                if (real := wanted.get((os.path.basename(seen), is_listed))) and os.path.realpath(seen) == real:
                    row.setdefault("sought", time.monotonic() - at)
            self._note(wrote=path, **row)

    def _take(self, path: str, how: Access) -> None:
        """Claim a path, once what is there is safe."""
        claim = claims.claim_on(self._run, path)
        if claim is None and not os.path.lexists(path):
            if how is Access.REMOVE:
                return
            if self._claimed > BURST + time.monotonic() - self._began:
                self._unclaimed.add(path)
                return
        if claim is None or claim.run != self._run:
            waiting_since = time.monotonic()
            while not self._try_to_take(path, how, time.monotonic() - waiting_since):
                self._rank.record.progress_at = self._rank.now()  # this is no hang
                time.sleep(LOOK_SECONDS)
                self._waited += LOOK_SECONDS
            if time.monotonic() - waiting_since > LOOK_SECONDS:
                (self._run.file_records / "waits-for").unlink(missing_ok=True)
                self._bring_back(but=path)
        if how is Access.REMOVE:
            if not (claim and claim.use is Use.LOCK):
                claims.drop(self._run, path)
            return
        self._note_written(path)
        self._writes[path] += 1
        if claim and claim.run == self._run and claim.use is Use.PREPARED and self._use(path) is Use.RESULT:
            claims.store(path, Claim(self._run, Use.RESULT))

    def _bring_back(self, but: str) -> None:
        """A run that could not wait may have moved this one's files meanwhile."""
        own = Owner(self._run)
        for path in own.record.moved.keys() & self._writes.keys() - {but}:
            with claims.locked(self._run, path):
                self._mover.bring_back(own, path)

    def _use(self, path: str) -> Use:
        may_be_cache = "torch" in sys.modules and not self.has_trained and self._writes.get(path, 0) < 2
        return Use.PREPARED if may_be_cache else Use.RESULT

    def _try_to_take(self, path: str, how: Access, waited: float) -> bool:
        claim = claims.claim_on(self._run, path)
        if claim and (claim.run == self._run or claim.use is Use.LOCK):
            return True
        owner = self._owner(claim) if claim else None
        if owner and owner.spec.rehearsal and not owner.is_running:  # it was killed before it could clear up
            moving.undo_rehearsal(owner.run)
            claims.drop(owner.run, path)
            return False
        if claim and owner and not self._may_take(path, claim, owner, waited):
            return False
        if not claim and self._spec.rehearsal and os.path.isfile(path) and (found := self._giving(path)):
            self._leave(path, None, found)
        with claims.locked(self._run, path):
            if claims.claim_on(self._run, path) != claim:
                return False
            self._clear(path, how, claim, owner)
            claims.store(path, Claim(self._run, self._use(path)))
        self._claimed += 1
        return True

    def _clear(self, path: str, how: Access, claim: Claim | None, owner: Owner | None) -> None:
        with ignoring(FileNotFoundError):
            found = os.lstat(path)
            if not (found.st_size or claim or self._spec.rehearsal) or stat.S_ISDIR(found.st_mode):
                return
            if how is Access.REMOVE and not claim and self._is_of_this_attempt(path):
                return
            may_copy = self._is_multiplied or bool(owner and not owner.history.completed)
            is_private = found.st_mode & 0o044 != 0o044
            if self._mover.clear(path, claim, owner, may_copy) and how is Access.REPLACE and is_private:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, found.st_mode & 0o777))

    def _is_of_this_attempt(self, path: str) -> bool:
        """For a file that nobody has claimed: compiled code, or a process of the script's, has most likely made it."""
        with ignoring(OSError):
            began = self._run.attempt(self._rank.config.attempt) / "claim.json"
            return os.lstat(path).st_mtime_ns > began.stat().st_mtime_ns  # both by the file system's clock
        return False

    def before_rename(self, source: str, target: str) -> None:
        """Call this for each file, if a folder is renamed."""
        claim = claims.claim_on(self._run, source)
        is_weights = _series_of(source) in self._folders_of_weights
        is_own = claim.run == self._run if claim else source in self._unclaimed or self._is_of_this_attempt(source)
        if not is_own and (self._spec.rehearsal or claim):
            self._keep_copy(source)
            is_own = True
        # Two runs have made the same entry of a cache.
        is_same = not self.has_trained and os.path.isfile(target) and filecmp.cmp(source, target, shallow=False)
        if (is_own or os.path.lexists(target)) and not is_same:
            self.before_write(target, Access.RENAME, is_weights)
        if (not is_own and not self.has_trained) or self._spec.rehearsal:
            self._note(renamed=source, to=target)
        claims.drop(self._run, source)

    def _keep_copy(self, path: str) -> None:
        """Its owner gets the file, and the script a copy to do with as it likes."""
        spare = files.temporary_beside(Path(path))
        shutil.copy2(path, spare)
        try:
            self._take(path, Access.RENAME)
            spare.replace(path)
        finally:
            spare.unlink(missing_ok=True)

    def on_lock(self, path: str, is_held: bool) -> None:
        self._locked_at = time.monotonic() if is_held else -float("inf")
        claim = claims.claim_on(self._run, path) if not is_held else None
        if claim and claim.use is not Use.LOCK and not os.path.getsize(path):
            claims.store(path, Claim(claim.run, Use.LOCK))

    # Collisions.

    def _giving(self, path: str, owner: Owner | None = None) -> list[Argument]:
        """Return the arguments by which the script can be sent elsewhere."""
        if not self._is_multiplied:
            return []
        records = [Record(self._run), *([owner.record] if owner else [])]
        found = separation.giving(path, self._arguments.seen, self._spec, records)
        # Until a run has trained, the record does not show all that the script reads.
        is_known = self.has_trained or self._spec.rehearsal or (owner and (owner.ended or owner.history.has_trained))
        return [each for each in found if is_known or not separation.holds_unknown_files(self._run, each.path)]

    def _may_take(self, path: str, claim: Claim, owner: Owner, waited: float) -> bool:
        """Return False to wait. This may end the attempt."""
        rank = self._rank
        arguments = [] if owner.run.id in self._stages else self._giving(path, owner)
        repeats = any(not any(is_below(each, one.path) for one in arguments) for each in self._appended)
        costs_nothing = self._spec.rehearsal or (self._has_just_begun and not repeats)
        may_leave = os.getpid() == rank.pid and (self._spec.restart or self._spec.rehearsal)
        if not owner.is_running:
            if arguments and costs_nothing and may_leave:
                self._leave(path, owner, arguments)
            separation.tell_sweep(self._run, self._spec, arguments)
            return True
        if costs_nothing:
            patience: float = 0 if arguments and os.path.exists(path) and os.path.getsize(path) else LOCK_SECONDS
        elif self._is_saved and arguments and not repeats:
            patience = LOCK_SECONDS
        else:
            patience = (
                SHORT_WAIT_SECONDS if self._is_saved or self._has_just_begun else max(self._ran_for, LONG_WAIT_SECONDS)
            )
        # A script that prepares a cache finds it on its second start, once the other has finished it.
        may_be_cache = costs_nothing and claim.use is Use.PREPARED and not (arguments or self._has_collided_on(path))
        if may_be_cache and not owner.history.has_trained:
            patience = LONG_WAIT_SECONDS
        if may_leave and (waited >= patience or (rank.asked_to_stop and (costs_nothing or self._is_saved))):
            self._leave(path, owner, arguments, waits=not (arguments or may_be_cache))
        if waited > LOCK_SECONDS:
            self._say_that_it_waits(path, owner, arguments)
        peers_give_up = (rank.world_size > 1 or os.getpid() != rank.pid) and waited > LONG_WAIT_SECONDS
        return rank.asked_to_stop or peers_give_up or self._is_first_of_a_circle(owner)

    def on_failure(self, path: str, error: OSError) -> None:
        """Another run has made a folder first, or taken a file away between the script's look and its use."""
        spec = self._spec
        may_leave = self._is_multiplied and spec.restart and (self._is_saved or not self.has_trained)
        if not may_leave or error.errno not in _OF_A_COLLISION or self._has_collided_on(path):
            return
        is_missing = spec.from_run and error.errno == errno.ENOENT and path not in self._writes
        if is_missing and self._mover.copy_from_earlier_run(lambda each: each == path or _are_alike(each, path)):
            self._leave(path, Owner(RunFolder(Path(str(spec.from_run)))), [])  # the script does need that run's file
        siblings = [Owner(each) for each in self._run.members_of(spec.group) if each != self._run] if spec.group else []
        siblings += [Owner(RunFolder(Path(spec.from_run)))] if spec.from_run else []
        folder = os.path.dirname(path) if error.errno == errno.ENOENT else path
        is_output = folder == path or path in self._writes
        for owner in (each for each in siblings if each.run.id not in self._stages):
            has_written = any(is_below(each, folder) for each in owner.record.written)
            if path in owner.record.written or (is_output and (has_written or owner.is_running)):
                arguments = self._giving(path, owner)
                if not (arguments or owner.is_running):
                    self._move_results(owner, Path(path).parent, lambda each: is_below(each, path))
                self._leave(path, owner, arguments, waits=owner.is_running and not arguments)

    def on_early_end(self, has_failed: bool) -> None:
        """A script may refuse a folder that is not empty, or skip work whose result it finds."""
        has_done_nothing = not self.has_trained and (has_failed or not any(self._writes.values()))
        if not (has_done_nothing and self._is_multiplied and self._spec.restart) or self._spec.rehearsal:
            return
        for seen in (os.path.realpath(path) for path, _ in reversed(self._sought)):
            is_an_argument = any(each.path == seen for each in self._arguments.seen)
            inside = (f"{seen}/{name}" for name in claims.names_claimed_in(self._run, seen) if is_an_argument)
            for path in (seen, *itertools.islice(inside, 100 if has_failed else 0)):
                claim = claims.claim_on(self._run, path)
                if claim and claim.run != self._run and os.path.isfile(path) and not self._has_collided_on(path):
                    owner = self._owner(claim)
                    is_in_the_way = owner.is_result(claim.use) or (has_failed and claim.use is Use.PREPARED)
                    if is_in_the_way and owner.run.id not in self._stages and self._is_unasked(path, owner):
                        self._avoid_reading(path, owner)

    def _has_collided_on(self, path: str) -> bool:
        return any(event.get("path") == path for event in History.of(self._run).all(Collided))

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

    def _leave(self, path: str, owner: Owner | None, arguments: list[Argument], waits: bool = False) -> NoReturn:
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
        rank.events.write(Collided, path=path, owner=folder, waits=waits, had_just_begun=self._has_just_begun)
        whose = f"run {owner.run.id}" if owner else "the user"
        detail = f"was stopped before it touched {path}, a file of {whose}"
        rank.record_ending(Ending.FAILED, detail, ErrorCode.COLLISION)
        rank.exit()

    # Reading.

    def note_sought(self, path: str, is_listed: bool) -> None:
        if len(self._sought) < MOST_SOUGHT and not self.has_trained:
            self._sought.setdefault((os.path.normpath(path), is_listed), time.monotonic())

    def before_listing(self, folder: str) -> None:
        """A script that lists its checkpoints, to load the best or to keep the last, must not find a sibling's."""
        if self._is_multiplied and self._writes and os.getpid() == self._rank.pid:
            self._listed.append(folder)
            if self._folders_of_weights and (real := Path(os.path.realpath(folder))) in self._folders_of_weights:
                self._clear_series(real)

    def _before_rotating(self, path: str) -> None:
        """The script removes a file of its own from a folder that it has listed. So those are checkpoints too."""
        folder = _series_of(path)
        if folder not in self._folders_of_weights and str(folder) in map(os.path.realpath, self._listed):
            self._folders_of_weights.add(folder)
            if self._clear_series(folder):  # it may have chosen this one only because of those
                shutil.copy2(path, files.make_folder(place_in(self._run.set_aside, self._spec, path).parent))

    def _clear_series(self, folder: Path) -> bool:
        """Take away other runs' files that are named like this one's. Return whether there were any."""
        patterns, found = {_pattern_of(path) for path in self._writes}, False
        for each in (str(folder), *filter(is_numbered, files.paths_in(folder))):
            for path in (f"{each}/{name}" for name in claims.names_claimed_in(self._run, each)):
                claim = claims.claim_on(self._run, path)
                is_anothers = claim and claim.run != self._run and claim.run.id not in self._stages
                if claim and is_anothers and claim.use is Use.RESULT and _pattern_of(path) in patterns:
                    self._take(path, Access.REMOVE)
                    moving.remove_emptied(path, folder)
                    found = True
        return found

    def before_read(self, path: str, is_weights: bool) -> str | None:
        """Return a path to open instead, if there is one."""
        claim = claims.claim_on(self._run, path)
        if not (claim and (claim.run == self._run or claim.run.id in self._stages)):
            # An earlier stage has ended, so its file may have made way for another run's at any time.
            for stage in (each for each in self._stages.values() if path in each.record.written):
                if moved := Record(stage.run).moved.get(path):
                    return moved
        if path in self._instead or claim is None or claim.run == self._run:
            return self._instead.get(path)
        if self.is_own(path) and (moved := Record(self._run).moved.get(path)):
            return moved  # a run that could not wait has taken its place
        owner = self._owner(claim)
        if owner.spec.rehearsal and not owner.is_running:
            moving.undo_rehearsal(owner.run)
            return None
        if not is_weights and self._is_a_table(path, owner):
            self._tables.add(path)
        elif owner.is_result(claim.use) and owner.has_written(path, claim.use) and owner.run.id not in self._stages:
            if str(owner.run.path) == self._spec.from_run and self._run.origin.exists():
                return None
            if not self.has_trained and os.getpid() == self._rank.pid and self._is_unasked(path, owner):
                self._avoid_reading(path, owner)
            is_lost = path in self._record.written and self.has_trained  # its own file, of which no copy is left
            self._rank.notice(f"The script read {path}, which run {owner.run.id} wrote.", inexact=is_lost)
        return None

    def _is_a_table(self, path: str, owner: Owner) -> bool:
        """Return whether the script reads another run's file to add its own results, rather than to go on from it."""
        if any(os.path.dirname(each) == os.path.dirname(path) for each in owner.record.moved) and self._giving(path):
            return False  # that folder holds one run's results
        if self.has_trained or time.monotonic() - self._locked_at < LOCK_SECONDS:
            return True
        # With no optimizer to tell: it has run for a while, and the other wrote the file right after looking for it.
        return not self._has_just_begun and (owner.record.sought_for(path) or 1) < 1

    def _is_unasked(self, path: str, owner: Owner) -> bool:
        """Return whether the script only finds the file because an earlier run of it has used the same place."""
        spec, theirs, rank = self._spec, owner.spec, self._rank
        if spec.group and spec.group == theirs.group:
            return True
        if (spec.script, spec.module) != (theirs.script, theirs.module):
            return False
        if rank.config.with_restart_args and not self._was_read_before(path):
            return bool(History.of(self._run).recent_attempts[1:])  # or else the user has just typed them
        named_by = {each for each in self._arguments.seen if is_below(path, each.path)}
        # A script that resumes by itself looks for its checkpoint in its first run, too.
        is_unasked = named_by <= set(owner.record.written.get(path, [])) and owner.record.sought_for(path) is not None
        is_sibling = self._is_multiplied and (str(owner.run.path) == spec.from_run or theirs.group or theirs.from_run)
        return is_unasked and (owner.is_running or bool(is_sibling and not spec.rehearsal))

    def _was_read_before(self, path: str) -> bool:
        return any(row["read"] == path for row in self._record.rows("read"))

    def _avoid_reading(self, path: str, owner: Owner) -> NoReturn:
        """The script has seen that the file exists, so it must start again whatever is done."""
        if (arguments := self._giving(path, owner)) or owner.is_running:
            self._leave(path, owner, arguments, waits=not arguments)
        # All of its checkpoint goes, and the checkpoints before it, or the script would find one of those.
        self._move_results(owner, _series_of(path), lambda each: _are_alike(each, path))
        moving.move_dangling_links(_series_of(path), owner)
        self._leave(path, owner, [])

    def _move_results(self, owner: Owner, below: Path, is_in_the_way: Callable[[str], bool]) -> None:
        for each, use in moving.files_of(owner).items():
            with claims.locked(self._run, each):
                is_its = owner.is_result(use) and claims.claim_on(self._run, each) == Claim(owner.run, use)
                if is_its and is_in_the_way(each):
                    self._mover.to_owner(each, owner)
                    if original := owner.record.set_aside.get(each):  # which that run had found there
                        shutil.copy2(original, each)
                    moving.remove_emptied(each, below)


def _series_of(path: str) -> Path:
    """Return the folder of a file, or the one that holds its `checkpoint-50` and the like."""
    return next((each for each in Path(path).parents[2::-1] if is_numbered(str(each))), Path(path)).parent


def _pattern_of(path: str) -> str:
    """Return the name of a file, or of the numbered folder that it is part of, without its numbers."""
    name = Path(path).relative_to(_series_of(path)).parts[0]
    return f"{_series_of(path)}/" + re.sub(r"\d+(\.\d+)?(e-?\d+)?", "#", name)


def _are_alike(one: str, other: str) -> bool:
    return _pattern_of(one) == _pattern_of(other)


def _collision(path: str, owner: Owner, then: str) -> str:
    return (
        f"Run {owner.run.id} also writes {path}. {then} For runs side by side, give each its own path, as with an "
        "argument `--out '{{ run_dir }}/outputs'`."
    )
