"""The script's own loggers: one folder across all attempts, in which redone steps show once."""

import collections
import csv
import io
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from hpcjobs import files
from hpcjobs.debug import ignoring
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a
from hpcjobs.libraries.patching import around
from hpcjobs.runs.choices import Choice, choose_once, chosen_value
from hpcjobs.runs.script_files import claims
from hpcjobs.training.components.curves import Curves, Ends
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.import_hooks import when_imported
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.session.session import Session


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
        subject = (*which, next(asked[which]))
        if (chosen := chosen_value(rank.state, Choice.LOGGER_VERSION, *subject)) is not None:
            return int(chosen)
        # Runs that start together would all find the same number unused.
        folder = os.path.realpath(logger.root_dir)
        free = (n for n in itertools.count(original(logger)) if claims.reserve(rank.run, f"{folder}/version_{n}"))
        return choose_once(rank.state, Choice.LOGGER_VERSION, *subject, value=next(free))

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


class LoggerState(Curves):
    """CSVLogger's files are cut back too."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        super().__init__(session)
        self._trainer = trainer

    def _loggers(self) -> list[Any]:
        """Return those that write from this rank."""
        return self._trainer.loggers if self._trainer.is_global_zero else []

    def _folders(self) -> dict[str, list[Any]]:
        folders: dict[str, list[Any]] = {}
        for logger in self._loggers():
            if is_a(logger, "TensorBoardLogger", "CSVLogger") and "://" not in str(logger.log_dir):
                folders.setdefault(os.path.abspath(logger.log_dir), []).append(logger)
        return folders

    def flush(self) -> None:
        for logger in self._loggers():
            with ignoring(OSError):
                logger.save()
                if is_a(logger, "TensorBoardLogger"):
                    logger.experiment.flush()

    def _ends_in(self, folder: Path) -> Ends:
        return {**super()._ends_in(folder), str(table := folder / "metrics.csv"): len(_lines(table)[1:])}

    def _cut(self, folder: Path, its_writers: list[Any], ends: Ends, ours: set[str]) -> None:
        for logger in its_writers:
            if is_a(logger, "CSVLogger"):
                _cut_table(table := folder / "metrics.csv", ends.get(str(table), 0))
            else:
                super()._cut(folder, [logger.experiment], ends, ours)

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        super().load_state_dict(state)
        final = self._session.resume_point.final
        # With `log_model`, a logger learns of the script's checkpoints only when one is saved, and none may be.
        for logger in self._loggers():
            if is_a(logger, "WandbLogger") and not (final and self._wandb.was_finished(logger.version)):
                for callback in self._trainer.checkpoint_callbacks:
                    if is_a(callback, "ModelCheckpoint"):
                        logger.after_save_checkpoint(callback)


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
