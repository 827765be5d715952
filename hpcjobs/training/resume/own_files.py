"""The script's own files in a fit: a mark in their undo log with each checkpoint, and going back to it."""

import os
from typing import Any

from hpcjobs import words
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.rank.among_commands import renamed_by_ids
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.script_files.putting_back import put_back
from hpcjobs.training.script_files.undo_log import undo_log_of

SHORTEST_NAME = 6  # a shorter text could be part of any path


class OwnFiles:
    def __init__(self, fit: Fit) -> None:
        self._fit, self._rank, self._log = fit, fit.rank, undo_log_of(fit.rank)
        self._entry = ""
        self._mark: dict[str, Any] = {}
        self._names: tuple[int, dict[str, str]] = -1, {}

    def _labels(self) -> dict[str, str]:
        labels = self._fit.script_state.labels.items()
        return {
            f"{name} {key} {at}": part for (name, key), text in labels for at, part in enumerate(text.split(os.sep))
        }

    def state_dict(self) -> dict[str, Any]:
        """It also has the script's texts that are part of those files' paths, such as the time at which it started."""
        if self._names[0] != len(self._log.paths):
            paths = "\n".join(list(self._log.paths))
            found = {
                place: part for place, part in self._labels().items() if len(part) >= SHORTEST_NAME and part in paths
            }
            self._names = len(self._log.paths), found
        self._mark = self._log.mark() | {"names": self._names[1]}
        return self._mark

    def note_entry(self, loop: str) -> None:
        """For a fit that begins only after its first step. An attempt that is killed before then is not undone."""
        self._entry = loop
        self._log.write(entered=loop, mark=self._log.mark())

    def _report_first_step(self) -> None:
        rows, attempt = self._log.rows(), self._rank.config.attempt
        for mark in [row["mark"] for row in rows if row.get("entered") == self._entry and row["at"][0] < attempt][:1]:
            later = [row for row in rows if "how" in row and row["at"] >= mark["at"]]
            then = {row["path"]: row.get("size", 0) for row in reversed(later)} | mark["open"]
            now = {row["path"]: row for row in reversed(later) if row["at"][0] == attempt}
            appended = (path for path, row in now.items() if row["how"] == "APPEND")
            if paths := [path for path in appended if now[path].get("size", 0) > (then[path] or 0)]:
                why = "an earlier attempt was killed before its first step was over"
                self._rank.lower(Reason.FILE_LEFT, paths=words.some(paths, 2), why=why)

    def begin(self, goes_back: bool) -> None:
        """For a fit with no checkpoint. An earlier attempt may have trained it for a while."""
        fit, marks = self._fit, {}
        if self._rank.config.attempt > 1 and goes_back:
            rows = self._log.rows() if self._rank.number == 0 else []
            began = [row for row in rows if row.get("kind") == "began" and row["fit"] == fit.number]
            marks = fit.group.broadcast({row["rank"]: row["mark"] for row in began if row["at"] == began[0]["at"]})
        if not marks and self._entry and self._rank.config.attempt > 1 and self._rank.number == 0:
            self._report_first_step()
        if marks:
            self.load_state_dict(marks.get(self._rank.number) or {**next(iter(marks.values())), "open": {}})
        self._log.on_disk(self.state_dict(), fit.number, "began")

    def after_save_to_disk(self) -> None:
        self._log.on_disk(self._mark, self._fit.number, "final" if self._fit.is_final else "saved")

    def before_stopping(self) -> None:
        """Call this right after the save."""
        self._rank.once_files_are_closed = self._log.seal

    def load_state_dict(self, mark: dict[str, Any] | None) -> None:
        if mark and not self._fit.continuation.origin:  # another run's files stay its own
            now = self._labels()
            renamed = {then: now[place] for place, then in mark["names"].items() if now.get(place, then) != then}
            if self._rank.command and self._rank.number == 0:
                renamed |= renamed_by_ids(self._rank, (row["path"] for row in self._log.rows() if "path" in row))
            put_back(self._rank, self._fit.group, mark, dict(sorted(renamed.items(), key=lambda pair: -len(pair[0]))))
