"""Before the script writes to a path, the path becomes this run's, at no cost to another run or to the user's files."""

import filecmp
import os
import shutil
import stat
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.checkpointing.own_checkpoints import is_numbered
from hpcjobs.runs.exactness import Reason
from hpcjobs.runs.script_files import claims, moving
from hpcjobs.runs.script_files.claims import Claim, Owner, Use
from hpcjobs.runs.script_files.record import Record, is_below, note, place_in
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.script_files.collisions import LOCK_SECONDS, LOOK_SECONDS, Collisions, pattern_of, series_of
from hpcjobs.training.script_files.path_arguments import Arguments
from hpcjobs.training.script_files.wrappers import Access

# After this many new files, one more is claimed each second: such a script is writing a data set.
BURST = 1000
LARGEST_COPY = 1 << 28  # of a table or database


class Outputs:
    """Claims what the script writes, and keeps it from reading a sibling's results. Paths are real paths."""

    def __init__(
        self, rank: Rank, record: Record, arguments: Arguments, collisions: Collisions, note: Callable[..., None]
    ) -> None:
        self._rank, self._run, self._spec = rank, rank.run, rank.spec
        self._record, self._arguments, self._collisions, self._note = record, arguments, collisions, note
        self._mover, self._writes, self._appended = collisions.mover, collisions.writes, collisions.appended
        self._began, self._claimed = time.monotonic(), 0
        self._unclaimed: set[str] = set()  # made by this process
        self._tables: set[str] = set()  # other runs' files that it has read in order to add to them
        self._instead: dict[str, str] = {}  # in a rehearsal, the copies of files that it writes into
        self._listed: deque[str] = deque(maxlen=8)  # the last folders
        self._folders_of_weights: set[Path] = set()
        self._locked_at = -float("inf")

    def is_own(self, path: str) -> bool:
        return path in self._writes or path in self._unclaimed or path in self._record.written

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
            if is_weights and self._collisions.has_trained:
                self._folders_of_weights.add(series_of(path))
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
        if claim and claim.run != self._run:  # so that no resume of that run cuts it
            note(claim.run, f"shared-with-{self._run.id}-{self._rank.number}", shared=path)
        if claim and claim.run != self._run and path in self._tables and os.path.getsize(path) < LARGEST_COPY:
            # The rewrite may not keep that run's values after all.
            copy = place_in(claim.run.outputs, self._collisions.owner_of(claim).spec, path)
            shutil.copy2(path, files.folder_for_copy(copy.parent, path) / copy.name)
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
            with files.replacing(files.folder_for_copy(copy.parent, path) / copy.name) as temporary:
                shutil.copy(path, temporary)
        return self._instead.setdefault(path, str(copy))

    def _note_written(self, path: str) -> None:
        if path not in self._writes:
            self._writes[path] = 0
            row: dict[str, Any] = {"by": sorted(each for each in self._arguments.seen if is_below(path, each.path))}
            wanted = {(os.path.basename(path), False): path, (series_of(path).name, True): str(series_of(path))}
            for (seen, is_listed), at in self._collisions.sought.items():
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
                self._collisions.waited += LOOK_SECONDS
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
        may_be_cache = "torch" in sys.modules and not self._collisions.has_trained and self._writes.get(path, 0) < 2
        return Use.PREPARED if may_be_cache else Use.RESULT

    def _try_to_take(self, path: str, how: Access, waited: float) -> bool:
        claim = claims.claim_on(self._run, path)
        if claim and (claim.run == self._run or claim.use is Use.LOCK):
            return True
        owner = self._collisions.owner_of(claim) if claim else None
        if owner and owner.spec.rehearsal and not owner.is_running:  # it was killed before it could clear up
            moving.undo_rehearsal(owner.run)
            claims.drop(owner.run, path)
            return False
        if claim and owner and not self._collisions.may_take(path, claim, owner, waited):
            return False
        if not claim and self._spec.rehearsal and os.path.isfile(path) and (found := self._collisions.giving(path)):
            self._collisions.leave(path, None, found)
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
            may_copy = self._collisions.is_multiplied or bool(owner and not owner.history.completed)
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
        is_weights = series_of(source) in self._folders_of_weights
        is_own = claim.run == self._run if claim else source in self._unclaimed or self._is_of_this_attempt(source)
        if not is_own and (self._spec.rehearsal or claim):
            self._keep_copy(source)
            is_own = True
        # Two runs have made the same entry of a cache.
        is_same = (
            not self._collisions.has_trained and os.path.isfile(target) and filecmp.cmp(source, target, shallow=False)
        )
        if (is_own or os.path.lexists(target)) and not is_same:
            self.before_write(target, Access.RENAME, is_weights)
        if (not is_own and not self._collisions.has_trained) or self._spec.rehearsal:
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

    def before_listing(self, folder: str) -> None:
        """A script that lists its checkpoints, to load the best or to keep the last, must not find a sibling's."""
        if self._collisions.is_multiplied and self._writes and os.getpid() == self._rank.pid:
            self._listed.append(folder)
            if self._folders_of_weights and (real := Path(os.path.realpath(folder))) in self._folders_of_weights:
                self._clear_series(real)

    def _before_rotating(self, path: str) -> None:
        """The script removes a file of its own from a folder that it has listed. So those are checkpoints too."""
        folder = series_of(path)
        if folder not in self._folders_of_weights and str(folder) in map(os.path.realpath, self._listed):
            self._folders_of_weights.add(folder)
            if self._clear_series(folder):  # it may have chosen this one only because of those
                shutil.copy2(path, files.folder_for_copy(place_in(self._run.set_aside, self._spec, path).parent, path))

    def _clear_series(self, folder: Path) -> bool:
        """Take away other runs' files that are named like this one's. Return whether there were any."""
        patterns, found = {pattern_of(path) for path in self._writes}, False
        for each in (str(folder), *filter(is_numbered, files.paths_in(folder))):
            for path in (f"{each}/{name}" for name in claims.names_claimed_in(self._run, each)):
                claim = claims.claim_on(self._run, path)
                is_anothers = claim and claim.run != self._run and claim.run.id not in self._collisions.stages
                if claim and is_anothers and claim.use is Use.RESULT and pattern_of(path) in patterns:
                    self._take(path, Access.REMOVE)
                    moving.remove_emptied(path, folder)
                    found = True
        return found

    def before_read(self, path: str, is_weights: bool) -> str | None:
        """Return a path to open instead, if there is one."""
        claim = claims.claim_on(self._run, path)
        if not (claim and (claim.run == self._run or claim.run.id in self._collisions.stages)):
            # An earlier stage has ended, so its file may have made way for another run's at any time.
            for stage in (each for each in self._collisions.stages.values() if path in each.record.written):
                if moved := Record(stage.run).moved.get(path):
                    return moved
        if path in self._instead or claim is None or claim.run == self._run:
            return self._instead.get(path)
        if self.is_own(path) and (moved := Record(self._run).moved.get(path)):
            return moved  # a run that could not wait has taken its place
        owner = self._collisions.owner_of(claim)
        if owner.spec.rehearsal and not owner.is_running:
            moving.undo_rehearsal(owner.run)
            return None
        if not is_weights and self._is_a_table(path, owner):
            self._tables.add(path)
        elif (
            owner.is_result(claim.use)
            and owner.has_written(path, claim.use)
            and owner.run.id not in self._collisions.stages
        ):
            if str(owner.run.path) == self._spec.from_run and self._run.origin.exists():
                return None
            has_trained = self._collisions.has_trained
            if not has_trained and os.getpid() == self._rank.pid and self._collisions.is_unasked(path, owner):
                self._collisions.avoid_reading(path, owner)
            is_lost = has_trained and path in self._record.written  # its own file, of which no copy is left
            if is_lost:
                self._rank.lower(Reason.READ_ANOTHER_RUNS_FILE, path=path, run=owner.run.id)
            else:
                self._rank.notice(Reason.READ_ANOTHER_RUNS_FILE.text(path=path, run=owner.run.id))
        return None

    def _is_a_table(self, path: str, owner: Owner) -> bool:
        """Return whether the script reads another run's file to add its own results, rather than to go on from it."""
        folder = os.path.dirname(path)
        if any(os.path.dirname(each) == folder for each in owner.record.moved) and self._collisions.giving(path):
            return False  # that folder holds one run's results
        if self._collisions.has_trained or time.monotonic() - self._locked_at < LOCK_SECONDS:
            return True
        # With no optimizer to tell: it has run for a while, and the other wrote the file right after looking for it.
        return not self._collisions.has_just_begun and (owner.record.sought_for(path) or 1) < 1
