"""The script's own loggers: one folder across all attempts, in which redone steps show once."""

import collections
import csv
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a
from hpcjobs.libraries.patching import around
from hpcjobs.runs.choices import Choice, choose_once, chosen_value
from hpcjobs.runs.script_files import claims
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.integrations.wandb.tracking import tracking
from hpcjobs.training.rank.import_hooks import when_imported
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.curves import Log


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


def logs_of(trainer: Trainer) -> Iterator[Log]:
    for logger in _on_this_rank(trainer):
        if is_a(logger, "TensorBoardLogger"):
            yield Log(str(logger.log_dir), functools.partial(_flush_events, logger), logger.experiment.close)
        else:
            yield Log(str(logger.log_dir) if is_a(logger, "CSVLogger") else "", logger.save, None)


def _on_this_rank(trainer: Trainer) -> list[Any]:
    return trainer.loggers if trainer.is_global_zero else []


def _flush_events(logger: Any) -> None:
    logger.save()
    logger.experiment.flush()


def announce_checkpoints(rank: Rank, trainer: Trainer, fit_was_finished: bool) -> None:
    """With `log_model`, wandb's logger learns of the script's checkpoints only when one is saved, and none may be."""
    for logger in _on_this_rank(trainer):
        if is_a(logger, "WandbLogger") and not (fit_was_finished and tracking(rank).was_finished(logger.version)):
            for callback in trainer.checkpoint_callbacks:
                if is_a(callback, "ModelCheckpoint"):
                    logger.after_save_checkpoint(callback)
