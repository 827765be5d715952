"""One wandb run's history, with each row in it once.

wandb cannot take a row back, so a row that an earlier attempt logged is dropped when it comes again. It is
known by its stage (a fit, or the stretch after one), its keys, and how many such rows came before it. The
counts are in our checkpoints, and a journal tells how far earlier attempts got.
"""

import hashlib
import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.runs.wandb.segments import read_journal

Row = dict[str, Any]


@dataclass
class Stage:
    name: str = "start"
    is_muted: bool = False


class Rows:
    """Stands between `wandb.log` and wandb, and drops the rows that an earlier attempt logged."""

    def __init__(self, journal: Path, stage: Stage, *, first_step: int, repeats: bool) -> None:
        """`repeats` says that the script is known to log again what it logged before, as one with a Trainer does."""
        self._path, self._stage, self._repeats = journal, stage, repeats
        self._file: BinaryIO | None = None
        self._lock = threading.RLock()
        self._logged: Counter[str] = Counter()  # by all attempts
        self._counts: Counter[str] = Counter()  # by the script, had nothing interrupted it
        self._free = self.step = first_step  # `step` is what wandb would tell that script
        self._stored = first_step
        # wandb would close an open row when we stop, and the rest of it would then be lost.
        self._open: Row = {}
        for entry in read_journal(journal):
            self._logged[entry["kind"]], self._free = entry["count"], entry["step"] + 1

    @property
    def first_free_step(self) -> int:
        return self._free

    def connect(self, send: Callable[[int, Row], None], stored: int, recovered: Mapping[int, Row]) -> None:
        """wandb has the steps below `stored`. Send it the rest, which a kill or an outage kept from it."""
        with self._lock:
            self._send, self._stored = send, stored
            if stored < self._free or recovered:
                lost = {entry["step"]: entry["row"] for entry in read_journal(self._path)} | dict(recovered)
                for step in sorted(step for step in lost if step >= stored):
                    send(step, lost[step])
                    self._stored = step + 1
            if not self._repeats:
                self._free = self.step = max(self.step, self._free, self._stored)

    def log(self, data: Mapping[str, Any], step: int | None, commit: bool | None) -> bool:
        """Do as `wandb.log`. Return False if the data is refused, for a step that has gone by."""
        with self._lock:
            if step is not None and step < self.step:
                return False
            if step is not None and step > self.step:
                self.commit()
                self.step = step
            self._open.update({key: _as_of_now(value) for key, value in data.items()})
            if commit or (commit is None and step is None):
                self.commit()
            return True

    def commit(self) -> None:
        with self._lock:
            row, self._open = self._open, {}
            if not row:
                return
            kind = f"{self._stage.name}: {hashlib.blake2b(repr(sorted(row)).encode(), digest_size=6).hexdigest()}"
            self._counts[kind] += 1
            step = max(self.step, self._free)
            self.step += 1
            if self._repeats and self._counts[kind] <= self._logged[kind]:
                return
            plain = plain_part(row)
            entry = {"step": step, "kind": kind, "count": self._counts[kind], "whole": len(plain) == len(row)}
            self._write({**entry, "row": {"_timestamp": time.time(), **plain}})
            self._free = step + 1
            # A node that dies may lose the journal's end, though the rows reached the server.
            if step >= self._stored:
                self._send(step, row)

    def _write(self, entry: dict[str, Any]) -> None:
        with ignoring(OSError):
            if self._file is None:
                files.append_text(self._path, "\n")  # after a line that a kill has torn
                self._file = self._path.open("ab", buffering=0)
            self._file.write(json.dumps(entry).encode() + b"\n")

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            if self._file:
                with ignoring(OSError):
                    os.fsync(self._file.fileno())
            counts = {kind: count for kind, count in self._counts.items() if kind.startswith(f"{self._stage.name}:")}
            return {"step": self.step, "counts": counts, "open": plain_part(self._open)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            self.step, self._open = state["step"], dict(state["open"])
            for kind, count in state["counts"].items():
                self._counts[kind] = count

    def disconnect(self) -> None:
        with self._lock:
            if self._file:
                with ignoring(OSError):
                    self._file.close()
            self._file = None


def _as_of_now(value: Any) -> Any:
    """The script may change a tensor or a dictionary in place before its row is complete."""
    if isinstance(value, dict):
        return {key: _as_of_now(item) for key, item in value.items()}
    shape = getattr(value, "shape", None)
    if isinstance(shape, tuple) and all(size == 1 for size in shape) and hasattr(value, "item"):
        return value.item()
    return list(value) if type(value) is list else value


def plain_part(row: Row) -> Row:
    """A histogram is only numbers, unlike media, which have files."""
    row = {key: value.to_json() if _is_histogram(value) else value for key, value in row.items()}
    return {key: value for key, value in row.items() if _is_json(value)}


def _is_histogram(value: Any) -> bool:
    return "wandb" in sys.modules and isinstance(value, sys.modules["wandb"].Histogram)


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return value is None or isinstance(value, int | float | str)
