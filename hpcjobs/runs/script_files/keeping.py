"""Keep a training's files safe from the shell that runs again, and give them back when it comes to that training.

A line such as `rm -rf out` before it, or `mv out first` after it, runs in each attempt. A finished training is skipped,
so its files must then be there as it left them.
"""

import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.commands import CommandRecord, with_ids
from hpcjobs.runs.folder import RunFolder
from hpcjobs.runs.script_files import claims
from hpcjobs.runs.script_files.record import Record, Row, current_stamp, place_in, stamp_of

# A link would not keep a file that the next command rewrites in place, so those up to this size are copied.
SMALL = 1 << 26
MOST_FILES = 10_000


def written_by(run: RunFolder, number: int) -> set[str]:
    return {row["wrote"] for row in Record(run).rows("wrote") if row.get("command") == number}


class KeptFiles:
    """Those of one command. Paths are real paths."""

    def __init__(self, run: RunFolder, record: CommandRecord, number: int) -> None:
        self._run, self._record, self._number = run, record, number
        self._folder = record.state.command_files(number)
        self._index = self._folder / "index.json"

    def _entries(self) -> Iterator[Row]:
        """Compiled code and other processes write unseen, so what is new beside the recorded files counts too."""
        run, since = self._run, self._record.commands[self._number]["time"]
        workdir, ours = os.path.realpath(run.read_spec().workdir), written_by(run, self._number)
        made = {row["made"] for row in Record(run).rows("made") if row.get("command") == self._number}
        below = (
            os.path.join(at, name)
            for top in sorted(made)
            for at, folders, names in os.walk(top)
            for name in (*folders, *names)
        )
        folders = {os.path.dirname(path) for path in ours} - {workdir} - made
        beside = (path for folder in sorted(folders) for path in files.paths_in(Path(folder)))
        for path in dict.fromkeys(
            [*sorted(ours), *itertools.islice(itertools.chain(sorted(made), below, beside), MOST_FILES)]
        ):
            claim = claims.claim_on(run, path)
            is_shared = claim is not None and (claim.run != run or claim.use in claims.FOR_ALL)
            with ignoring(OSError):
                is_new = os.lstat(path).st_mtime > since - 2 and not (claim and claim.run != run)
                if is_new and os.path.isdir(path) and not os.path.islink(path):
                    yield {"path": path, "is_own": False}
                elif (path in ours or is_new) and (os.path.islink(path) or os.path.isfile(path)):
                    state = {"link": os.readlink(path)} if os.path.islink(path) else {"stamp": stamp_of(os.stat(path))}
                    yield {"path": path, "is_own": path in ours and not is_shared, "is_recorded": path in ours, **state}

    def keep(self, is_before_restart: bool) -> None:
        """A large file that cannot be linked is copied only before a restart, which most runs never have."""
        index = files.read_json(self._index)
        if index is None:
            files.remove(self._folder)
            ids = [row["ids"] for row in self._record.rows("began") if row["began"] == self._number][-1]
            index = {"ids": ids, "files": list(self._entries())}
        for number, entry in enumerate(index["files"]):
            path, copy = entry["path"], self._folder / str(number)
            if "stamp" not in entry or copy.exists() or current_stamp(path) != entry["stamp"]:
                continue
            files.folder_for_copy(self._folder, path)
            if is_large := entry["stamp"][0] > SMALL:
                with ignoring(OSError):  # it may be on another file system
                    os.link(path, copy)
            if not copy.exists() and (is_before_restart or not is_large):
                with files.replacing(copy) as temporary:
                    shutil.copy2(path, temporary)
                    files.flush_to_disk(temporary)
        files.write_json(self._index, index)

    def what_is_lost(self) -> str | None:
        """Return a file that can no longer be had as the command left it."""
        if (index := files.read_json(self._index)) is None:
            return "its list of files"
        for number, entry in enumerate(index["files"]):
            stamps = (current_stamp(str(path)) for path in (self._folder / str(number), entry["path"]))
            if entry["is_own"] and "stamp" in entry and entry["stamp"] not in stamps:
                return str(entry["path"])
        return None

    def give_back(self, ids: Sequence[str] | None, attempt: int) -> None:
        """`ids` are this job's and this shell's, if the command holds them, and so its files' paths may."""
        index = files.read_json(self._index) or {"files": []}
        for number, entry in enumerate(index["files"]):
            copy = self._folder / str(number)
            for path in map(
                Path, dict.fromkeys([entry["path"], with_ids(entry["path"], index["ids"], ids or index["ids"])])
            ):
                claim = claims.claim_on(self._run, str(path))
                if "stamp" not in entry and not os.path.lexists(path):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.symlink_to(entry["link"]) if "link" in entry else path.mkdir()
                elif claim and claim.run != self._run and claim.use not in claims.FOR_ALL:
                    continue  # another run has written there since
                elif "stamp" in entry and current_stamp(str(copy)) == entry["stamp"] and _is_needed(str(path), entry):
                    self._put(copy, path, attempt)
        if not self._record.is_finished(self._number):  # it goes on, and they are kept anew before the next restart
            self._index.unlink(missing_ok=True)
            files.remove(self._folder)

    def _put(self, copy: Path, path: Path, attempt: int) -> None:
        if path.exists() and path.stat().st_size and not self._is_kept_by_another(str(path)):
            aside = place_in(self._record.state.taken_back / f"attempt-{attempt}", self._run.read_spec(), str(path))
            shutil.move(path, files.folder_for_copy(aside.parent, path) / aside.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as temporary:
            if copy.stat().st_size > SMALL:
                with ignoring(OSError):
                    os.link(copy, temporary)
            if not temporary.exists():
                shutil.copy2(copy, temporary)

    def _is_kept_by_another(self, path: str) -> bool:
        folders = (self._record.state.command_files(each) for each in self._record.trainings - {self._number})
        kept = (each for folder in folders for each in (files.read_json(folder / "index.json") or {}).get("files", []))
        return any(each["path"] == path and each.get("stamp") == current_stamp(path) for each in kept)


def _is_needed(path: str, entry: Row) -> bool:
    """A file that others write too comes back only where the shell has removed it, or begun it again."""
    if (now := current_stamp(path)) is None:
        return True
    return bool(now != entry["stamp"] if entry["is_own"] else now[0] < entry["stamp"][0] and entry["is_recorded"])


def keep_before_restart(run: RunFolder, attempt: int) -> None:
    record = CommandRecord(run, run, attempt)
    for number in sorted(record.trainings):
        KeptFiles(run, record, number).keep(is_before_restart=True)
