"""The script's curves: one across all attempts, in which redone steps show once."""

import csv
import inspect
import io
import itertools
import os
import socket
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.libraries.patching import around
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.event_types import CurvesOpened
from hpcjobs.runs.events import of_kind, read_events
from hpcjobs.runs.script_files.record import is_below
from hpcjobs.training.integrations.wandb.tracking import tracking
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.script_files.wrappers import unwatched

# For each file, its bytes (TensorBoard) or its rows (CSV).
Ends = dict[str, int]
_EVENT_FILES = "events.out.tfevents.*"
_TABLE = "metrics.csv"
_summary_writers: "weakref.WeakSet[Any]" = weakref.WeakSet()


def note_summary_writers(rank: Rank, tensorboard: ModuleType) -> None:
    calls = itertools.count()

    @around(tensorboard.SummaryWriter, "__init__")
    def note(init: Callable[..., None], writer: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(init).bind(writer, *args, **kwargs)
        if not given.arguments.get("log_dir"):  # torch would name a new folder in each attempt
            name = f"runs/{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{given.arguments.get('comment', '')}"
            key = tensorboard.__name__, rank.number, next(calls)
            given.arguments["log_dir"] = choose_once(rank.state, Choice.LOGGER_VERSION, *key, value=name)
        init(*given.args, **given.kwargs)
        _summary_writers.add(writer)

    note_scalars(rank, tensorboard)


def note_scalars(rank: Rank, library: ModuleType) -> None:
    """tensorboardX has the same methods."""

    @around(library.SummaryWriter, "add_scalar")
    def note_one(add: Callable[..., None], writer: Any, tag: str, scalar_value: Any, *args: Any, **kwargs: Any) -> None:
        add(writer, tag, scalar_value, *args, **kwargs)
        rank.log_metrics({tag: scalar_value})

    @around(library.SummaryWriter, "add_scalars")
    def note_all(
        add: Callable[..., None], writer: Any, main_tag: str, tag_scalar_dict: Any, *args: Any, **kwargs: Any
    ) -> None:
        add(writer, main_tag, tag_scalar_dict, *args, **kwargs)
        rank.log_metrics({f"{main_tag}/{tag}": each for tag, each in tag_scalar_dict.items()})


def move_summary_writers(new: str, old: str) -> None:
    """Have those that write below the first folder write below the second."""
    for writer in _summary_writers:
        if is_below(folder := os.path.realpath(writer.log_dir), new):
            writer.close()
            writer.log_dir = old + folder[len(new) :]


class Log(NamedTuple):
    folder: str
    flush: Callable[[], object]
    close: Callable[[], object] | None  # TensorBoard's writer then opens a new file; None for a table


class Curves:
    """TensorBoard's files and tables are cut back to where they ended at the save. wandb drops redone rows."""

    def __init__(self, fit: Fit, of_framework: Callable[[], Iterable[Log]]) -> None:
        self._fit, self._rank, self._of_framework = fit, fit.rank, of_framework
        self._wandb = tracking(fit.rank)
        self._announced: set[str] = set()

    def _logs(self) -> list[Log]:
        return [*self._of_framework(), *(Log(str(each.log_dir), each.flush, each.close) for each in _summary_writers)]

    def _folders(self) -> dict[str, list[Log]]:
        folders: dict[str, list[Log]] = {}
        for log in self._logs() if self._rank.number == 0 else ():
            if log.folder and "://" not in log.folder:
                folders.setdefault(os.path.abspath(log.folder), []).append(log)
        return folders

    def flush(self) -> None:
        """Whatever was logged before a checkpoint will not be logged again."""
        for log in self._logs():
            with ignoring(OSError):
                log.flush()

    def begin(self) -> None:
        """The script and its framework have opened their logs."""
        if self._announce() and (not self._fit.resumed or self._fit.continuation.origin):
            self._rewind(choose_once(self._rank.state, Choice.LOG_ENDS, self._fit.number, value=self._ends()))

    def mute(self, is_muted: bool) -> None:
        """For code that runs again on the way back into a loop."""
        self._wandb.stage.is_muted = is_muted

    def name_stage(self) -> None:
        self._wandb.stage.name = f"fit {self._fit.number}"

    def _announce(self) -> bool:
        """Record where this process writes, so that a later attempt knows its files. Return whether it writes."""
        folders = self._folders()
        if new := [folder for folder in folders if folder not in self._announced]:
            self._announced.update(new)
            self._rank.saves_look_at_files = True
            # TensorBoard puts these in the names of a process's files.
            writer = f".{socket.gethostname()}.{os.getpid()}."
            self._rank.events.write(CurvesOpened, fit=self._fit.number, folders=new, writer=writer)
        return bool(folders)

    def end(self) -> None:
        self._wandb.stage.name = f"after fit {self._fit.number}"

    def before_exit(self) -> None:
        self.flush()
        self._wandb.exit()

    def state_dict(self) -> dict[str, Any]:
        return {"ends": self._ends(), "wandb": self._wandb.state_dict()}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state and not self._fit.continuation.origin:  # another run's logs stay its own
            self._rewind(state["ends"])
            self._wandb.load_state_dict(state["wandb"])

    def _ends(self) -> dict[str, Ends]:
        ends = {}
        if self._announce():
            self.flush()
        for folder, logs in self._folders().items():
            with ignoring(OSError, csv.Error):
                ends[folder] = _ends_in(Path(folder), logs)
        return ends

    def _rewind(self, ends: dict[str, Ends]) -> None:
        if self._rank.config.attempt == 1 or self._rank.number != 0 or not ends:
            return
        self.flush()
        opened, folders = of_kind(read_events(self._rank.run), CurvesOpened), self._folders()
        for folder, its_ends in ends.items():
            here = [event for event in opened if folder in event["folders"]]
            # A later fit that logs here has the last word.
            if not any(event["fit"] > self._fit.number for event in here):
                with ignoring(OSError, csv.Error), unwatched():
                    _cut(Path(folder), folders.get(folder, []), its_ends, {event["writer"] for event in here})


def _ends_in(folder: Path, logs: list[Log]) -> Ends:
    ends = {str(path): path.stat().st_size for path in folder.rglob(_EVENT_FILES)}
    return ends | {str(folder / _TABLE): len(_lines(folder / _TABLE)[1:]) for log in logs if log.close is None}


def _cut(folder: Path, logs: list[Log], ends: Ends, ours: set[str]) -> None:
    for log in logs:
        if log.close:
            log.close()
        elif len(lines := _lines(table := folder / _TABLE)) > (kept := ends.get(str(table), 0) + 1):
            csv.writer(text := io.StringIO(newline="")).writerows(lines[:kept])
            files.write_text(table, text.getvalue())
    for path in list(folder.rglob(_EVENT_FILES)):
        if not any(process in path.name for process in ours):
            continue  # another run's
        if str(path) not in ends:
            path.unlink()
        elif path.stat().st_size > ends[str(path)]:
            os.truncate(path, ends[str(path)])


def _lines(table: Path) -> list[list[str]]:
    if not table.exists():
        return []
    with table.open(newline="", errors="surrogateescape") as file:
        return list(csv.reader(file))
