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


def loader_epochs(trainer: Trainer) -> dict[str, float]:
    """Return the epochs in which the loaders that exist were made."""
    fit_loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    made = {"train": fit_loop._last_train_dl_reload_epoch}
    return made if val_loop._combined_loader is None else {**made, "val": val_loop._last_val_dl_reload_epoch}


def remake_loaders(trainer: Trainer, epochs: dict[str, float]) -> None:
    """Make the loaders as of those epochs, which matters to scripts that reload them now and then."""
    fit_loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    progress: Any = fit_loop.epoch_progress.current
    reloads = trainer.reload_dataloaders_every_n_epochs
    now = progress.processed, progress.completed
    for name, epoch in epochs.items():
        loop = fit_loop if name == "train" else val_loop
        if reloads:
            loop._combined_loader = None
            progress.processed = progress.completed = int(max(epoch, 0))
        setattr(trainer, "training" if name == "train" else "validating", True)
        loop.setup_data()
        setattr(loop, f"_last_{name}_dl_reload_epoch", epoch)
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
