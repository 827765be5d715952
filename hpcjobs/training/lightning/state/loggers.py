"""The script's own loggers: one folder across all attempts, in which redone steps show once."""

import collections
import csv
import io
import itertools
import os
import socket
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a
from hpcjobs.libraries.patching import around
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.event_types import CurvesOpened
from hpcjobs.runs.events import of_kind, read_events
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.import_hooks import when_imported
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.session.session import Session
from hpcjobs.training.wandb.tracking import tracking


def install(rank: Rank, package: str) -> None:
    _keep_versions(rank, package)
    _keep_csv_rows(rank, package)
    if rank.config.attempt > 1:
        when_imported(f"{package}.cli", _let_cli_save_its_config_again)


def _let_cli_save_its_config_again(cli: ModuleType) -> None:
    """LightningCLI refuses a log folder that holds a config, and ours holds the first attempt's."""

    @around(cli.SaveConfigCallback, "__init__")
    def allow_overwrite(init: Callable[..., None], callback: Any, *args: Any, **kwargs: Any) -> None:
        init(callback, *args, **kwargs)
        callback.overwrite = True


def _keep_versions(rank: Rank, package: str) -> None:
    """A new version_N for each attempt would also move ModelCheckpoint, which then forgets its best."""
    asked: dict[tuple[str, str], Any] = collections.defaultdict(itertools.count)

    def next_version(original: Callable[[Any], int], logger: Any) -> int:
        which = type(logger).__name__, str(logger.root_dir)
        return choose_once(rank.state, Choice.LOGGER_VERSION, *which, next(asked[which]), value=original(logger))

    for name in ("TensorBoardLogger", "CSVLogger"):
        around(resolve(package, f"loggers.{name}"), "_get_next_version")(next_version)

    @around(
        resolve(package, "trainer.connectors.logger_connector.logger_connector._LoggerConnector"),
        "configure_logger",
    )
    def keep_default_version(configure: Callable[..., None], connector: Any, logger: Any) -> None:
        configure(connector, logger)
        # The default logger takes the Slurm job's id as its version, and a run may have several jobs.
        default = connector.trainer.loggers[0] if logger is True else None
        if default is not None and default._version is not None:
            default._version = choose_once(rank.state, Choice.DEFAULT_LOGGER_VERSION, value=default._version)


def _keep_csv_rows(rank: Rank, package: str) -> None:
    """CSVLogger deletes the file that it finds in its folder."""

    @around(resolve(package, "loggers.csv_logs.ExperimentWriter"), "__init__")
    def keep_rows(init: Callable[..., None], writer: Any, log_dir: str) -> None:
        path, attempt = Path(log_dir, writer.NAME_METRICS_FILE), rank.config.attempt
        is_ours = choose_once(rank.state, Choice.FIRST_ATTEMPT_TO_LOG, log_dir, value=attempt) < attempt
        aside = path.parent.with_name(f".{path.parent.name}.{path.name}")
        if is_ours and path.exists():
            path.replace(aside)
        init(writer, log_dir)
        if is_ours and aside.exists():
            aside.replace(path)
            with path.open(newline="") as file:
                writer.metrics_keys = next(csv.reader(file), [])


def _writing(trainer: Trainer) -> list[Any]:
    """Return the loggers that write from this rank."""
    return trainer.loggers if trainer.is_global_zero else []


def flush(trainer: Trainer) -> None:
    """Whatever was logged before a checkpoint will not be logged again."""
    for logger in _writing(trainer):
        with ignoring(OSError):
            logger.save()
            if is_a(logger, "TensorBoardLogger"):
                logger.experiment.flush()


# For each file, its rows (CSV) or its bytes (TensorBoard).
Ends = dict[str, int]
_EVENT_FILES = "events.out.tfevents.*"


class LoggerState:
    """TensorBoard's and CSVLogger's files are cut back to where they ended at the save. wandb drops redone rows."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._rank, self._trainer, self._wandb = session, session.rank, trainer, tracking(session.rank)
        self._opened: list[CurvesOpened] = []

    def begin(self) -> None:
        fit = self._session.number
        self._wandb.stage.name = f"fit {fit}"
        if not (folders := self._folders()):
            return
        rank = self._rank
        # TensorBoard puts these in the names of a process's files.
        writer = f".{socket.gethostname()}.{os.getpid()}."
        rank.events.write(CurvesOpened, fit=fit, folders=list(folders), writer=writer)
        if rank.config.attempt > 1:
            self._opened = of_kind(read_events(rank.run), CurvesOpened)
        if not self._session.resumed or self._session.continuation.origin:
            self._rewind(choose_once(rank.state, Choice.LOG_ENDS, fit, value=self._ends()))

    def end(self) -> None:
        self._wandb.stage.name = f"after fit {self._session.number}"

    def state_dict(self) -> dict[str, Any]:
        return {"ends": self._ends(), "wandb": self._wandb.state_dict()}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        final = self._session.resume_point.final
        if state:
            self._rewind(state["ends"])
            self._wandb.load_state_dict(state["wandb"])
        # With `log_model`, a logger learns of the script's checkpoints only when one is saved, and none may be.
        for logger in _writing(self._trainer):
            if is_a(logger, "WandbLogger") and not (final and self._wandb.was_finished(logger.version)):
                for callback in self._trainer.checkpoint_callbacks:
                    if is_a(callback, "ModelCheckpoint"):
                        logger.after_save_checkpoint(callback)

    def _folders(self) -> dict[str, list[Any]]:
        folders: dict[str, list[Any]] = {}
        for logger in _writing(self._trainer):
            if is_a(logger, "TensorBoardLogger", "CSVLogger") and "://" not in str(logger.log_dir):
                folders.setdefault(os.path.abspath(logger.log_dir), []).append(logger)
        return folders

    def _ends(self) -> dict[str, Ends]:
        ends = {}
        if folders := self._folders():
            flush(self._trainer)
        for folder in folders:
            with ignoring(OSError, csv.Error):
                sizes = {str(path): path.stat().st_size for path in Path(folder).rglob(_EVENT_FILES)}
                ends[folder] = {**sizes, str(table := Path(folder, "metrics.csv")): len(_lines(table)[1:])}
        return ends

    def _rewind(self, ends: dict[str, Ends]) -> None:
        if self._rank.config.attempt == 1 or not (folders := self._folders()):
            return
        flush(self._trainer)
        for folder, its_loggers in folders.items():
            here = [event for event in self._opened if folder in event["folders"]]
            # A later fit that logs here has the last word.
            if folder not in ends or any(event["fit"] > self._session.number for event in here):
                continue
            with ignoring(OSError, csv.Error):
                for logger in its_loggers:
                    if is_a(logger, "CSVLogger"):
                        table = Path(folder, "metrics.csv")
                        _cut_table(table, ends[folder].get(str(table), 0))
                    else:
                        logger.experiment.close()  # it opens a new file when next written to
                        _cut_event_files(Path(folder), ends[folder], {event["writer"] for event in here})


def _lines(table: Path) -> list[list[str]]:
    if not table.exists():
        return []
    with table.open(newline="", errors="surrogateescape") as file:
        return list(csv.reader(file))


def _cut_table(table: Path, rows: int) -> None:
    if len(lines := _lines(table)) > rows + 1:
        text = io.StringIO(newline="")
        csv.writer(text).writerows(lines[: rows + 1])
        files.write_text(table, text.getvalue())


def _cut_event_files(folder: Path, ends: Ends, writers: set[str]) -> None:
    for path in list(folder.rglob(_EVENT_FILES)):
        if not any(writer in path.name for writer in writers):
            continue  # another run's
        if str(path) not in ends:
            path.unlink()
        elif path.stat().st_size > ends[str(path)]:
            os.truncate(path, ends[str(path)])
