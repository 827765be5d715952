"""Shorten a Trainer's fit for a rehearsal, and send its files elsewhere."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from hpcjobs import files
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a
from hpcjobs.libraries.patching import around
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.training.frameworks.lightning.loops import callback
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.loaders.choosing import resumable_type
from hpcjobs.training.loaders.map_style import MapLoader
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.rank.seeds import derive
from hpcjobs.training.resume.fits import Fit
from hpcjobs.training.resume.rehearsal import STEPS_AN_EPOCH, Rehearser
from hpcjobs.training.script_state.digests import digest

EVALUATION_BATCHES = 2
# A stream often does something as it ends, so it gets the chance to.
STEPS_AN_EPOCH_OF_A_STREAM = 32


def install(rank: Rank, package: str) -> None:
    """Send Lightning's loggers and checkpoints to the pass's own folder."""
    folder = str(files.make_folder(rank.state.outputs))

    def redirected(logger: Any) -> Any:
        if is_a(logger, "TensorBoardLogger", "CSVLogger"):
            logger._root_dir = logger._save_dir = folder
        elif is_a(logger, "WandbLogger"):
            logger._save_dir = logger._wandb_init["dir"] = folder
            logger._wandb_init["mode"] = "offline"
        else:
            return resolve(package, "loggers.logger.DummyLogger")()
        return logger

    @around(resolve(package, "Trainer"), "__init__")
    def redirect_loggers(init: Callable[..., None], trainer: Trainer, **given: Any) -> None:
        init(trainer, **{**given, "default_root_dir": folder})
        trainer.loggers = [redirected(logger) for logger in trainer.loggers]
        for stage in ("val", "test", "predict"):
            if getattr(trainer, f"limit_{stage}_batches"):
                setattr(trainer, f"limit_{stage}_batches", EVALUATION_BATCHES)

    # A module's configure_callbacks adds its callbacks later than the Trainer's own.
    @around(resolve(package, "callbacks.ModelCheckpoint"), "setup")
    def redirect_checkpoints(setup: Callable[..., None], callback: Any, *args: Any, **kwargs: Any) -> None:
        if callback.dirpath and not str(callback.dirpath).startswith(folder):
            callback.dirpath = os.path.join(folder, derive(str(callback.dirpath)).to_bytes(4, "little").hex())
        setup(callback, *args, **kwargs)


@contextlib.contextmanager
def shortened(fit: Fit, trainer: Trainer, rehearser: Rehearser) -> Iterator[None]:
    """This comes after the optimizers are made, so schedules keep their real length."""
    loop, max_steps = trainer.fit_loop.epoch_loop, trainer.max_steps
    first_epoch = choose_once(fit.rank.state, Choice.FIRST_EPOCH, fit.number, value=trainer.current_epoch)
    trainer.limit_train_batches = STEPS_AN_EPOCH_OF_A_STREAM * trainer.accumulate_grad_batches
    trainer.val_check_interval, trainer.check_val_every_n_epoch = 1.0, 1
    trainer._val_check_time_interval = trainer.fit_loop._combined_loader = None

    def end_batch(outputs: Any, *_: Any) -> None:
        rehearser.note_loss(outputs.get("loss") if isinstance(outputs, dict) else outputs)
        epoch, batches = trainer.current_epoch - first_epoch, loop.batch_progress.current.ready
        if (epoch, math.ceil(batches / trainer.accumulate_grad_batches)) >= (2, 2) and not loop._should_accumulate():
            loop.max_steps = trainer.global_step
        elif epoch == 0 and loop.batch_progress.is_last_batch:  # a stream's epoch is longer than the others
            rehearser.interrupt()

    with callback(
        trainer, on_train_batch_start=lambda batch, *_: rehearser.note_batch(batch), on_train_batch_end=end_batch
    ):
        yield
    loop.max_steps = max_steps  # the script may fit this Trainer again


def shorten_epochs(trainer: Trainer, combined: Any) -> None:
    """Lightning has just made the training loaders, and has yet to count their batches."""
    if all(resumable_type(loader) is MapLoader for loader in combined.flattened):
        combined.limits = [min(limit, STEPS_AN_EPOCH * trainer.accumulate_grad_batches) for limit in combined.limits]


def traced(trainer: Trainer) -> dict[str, Any]:
    callbacks = trainer.callbacks if trainer.is_global_zero else []  # only its callbacks' state is saved
    return {
        "metrics": {name: digest(value) for name, value in trainer._logger_connector._callback_metrics.items()},
        "callbacks": {each.state_key: digest(_without_paths(each.state_dict())) for each in callbacks},
    }


def _without_paths(state: Any) -> Any:
    """Each pass has its own folder. Whether two equal values are one object does not count."""
    if isinstance(state, dict):
        return [(_without_paths(key), _without_paths(value)) for key, value in state.items()]
    return None if isinstance(state, str) and os.path.isabs(state) else digest(state)
