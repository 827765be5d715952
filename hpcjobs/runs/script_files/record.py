"""What a run's script has read and written, and where its files are now. All paths here are real paths."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.folder import RunFolder
from hpcjobs.spec.job import JobSpec

Row = dict[str, Any]
Stamp = list[int]


class Argument(NamedTuple):
    """One of the script's arguments, or its default, that may be a path."""

    name: str  # such as --out; empty for a positional one
    path: str


def is_below(path: str, folder: str) -> bool:
    """A path counts as below itself."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def stamp_of(stat: os.stat_result) -> Stamp:
    return [stat.st_size, stat.st_mtime_ns]


def current_stamp(path: str) -> Stamp | None:
    with ignoring(OSError):
        # Opening a file makes an NFS client ask the server, where `stat` may answer from its cache.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return stamp_of(os.fstat(descriptor))
        finally:
            os.close(descriptor)
    return None


def place_in(folder: Path, spec: JobSpec, path: str) -> Path:
    """Return where a file from outside belongs in one of a run's folders."""
    workdir = os.path.realpath(spec.workdir)
    return folder / os.path.relpath(path, workdir if is_below(path, workdir) else os.sep)


def note(run: RunFolder, writer: str, **row: Any) -> None:
    """Each writer has a file of its own, as appends from two hosts can mix."""
    with ignoring(OSError):  # a full disk must not end the script
        files.append_text(run.file_records / f"{writer}.jsonl", f"\n{json.dumps(row)}\n")  # the last may be torn


class Record:
    """All rows that `note` has stored for a run. The first key of a row says what happened, and holds the path."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    @cached_property
    def _rows(self) -> list[Row]:
        paths = sorted(files.paths_in(self.run.file_records, ".jsonl"))
        return [row for path in paths for row in files.read_json_lines(path)]

    def rows(self, what: str) -> list[Row]:
        return [row for row in self._rows if what in row]

    @cached_property
    def written(self) -> dict[str, list[Argument]]:
        """Return the paths that the script has written, each with the arguments that may have given it."""
        return {row["wrote"]: [Argument(*each) for each in row.get("by", [])] for row in self.rows("wrote")}

    @cached_property
    def moved(self) -> dict[str, str]:
        """Return where the files are that were moved out of another run's way, and have not returned."""
        rows = sorted(self.rows("moved"), key=lambda row: row["time"])
        return {row["moved"]: row["to"] for row in rows if os.path.lexists(row["to"])}

    @cached_property
    def set_aside(self) -> dict[str, str]:
        """Return where the user's files are that the script has read, and then replaced."""
        read, rows = {row["read"] for row in self.rows("read")}, reversed(self.rows("set_aside"))
        return {row["set_aside"]: row["to"] for row in rows if row["set_aside"] in read and os.path.exists(row["to"])}

    @cached_property
    def stamps(self) -> dict[str, Stamp]:
        """Return each file's size and time as the last attempt left it, if that attempt has ended in good order."""
        attempt, stamps = self.last_stamps
        return stamps if attempt == self.run.last_claimed_attempt() else {}

    @cached_property
    def last_stamps(self) -> tuple[int, dict[str, Stamp]]:
        stored = files.read_json(self.run.file_records / "stamps.json") or {}
        return stored.get("attempt", 0), stored.get("files", {})

    def sought_for(self, path: str) -> float | None:
        """Return how many seconds before writing a file the script had looked for it, if that was before training."""
        return next((row["sought"] for row in self.rows("sought") if row["wrote"] == path), None)

    def store_stamps(self, attempt: int) -> None:
        if stamps := {path: stamp for path in self.written if (stamp := current_stamp(path))}:
            files.write_json(self.run.file_records / "stamps.json", {"attempt": attempt, "files": stamps})
