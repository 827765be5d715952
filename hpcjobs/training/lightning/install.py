"""Every place where we step into Lightning."""

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hpcjobs import versions
from hpcjobs.errors import HpcjobsError
from hpcjobs.training.board import Phase
from hpcjobs.training.lightning import deepspeed, layout, links, loggers, preparing, rehearsal, script_checkpoints
from hpcjobs.training.lightning.fit import Fit
from hpcjobs.training.lightning.fits import Fits
from hpcjobs.training.lightning.internals import internal
from hpcjobs.training.patching import around
from hpcjobs.training.rank import Rank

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
    ("loops.evaluation_loop._EvaluationLoop", "_evaluation_step"): Fit.validate_batch,
    ("loops.evaluation_loop._EvaluationLoop", "on_run_end"): Fit.run_hooks,
    ("loops.fit_loop._FitLoop", "on_run_end"): Fit.end_training,
}


def adapt(rank: Rank, package: ModuleType) -> None:
    # Read from the environment on import, which for a forked rank was before it had one.
    rank_zero: Any = importlib.import_module(f"{package.__name__}.utilities.rank_zero")
    rank_zero.rank_zero_only.rank = rank.number
    warnings.filterwarnings("ignore", "The `srun` command is available on your system but is not used")
    if "fabric" in package.__name__:
        layout.install_in_fabric(rank, package.Fabric)
    else:
        _adapt_trainer(rank, package.__name__, package.__version__)


@functools.cache
def _fits(rank: Rank) -> Fits:
    return Fits(rank)


def _adapt_trainer(rank: Rank, package: str, version: str) -> None:
    if refusal := versions.refusal(package.partition(".")[0], version):
        raise HpcjobsError(refusal)
    fits, trainer_class = _fits(rank), internal(package, "Trainer")
    _leave_stopping_to_us(package)
    layout.install(rank, trainer_class)
    preparing.install(rank, package)
    loggers.install(rank, package)
    script_checkpoints.install(fits, package)
    links.install(rank, package)
    deepspeed.install(rank, package)
    if rank.assignment.rehearsal_pass:
        rehearsal.install(rank, package)

    @around(trainer_class, "fit")
    def _(fit: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        call = functools.partial(fit, trainer, *args, **kwargs)
        # A fit inside another's callback is part of that one's step.
        return call() if fits.current else Fit(fits, trainer).run(call)

    for name in ("validate", "test"):
        around(trainer_class, name)(fits.report_evaluation)
    for (owner, name), method in _DURING_A_FIT.items():
        around(internal(package, owner), name)(functools.partial(_in_current_fit, fits, method))

    @around(internal(package, "strategies.Strategy"), "backward")
    def _(backward: Callable[..., Any], strategy: Any, closure_loss: Any, *args: Any, **kwargs: Any) -> Any:
        if fits.current and strategy is fits.current.trainer.strategy:
            fits.current.note_loss(closure_loss)
        return backward(strategy, closure_loss, *args, **kwargs)

    @around(trainer_class, "save_checkpoint")
    def _(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with rank.pulse.during(Phase.SAVE):
            save(*args, **kwargs)

    @around(internal(package, "loops.fetchers._DataFetcher"), "setup")
    def _(setup: Callable[..., None], fetcher: Any, combined: Any) -> None:
        setup(fetcher, fits.current.take_over_loaders(fetcher, combined) if fits.current else combined)


def _in_current_fit(
    fits: Fits,
    method: Callable[..., Any],
    original: Callable[..., Any],
    owner: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if fits.current and getattr(owner, "trainer", owner) is fits.current.trainer:
        return method(fits.current, functools.partial(original, owner), *args, **kwargs)
    return original(owner, *args, **kwargs)


def _leave_stopping_to_us(package: str) -> None:
    # Its SIGTERM handler saves nothing, exits with 0 and can deadlock.
    internal(package, "trainer.connectors.signal_connector._SignalConnector").register_signal_handlers = _nothing
    # To serve that handler, it waits for the device before every batch.
    internal(package, "loops.training_epoch_loop._TrainingEpochLoop")._broadcast_sigterm_tensor = _nothing
    # Under Slurm it would load any hpc_ckpt_* in the root folder, another run's too.
    internal(package, "trainer.connectors.checkpoint_connector._CheckpointConnector")._hpc_resume_path = None


def _nothing(_: Any) -> None:
    pass
