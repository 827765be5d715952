"""Connect Lightning to `FitAdapter`, and install the other patches. `libraries/internals.py` lists them all."""

import functools
import importlib
import os
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hpcjobs.debug import ignoring
from hpcjobs.libraries import versions
from hpcjobs.libraries.internals import mismatch, resolve
from hpcjobs.libraries.patching import around, assign
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.frameworks.lightning import (
    accelerators,
    deepspeed,
    fit_roots,
    loggers,
    model_checkpoint,
    prepare_data,
    rehearsing,
)
from hpcjobs.training.frameworks.lightning.fit_adapter import FitAdapter
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.rank.among_commands import obstacle
from hpcjobs.training.rank.rank import Rank
from hpcjobs.training.resume.fits import fits_of

_CONNECTOR = "trainer.connectors.checkpoint_connector._CheckpointConnector"
# Each method of Lightning's on the left runs inside the `FitAdapter` method on the right, while a fit is on.
_DURING_A_FIT: dict[tuple[str, str], Callable[..., Any]] = {
    (_CONNECTOR, "_restore_modules_and_callbacks"): FitAdapter.load,
    (_CONNECTOR, "restore_optimizers_and_schedulers"): FitAdapter.load_optimizers,
    ("Trainer", "_run_stage"): FitAdapter.train,
    ("loops.fit_loop._FitLoop", "setup_data"): functools.partial(FitAdapter.set_up_data, stage="train"),
    ("loops.fit_loop._FitLoop", "on_run_start"): FitAdapter.start_training,
    ("loops.fit_loop._FitLoop", "on_advance_start"): FitAdapter.start_epoch,
    ("loops.fit_loop._FitLoop", "on_advance_end"): FitAdapter.end_epoch,
    ("loops.training_epoch_loop._TrainingEpochLoop", "on_run_start"): FitAdapter.start_batches,
    ("loops.training_epoch_loop._TrainingEpochLoop", "advance"): FitAdapter.train_batch,
    ("loops.evaluation_loop._EvaluationLoop", "setup_data"): functools.partial(FitAdapter.set_up_data, stage="val"),
    ("loops.evaluation_loop._EvaluationLoop", "run"): FitAdapter.validate,
    ("loops.evaluation_loop._EvaluationLoop", "on_run_end"): FitAdapter.run_hooks,
    ("loops.fit_loop._FitLoop", "on_run_end"): FitAdapter.end_training,
}


def adapt(rank: Rank, package: ModuleType) -> None:
    # Read from the environment on import, which for a forked rank was before it had one.
    with ignoring(ImportError, AttributeError):  # the oldest versions have it elsewhere, and set it again themselves
        rank_zero: Any = importlib.import_module(f"{package.__name__}.utilities.rank_zero")
        rank_zero.rank_zero_only.rank = rank.number
    warnings.filterwarnings("ignore", "The `srun` command is available on your system but is not used")
    # Without an adapter, its loops are found like a script's own. A version's own notice has been given.
    if versions.release(package.__version__) < versions.LIBRARIES["lightning"].oldest:
        return
    if mismatch("torch"):  # pytorch.py reports it
        return
    if problem := mismatch(package.__name__):
        rank.lower(Reason.TRAINER_UNSUPPORTED, problem=problem)
    elif "fabric" in package.__name__:
        accelerators.install_in_fabric(rank, package.Fabric)
    else:
        _adapt_trainer(rank, package.__name__)


def _adapt_trainer(rank: Rank, package: str) -> None:
    fits, trainer_class = fits_of(rank), resolve(package, "Trainer")
    _leave_stopping_to_us(package)
    accelerators.install(rank, trainer_class)
    prepare_data.install(rank, package)
    fit_roots.install(package)
    loggers.install(rank, package)
    model_checkpoint.install(fits, package)
    deepspeed.install(rank, package)
    if rank.config.rehearsal_pass:
        rehearsing.install(rank, package)

    @around(trainer_class, "fit")
    def as_a_fit(fit: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        call = functools.partial(fit, trainer, *args, **kwargs)
        if FitAdapter.current:  # a fit inside another's callback is part of that one's step
            call()
        elif problem := obstacle(rank):
            rank.decline("Trainer", problem)
            call()
        else:
            FitAdapter(fits, trainer).run(call)

    def report_evaluation(evaluate: Callable[..., Any], trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        results = evaluate(trainer, *args, **kwargs)
        if not FitAdapter.current:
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
            if FitAdapter.current and FitAdapter.current.trainer is trainer:
                FitAdapter.current.engine.kept_files.before_writing(os.fspath(filepath))
            save(trainer, filepath, *args, **kwargs)
            if FitAdapter.current and FitAdapter.current.trainer is trainer:
                FitAdapter.current.engine.kept_files.note_written(os.fspath(filepath))

    @around(resolve(package, "loops.fetchers._DataFetcher"), "setup")
    def read_through_us(setup: Callable[..., None], fetcher: Any, combined: Any) -> None:
        setup(fetcher, FitAdapter.current.take_over_loaders(fetcher, combined) if FitAdapter.current else combined)


def _in_current_fit(
    method: Callable[..., Any],
    original: Callable[..., Any],
    owner: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if FitAdapter.current and getattr(owner, "trainer", owner) is FitAdapter.current.trainer:
        return method(FitAdapter.current, functools.partial(original, owner), *args, **kwargs)
    return original(owner, *args, **kwargs)


def _leave_stopping_to_us(package: str) -> None:
    # Its SIGTERM handler saves nothing, exits with 0 and can deadlock.
    assign(
        resolve(package, "trainer.connectors.signal_connector._SignalConnector"), "register_signal_handlers", _nothing
    )
    # To serve that handler, it waits for the device before every batch.
    assign(resolve(package, "loops.training_epoch_loop._TrainingEpochLoop"), "_broadcast_sigterm_tensor", _nothing)
    # Under Slurm it would load any hpc_ckpt_* in the root folder, another run's too.
    assign(resolve(package, _CONNECTOR), "_hpc_resume_path", None)


def _nothing(_: Any) -> None:
    pass
