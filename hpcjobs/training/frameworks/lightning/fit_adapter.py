"""One call of `Trainer.fit`, as the engine's `Adapter`.

A resumed fit re-enters Lightning's loops right after the saved batch, so no hook runs twice or not at all.
Lightning's own restart logic differs between versions, and is not used.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from hpcjobs.libraries.lightning import is_a
from hpcjobs.migrations.lightning_1 import Format1
from hpcjobs.node.shared_state import Phase
from hpcjobs.runs.exactness import Reason
from hpcjobs.training.checkpoints.formats import KEY
from hpcjobs.training.frameworks.lightning import accelerators, deepspeed, fit_roots, loggers, loops, rehearsing
from hpcjobs.training.frameworks.lightning.batches import TrainingBatches
from hpcjobs.training.frameworks.lightning.checkpointer import LightningCheckpointer, as_in_first_attempt
from hpcjobs.training.frameworks.lightning.loops import callback
from hpcjobs.training.frameworks.lightning.model_checkpoint import ModelCheckpointFiles
from hpcjobs.training.frameworks.lightning.types import Trainer
from hpcjobs.training.loaders.webdataset_seeds import seed_webdataset
from hpcjobs.training.resume.adapter import MOST_BATCHES_A_STEP, Adapter, Layout, Parts, State
from hpcjobs.training.resume.curves import Log
from hpcjobs.training.resume.data import count_shares
from hpcjobs.training.resume.engine import Engine, Point
from hpcjobs.training.resume.fits import Fit, FitSequence
from hpcjobs.training.script_state.packing import unpack
from hpcjobs.training.script_state.walk import Root, parts_of
from hpcjobs.training.values import rng

Call = Callable[..., Any]


class FitAdapter(Adapter):
    """A method that takes a `Call` runs in place of Lightning's, which it is given. See `fit_patches.py`."""

    current: ClassVar["FitAdapter | None"] = None
    checkpointer: LightningCheckpointer
    data: TrainingBatches | None = None

    def __init__(self, fits: FitSequence, trainer: Trainer) -> None:
        self.trainer, self._fits, self._rank, self._timer = trainer, fits, fits.rank, fits.rank.timer
        self._loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._uncounted_steps = 0  # Lightning counts only the steps of the optimizers that it has wrapped
        self._batches_without_step, self._optimizer_has_stepped = 0, False
        self.checkpointer = LightningCheckpointer(trainer, self._take)
        self.engine = Engine(fits, self)
        self._fit = self.engine.fit
        self._restore: Call | None = None  # Lightning's, once it has asked to load
        self._made_in_epoch: dict[str, int] = {}  # each stage's loaders
        self._format_1: Format1 | None = None
        self._is_training = False  # Lightning's Tuner runs trial loops, which are not the fit itself
        self._loop_has_started = self._is_in_trial = self._is_described = False
        self._is_first_batch = True

    # What the engine asks.

    @property
    def step(self) -> int:
        return self.trainer.global_step + self._uncounted_steps

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @functools.cached_property
    def layout(self) -> Layout:
        return self.checkpointer.layout()

    def data_rank(self) -> int | None:
        strategy: Any = self.trainer.strategy
        return strategy.distributed_sampler_kwargs["rank"] if is_a(strategy, "ModelParallelStrategy") else None

    def parts(self) -> Parts:
        return fit_roots.parts_of(self.trainer, self.layout)

    def roots(self) -> list[Root]:
        return fit_roots.roots_of(self.trainer)

    def live_objects(self) -> State:
        """Logged values refer to the strategy that reduces them, and to metrics."""
        world = torch.distributed.group.WORLD if torch.distributed.is_available() else None
        return {
            "strategy": self.trainer.strategy,
            **({"world": world} if world else {}),
            **loops.metrics_of(self.trainer),
        }

    def logs(self) -> Iterable[Log]:
        return loggers.logs_of(self.trainer)

    def kept_files(self, fit: Fit) -> ModelCheckpointFiles:
        return ModelCheckpointFiles(fit, self.trainer)

    def structure(self) -> State:
        trainer, callbacks = self.trainer, map(type, self.trainer.callbacks)
        return {
            "trainer.callbacks": [each.__name__ for each in callbacks if not each.__module__.startswith("hpcjobs.")],
            "trainer.lr_scheduler_configs": [(each.interval, each.frequency) for each in trainer.lr_scheduler_configs],
            "trainer.num_training_batches": trainer.num_training_batches,
        }

    def traced(self) -> State:
        return rehearsing.traced(self.trainer)

    def counters(self) -> State:
        return loops.counters(self.trainer)

    def set_counters(self, saved: State) -> None:
        trainer, resumed = self.trainer, self._fit.resume_point
        loops.set_counters(trainer, saved, resumed.resized)
        if older := self._format_1:
            training, validation = fit_roots.loaders_of(trainer, "train"), fit_roots.loaders_of(trainer, "val")
            older.before_the_data(
                training, [] if resumed.resized else validation, loops.metrics_of(trainer), resumed.final
            )
            older.convert_position(self._fit.script_state.capture(for_data=True))
            for path in older.put_back_best_files(self._rank.run.id) if self._rank.number == 0 else ():
                self.engine.kept_files.note_written(path)

    def position(self) -> State | None:
        return None if self.data is None else self.data.position(self._fit.is_final)

    def loaders_made(self) -> dict[str, State]:
        return {
            stage: {"epoch": epoch, "counts_from": getattr(loop, f"_last_{stage}_dl_reload_epoch")}
            for stage, epoch in self._made_in_epoch.items()
            if (loop := loops.loader_loop(self.trainer, stage))._combined_loader is not None
        }

    def step_after_resizing(self) -> int | None:
        trainer, accumulate = self.trainer, self.trainer.accumulate_grad_batches
        if trainer.max_steps != -1 or math.isinf(trainer.num_training_batches):
            return None
        in_epoch = math.ceil(self._epoch_loop.batch_progress.current.completed / accumulate)
        return trainer.current_epoch * math.ceil(trainer.num_training_batches / accumulate) + in_epoch

    def make_loaders(self, stage: str, made: State) -> None:
        if self._format_1:
            self._format_1.before_making_loaders(lambda packed: unpack(packed, {}, self.device))
        if made["has_started"] or loops.loader_loop(self.trainer, stage)._combined_loader is None:
            loops.remake_loader(self.trainer, stage, made["epoch"], made["counts_from"])

    def run_epoch_hooks(self) -> None:
        loops.run_scripts_hooks(self.trainer, "on_train_epoch_start")

    def on_restored(self) -> None:
        if self._fit.resume_point.resized and self._rank.number:  # rank 0's share must not count again on each rank
            for metric in loops.metrics_of(self.trainer).values():
                metric.reset()
        if fit_roots.is_pruned(self.trainer):
            self._rank.lower(Reason.PRUNED)
        loggers.announce_checkpoints(self._rank, self.trainer, self._fit.was_finished)
        self._fits.progress.note_recorded(self.trainer._logger_connector._callback_metrics)

    def _take(self, path: Path, content: State) -> None:
        assert self._restore
        trainer, resumed = self.trainer, self._fit.resume_point
        self._uncounted_steps, as_stored = resumed.step - content["global_step"], dict(content.get("state_dict", {}))
        if self._is_training:  # again, when Lightning is past loading its loops
            trainer._checkpoint_connector.restore(str(path))
            loops.forget_restart(trainer)
        else:
            self._restore(str(path))
        if states := resumed.states.get("format_1"):
            run_hooks = functools.partial(loops.run_scripts_hooks, trainer)
            self._format_1 = Format1(trainer, states, self._rank.lower, rng.set_state_if_generator, run_hooks)
            content[KEY]["true_weights"] = self._format_1.after_loading(as_stored)

    # The steps of a fit, in the order in which Lightning takes them.

    def run(self, fit: Call) -> None:
        FitAdapter.current = self
        try:
            with self.engine.running():
                fit()
        finally:
            FitAdapter.current = None

    def load(self, restore: Call, script_checkpoint: Any = None, *args: Any, **kwargs: Any) -> None:
        """The script's own `ckpt_path` starts a fit; once we have a checkpoint, ours continues it."""
        if self._restore is None:  # or else this is the Tuner, going back to where it began
            self._restore = restore
            self.engine.open()
            if self._fit.resumed:
                return
            script_checkpoint = as_in_first_attempt(self._rank, self._fit.number, script_checkpoint)
        restore(script_checkpoint, *args, **kwargs)

    def load_optimizers(self, restore: Call) -> None:
        self.engine.note_optimizers()
        if not self._fit.is_restoring:
            restore()

    def train(self, run_stage: Call) -> None:
        engine, fit, trainer = self.engine, self._fit, self.trainer
        self._is_training = True
        engine.curves.begin()
        with rehearsing.shortened(fit, trainer, engine.rehearser) if engine.rehearser else contextlib.nullcontext():
            if fit.resumed:
                loops.forget_restart(trainer)
            engine.reached(Point.BEFORE_START_HOOKS)
            engine.start()
            if fit.was_finished:
                if self._format_1:
                    self._format_1.before_a_finished_fit()
                engine.reached(Point.READY)
            else:
                self._train_to_the_end(run_stage)
            self._report(keep=not fit.was_finished)
            engine.finish()
        self._is_training = False

    def _train_to_the_end(self, run_stage: Call) -> None:
        with (
            callback(self.trainer, on_before_backward=self._note_loss, on_validation_batch_start=self._validate_batch),
            register_optimizer_step_post_hook(lambda *_: setattr(self, "_optimizer_has_stepped", True)),
        ):
            if self._fit.resumed:
                loops.reenter(self.trainer, lambda: self.engine.reached(Point.READY))
            else:
                run_stage()

    def set_up_data(self, set_up: Call, stage: str) -> None:
        trainer, loop = self.trainer, loops.loader_loop(self.trainer, stage)
        if not loops.will_make_loader(trainer, stage):
            return set_up()
        before, epoch = loop._combined_loader, trainer.reload_dataloaders_every_n_epochs and trainer.current_epoch
        with self.engine.making_loaders(stage, lambda: fit_roots.loader_roots(trainer, stage), epoch):
            set_up()
            if stage == "val":
                seed_webdataset(parts_of(fit_roots.loaders_of(trainer, stage)))
        self._made_in_epoch[stage] = trainer.current_epoch
        if (
            stage == "train"
            and loop._combined_loader is not before
            and self.data is not None
            and not self._fit.is_restoring
        ):
            with self._fit.seeded("first pass", trainer.current_epoch):
                self.data.begin_first_pass()
        return None

    def take_over_loaders(self, fetcher: Any, combined: Any) -> Any:
        """Return what a fetcher is to read from, in place of `combined`."""
        if combined is self._loop._combined_loader:
            if self.engine.rehearser and self._is_training:
                rehearsing.shorten_epochs(self.trainer, combined)
            self.data = TrainingBatches(self._fit, self.trainer, fetcher, combined)
            return self.data
        return combined

    def start_training(self, start: Call) -> None:
        if self._is_training and self._loop_has_started:  # a learning-rate finder, in one of the fit's hooks
            self._is_training, self._is_in_trial = False, True
        self._loop_has_started = self._is_training or self._is_in_trial
        start()
        if self._is_training and not self._fit.resumed:
            self.engine.reached(Point.READY)

    def start_epoch(self, start: Call) -> None:
        self._timer.enter(Phase.FIRST_BATCH)  # it may make the loaders anew
        with self._fit.script_state.in_epoch_hooks():
            start()

    def start_batches(self, start: Call, fetcher: Any) -> None:
        self._is_first_batch = True
        start(fetcher)
        assert self.data is not None
        self.data.begin_epoch()

    def train_batch(self, advance: Call, fetcher: Any) -> None:
        progress = self._epoch_loop.batch_progress.total
        began, batches_before, step_before = self._rank.now(), progress.completed, self.step
        if self._is_first_batch:
            self._fits.progress.total_steps = self._total_steps()
        self._timer.enter(Phase.FIRST_BATCH if self._is_first_batch else Phase.STEP)
        self._is_first_batch = self._optimizer_has_stepped = False
        advance(fetcher)
        if not self._is_training or progress.completed == batches_before:
            return
        assert self.data is not None
        self.data.check_ranks_are_even()
        self.engine.saver.batch_end(self._rank.now() - began)
        if not self._is_described:
            self._is_described = True
            size = self.data.batch_size or 0
            shares = count_shares(self._fit, self.data.first_batch)
            self._fits.progress.batch_size = size * shares * self.trainer.accumulate_grad_batches
            accelerators.describe(self._rank, self.trainer, self._fits.progress.batch_size)
        if self._is_between_steps(step_before):
            self._step_end(fetcher)

    def _total_steps(self) -> int | None:
        """Return the step at which this fit will end, unless it stops early."""
        trainer, limits = self.trainer, []
        if trainer.max_steps not in (None, -1):
            limits.append(self._fit.steps_before + trainer.max_steps)
        if (epochs := trainer.max_epochs or -1) > 0 and 0 < trainer.num_training_batches < math.inf:
            accumulate, done = trainer.accumulate_grad_batches, self._epoch_loop.batch_progress.current.completed
            steps = (epochs - trainer.current_epoch) * math.ceil(trainer.num_training_batches / accumulate)
            limits.append(self._fit.step + (steps - done // accumulate) * max(len(trainer.optimizers), 1))
        return min(limits, default=None)

    @functools.cached_property
    def _is_scaled(self) -> bool:
        # DeepSpeed keeps its scaler to itself.
        plugin = self.trainer.precision_plugin
        return getattr(plugin, "scaler", None) is not None or str(plugin.precision).startswith("16")

    def _note_loss(self, loss: Any) -> None:
        self.engine.note_loss(loss, self._is_scaled)

    def _is_between_steps(self, step_before: int) -> bool:
        if self._loop._skip_backward:  # weight averaging's last pass, which only gathers statistics
            return False
        if self.trainer.lightning_module.automatic_optimization:
            if deepspeed.is_used_by(self.trainer):
                return deepspeed.has_stepped(self.trainer)
            return not self._epoch_loop._should_accumulate()
        self._batches_without_step += 1
        is_overdue = self._batches_without_step >= MOST_BATCHES_A_STEP
        if self.step == step_before and (self._optimizer_has_stepped or is_overdue or not self.trainer.optimizers):
            self._uncounted_steps += 1
        if self.step > step_before:
            self._batches_without_step = 0
        return self.step > step_before

    def _step_end(self, fetcher: Any) -> None:
        self._report(keep=self._fit.step % (self.trainer.log_every_n_steps or 50) == 0)
        # No rank can foresee a validation that goes by the clock.
        by_clock = getattr(self.trainer, "_val_check_time_interval", None) is not None
        validates = not by_clock and self._epoch_loop._should_check_val_fx(fetcher)
        pauses = validates or self._epoch_loop.batch_progress.is_last_batch
        self.engine.step_end(validates=validates, pauses=pauses, must_save=self._is_at_its_limit())

    def _is_at_its_limit(self) -> bool:
        trainer = self.trainer
        ends_last_epoch = (
            self._epoch_loop.batch_progress.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        )
        return not self.engine.rehearser and (ends_last_epoch or 0 <= trainer.max_steps <= trainer.global_step)

    def validate(self, run: Call) -> Any:
        is_a_trial = self.trainer.sanity_checking or not self._is_training
        with self.engine.validating(is_a_trial):
            results = run()
        if not is_a_trial:
            self._report(keep=True)
        return results

    def _validate_batch(self, *_: Any, **__: Any) -> None:
        self._fit.exit_if_nothing_is_lost()
        self._timer.enter(self._phase(Phase.VALIDATION))

    def _phase(self, phase: Phase) -> Phase:
        """A sanity check is part of starting up, and too short to tell how long a validation takes."""
        return Phase.SCRIPT if self.trainer.sanity_checking else phase

    def run_hooks(self, hooks: Call) -> Any:
        with self._timer.during(self._phase(Phase.HOOKS)):
            return hooks()

    def end_epoch(self, end: Call) -> None:
        if self._is_training:
            batches = self._epoch_loop.batch_progress.current.completed
            self._fit.checks.note_epoch(self.trainer.current_epoch, batches)
        self.run_hooks(end)
        if self._is_training:
            self._report(keep=True)

    def end_training(self, end: Call) -> None:
        self._timer.enter(Phase.SCRIPT)  # on_train_end runs once, so nothing is known of how long it may take
        end()
        if self._is_in_trial:
            self._is_training, self._is_in_trial = True, False

    def _report(self, keep: bool) -> None:
        # `trainer.callback_metrics` may reduce over ranks, at a moment when the script does not expect it.
        self._fits.progress.update(self._fit.step, self.trainer._logger_connector._callback_metrics, keep)
