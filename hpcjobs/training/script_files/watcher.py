"""Hears of every file that the script touches, and passes on those that matter. Nothing here fails the script."""

import itertools
import os
import shutil
import site
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hpcjobs import files, package
from hpcjobs.debug import ignoring
from hpcjobs.errors import HpcjobsError
from hpcjobs.redaction import SECRETS, is_env_file
from hpcjobs.runs.packed_code import PackedCode
from hpcjobs.runs.script_files.record import Record, is_below, note
from hpcjobs.training.rank.own_training import OwnTraining
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.script_files import wrappers
from hpcjobs.training.script_files.collisions import Collisions
from hpcjobs.training.script_files.inputs import Inputs
from hpcjobs.training.script_files.own_paths import BURST, Outputs
from hpcjobs.training.script_files.path_arguments import Arguments
from hpcjobs.training.script_files.undo_log import undo_log_of
from hpcjobs.training.script_files.wrappers import Access

# Looking at a file takes calls to the file system, which a data set must be spared. So only this many files of one
# type are looked at in a folder, in the folders within one folder, and two levels below one.
MOST_READS = (16, 128, 512)
LOOK_AGAIN_SECONDS = 10
MOST_FILES_IN_A_RENAME = 10_000
_INTO_WHAT_IS_THERE = (Access.APPEND, Access.UPDATE)
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/lib", "/lib64", "/usr/lib", "/usr/local", "/usr/share")


class Watcher:
    """The `wrappers.Listener` of a rank. Loader workers that are forked from the rank inherit it."""

    def __init__(self, rank: Rank, own: OwnTraining) -> None:
        self._rank, self._own, record = rank, own, Record(rank.run)
        self._packed, self._umask = PackedCode(rank.run, wrappers.unwatched), files.umask()
        self._arguments = Arguments(rank, record)
        self._inputs = Inputs(rank, record, self._note)
        self._collisions = Collisions(rank, record, self._arguments)
        self._outputs = Outputs(rank, record, self._arguments, self._collisions, self._note)
        self._looked_at: Counter[tuple[str, int, str]] = Counter()
        self._folder = os.path.realpath(rank.run.path)
        self._for_results = (f"{self._folder}/{rank.run.code.name}/", f"{self._folder}/{rank.run.outputs.name}/")
        self._in_own_folder: set[str] = set()
        self._seen: dict[str, float] = {}  # when each was last looked at
        self._updated: dict[str, str | None] = {}  # each with the path to open instead
        self._undo_log = undo_log_of(rank)
        self._in_undo_log: dict[str, str] = {}  # each with its real path
        self._records, self._not_records = f"{rank.run.path}/", (f"{rank.run.code}/", f"{rank.run.outputs}/")
        self._folders_made = 0
        self._written: set[str] = set()
        self._read_before = {row["read"] for row in record.rows("read")}
        self._named_caches: tuple[str, ...] = ()
        self._import_paths: tuple[list[str], tuple[str, ...]] = [], ()
        self._caches: tuple[str, ...] = ()
        self._hidden = f"{os.path.realpath(Path.home())}/."
        self._project = [os.path.realpath(each) for each in (rank.spec.workdir, rank.spec.code)]
        libraries = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
        libraries += [each for each in sys.path if os.path.basename(each) in ("site-packages", "dist-packages")]
        self._never = self._outside_project([*_OF_THE_SYSTEM, *libraries, str(package.INSTALLED)])
        self._of_the_node = self._outside_project([os.environ["HPCJOBS_LOCAL_DIR"], *_local_disks(rank)])
        home = rank.run.home
        self._ours = self._outside_project(
            [str(home / each) for each in ("claims", "collisions", "packages", "shard-index")]
        )

    def _outside_project(self, folders: Sequence[str]) -> tuple[str, ...]:
        both = {each for folder in folders for each in (folder, os.path.realpath(folder))}
        return tuple(f"{each}/" for each in both if not any(is_below(project, each) for project in self._project))

    def start(self, arguments: Sequence[str]) -> list[str]:
        """Return the arguments as the script gets them."""
        changed = self._arguments.on_command_line(arguments, self._inputs.for_argument)
        self._arguments.watch_defaults()
        self._packed.install()
        if self._packed.folders:
            wrappers.watch_peeks()
        wrappers.listen(self)
        return changed

    def _note(self, **row: Any) -> None:
        rank = self._rank
        row |= {"command": rank.command["number"]} if rank.command else {}
        note(rank.run, f"{rank.config.attempt:03}-rank{rank.number}", **row)

    def access(self, path: str, how: Access, is_weights: bool) -> str | None:
        if path.startswith(self._never):
            return None
        if how in _INTO_WHAT_IS_THERE and path in self._updated:
            if real := self._in_undo_log.get(path):
                self._undo_log.before(real, how)
            return self._updated[path]
        self._packed.before_use(path, is_listed=how is Access.LIST)
        if how is Access.PEEK:
            return None
        with ignoring(OSError, ValueError, HpcjobsError):
            if how in (Access.LOOK, Access.LIST):
                return self._look(path, how)
            return self._read(path, is_weights) if how is Access.READ else self._write(path, how, is_weights)
        return None

    def _look(self, path: str, how: Access) -> str | None:
        if path.endswith(".py") or self._is_a_record(path):
            return None
        self._collisions.note_sought(path, is_listed=how is Access.LIST)
        if how is Access.LIST:
            self._outputs.before_listing(path)
        elif path.rpartition(os.sep)[2] in self._inputs.names and not os.path.lexists(path):
            return self._inputs.for_a_look(path)
        return None

    def _read(self, path: str, is_weights: bool) -> str | None:
        self._own.on_read(path)
        if self._is_a_record(path):
            return None
        name = path.rpartition(os.sep)[2]
        is_frozen = name in self._inputs.names
        if ".env" in name and is_env_file(name):
            SECRETS.add_env_file(Path(path))
        if name.endswith(".py") and ~self._umask & 0o022 and path.startswith(self._not_records[0]):
            files.make_folder(Path(path).with_name("__pycache__"))  # Python would let others put code there
        if name.endswith(".py") and path.startswith(self._libraries()):
            return None  # its version is recorded instead
        # Loader workers are started anew for each epoch, and would look at the same data again.
        is_late_worker = self._collisions.has_trained and os.getpid() != self._rank.pid
        if not is_frozen and (is_late_worker or not self._is_worth_a_look(path, name)):
            return None
        self._collisions.note_sought(path, is_listed=False)
        real = os.path.realpath(path)
        if is_below(real, self._folder) or real.startswith((*self._never, *self._ours, *self._of_the_node)):
            return None
        if instead := self._outputs.before_read(real, is_weights):
            return instead
        if self._outputs.is_own(real):
            return None
        if is_frozen and (copy := self._inputs.for_a_read(path)):
            return copy
        if self._rank.number == 0 and not is_late_worker and not self._is_in_a_cache(real) and "/.git/" not in real:
            self._inputs.note_read(path, real)
            if real not in self._read_before:
                self._own.on_new_input(real, is_weights)
        return None

    def _libraries(self) -> tuple[str, ...]:
        if self._import_paths[0] != sys.path:
            ours = (*self._project, self._rank.spec.workdir, self._rank.spec.code, str(self._rank.run.path))
            others = (each for each in sys.path if os.path.isabs(each) and not any(is_below(each, one) for one in ours))
            self._import_paths = list(sys.path), self._outside_project(list(others))
        return self._import_paths[1]

    def _is_worth_a_look(self, path: str, name: str) -> bool:
        if (looked_at := self._seen.get(path)) is not None:
            is_due = time.monotonic() - looked_at > LOOK_AGAIN_SECONDS or path in self._written
            self._seen[path] = time.monotonic() if is_due else looked_at
            return is_due
        folder, suffix, keys = path, name.rpartition(".")[2] if "." in name else "", []
        for level, most in enumerate(MOST_READS):
            folder = folder.rpartition(os.sep)[0]
            if self._looked_at[key := (folder, level, suffix)] >= most:
                return False
            keys.append(key)
        self._seen[path] = time.monotonic()
        self._looked_at.update(keys)
        return True

    def _write(self, path: str, how: Access, is_weights: bool) -> str | None:
        if self._is_a_record(path):
            if how in (Access.REPLACE, Access.CREATE):
                self._own.on_write(path, is_weights, is_watched=False)
            return None
        # Removing a link, or putting another in its place, touches no file.
        real = _real_folder(path) if how is Access.REMOVE else os.path.realpath(path)
        self._inputs.forget_verdicts()
        if how in (Access.REPLACE, Access.CREATE):
            self._own.on_write(path, is_weights, is_watched=self._is_watched(real, is_weights))
        if is_below(real, self._folder):
            self._write_in_own_folder(real)
        is_watched = self._is_watched(real, is_weights)
        if not is_watched or (os.path.lexists(real) and not self._holds_data(real)):
            if is_watched or self._is_a_result(real):
                self._before_change(path, real, how)
            return None
        self._inputs.read_live(real)
        self._written.add(path)
        if how in _INTO_WHAT_IS_THERE and self._rank.number == 0:
            self._inputs.note_updated(real)
        instead = self._outputs.before_write(real, Access.UPDATE if how is Access.APPEND else how, is_weights)
        self._before_change(path, instead or real, how)
        if how in _INTO_WHAT_IS_THERE:
            self._updated[path] = instead
        else:
            self._updated.pop(path, None)
        return instead

    def _before_change(self, path: str, real: str, how: Access) -> None:
        self._undo_log.before(real, how)
        if real in self._undo_log.paths:
            self._in_undo_log[path] = real

    def _is_a_result(self, real: str) -> bool:
        """Return whether it is one of the script's files in the run's own folder."""
        return real.startswith(self._for_results) and "/__pycache__/" not in real

    def opened(self, path: str, file: Any) -> None:
        if path in self._in_undo_log:
            self._undo_log.opened(file)

    def make_link(self, path: str) -> None:
        with ignoring(OSError, ValueError):
            if not self._is_a_record(path) and (
                self._is_watched(real := _real_folder(path), False) or self._is_a_result(real)
            ):
                self._undo_log.before(real, Access.CREATE)

    def _is_a_record(self, path: str) -> bool:
        """Return whether it is where a rank keeps its events, metrics and checkpoints, which need no looking at."""
        return path.startswith(self._records) and not path.startswith(self._not_records)

    def _holds_data(self, real: str) -> bool:
        return self._rank.spec.rehearsal if os.path.islink(real) else os.path.isfile(real)

    def _write_in_own_folder(self, real: str, is_renamed: bool = False) -> None:
        if not real.startswith(self._for_results) or real in self._in_own_folder:
            return
        self._in_own_folder.add(real)
        is_code, exists = real.startswith(self._for_results[0]), os.path.lexists(real)
        # What is renamed into place may be the user's only copy.
        if not (exists or is_renamed) and len(self._in_own_folder) < BURST and not self._collisions.has_trained:
            self._note(wrote=real, is_new=True)
        elif is_code and exists:
            self._note(wrote=real)
            if os.path.isfile(real) and os.lstat(real).st_nlink > 1:  # the runs of a sweep share their copies
                with files.replacing(Path(real)) as temporary:
                    shutil.copy2(real, temporary)

    def _is_watched(self, real: str, is_weights: bool) -> bool:
        if real.startswith((*self._never, *self._ours, *self._of_the_node)) or is_below(real, self._folder):
            return False
        return not self._is_in_a_cache(real) or (is_weights and self._collisions.has_trained)

    def _is_in_a_cache(self, real: str) -> bool:
        """Return whether it is where libraries keep what they share: the user's hidden folders, and those named so."""
        names = [name for name in os.environ if "CACHE" in name or name in ("HF_HOME", "TORCH_HOME")]
        named = (str(self._rank.run.cache), *(os.environ[name] for name in names))
        if named != self._named_caches:
            self._named_caches, self._caches = named, self._outside_project(list(filter(os.path.isabs, named)))
        is_hidden = real.startswith(self._hidden) and not any(is_below(real, each) for each in self._project)
        return is_hidden or real.startswith(self._caches)

    def rename(self, source: str, target: str) -> None:
        self._packed.before_use(target)
        with ignoring(OSError, ValueError, HpcjobsError):
            if self._is_a_record(target):
                self._own.on_rename(source, target, is_watched=False)
                return
            source, target = _real_folder(source), _real_folder(target)
            self._own.on_rename(source, target, self._is_watched(target, is_weights=False))
            self._inputs.forget_verdicts()
            if is_below(target, self._folder):
                self._write_in_own_folder(target, is_renamed=True)
            is_watched = self._is_watched(target, is_weights=self._own.holds_weights(source))
            if source == target or not (is_watched or self._is_a_result(target)):
                return
            if is_watched and os.path.isdir(source) and not os.path.lexists(target):
                self._note(made=target)
            if os.path.isdir(source):
                self._undo_log.before_making(target)
            for each in itertools.islice(_files_at(source), MOST_FILES_IN_A_RENAME):
                new = target + each[len(source) :]
                if is_watched and (self._holds_data(each) or self._holds_data(new)):
                    self._inputs.read_live(each)
                    self._inputs.read_live(new)
                    self._outputs.before_rename(each, new)
                self._undo_log.before_rename(each, new)

    def make_folder(self, folder: str) -> None:
        self._packed.before_use(folder)
        with ignoring(OSError, ValueError):
            if (path := os.path.normpath(folder)) in self._arguments.made:
                self._arguments.made.remove(path)
                os.rmdir(path)  # the script makes it itself, and may insist that it is new
            elif self._folders_made < BURST and self._is_watched(path, False) and not os.path.exists(path):
                self._folders_made += 1
                self._note(made=os.path.realpath(path))
            if not self._is_a_record(path) and (self._is_watched(path, False) or path.startswith(self._not_records)):
                self._undo_log.before_making(path)

    def on_end(self, error: BaseException | None) -> None:
        """End the attempt as a collision instead, if another run's files have made the script fail or give up."""
        with ignoring(OSError, ValueError, HpcjobsError), wrappers.unwatched():
            if isinstance(error, OSError) and isinstance(path := error.filename2 or error.filename, str):
                if self._is_watched(real := os.path.realpath(path), False) or real.startswith(self._for_results):
                    self._collisions.on_failure(real, error)
            else:
                self._collisions.on_early_end(has_failed=error is not None)

    def lock(self, descriptor: int, is_held: bool) -> None:
        with ignoring(OSError, ValueError):
            if self._is_watched(real := wrappers.path_of(descriptor), False):
                self._outputs.on_lock(real, is_held)

    def child_starts(self, command: str) -> None:
        with ignoring(FileNotFoundError):  # the script has removed the folder that it is in
            command += os.getcwd()
        self._packed.before_command(command)

    def child_ran(self, since: float) -> None:
        self._inputs.child_ran(since)


def _real_folder(path: str) -> str:
    folder, name = os.path.split(path.rstrip(os.sep))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _files_at(path: str) -> Iterator[str]:
    if os.path.islink(path) or os.path.isfile(path):
        yield path
    else:
        yield from (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


def _local_disks(rank: Rank) -> list[str]:
    """The same path there is another file on each node."""
    device = os.stat(rank.run.path).st_dev
    folders = (tempfile.gettempdir(), "/tmp", "/var/tmp")
    return [each for each in folders if os.path.isdir(each) and os.stat(each).st_dev != device]
