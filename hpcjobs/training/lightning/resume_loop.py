"""Re-enter Lightning's fit loop just after a training batch."""

from collections.abc import Callable
from typing import Any

import torch

from hpcjobs.libraries.lightning import is_a
from hpcjobs.training.lightning.types import Trainer


def forget_restart(trainer: Trainer) -> None:
    """Keep the counters that Lightning has loaded, but not its ideas about what to skip or repeat."""
    fit_loop = trainer.fit_loop
    fit_loop._combined_loader_states_to_load = []  # rank 0's; each rank has its own with us
    loops = [fit_loop]
    while loops:
        loop = loops.pop()
        loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
        loops += [child for child in vars(loop).values() if is_a(child, "_Loop")]


def loader_loop(trainer: Trainer, stage: str) -> Any:
    return trainer.fit_loop if stage == "train" else trainer.fit_loop.epoch_loop.val_loop


def will_make_loader(trainer: Trainer, stage: str) -> bool:
    loop = loader_loop(trainer, stage)
    if stage == "val" and not (trainer.limit_val_batches and loop._data_source.is_defined()):
        return False
    return loop._combined_loader is None or getattr(loop, f"_should_reload_{stage}_dl")


def remake_loader(trainer: Trainer, stage: str, epoch: int, counts_from: float) -> None:
    """Make a loader as of that epoch. `counts_from` says when it is due again, in scripts that reload now and then."""
    loop = loader_loop(trainer, stage)
    progress: Any = trainer.fit_loop.epoch_progress.current
    now = progress.processed, progress.completed
    loop._combined_loader = None
    progress.processed = progress.completed = epoch
    setattr(trainer, "training" if stage == "train" else "validating", True)
    loop.setup_data()
    setattr(loop, f"_last_{stage}_dl_reload_epoch", counts_from)
    progress.processed, progress.completed = now
    trainer.training = True


def reenter(trainer: Trainer, restore: Callable[[], None]) -> None:
    """Do what `Trainer._run_stage` would have gone on to do. `restore` runs after the start-up hooks."""
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    trainer.strategy.barrier("run-stage")
    trainer.lightning_module.zero_grad()
    torch.set_grad_enabled(True)
    with torch.autograd.set_detect_anomaly(trainer._detect_anomaly):
        groups = [(group, dict(group)) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        fit_loop.on_run_start()
        _wake_callbacks(trainer)
        for group, as_loaded in groups:  # hooks may have set a learning rate, or built a scheduler
            group.update(as_loaded)
        restore()
        with trainer.profiler.profile("run_training_epoch"):
            assert fit_loop._data_fetcher is not None
            epoch_loop.on_advance_end(fit_loop._data_fetcher)
            _run_until_done(epoch_loop, [epoch_loop.advance, epoch_loop.on_advance_end], fit_loop._data_fetcher)
        fit_loop.on_advance_end()
        fit_loop._restarting = False
        _run_until_done(fit_loop, [fit_loop.on_advance_start, fit_loop.advance, fit_loop.on_advance_end])
        fit_loop.on_run_end()


def _run_until_done(loop: Any, stages: list[Callable[..., None]], *args: Any) -> None:
    try:
        while not loop.done:
            for stage in stages:
                stage(*args)
    except StopIteration:
        pass


def _wake_callbacks(trainer: Trainer) -> None:
    """Two of Lightning's callbacks build what they need in the epoch's first hook, which has gone by."""
    for callback in trainer.callbacks:
        if is_a(callback, "ProgressBar", "StochasticWeightAveraging"):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
