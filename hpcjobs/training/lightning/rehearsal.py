"""A rank's part in a rehearsal: a short fit, sent elsewhere, that leaves a trace of its state."""

import contextlib
import json
import math
import os
from collections.abc import Callable
from typing import Any

from hpcjobs import files
from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import is_a
from hpcjobs.libraries.patching import around
from hpcjobs.runs.choices import Choice, choose_once
from hpcjobs.runs.traces import INTERRUPTED
from hpcjobs.training.dataloading.choosing import resumable_type
from hpcjobs.training.dataloading.map_style import MapLoader
from hpcjobs.training.lightning.callback import callback
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.process.seeds import derive
from hpcjobs.training.state import rng
from hpcjobs.training.state.digests import digest

# Short epochs, so that a few steps cover validation and an epoch's end too.
STEPS_AN_EPOCH, EVALUATION_BATCHES = 4, 2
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


class Rehearser:
    """Shortens one fit, interrupts it at fixed steps, and records digests of its state after each batch."""

    def __init__(self, rank: Rank, trainer: Trainer, fit: int) -> None:
        self._rank, self._trainer, self._fit = rank, trainer, fit
        self._of_batch: dict[str, str | None] = {}
        self._max_steps = trainer.max_steps
        self._first_epoch = choose_once(rank.state, Choice.FIRST_EPOCH, fit, value=trainer.current_epoch)
        self._tracing = contextlib.ExitStack()

    def shorten(self) -> None:
        """This comes after the optimizers are made, so schedules keep their real length."""
        trainer, of_batch = self._trainer, self._of_batch
        trainer.limit_train_batches = STEPS_AN_EPOCH_OF_A_STREAM * trainer.accumulate_grad_batches
        trainer.val_check_interval, trainer.check_val_every_n_epoch = 1.0, 1
        trainer._val_check_time_interval = trainer.fit_loop._combined_loader = None

        def note_batch(batch: Any, *_: Any) -> None:
            of_batch["batch"] = digest(batch)

        def note_loss(outputs: Any, *_: Any) -> None:
            of_batch["loss"] = digest(outputs.get("loss") if isinstance(outputs, dict) else outputs)

        self._tracing.enter_context(callback(trainer, on_train_batch_start=note_batch, on_train_batch_end=note_loss))

    def shorten_epochs(self, combined: Any) -> None:
        """Lightning has just made the training loaders, and has yet to count their batches."""
        most = STEPS_AN_EPOCH * self._trainer.accumulate_grad_batches
        if all(resumable_type(loader) is MapLoader for loader in combined.flattened):
            combined.limits = [min(limit, most) for limit in combined.limits]

    def end_or_interrupt(self, steps_done: int) -> None:
        """Interrupt after the first step, on the first epoch's last batch, and in the middle of the next epoch."""
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        epoch, batches = trainer.current_epoch - self._first_epoch, loop.batch_progress.current.completed
        steps = math.ceil(batches / trainer.accumulate_grad_batches)
        if (epoch, steps) >= (2, 2):
            loop.max_steps = trainer.global_step
        elif self._rank.state.id.endswith(INTERRUPTED) and (
            steps_done == 1 or (epoch == 0 and loop.batch_progress.is_last_batch) or (epoch, steps) == (1, 2)
        ):
            self._rank.handle_signal()

    def record_batch(self, step: int) -> None:
        trainer = self._trainer
        batch = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        self._record(
            f"step {step} (epoch {trainer.current_epoch}, batch {batch}) of fit {self._fit + 1}",
            **self._of_batch,
            random=digest(rng.capture()),
            learning_rates=[float(group.get("lr") or 0) for opt in trainer.optimizers for group in opt.param_groups],
            optimizer=digest([state.get("state", state) for state in (opt.state_dict() for opt in trainer.optimizers)]),
        )

    def record_end(self) -> None:
        self._record(f"the end of fit {self._fit + 1}")
        # The script may fit this Trainer again.
        self._trainer.fit_loop.epoch_loop.max_steps = self._max_steps
        self._tracing.close()

    def _record(self, at: str, **items: Any) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        record = {
            "at": at,
            **items,
            "weights": digest(module.state_dict()),
            "metrics": {name: digest(value) for name, value in trainer._logger_connector._callback_metrics.items()},
            "callbacks": {
                each.state_key: digest(_without_paths(each.state_dict()))
                for each in trainer.callbacks
                if self._rank.number == 0  # only its callbacks' state is saved
            },
            "attributes": {
                name: digest(value) for name, value in vars(module).items() if isinstance(value, int | float)
            },
        }
        files.append_text(self._rank.state.trace(self._rank.number), json.dumps(record) + "\n")


def _without_paths(state: Any) -> Any:
    """Each pass has its own folder."""
    if isinstance(state, dict):
        return [(_without_paths(key), _without_paths(value)) for key, value in state.items()]
    return None if isinstance(state, str) and os.path.isabs(state) else state
