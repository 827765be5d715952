"""Lightning's loops: their hooks, what they hold beside its checkpoint, and how to enter them just after a batch."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchmetrics

from hpcjobs.libraries.internals import resolve
from hpcjobs.libraries.lightning import holders_of, is_a, package_of, scripts_callbacks
from hpcjobs.training.frameworks.lightning.types import Trainer


@contextlib.contextmanager
def callback(trainer: Trainer, **hooks: Callable[..., None]) -> Iterator[None]:
    """Call each function as the hook of that name, without the arguments `trainer` and `pl_module`."""

    def as_method(hook: Callable[..., None]) -> Callable[..., None]:
        return lambda _self, _trainer, _module, *args, **kwargs: hook(*args, **kwargs)

    base = resolve(package_of(trainer), "Callback")
    members: dict[str, Any] = {name: as_method(hook) for name, hook in hooks.items()}
    # A script may copy or pickle the Trainer's callbacks.
    members |= {"__module__": __name__, "__reduce__": lambda _: (base, ())}
    ours = type("Hpcjobs", (base,), members)()
    # Scripts look for their own callback at the start of the list, and for ModelCheckpoint at its end.
    trainer.callbacks.insert(max(len(trainer.callbacks) - 1, 1), ours)
    try:
        yield
    finally:
        trainer.callbacks[:] = [each for each in trainer.callbacks if each is not ours]


_LOGGED = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


def metrics_of(trainer: Trainer) -> dict[str, torchmetrics.Metric]:
    found: dict[str, torchmetrics.Metric] = {}
    for name, holder in holders_of(trainer).items():
        modules = {name: holder}
        if not name.startswith("model."):
            held = {key: value for key, value in vars(holder).items() if isinstance(value, torch.nn.Module)}
            modules = {f"{name}.{key}.{sub}": m for key, value in held.items() for sub, m in value.named_modules()}
        found |= {key: module for key, module in modules.items() if isinstance(module, torchmetrics.Metric)}
    return found


def counters(trainer: Trainer) -> dict[str, Any]:
    fit_loop, connector, val_loop = trainer.fit_loop, trainer._logger_connector, loader_loop(trainer, "val")
    return {
        "results": dict(fit_loop.epoch_loop._results),
        "logged": {name: getattr(connector, name) for name in _LOGGED},
        "logging_place": (connector._first_loop_iter, connector._current_fx),
        "accumulate": trainer.accumulate_grad_batches,
        "should_stop": trainer.should_stop,
        "restarting": fit_loop._restarting,  # in the first epoch after the script's own ckpt_path
        "validated": (val_loop._has_run, dict(val_loop._seen_batches_per_dataloader)),
    }


def set_counters(trainer: Trainer, saved: dict[str, Any], resized: bool) -> None:
    fit_loop, connector, val_loop = trainer.fit_loop, trainer._logger_connector, loader_loop(trainer, "val")
    fit_loop.epoch_loop._results.update({} if resized else saved["results"])
    vars(connector).update(saved["logged"])
    connector._first_loop_iter, connector._current_fx = saved["logging_place"]
    if any(is_a(callback, "GradientAccumulationScheduler") for callback in trainer.callbacks) or not resized:
        trainer.accumulate_grad_batches = saved["accumulate"]
    trainer.should_stop, fit_loop._restarting = saved["should_stop"], saved["restarting"]
    val_loop._has_run = saved["validated"][0]
    val_loop._seen_batches_per_dataloader.update(saved["validated"][1])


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
        fit_loop.on_run_start()
        _wake_callbacks(trainer)
        restore()
        with trainer.profiler.profile("run_training_epoch"):
            assert fit_loop._data_fetcher is not None
            epoch_loop.on_advance_end(fit_loop._data_fetcher)
            _run_until_done(epoch_loop, [epoch_loop.advance, epoch_loop.on_advance_end], fit_loop._data_fetcher)
        fit_loop.on_advance_end()
        _end_iteration(fit_loop)
        _run_until_done(fit_loop, [fit_loop.on_advance_start, fit_loop.advance, fit_loop.on_advance_end])
        fit_loop.on_run_end()


def _run_until_done(loop: Any, stages: list[Callable[..., None]], *args: Any) -> None:
    try:
        while not loop.done:
            for stage in stages:
                stage(*args)
            _end_iteration(loop)
    except StopIteration:
        _end_iteration(loop)


def _end_iteration(loop: Any) -> None:
    loop._restarting = False
    getattr(loop, "on_iteration_done", lambda: None)()  # Lightning 2.2 has none


def _wake_callbacks(trainer: Trainer) -> None:
    """Two of Lightning's callbacks build what they need in the epoch's first hook, which has gone by."""
    for callback in trainer.callbacks:
        if is_a(callback, "ProgressBar", "StochasticWeightAveraging"):
            callback.on_train_epoch_start(trainer, trainer.lightning_module)


def run_scripts_hooks(trainer: Trainer, hook: str) -> None:
    for callback in scripts_callbacks(trainer).values():
        getattr(callback, hook)(trainer, trainer.lightning_module)
    resolve(package_of(trainer), "trainer.call._call_lightning_module_hook")(trainer, hook)
