"""Connect Lightning to `Fit`, and install the adapter's other patches. `libraries/internals.py` lists them all."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hpcjobs.errors import ErrorCode, HpcjobsError
from hpcjobs.libraries import versions
from hpcjobs.libraries.internals import require, resolve
from hpcjobs.libraries.patching import around, assign
from hpcjobs.node.shared_state import Phase
from hpcjobs.training.lightning import rehearsal
from hpcjobs.training.lightning.fit import Fit
from hpcjobs.training.lightning.setup import deepspeed, devices, prepare_data
from hpcjobs.training.lightning.state import loggers, model_checkpoint, roots
from hpcjobs.training.lightning.types import Trainer
from hpcjobs.training.process.rank import Rank
from hpcjobs.training.session.fits import fits_of

# Each method of Lightning's on the left runs inside the `Fit` method on the right, while a fit is on.
_DURING_A_FIT: dict[tuple[str, str], Callable[..., Any]] = {
    (
        "trainer.connectors.checkpoint_connector._CheckpointConnector",
        "_restore_modules_and_callbacks",
    ): Fit.load,
    (
        "trainer.connectors.checkpoint_connector._CheckpointConnector",
        "restore_optimizers_and_schedulers",
    ): Fit.load_optimizers,
    ("Trainer", "_run_stage"): Fit.train,
    ("loops.fit_loop._FitLoop", "setup_data"): Fit.set_up_training_data,
    ("loops.fit_loop._FitLoop", "on_run_start"): Fit.start_training,
    ("loops.fit_loop._FitLoop", "on_advance_start"): Fit.start_epoch,
    ("loops.fit_loop._FitLoop", "on_advance_end"): Fit.end_epoch,
    ("loops.training_epoch_loop._TrainingEpochLoop", "on_run_start"): Fit.start_batches,
    ("loops.training_epoch_loop._TrainingEpochLoop", "advance"): Fit.train_batch,
    ("loops.evaluation_loop._EvaluationLoop", "setup_data"): Fit.set_up_validation_data,
    ("loops.evaluation_loop._EvaluationLoop", "run"): Fit.validate,
    ("loops.evaluation_loop._EvaluationLoop", "on_run_end"): Fit.run_hooks,
    ("loops.fit_loop._FitLoop", "on_run_end"): Fit.end_training,
}


def adapt(rank: Rank, package: ModuleType) -> None:
    # Read from the environment on import, which for a forked rank was before it had one.
    rank_zero: Any = importlib.import_module(f"{package.__name__}.utilities.rank_zero")
    rank_zero.rank_zero_only.rank = rank.number
    warnings.filterwarnings("ignore", "The `srun` command is available on your system but is not used")
    if "fabric" in package.__name__:
        require(package.__name__)
        devices.install_in_fabric(rank, package.Fabric)
    else:
        _adapt_trainer(rank, package.__name__, package.__version__)


def _adapt_trainer(rank: Rank, package: str, version: str) -> None:
    if refusal := versions.refusal(package.partition(".")[0], version):
        raise HpcjobsError(refusal, code=ErrorCode.LIBRARY)
    require(package, "torch")
    fits, trainer_class = fits_of(rank), resolve(package, "Trainer")
    _leave_stopping_to_us(package)
    devices.install(rank, trainer_class)
    prepare_data.install(rank, package)
    roots.install(package)
    loggers.install(rank, package)
    model_checkpoint.install(fits, package)
    deepspeed.install(rank, package)
    if rank.config.rehearsal_pass:
        rehearsal.install(rank, package)

    @around(trainer_class, "fit")
    def fit_in_session(fit: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        call = functools.partial(fit, trainer, *args, **kwargs)
        if Fit.current:  # a fit inside another's callback is part of that one's step
            call()
        else:
            Fit(fits, trainer).run(call)

    def report_evaluation(evaluate: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        results = evaluate(trainer, *args, **kwargs)
        if not Fit.current:
            fits.progress.update(fits.steps_done, trainer.callback_metrics, keep=True)
            fits.progress.flush()
        return results

    for name in ("validate", "test"):
        around(trainer_class, name)(report_evaluation)
    for (owner, name), method in _DURING_A_FIT.items():
        around(resolve(package, owner), name)(functools.partial(_in_current_fit, method))

    @around(trainer_class, "save_checkpoint")
    def time_save(save: Callable[..., None], trainer: Trainer, filepath: Any, *args: Any, **kwargs: Any) -> None:
        with rank.timer.during(Phase.SAVE):
            if Fit.current and Fit.current.trainer is trainer:
                Fit.current.script_checkpoints.before_writing(os.fspath(filepath))
            save(trainer, filepath, *args, **kwargs)
            if Fit.current and Fit.current.trainer is trainer:
                Fit.current.script_checkpoints.note_written(os.fspath(filepath))

    @around(resolve(package, "loops.fetchers._DataFetcher"), "setup")
    def read_through_us(setup: Callable[..., None], fetcher: Any, combined: Any) -> None:
        setup(fetcher, Fit.current.take_over_loaders(fetcher, combined) if Fit.current else combined)


def _in_current_fit(
    method: Callable[..., Any],
    original: Callable[..., Any],
    owner: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if Fit.current and getattr(owner, "trainer", owner) is Fit.current.trainer:
        return method(Fit.current, functools.partial(original, owner), *args, **kwargs)
    return original(owner, *args, **kwargs)


def _leave_stopping_to_us(package: str) -> None:
    # Its SIGTERM handler saves nothing, exits with 0 and can deadlock.
    assign(
        resolve(package, "trainer.connectors.signal_connector._SignalConnector"), "register_signal_handlers", _nothing
    )
    # To serve that handler, it waits for the device before every batch.
    assign(resolve(package, "loops.training_epoch_loop._TrainingEpochLoop"), "_broadcast_sigterm_tensor", _nothing)
    # Under Slurm it would load any hpc_ckpt_* in the root folder, another run's too.
    assign(resolve(package, "trainer.connectors.checkpoint_connector._CheckpointConnector"), "_hpc_resume_path", None)


def _nothing(_: Any) -> None:
    pass
